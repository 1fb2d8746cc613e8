//! The settings that each stage may have, and what they cost.

use std::num::NonZeroU16;

use anyhow::{Result, ensure};
use faas_invoke::trials::{Allotments, Results};
use faas_types::action::MIN_MEMORY_MIB;
use faas_types::allotment::{Allotment, Caps};
use serde::Serialize;

use super::Options;
use super::report::Tried;
use super::search::{Point, Sample};

/// More memory than a stage uses buys it no speed, apart from a garbage collector's. So this many
/// sizes are tried, from the least that has a quarter to spare.
const MEMORY_SIZES: usize = 3;
const MEMORY_STEP_MIB: usize = 32;
const MAX_STAGES: usize = 50;

#[derive(Serialize)]
pub(super) struct Choice {
    /// Cores, MiB and handlers.
    settings: [u32; 3],
    /// The cost of a second in which the stage is busy.
    rate: f64,
    is_open: bool,
    #[serde(skip)]
    allotment: Allotment,
}

pub(super) struct Space {
    names: Vec<String>,
    /// For each of those.
    pub(super) choices: Vec<Vec<Choice>>,
    /// The memory that each is known to run in.
    proven_mib: Vec<u32>,
    /// What a stage with no caps is charged for.
    most: (NonZeroU16, NonZeroU16),
    gib_per_core: f64,
}

/// Powers of two, and then `most`.
fn ladder(most: NonZeroU16) -> impl Iterator<Item = NonZeroU16> {
    let powers = (0..u16::BITS).filter_map(|power| NonZeroU16::new(1 << power));
    powers.take_while(move |&it| it < most).chain([most])
}

fn memory_sizes(peak_mib: usize, most_mib: u32) -> Vec<u32> {
    let least = (peak_mib * 5 / 4).next_multiple_of(MEMORY_STEP_MIB);
    let least = u32::try_from(least).unwrap_or(u32::MAX).max(MIN_MEMORY_MIB);
    let size = |step: usize| least.saturating_mul(1_u32 << step).min(most_mib);
    let mut sizes = Vec::from_iter((0..MEMORY_SIZES).map(size));
    sizes.dedup();
    sizes
}

impl Space {
    /// `first` is a trial of the workflow as it stands. Other namespaces' stages are left as they are.
    pub(super) fn new(options: &Options, first: &Results) -> Result<Self> {
        let prefix = format!("/{}/", first.namespace);
        let own = Vec::from_iter(first.stages.iter().filter(|(name, _)| name.starts_with(&prefix)));
        ensure!(!own.is_empty(), "{} runs no function of this namespace", options.workflow);
        ensure!(
            own.len() <= MAX_STAGES,
            "it runs {} functions, and the limit is {MAX_STAGES}",
            own.len()
        );
        let count = |count: Option<u16>| count.and_then(NonZeroU16::new).unwrap_or(NonZeroU16::MAX);
        let handlers = options.max_handlers.unwrap_or(count(Some(options.parallel)));
        let mut space = Self {
            names: own.iter().map(|(name, _)| name.to_string()).collect(),
            choices: Vec::new(),
            proven_mib: own.iter().map(|(_, usage)| usage.allotment.memory_mib).collect(),
            most: (count(first.cores.try_into().ok()), handlers),
            gib_per_core: options.gib_per_core,
        };
        for (_, usage) in own {
            let mut choices = Vec::new();
            for memory_mib in memory_sizes(usage.peak_mib, first.max_memory_mib) {
                for cores in ladder(space.most.0) {
                    for handlers in ladder(handlers) {
                        let caps = Caps { cores: Some(cores), handlers: Some(handlers) };
                        let allotment = Allotment { caps, memory_mib };
                        let settings = [cores.get().into(), memory_mib, handlers.get().into()];
                        let rate = space.rate(allotment);
                        choices.push(Choice { settings, rate, is_open: true, allotment });
                    }
                }
            }
            space.choices.push(choices);
        }
        Ok(space)
    }

    /// In GiB.
    fn rate(&self, Allotment { caps, memory_mib }: Allotment) -> f64 {
        let cores = caps.cores.unwrap_or(self.most.0).min(self.most.0).get();
        let handlers = caps.handlers.unwrap_or(self.most.1).get();
        f64::from(cores) * self.gib_per_core + f64::from(handlers) * f64::from(memory_mib) / 1024.0
    }

    pub(super) fn allotments(&self, point: &Point) -> Allotments {
        let chosen = self.choices.iter().zip(point).map(|(all, &index)| all[index].allotment);
        self.names.iter().cloned().zip(chosen).collect()
    }

    /// For each stage and invocation.
    fn busy_seconds(&self, results: &Results) -> Vec<f64> {
        let total_ms = |name| results.stages.get(name).map_or(0.0, |usage| usage.busy_ms);
        let invocations = results.latencies_ms.len().max(1) as f64;
        self.names.iter().map(|name| total_ms(name) / 1e3 / invocations).collect()
    }

    pub(super) fn judge(&self, results: &Results) -> Tried {
        let (mut stages, mut cost) = (Allotments::new(), 0.0);
        for (name, seconds) in self.names.iter().zip(self.busy_seconds(results)) {
            if let Some(usage) = results.stages.get(name) {
                cost += self.rate(usage.allotment) * seconds;
                stages.insert(name.clone(), usage.allotment);
            }
        }
        let mut latencies = results.latencies_ms.clone();
        latencies.sort_by(f64::total_cmp);
        let p99 = latencies.get((latencies.len() * 99).div_ceil(100).saturating_sub(1));
        let (latency_ms, error) = (p99.copied().unwrap_or(0.0), results.error.clone());
        Tried { stages, cost, latency_ms, error, is_outlier: false }
    }

    /// A stage that failed in less memory than it had before is not given so little again.
    pub(super) fn learn(&mut self, point: Point, results: &Results) -> Sample {
        for ((name, choices), &proven_mib) in
            self.names.iter().zip(&mut self.choices).zip(&self.proven_mib)
        {
            let failed =
                results.stages.get(name).filter(|it| it.has_failed && results.error.is_some());
            let Some(mib) = failed.map(|it| it.allotment.memory_mib) else { continue };
            if mib < proven_mib && choices.iter().any(|it| it.allotment.memory_mib > mib) {
                choices.iter_mut().for_each(|it| it.is_open &= it.allotment.memory_mib > mib);
            }
        }
        let latency_ms = results.error.is_none().then(|| self.judge(results).latency_ms);
        Sample { point, busy: self.busy_seconds(results), latency_ms }
    }
}
