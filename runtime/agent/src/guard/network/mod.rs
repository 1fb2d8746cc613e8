//! The watcher's part for the network: what jobs send, their caps, and the delay that Primaries see.

mod delay;
mod egress;
mod survey;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use manx_policy::guard::{Observation, Resource, Restraint};

use self::delay::DelaySensor;
use self::egress::Egress;
use self::survey::Surveyor;
use super::board::Roster;

/// The kernel verifies and compiles a program for each, so a crowd of new jobs takes several ticks.
const ATTACHMENTS_PER_TICK: usize = 4;
/// After Harvest work stops sending, its queue must drain and TCP's averages must follow. Until then
/// a reading would spoil the baseline. A much longer silence would look like an idle Primary.
const SETTLING: Duration = Duration::from_millis(800);

/// Every map is by the workload's name.
#[derive(Debug, Default)]
pub(super) struct Network {
    jobs: BTreeMap<String, Egress>,
    primaries: BTreeMap<String, DelaySensor>,
    surveyor: Surveyor,
    /// While no job sends, the Primaries are read only to learn their baselines.
    is_harvest_sending: bool,
    /// The last tick in which jobs sent enough to matter.
    busy_at: Option<Instant>,
    is_settling: bool,
}

impl Network {
    pub fn forget_the_departed(&mut self, roster: &Roster) {
        let jobs = BTreeSet::from_iter(roster.jobs.iter().map(|it| &it.name));
        self.jobs.retain(|name, _| jobs.contains(name));
        let primaries = BTreeSet::from_iter(roster.primaries.iter().map(|it| &it.name));
        self.primaries.retain(|name, _| primaries.contains(name));
    }

    /// Call this once a tick. It returns the bytes a second of each job that has lately sent.
    pub fn read(&mut self, roster: &Arc<Roster>) -> BTreeMap<String, f64> {
        let mut attachments_left = ATTACHMENTS_PER_TICK;
        let mut rates = BTreeMap::new();
        for job in &roster.jobs {
            let egress = self.jobs.entry(job.name.clone()).or_default();
            egress.attach(job, &mut attachments_left);
            rates.extend(egress.read().map(|rate| (job.name.clone(), rate)));
        }
        self.is_harvest_sending = !rates.is_empty();
        let is_busy = rates.values().sum::<f64>() >= Resource::Network.harmless_use();
        self.busy_at = is_busy.then(Instant::now).or(self.busy_at);
        self.is_settling = !is_busy && self.busy_at.is_some_and(|at| at.elapsed() < SETTLING);
        if let Some(mut samples) = self.surveyor.poll(roster, self.is_harvest_sending) {
            for primary in &roster.primaries {
                let sample = samples.remove(&primary.name).unwrap_or_default();
                self.primaries.entry(primary.name.clone()).or_default().follow(sample);
            }
        }
        rates
    }

    pub fn observe(&mut self, primary: &str) -> Option<Observation> {
        let delay = self.primaries.get_mut(primary)?.read(self.is_harvest_sending)?;
        let total = delay.as_secs_f64() * 1e6;
        (!self.is_settling).then(|| Observation { total, events: 1.0, ..Default::default() })
    }

    pub fn restrain(&mut self, job: &str, wanted: &Restraint) {
        self.jobs.get_mut(job).into_iter().for_each(|egress| egress.restrain(wanted));
    }

    /// What the kernel refuses. The cause is the same for every job, so only one is given.
    pub fn note(&self) -> Option<String> {
        let uncapped = self.jobs.values().find_map(Egress::refusal);
        let uncapped = uncapped.map(|it| format!("cannot cap what Harvest work sends: {it}"));
        uncapped.or_else(|| self.surveyor.refusal.clone().filter(|_| !self.jobs.is_empty()))
    }
}
