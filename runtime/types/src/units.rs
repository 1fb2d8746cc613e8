//! Quantities that carry their unit in their type.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A function server chooses among at most this many frequencies.
pub const MAX_FREQUENCY_LEVELS: usize = 10;

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Khz(pub u32);

impl fmt::Display for Khz {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{} MHz", self.0 / 1000))
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(try_from = "f64")]
pub struct Watts(pub f64);

impl TryFrom<f64> for Watts {
    type Error = &'static str;

    fn try_from(watts: f64) -> Result<Self, &'static str> {
        (0.1..=1000.0)
            .contains(&watts)
            .then_some(Self(watts))
            .ok_or("a core draws 0.1 to 1000 watts")
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, Serialize)]
#[serde(try_from = "u32")]
pub struct Percent(pub u32);

impl TryFrom<u32> for Percent {
    type Error = &'static str;

    fn try_from(percent: u32) -> Result<Self, &'static str> {
        (1..=100).contains(&percent).then_some(Self(percent)).ok_or("a percentage is from 1 to 100")
    }
}
