//! The function that runs a composition's inline JavaScript, in its sandbox and under its limits.

use std::sync::LazyLock;

use bytes::Bytes;
use faas_types::action::{CodeDigest, NODE_KIND, Program};
use faas_types::deployed::Deployed;

const CODE: &[u8] = include_bytes!("../../languages/node/evaluator.js");
static DIGEST: LazyLock<CodeDigest> = LazyLock::new(|| CodeDigest::of(CODE));

pub(super) fn for_composition(composition: &Deployed) -> Deployed {
    composition.with_program(Program {
        kind: NODE_KIND.into(),
        code: DIGEST.clone(),
        binary: false,
        main: None,
    })
}

/// The evaluator's code, if this is its digest. It is built in, and in no store.
pub fn code(digest: &CodeDigest) -> Option<Bytes> {
    (*digest == *DIGEST).then_some(Bytes::from_static(CODE))
}
