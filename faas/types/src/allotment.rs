//! The settings of an action that `manx tune` picks.

use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};

use super::action::Action;
use super::annotation_keys::{CORES_ANNOTATION, HANDLERS_ANNOTATION};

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

impl Action {
    pub(crate) fn caps(&self) -> Caps {
        let [cores, handlers] =
            [CORES_ANNOTATION, HANDLERS_ANNOTATION].map(|key| self.annotations.number(key));
        Caps { cores, handlers }
    }
}
