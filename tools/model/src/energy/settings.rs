//! The energy model's parameters. Its preset describes each.

use std::path::Path;

use indexmap::IndexMap;
use manx_policy::pacing::frequencies::PowerLaw;
use manx_types::MAX_FREQUENCY_LEVELS;
use serde::Deserialize;

use crate::ModelError;
use crate::scenario::read_layered;

pub const PRESET: &str = include_str!("../../presets/energy.toml");
const MAX_STEPS: usize = 50;
/// In one run, at about a million a second.
const MAX_STRETCHES: f64 = 1e9;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub(super) run: Run,
    pub(super) load: Load,
    pub(super) machine: Machine,
    pub(super) function: IndexMap<String, Function>,
    pub(super) workflow: IndexMap<String, Vec<Vec<String>>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Run {
    pub seconds: f64,
    pub warm_up_seconds: f64,
    pub seed: u64,
    pub minute_seconds: f64,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Load {
    pub percent: Vec<f64>,
    pub peak_percent: f64,
    pub target_factor: f64,
    pub input_sigma: f64,
    pub noise_sigma: f64,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Machine {
    pub cores: usize,
    pub mhz: Vec<u32>,
    pub core_watts: f64,
    pub switch_us: u32,
    pub move_us: f64,
    pub law: PowerLaw,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Function {
    pub running_ms: f64,
    pub blocked_ms: f64,
    pub blocks: u32,
    pub sensitivity: f64,
}

impl Settings {
    /// The preset, under a file and then `changes`. A file's workflows replace the preset's.
    pub fn read(file: Option<&Path>, changes: &[(String, String)]) -> Result<Self, ModelError> {
        read_layered(PRESET, "workflow", file, changes, Self::check)
    }

    /// Returns a key that is wrong, and what it must be.
    fn check(&self) -> Result<(), (String, String)> {
        let must = |holds: bool, key: &str, be: &str| {
            holds.then_some(()).ok_or((key.to_owned(), format!("must {be}")))
        };
        let Self { run, load, machine, .. } = self;
        let is_load = |percent: &f64| (1.0..=95.0).contains(percent);
        must((1.0..=1e5).contains(&run.seconds), "run.seconds", "be from 1 to 100,000")?;
        must(run.warm_up_seconds <= 1e5, "run.warm_up_seconds", "be at most 100,000")?;
        must(
            (0.01..=60.0).contains(&run.minute_seconds),
            "run.minute_seconds",
            "be from 0.01 to 60",
        )?;
        must(load.percent.iter().all(is_load), "load.percent", "be from 1 to 95")?;
        must(is_load(&load.peak_percent), "load.peak_percent", "be from 1 to 95")?;
        must(
            (0.01..=1e3).contains(&load.target_factor),
            "load.target_factor",
            "be from 0.01 to 1,000",
        )?;
        must(load.input_sigma <= 2.0, "load.input_sigma", "be at most 2")?;
        must(load.noise_sigma <= 2.0, "load.noise_sigma", "be at most 2")?;
        must((1..=1024).contains(&machine.cores), "machine.cores", "be from 1 to 1,024")?;
        let is_ladder = (1..=MAX_FREQUENCY_LEVELS).contains(&machine.mhz.len())
            && machine.mhz.is_sorted_by(|lower, higher| lower < higher)
            && machine.mhz.iter().all(|mhz| (100..=10_000).contains(mhz));
        must(is_ladder, "machine.mhz", "be 1 to 10 rising frequencies, from 100 to 10,000")?;
        must(machine.core_watts > 0.0, "machine.core_watts", "be above 0")?;
        must(machine.move_us <= 1e3, "machine.move_us", "be at most 1,000")?;
        let PowerLaw { leakage, voltage_floor, idle } = machine.law;
        must(leakage.max(voltage_floor) <= 1.0 && idle < 1.0, "machine.law", "hold shares of 1")?;
        for (name, it) in &self.function {
            let key = format!("function.{name}");
            must((0.01..=1e6).contains(&it.running_ms), &key, "run for 0.01 to 1,000,000 ms")?;
            must(it.blocked_ms <= 1e6, &key, "block for at most 1,000,000 ms")?;
            must(
                it.blocks > 0 || it.blocked_ms == 0.0,
                &key,
                "have `blocks` to spend its `blocked_ms` in",
            )?;
            must(it.sensitivity <= 1.0, &key, "have a sensitivity of at most 1")?;
        }
        must(!self.workflow.is_empty(), "workflow", "have an entry")?;
        for (name, stages) in &self.workflow {
            let (key, steps) = (format!("workflow.{name}"), stages.concat());
            let is_sized = (1..=MAX_STEPS).contains(&steps.len()) && !stages.contains(&Vec::new());
            must(is_sized, &key, "have 1 to 50 functions, and no empty stage")?;
            if let Some(unknown) = steps.iter().find(|step| !self.function.contains_key(*step)) {
                return Err((key, format!("names `{unknown}`, which is not under [function]")));
            }
        }
        let used = || self.workflow.values().flatten().flatten().map(|name| self.function[name]);
        let stretches_a_ms = used().map(|it| f64::from(it.blocks) + 1.0).sum::<f64>()
            / used().map(|it| it.running_ms).sum::<f64>();
        let stretches =
            stretches_a_ms * 1e3 * machine.cores as f64 * (run.seconds + run.warm_up_seconds);
        must(
            stretches <= MAX_STRETCHES,
            "run.seconds",
            "be fewer, for so many cores and such short calls",
        )
    }
}
