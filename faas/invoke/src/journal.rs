//! What a workflow that resumes has done. To resume, it is run again from its start, and each step
//! that is here gives its stored answer in place of running.

use std::collections::HashMap;

use faas_store::progress::Progress;
use faas_types::activation::ActivationId;
use faas_types::deployed::Deployed;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

#[derive(Debug, thiserror::Error)]
#[error("The workflow was changed while the node was stopped, so it could not be resumed.")]
pub(super) struct Changed;

#[derive(Debug)]
pub(super) struct Journal {
    pub(super) id: ActivationId,
    earlier: Mutex<HashMap<String, Progress>>,
}

/// A hash that shows whether a step has the same action and input as the one that was stored.
pub(super) fn fingerprint(action: &Deployed, input: &[u8]) -> i64 {
    let digest = Sha256::new()
        .chain_update(&action.source.name)
        .chain_update([0])
        .chain_update(input)
        .finalize();
    i64::from_be_bytes(digest[..8].try_into().expect("8 bytes"))
}

impl Journal {
    pub(super) fn new(id: ActivationId, earlier: Vec<Progress>) -> Self {
        let earlier = earlier.into_iter().map(|step| (step.position.clone(), step));
        Self { id, earlier: Mutex::new(earlier.collect()) }
    }

    pub(super) fn recall(
        &self,
        position: &str,
        fingerprint: i64,
    ) -> Result<Option<Progress>, Changed> {
        match self.earlier.lock().remove(position) {
            Some(step) if step.fingerprint != fingerprint => Err(Changed),
            step => Ok(step),
        }
    }
}
