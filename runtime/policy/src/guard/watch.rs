//! Watches one Primary's use of one resource, and restrains the jobs that press on it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::baseline::Baseline;
use super::episode::{Action, Episode, Measure, Measurement};
use super::ladder::{Ladder, SEVERE};
use super::resource::{Limit, Resource};
use super::restraint::Restraint;
use super::window::{Observation, Window};
use super::{Limits, Usage};

/// A Primary's own reports replace its wait for a core, until none has come for this long.
pub const REPORT_LIFE: Duration = Duration::from_secs(10);
/// A job is responsible if it uses this part of what the heaviest job does.
const RESPONSIBLE_SHARE: f64 = 0.25;
/// Freezing a sleeping job wakes it, for less than this part of a core.
const LEAST_BLAMED: f64 = 0.001;
/// Restraints end once the Primary has not used the resource for this long. The wait doubles, up to
/// the longest, each time that the Primary comes back within the longest and is hurt.
const FIRST_IDLE_WAIT: Duration = Duration::from_millis(1200);
const LONGEST_IDLE_WAIT: Duration = Duration::from_secs(20);

pub(super) struct Situation<'a> {
    pub resource: &'a Resource,
    /// The resource whose users are held responsible.
    pub blamed: &'a Resource,
    pub limits: &'a Limits,
    pub now: Duration,
    /// Each job's use of `blamed`.
    pub jobs: &'a BTreeMap<String, f64>,
    pub usage: &'a Usage,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Watch {
    pub latest: Option<Measurement>,
    window: Window,
    baseline: Baseline,
    ladder: Ladder,
    /// The jobs that are restrained, with the most that each has used.
    responsible: BTreeMap<String, f64>,
    episode: Option<Episode>,
    reported_at: Option<Duration>,
    idleness: Idleness,
}

/// Tells a Primary that has finished with a resource from one that uses it every few seconds.
#[derive(Clone, Copy, Debug, Default)]
struct Idleness {
    active_at: Duration,
    released_at: Option<Duration>,
    doublings: u32,
}

impl Idleness {
    fn has_finished(&self, now: Duration) -> bool {
        now - self.active_at >= (FIRST_IDLE_WAIT * (1 << self.doublings)).min(LONGEST_IDLE_WAIT)
    }

    fn note_hurt(&mut self, now: Duration) {
        let is_back_soon = self.released_at.take().is_some_and(|at| now - at < LONGEST_IDLE_WAIT);
        self.doublings = if is_back_soon { (self.doublings + 1).min(5) } else { 0 };
    }
}

impl Watch {
    pub fn step(&self) -> usize {
        self.ladder.step
    }

    pub fn is_alert(&self) -> bool {
        self.episode.is_some() || self.baseline.is_probing() || self.ladder.has_seen_trouble()
    }

    pub fn restrain(
        &self,
        resource: &Resource,
        limits: &Limits,
        restraints: &mut BTreeMap<String, Restraint>,
    ) {
        let action = resource.action(limits, self.step());
        for job in self.responsible.keys() {
            let restraint = restraints.entry(job.clone()).or_default();
            restraint.add(resource, action, self.responsible.len());
            restraint.is_frozen |= self.baseline.is_probing();
            // A frozen job's queued requests stay under the lowest cap.
            if action == Action::Freeze {
                restraint.add(resource, resource.action(limits, self.step() - 1), 1);
            }
        }
    }

    /// Returns the episode, if it has begun, changed or ended.
    pub fn observe(&mut self, at: &Situation, seen: Observation) -> Option<Episode> {
        let harvest_use: f64 = at.jobs.values().sum();
        self.window.harvest_use = self.window.harvest_use.max(harvest_use);
        if harvest_use >= at.resource.harmless_use() {
            self.baseline.busy_at = Some(at.now);
        }
        if seen.events > 0.0 || seen.total > 0.0 || *at.resource == Resource::Cpu {
            self.idleness.active_at = at.now;
        } else if self.idleness.has_finished(at.now) {
            return self.release(at.now);
        }
        self.find_responsible(at);

        if let Some((report, target)) = seen.worst_report.zip(at.limits.latency_target) {
            self.reported_at = Some(at.now);
            let [value, limit] = [report, target].map(|it| it.as_secs_f64() * 1e6);
            let measured = Measurement { measure: Measure::ReportedLatencyUs, value, limit };
            // A report already stands for many requests.
            return self.judge(
                at,
                measured,
                harvest_use,
                (measured.pressure(), value >= SEVERE * limit),
            );
        }
        if self.reported_at.is_some_and(|then| at.now - then < REPORT_LIFE) {
            return None;
        }

        let size = at.resource.window_size();
        let closed = self.window.add(seen, size, self.limit(at), at.now)?;
        let (measure, limit) = at.resource.measure(at.limits);
        let mut window = closed;
        let mut is_certain = false;
        if let Limit::Learned { slack, .. } = limit {
            if closed.events == 0.0 && closed.total == 0.0 {
                return None;
            }
            let before_probe =
                (closed.events > 0.0).then(|| self.baseline.learn(&closed, at.now)).flatten();
            (window, is_certain) = (before_probe.unwrap_or(closed), before_probe.is_some());
            let is_pressed = window.cautious_mean(size) > self.limit(at).unwrap_or(slack);
            self.baseline.note(window, is_pressed && !self.responsible.is_empty(), at.now);
        }
        let limit = self.limit(at).filter(|_| !self.baseline.is_probing())?;
        let mut pressure = window.cautious_mean(size) / limit;
        if seen.is_upper_bound && self.step() >= at.resource.shape(at.limits, 0.0).mild_end {
            pressure = pressure.min(SEVERE / 2.0);
        }
        let value =
            if pressure > 1.0 && window.events >= 1.0 { window.mean() } else { pressure * limit };
        self.judge(
            at,
            Measurement { measure, value, limit },
            window.harvest_use,
            (pressure, is_certain),
        )
    }

    fn limit(&self, at: &Situation) -> Option<f64> {
        match at.resource.measure(at.limits).1 {
            Limit::Fixed(limit) => Some(limit),
            Limit::Learned { factor, slack } => Some(self.baseline.value? * factor + slack),
        }
    }

    /// A restrained job uses little, so it stays responsible for as long as it is restrained.
    fn find_responsible(&mut self, at: &Situation) {
        if self.is_alert() {
            self.responsible.retain(|job, _| at.usage.values().any(|jobs| jobs.contains_key(job)));
        } else if self.window.harvest_use <= at.jobs.values().sum() {
            self.responsible.clear();
        }
        let most = at.jobs.values().copied().fold(0.0, f64::max);
        let least = (most * RESPONSIBLE_SHARE).max(at.blamed.harmless_use());
        for (job, &used) in at.jobs.iter().filter(|(_, used)| **used >= least) {
            let peak = self.responsible.entry(job.clone()).or_default();
            *peak = peak.max(used);
        }
    }

    fn judge(
        &mut self,
        at: &Situation,
        measured: Measurement,
        harvest_use: f64,
        verdict: (f64, bool),
    ) -> Option<Episode> {
        self.latest = Some(measured);
        let (before, was) = (self.step(), self.episode.clone());
        if self.responsible.is_empty() {
            self.ladder = Ladder::default();
        } else {
            let shape = at.resource.shape(at.limits, harvest_use);
            self.ladder.observe(&shape, at.limits.relax_after, at.now, verdict);
        }
        let step = self.step();
        if before == 0 && step > 0 {
            self.idleness.note_hurt(at.now);
        }
        // A missed target is worth recording even if no job can be blamed.
        let is_missed = measured.measure == Measure::ReportedLatencyUs && verdict.0 > 1.0;
        if step == 0 && !(is_missed && self.responsible.is_empty()) {
            return self.end_episode(at.now);
        }

        let episode = self.episode.get_or_insert_with(|| Episode {
            watched: at.resource.clone(),
            began: at.now,
            ended: None,
            resource: at.blamed.clone(),
            worst: measured,
            culprit: None,
            step: 0,
            action: Action::None,
            value_after: None,
        });
        if measured.measure == episode.worst.measure {
            if measured.value > episode.worst.value {
                episode.worst = measured;
            }
            if before > 0 {
                episode.value_after =
                    Some(episode.value_after.unwrap_or(f64::MAX).min(measured.value));
            }
        }
        if step > episode.step || episode.culprit.is_none() {
            // A job that seems idle is restrained, since its meter may lag, but it is not blamed.
            let users = self.responsible.iter().filter(|(_, used)| **used >= LEAST_BLAMED);
            episode.culprit = users.max_by(|a, b| a.1.total_cmp(b.1)).map(|(job, _)| job.clone());
        }
        if step > episode.step {
            (episode.step, episode.action) = (step, at.resource.action(at.limits, step));
        }
        self.episode.clone().filter(|episode| Some(episode) != was.as_ref())
    }

    /// Lifts every restraint, because the Primary has stopped using the resource.
    fn release(&mut self, now: Duration) -> Option<Episode> {
        if self.step() > 0 {
            self.idleness.released_at = Some(now);
        }
        self.baseline.stop_probing();
        self.responsible.clear();
        self.latest = None;
        self.ladder = Ladder::default();
        self.window = Window { began: now, ..Window::default() };
        self.end_episode(now)
    }

    pub fn end_episode(&mut self, now: Duration) -> Option<Episode> {
        self.episode.take().map(|episode| Episode { ended: Some(now), ..episode })
    }
}
