//! What a machine is told of a stage that has ended.

use bytes::Bytes;
use faas_types::activation::Status;
use faas_types::json;

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Answer {
    pub status: Status,
    pub result: Bytes,
}

impl Answer {
    pub fn error(status: Status, message: &str) -> Self {
        Self { status, result: json::error_object(message) }
    }
}
