//! The workflows, and when their requests come.

use rand::distr::Distribution;
use rand::{Rng, SeedableRng};
use rand_distr::Exp1;
use rand_distr::weighted::WeightedIndex;

use super::settings::{Function, Settings};
use crate::numbers::Random;

#[derive(Debug)]
pub(super) struct Workflow {
    /// Each step is a function of its own, as deployed, and this is its number.
    pub stages: Vec<Vec<(usize, Function)>>,
    pub target_seconds: f64,
    /// The mean running time of a request, at the top frequency.
    work_seconds: f64,
}

/// Each workflow's requests a second, in each of a row of equal periods.
#[derive(Debug)]
pub(super) struct Traffic {
    pub name: String,
    periods: Vec<Vec<f64>>,
    period_seconds: f64,
    /// The first period's rates also hold for this long before it.
    pub warm_up_seconds: f64,
}

/// A target is a multiple of the mean latency on an idle server at full speed.
pub(super) fn workflows(settings: &Settings) -> Vec<Workflow> {
    let (load, mut numbers) = (&settings.load, 0..);
    let growth = ((load.input_sigma.powi(2) + load.noise_sigma.powi(2)) / 2.0).exp();
    let workflow = |stages: &Vec<Vec<String>>| {
        let mut step = |name: &String| (numbers.next().unwrap_or(0), settings.function[name]);
        let stages =
            Vec::from_iter(stages.iter().map(|it| Vec::from_iter(it.iter().map(&mut step))));
        let latency_ms = |(_, it): &(usize, Function)| growth * (it.running_ms + it.blocked_ms);
        let longest = stages.iter().map(|stage| stage.iter().map(latency_ms).fold(0.0, f64::max));
        Workflow {
            target_seconds: load.target_factor * longest.sum::<f64>() / 1e3,
            work_seconds: stages.iter().flatten().map(|(_, it)| growth * it.running_ms / 1e3).sum(),
            stages,
        }
    };
    settings.workflow.values().map(workflow).collect()
}

impl Traffic {
    /// Scaled so that its busiest period fills `percent` of the cores at the top frequency.
    fn scaled(
        name: String,
        mut periods: Vec<Vec<f64>>,
        [percent, period_seconds]: [f64; 2],
        settings: &Settings,
    ) -> Self {
        let workflows = workflows(settings);
        let cores = |rates: &Vec<f64>| {
            rates.iter().zip(&workflows).map(|(rate, it)| rate * it.work_seconds).sum()
        };
        let peak = periods.iter().map(cores).fold(0.0, f64::max);
        let scale = percent / 100.0 * settings.machine.cores as f64 / peak;
        periods.iter_mut().flatten().for_each(|rate| *rate *= scale);
        Self { name, periods, period_seconds, warm_up_seconds: settings.run.warm_up_seconds }
    }

    /// Every workflow is as likely as another.
    pub fn steady(percent: f64, settings: &Settings) -> Self {
        let periods = vec![vec![1.0; settings.workflow.len()]];
        Self::scaled(format!("{percent}% load"), periods, [percent, settings.run.seconds], settings)
    }

    /// The busiest function's minutes go to the first workflow, and so on.
    pub fn traced(functions: &[Vec<u32>], settings: &Settings) -> Self {
        let minute = |at: usize| functions.iter().map(|counts| f64::from(counts[at])).collect();
        let periods = (0..functions[0].len()).map(minute).collect();
        let shape = [settings.load.peak_percent, settings.run.minute_seconds];
        Self::scaled(super::TRACED.into(), periods, shape, settings)
    }

    pub fn end_seconds(&self) -> f64 {
        self.warm_up_seconds + self.period_seconds * self.periods.len() as f64
    }

    /// Poisson within each period. Each request has its time, its workflow and its own randomness.
    pub fn requests(&self, seed: u64) -> impl Iterator<Item = (f64, usize, Random)> {
        let (mut random, mut now, mut period) = (Random::seed_from_u64(seed), 0.0, 0);
        std::iter::from_fn(move || {
            loop {
                let rates = self.periods.get(period)?;
                let end = self.warm_up_seconds + self.period_seconds * (period + 1) as f64;
                now += random.sample::<f64, _>(Exp1) / rates.iter().sum::<f64>();
                if now < end {
                    let workflow = WeightedIndex::new(rates).ok()?.sample(&mut random);
                    return Some((now, workflow, Random::from_rng(&mut random)));
                }
                (now, period) = (end, period + 1);
            }
        })
    }
}
