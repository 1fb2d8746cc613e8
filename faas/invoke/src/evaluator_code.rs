//! Lets handlers load the built-in function that evaluates a composition's inline JavaScript.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use faas_store::{CodeStore, StoreError};
use faas_types::action::CodeDigest;
use faas_workflow::evaluator;

/// A store that also has the evaluator's code.
pub struct WithEvaluator(pub Arc<dyn CodeStore>);

#[async_trait]
impl CodeStore for WithEvaluator {
    async fn put_code(&self, code: Bytes) -> Result<CodeDigest, StoreError> {
        self.0.put_code(code).await
    }

    async fn code(&self, digest: &CodeDigest) -> Result<Bytes, StoreError> {
        match evaluator::code(digest) {
            Some(code) => Ok(code),
            None => self.0.code(digest).await,
        }
    }
}
