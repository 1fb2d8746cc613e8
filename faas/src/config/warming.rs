//! `[warming]` in the configuration file.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub policy: Policy,
    pub window_seconds: NonZeroU32,
    /// What the forecast may spend, of the memory-time that keep-alive would.
    pub memory_percent: Percent,
    /// An interpreter that can run the neural predictor.
    pub python: Option<PathBuf>,
    pub stages: Stages,
    pub lateness_percent: Percent,
    pub utilisation_percent: Percent,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    KeepAlive,
    Histogram,
    Forecast,
}

/// When a workflow that has begun has its later stages loaded.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stages {
    /// At once if it has a latency target, and otherwise as each is reached.
    Targeted,
    AtOnce,
    JustInTime,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
pub struct Percent(f64);

impl TryFrom<f64> for Percent {
    type Error = String;

    fn try_from(value: f64) -> Result<Self, String> {
        let is_valid = (0.0..=1000.0).contains(&value);
        is_valid.then_some(Self(value)).ok_or(format!("{value} is not between 0 and 1000"))
    }
}

impl Percent {
    pub fn share(self) -> f64 {
        self.0 / 100.0
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            policy: Policy::KeepAlive,
            window_seconds: const { NonZeroU32::new(60).unwrap() },
            memory_percent: Percent(84.0),
            python: None,
            stages: Stages::Targeted,
            lateness_percent: Percent(1.0),
            utilisation_percent: Percent(95.0),
        }
    }
}

impl Settings {
    pub fn window(&self) -> Duration {
        Duration::from_secs(self.window_seconds.get().into())
    }
}

impl Policy {
    pub const ALL: [Self; 3] = [Self::KeepAlive, Self::Histogram, Self::Forecast];

    pub fn name(self) -> &'static str {
        match self {
            Self::KeepAlive => "keep-alive",
            Self::Histogram => "histogram",
            Self::Forecast => "forecast",
        }
    }
}
