//! What packages, triggers and rules have in common.

use serde::{Deserialize, Serialize};

use super::name::FullName;
use super::pairs::Pairs;

/// The field names are OpenWhisk's.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Header {
    pub namespace: String,
    pub name: String,
    pub version: String,
    pub publish: bool,
    pub annotations: Pairs,
    #[serde(rename = "updated")]
    pub updated_epoch_ms: u64,
}

impl Header {
    pub fn full_name(&self) -> FullName {
        FullName::new(&self.namespace, &self.name)
    }
}
