//! The function that runs a composition's inline JavaScript, in its sandbox and under its limits.

use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use bytes::Bytes;

use crate::entity::action::{CodeDigest, NODE_KIND, Program};
use crate::entity::deployed::Deployed;
use crate::store::{CodeStore, StoreError};

const CODE: &[u8] = include_bytes!("../../node/evaluator.js");
static DIGEST: LazyLock<CodeDigest> = LazyLock::new(|| CodeDigest::of(CODE));

pub(super) fn for_composition(composition: &Deployed) -> Deployed {
    composition.running(Program {
        kind: NODE_KIND.into(),
        code: DIGEST.clone(),
        binary: false,
        main: None,
    })
}

/// A store that also has the evaluator's code.
pub(crate) struct WithEvaluator(pub(crate) Arc<dyn CodeStore>);

#[async_trait]
impl CodeStore for WithEvaluator {
    async fn put_code(&self, code: Bytes) -> Result<CodeDigest, StoreError> {
        self.0.put_code(code).await
    }

    async fn code(&self, digest: &CodeDigest) -> Result<Bytes, StoreError> {
        if *digest == *DIGEST { Ok(Bytes::from_static(CODE)) } else { self.0.code(digest).await }
    }
}
