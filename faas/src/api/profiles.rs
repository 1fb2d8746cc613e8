//! What `manx model capture` makes a scenario from.

use std::collections::BTreeMap;

use hyper::Method;
use serde::Serialize;

use super::{Api, Asking};
use crate::entity::name::FullName;
use crate::history::Profile;
use crate::http::error::ApiError;
use crate::http::message::{self, Response};

#[derive(Serialize)]
struct Profiles {
    cores: usize,
    actions: BTreeMap<String, Profile>,
}

impl Api {
    /// Sequences and conductors are left out, because their time is their components'.
    pub(super) async fn profiles(&self, asking: &Asking<'_>) -> Result<Response, ApiError> {
        asking.must_be(&Method::GET)?;
        asking.must_be_operator()?;
        let parts = &self.invoker.parts;
        parts.records.flush().await;
        let is_plain = |(name, _): &(FullName, Profile)| {
            let found = parts.catalog.action(&name.namespace, &name.name);
            found.is_some_and(|it| it.is_function())
        };
        let plain = parts.metrics.history.profiles().into_iter().filter(is_plain);
        let actions = plain.map(|(name, profile)| (name.path(), profile)).collect();
        Ok(message::ok(&Profiles { cores: parts.dispatcher.snapshot().await.cores, actions }))
    }
}
