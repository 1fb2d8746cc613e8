//! `[warming]` in the configuration file.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Which functions stay loaded: `keep-alive`, `histogram` or `forecast`.
    pub policy: Policy,
    /// How often `histogram` and `forecast` decide.
    pub window_seconds: NonZeroU32,
    /// The memory-time that `forecast` may use, as a share of what `keep-alive` would use.
    pub memory_percent: Percent,
    /// An interpreter that can run the neural predictor. It turns that predictor on.
    pub python: Option<PathBuf>,
    /// When a workflow's later stages are loaded: `targeted`, `at-once` or `just-in-time`.
    pub stages: Stages,
    /// How much slower than `at-once` a `just-in-time` run may be, in its mean and its p99.
    pub lateness_percent: Percent,
    /// The share of memory-time that stages should spend loading or running, as far as
    /// `lateness_percent` allows.
    pub utilisation_percent: Percent,
}

#[derive(
    Clone, Copy, Debug, Deserialize, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    KeepAlive,
    Histogram,
    Forecast,
}

/// When a workflow that has begun has its later stages loaded.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stages {
    /// At once if it has a latency target, and otherwise as each is reached.
    Targeted,
    AtOnce,
    JustInTime,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, Serialize)]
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
