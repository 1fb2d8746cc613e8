//! Asks the optimiser, `manx_tools/tuner.py`, what to try next.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use faas_io::script::Script;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::Options;
use super::space::{Choice, Space};

const SOURCE: &str = include_str!("../../../../manx_tools/tuner.py");
const TIMEOUT: Duration = Duration::from_secs(1800);

/// The index of each stage's choice.
pub(super) type Point = Vec<usize>;

#[derive(Serialize)]
pub(super) struct Sample {
    pub(super) point: Point,
    /// Each stage's seconds, for one invocation.
    pub(super) busy: Vec<f64>,
    /// None if it failed.
    pub(super) latency_ms: Option<f64>,
}

#[derive(Serialize)]
struct Question<'a> {
    stages: &'a [Vec<Choice>],
    samples: &'a [Sample],
    target_ms: f64,
    window: u16,
    seed: u32,
}

/// Its figures are the models', which have less noise than any one sample.
#[derive(Deserialize)]
pub(super) struct Best {
    pub(super) sample: usize,
    pub(super) cost: f64,
    pub(super) latency_ms: f64,
    pub(super) is_feasible: bool,
}

#[derive(Deserialize)]
pub(super) struct Advice {
    pub(super) batch: Vec<Point>,
    pub(super) best: Option<Best>,
    /// Samples that the models left out.
    pub(super) outliers: Vec<usize>,
}

pub(super) struct Search(Script);

impl Search {
    /// Waits for its imports, so that nothing is invoked if they fail.
    pub(super) fn start(python: &Path) -> Result<Self> {
        let mut script = Script::start(python, SOURCE)?;
        ensure!(script.receive::<IgnoredAny>(TIMEOUT)?.is_some(), "the optimiser did not start");
        Ok(Self(script))
    }

    pub(super) fn ask(
        &mut self,
        options: &Options,
        space: &Space,
        samples: &[Sample],
    ) -> Result<Advice> {
        let Options { slo_ms: target_ms, window, seed, .. } = *options;
        self.0.send(&Question { stages: &space.choices, samples, target_ms, window, seed })?;
        self.0.receive(TIMEOUT)?.context("the optimiser did not answer")
    }
}
