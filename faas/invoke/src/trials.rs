//! What `POST /manx/v1/trials/ACTION` takes and gives.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub use faas_dispatch::trial::{Allotments, Usage};

pub const MAX_BYTES: usize = 16 << 20;
pub const MAX_PARALLEL: usize = 256;
pub const MAX_INVOCATIONS: usize = 10_000;

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    /// Settings to try, by function. Functions that are not named run with their own.
    #[serde(default)]
    pub allotments: Allotments,
    /// They are used in turn.
    pub inputs: Vec<Box<RawValue>>,
    /// Invocations in each round.
    pub parallel: usize,
    pub rounds: usize,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Results {
    pub latencies_ms: Vec<f64>,
    /// The result of an invocation that failed.
    pub error: Option<String>,
    /// Every function that ran.
    pub stages: BTreeMap<String, Usage>,
    pub namespace: String,
    /// What the node has to give.
    pub cores: usize,
    pub max_memory_mib: u32,
}
