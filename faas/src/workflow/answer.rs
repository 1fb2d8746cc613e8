//! What a machine is told of a stage that has ended.

use bytes::Bytes;

use crate::entity::activation::Status;
use crate::json;

#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Answer {
    pub(crate) status: Status,
    pub(crate) result: Bytes,
}

impl Answer {
    pub(crate) fn error(status: Status, message: &str) -> Self {
        Self { status, result: json::error_object(message) }
    }
}
