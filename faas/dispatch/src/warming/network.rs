//! Runs the neural predictor, `network.py`, in a process of its own.

use std::path::Path;
use std::time::Duration;

use faas_io::script::{Script, ScriptError};
use serde::{Deserialize, Serialize};

use super::planner::{Forecast, Forecasts, FunctionId, WindowUsage};

const SOURCE: &str = include_str!("network.py");

#[derive(Serialize)]
struct Window<'a> {
    number: u64,
    /// The start of the window to come, in seconds from a midnight.
    next_seconds: u64,
    sightings: &'a [WindowUsage],
}

#[derive(Deserialize)]
struct Answer {
    number: u64,
    outlooks: Vec<(FunctionId, Forecast)>,
}

#[derive(Debug)]
pub struct Network {
    script: Script,
    asked: u64,
}

impl Network {
    pub fn start(python: &Path) -> Result<Self, ScriptError> {
        Ok(Self { script: Script::start(python, SOURCE)?, asked: 0 })
    }

    /// Reports a window that has ended, and returns forecasts. There are none until the network has
    /// been trained, or if they come later than `max_wait`.
    pub fn ask(
        &mut self,
        sightings: &[WindowUsage],
        next_seconds: u64,
        max_wait: Duration,
    ) -> Result<Forecasts, ScriptError> {
        self.asked += 1;
        self.script.send(&Window { number: self.asked, next_seconds, sightings })?;
        while let Some(Answer { number, outlooks }) = self.script.receive(max_wait)? {
            if number == self.asked {
                return Ok(outlooks.into_iter().collect());
            }
        }
        Ok(Forecasts::default())
    }
}
