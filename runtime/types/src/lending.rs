//! The rules under which a Primary's idle core is lent to Harvest work.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::CoreId;

/// The longest idle threshold that the manx_lend module accepts.
pub const MAX_THRESHOLD_US: u32 = 1_000_000;

/// Measures that keep Harvest work from spying on a Primary through a shared core.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Isolation {
    pub exclusive_siblings: bool,
    pub flush_l1d: bool,
    pub branch_barrier: bool,
}

/// What the manx_lend module is to do with one core that a Primary owns.
#[derive(Clone, Copy, Debug)]
pub struct CorePolicy {
    pub core: CoreId,
    pub is_lent: bool,
    pub isolation: Isolation,
    pub threshold_us: u32,
}

/// How many microseconds a Primary's core must be idle before it is lent.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(try_from = "u32")]
pub struct IdleThreshold(pub u32);

impl TryFrom<u32> for IdleThreshold {
    type Error = String;

    fn try_from(us: u32) -> Result<Self, String> {
        (us <= MAX_THRESHOLD_US)
            .then_some(Self(us))
            .ok_or_else(|| format!("a threshold may be at most {MAX_THRESHOLD_US} µs"))
    }
}
