//! Protects a Primary from Harvest work, on every resource that the two share.
//!
//! For each resource, a watch turns what the Primary experiences into a *pressure*: the measured
//! value divided by its limit. While that is above one, the watch climbs a ladder of restraints on
//! the jobs that use the resource most. The last step freezes them. It climbs down again after
//! each calm period. [`memory`] is apart, because running out of memory cannot wait for pressure.

mod baseline;
mod cores;
mod episode;
mod ladder;
pub mod memory;
mod resource;
mod restraint;
#[cfg(test)]
mod tests;
mod watch;
mod window;

use std::collections::BTreeMap;
use std::time::Duration;

pub use self::cores::{CoreLimits, Throttle};
pub use self::episode::{Action, Episode, Measure, Measurement};
pub use self::resource::Resource;
pub use self::restraint::{FreezeTimer, Restraint};
pub use self::watch::REPORT_LIFE;
use self::watch::{Situation, Watch};
pub use self::window::Observation;

/// One Primary's settings.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub cores: CoreLimits,
    pub max_delay: Duration,
    pub latency_target: Option<Duration>,
    pub relax_after: Duration,
    /// The share of a disk that Harvest work keeps, unless the Primary's delay is severe.
    pub min_disk_bytes_per_second: u64,
}

/// How much of each resource each Harvest job is using: cores for the CPU, bytes for memory, and
/// bytes a second for the rest. A job that is listed under no resource has ended.
pub type Usage = BTreeMap<Resource, BTreeMap<String, f64>>;

/// What the guard sees and does on one resource.
#[derive(Clone, Debug)]
pub struct Outlook<'a> {
    pub resource: &'a Resource,
    pub latest: Option<Measurement>,
    pub step: usize,
}

/// One Primary's guard.
#[derive(Clone, Debug, Default)]
pub struct Guard {
    watches: BTreeMap<Resource, Watch>,
}

impl Guard {
    /// Takes what has happened since the last call, and returns the episodes that this began,
    /// changed or ended. `now` counts from any fixed moment.
    pub fn observe(
        &mut self,
        limits: &Limits,
        now: Duration,
        mut seen: BTreeMap<Resource, Observation>,
        usage: &Usage,
    ) -> Vec<Episode> {
        for resource in seen.keys() {
            self.watches.entry(resource.clone()).or_default();
        }
        // A reported latency does not say what caused it, so the other watches are asked.
        let suspect = self.most_pressed();
        let nobody = BTreeMap::new();
        let mut episodes = Vec::new();
        for (resource, watch) in &mut self.watches {
            let seen = seen.remove(resource).unwrap_or_default();
            let blamed = suspect.as_ref().filter(|_| seen.worst_report.is_some());
            let blamed = blamed.unwrap_or(resource);
            let jobs = usage.get(blamed).unwrap_or(&nobody);
            let situation = Situation { resource, blamed, limits, now, jobs, usage };
            episodes.extend(watch.observe(&situation, seen));
        }
        episodes
    }

    fn most_pressed(&self) -> Option<Resource> {
        let others = self.watches.iter().filter(|(resource, _)| **resource != Resource::Cpu);
        let pressures = others.filter_map(|(it, watch)| Some((it, watch.latest?.pressure())));
        let pressed = pressures.filter(|(_, pressure)| *pressure > 1.0);
        pressed.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(resource, _)| resource.clone())
    }

    /// Ends every open episode, for a Primary that has gone.
    pub fn end(self, now: Duration) -> Vec<Episode> {
        self.watches.into_values().filter_map(|mut watch| watch.end_episode(now)).collect()
    }

    /// Whether it is restraining work, or may be about to, and so needs frequent observations.
    pub fn is_alert(&self) -> bool {
        self.watches.values().any(Watch::is_alert)
    }

    /// How far up the ladder of cores and caches it is. [`CoreLimits::throttle`] says what that means.
    pub fn core_step(&self) -> usize {
        let steps =
            [Resource::Cpu, Resource::Cache].map(|it| self.watches.get(&it).map(Watch::step));
        steps.into_iter().flatten().max().unwrap_or(0)
    }

    /// Adds its restraints to those of other Primaries' guards, by the job's name.
    pub fn restrain(&self, limits: &Limits, restraints: &mut BTreeMap<String, Restraint>) {
        self.watches.iter().for_each(|(it, watch)| watch.restrain(it, limits, restraints));
    }

    pub fn outlooks(&self) -> impl Iterator<Item = Outlook<'_>> {
        let watches = self.watches.iter();
        watches.map(|(resource, it)| Outlook { resource, latest: it.latest, step: it.step() })
    }
}
