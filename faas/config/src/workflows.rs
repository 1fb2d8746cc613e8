//! `[workflows]` in the configuration file.

use std::num::NonZeroUsize;

use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Whether stages start early in workflows that are not annotated either way.
    pub speculate: bool,
    /// The most stages of one run that may start early, up to 255.
    pub max_ahead: u8,
    /// The most actions in one run.
    pub max_steps: NonZeroUsize,
    /// The most items of one `map`.
    pub max_fan_out: usize,
    /// The room for the results and calls that are remembered in order to guess.
    pub memo_mib: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            speculate: false,
            max_ahead: 12,
            max_steps: const { NonZeroUsize::new(1000).unwrap() },
            max_fan_out: 1000,
            memo_mib: 32,
        }
    }
}
