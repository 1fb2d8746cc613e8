//! `[workflows]` in the configuration file.

use std::num::NonZeroUsize;

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub speculate: bool,
    pub max_ahead: u8,
    pub max_steps: NonZeroUsize,
    pub max_fan_out: usize,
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
