//! The settings of an action that `manx tune` picks.

use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct Caps {
    /// For all of its handlers together, with their threads and subprocesses.
    pub cores: Option<NonZeroU16>,
    /// Calls in progress at once.
    pub handlers: Option<NonZeroU16>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct Allotment {
    #[serde(flatten)]
    pub caps: Caps,
    /// For each handler.
    pub memory_mib: u32,
}
