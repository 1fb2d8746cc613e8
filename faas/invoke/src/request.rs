//! An invocation whose payload has been checked.

use std::sync::Arc;

use bytes::Bytes;
use faas_dispatch::Lineage;
use faas_dispatch::trial::Trial;
use faas_types::deployed::Deployed;
use faas_types::json::{self, JsonError};
use faas_types::namespace::Namespace;

#[derive(Debug, thiserror::Error)]
pub enum PayloadError {
    #[error("The request content was malformed: {0}")]
    Malformed(#[from] JsonError),
    #[error("Request defines parameters that are not allowed: {0:?} is final.")]
    Final(String),
}

#[derive(Debug)]
pub struct Request {
    pub namespace: Arc<Namespace>,
    pub action: Arc<Deployed>,
    /// A checked JSON object with no white space around it.
    pub payload: Bytes,
    /// Set when a function has made this call and waits for it.
    pub lineage: Option<Lineage>,
    /// The invocation must run on this node, and is not to be forwarded.
    pub is_placed: bool,
    pub trial: Option<Arc<Trial>>,
}

impl Request {
    pub fn checked(
        namespace: Arc<Namespace>,
        action: Arc<Deployed>,
        body: Bytes,
    ) -> Result<Self, PayloadError> {
        let mut overridden = None;
        let payload = json::object(body, |key| {
            if action.is_final(key) {
                overridden = Some(key.to_owned());
            }
        })?;
        match overridden {
            Some(key) => Err(PayloadError::Final(key)),
            None => Ok(Self { is_placed: false, ..Self::placed(namespace, action, payload) }),
        }
    }

    /// For an invocation that must run on this node, and whose payload was checked earlier.
    pub(super) fn placed(namespace: Arc<Namespace>, action: Arc<Deployed>, payload: Bytes) -> Self {
        Self { namespace, action, payload, lineage: None, is_placed: true, trial: None }
    }
}
