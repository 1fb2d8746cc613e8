//! The calls that have deadlines, the pools, and the frequency of each core.
//!
//! The caller sets the time, reports events, and then collects [`Step`]s and new settings.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use manx_types::{CoreId, CoreSet};
use serde::{Deserialize, Serialize};

use super::frequencies::{FrequencySetting, FrequencyTable};
use super::history::Forecast;
use super::job::{Job, JobId, Pace, State};
use super::load::Load;
use super::pools;

const REFRESH_SECONDS: f64 = 2.0;
/// A raised frequency is kept this much longer than needed, so that a run of calls makes one
/// change.
pub(super) const LINGER_SECONDS: f64 = 0.01;
/// With more ready calls for each thread than this, there is no slack to find.
const MAX_READY_PER_THREAD: usize = 8;
/// A pool suits a call that would use at most this share of its available time there.
const MAX_TIME_SHARE: f64 = 0.8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Start it, let it go on, or move it.
    Run { job: JobId, core: CoreId },
    /// Stop it until the next `Run`.
    Hold { job: JobId },
    /// The pacer drops the call, which is to compete with ordinary calls at full speed.
    Dismiss { job: JobId },
}

/// How many calls have needed each step of boosting, and no later one.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Boosts {
    /// The call alone ran faster than its pool.
    pub call: u64,
    /// The calls ahead of it in its queue ran faster too.
    pub queue: u64,
    /// No lower frequency met the deadline, so the whole queue ran at the top.
    pub top: u64,
}

impl std::ops::AddAssign for Boosts {
    fn add_assign(&mut self, more: Self) {
        *self = Self {
            call: self.call + more.call,
            queue: self.queue + more.queue,
            top: self.top + more.top,
        };
    }
}

/// A hardware thread.
#[derive(Debug)]
pub(super) struct Slot {
    pub(super) core: CoreId,
    pub(super) unit: usize,
    pub(super) is_busy: bool,
    pub(super) idle_since: f64,
}

#[derive(Debug)]
pub(super) struct Unit {
    pub(super) cores: CoreSet,
    pub(super) is_fixed: bool,
    pub(super) pool: usize,
    pub(super) level: usize,
    /// When its frequency is to fall. Set once no call needs the present level.
    pub(super) falls_at: Option<f64>,
}

#[derive(Debug)]
pub struct Pacer {
    pub(super) frequencies: Arc<FrequencyTable>,
    /// By level.
    pub(super) slowness: Vec<f64>,
    pub(super) slots: Vec<Slot>,
    pub(super) units: Vec<Unit>,
    /// Ready or running, earliest deadline first.
    pub(super) jobs: Vec<Job>,
    /// Each with when it blocked.
    blocked: HashMap<JobId, (Job, f64)>,
    /// Cores that ordinary calls are running on.
    pub(super) taken: CoreSet,
    pub(super) now: f64,
    pub(super) forced_until: f64,
    /// When time alone could change the plan.
    pub(super) review_at: f64,
    pub(super) has_new_settings: bool,
    load: Load,
    refreshed_at: f64,
    boosts: Boosts,
}

impl Pacer {
    /// Every core starts at the top, until a period has shown the load.
    pub fn new(frequencies: Arc<FrequencyTable>, cores: CoreSet, now: Duration) -> Self {
        let (now, top) = (now.as_secs_f64(), frequencies.top());
        let unit =
            |cores, is_fixed| Unit { cores, is_fixed, pool: top, level: top, falls_at: None };
        let offered = frequencies.units.iter().filter(|&&it| cores.covers(it));
        let mut units = Vec::from_iter(offered.map(|&it| unit(it, false)));
        let rest = cores - units.iter().map(|unit| unit.cores).collect();
        units.extend(rest.iter().map(|core| unit(CoreSet::of(core), true)));
        let slots = units.iter().enumerate().flat_map(|(unit, it)| {
            it.cores.iter().map(move |core| Slot { core, unit, is_busy: false, idle_since: now })
        });
        Self {
            slowness: (0..=top).map(|level| frequencies.slowness(level)).collect(),
            slots: slots.collect(),
            units,
            jobs: Vec::new(),
            blocked: HashMap::new(),
            taken: CoreSet::default(),
            now,
            forced_until: now,
            review_at: now,
            has_new_settings: true,
            load: Load::new(top + 1),
            refreshed_at: now,
            boosts: Boosts::default(),
            frequencies,
        }
    }

    fn pace_of(&self, level: usize) -> Pace {
        Pace { slowness: self.slowness[level], power: self.frequencies.levels[level].power }
    }

    pub fn set_time(&mut self, now: Duration) {
        let elapsed = (now.as_secs_f64() - self.now).max(0.0);
        self.now += elapsed;
        self.load.taken += elapsed * self.taken.len() as f64;
        let mut jobs = std::mem::take(&mut self.jobs);
        for job in jobs.iter_mut().filter(|_| elapsed > 0.0) {
            if let State::Running(slot) = job.state {
                let work = job.run(elapsed, self.pace_of(self.units[self.slots[slot].unit].level));
                self.load.add_work(job, work);
            } else {
                job.has_waited = true;
            }
        }
        self.jobs = jobs;
    }

    /// False if the call has no slack or the node is too busy. It then runs as an ordinary call.
    pub fn submit(&mut self, id: JobId, deadline: Duration, forecast: Forecast) -> bool {
        let mut job = Job::new(id, deadline.as_secs_f64(), forecast);
        let (time_available, work) =
            (job.time_available(self.now) - self.switch_seconds(), job.work_left());
        if time_available < work || self.jobs.len() >= MAX_READY_PER_THREAD * self.slots.len() {
            return false;
        }
        let suits =
            |&slowness: &f64| work * forecast.stretch(slowness) <= MAX_TIME_SHARE * time_available;
        job.wanted = self.slowness.iter().position(suits).unwrap_or(self.frequencies.top());
        self.insert(job);
        true
    }

    pub(super) fn switch_seconds(&self) -> f64 {
        f64::from(self.frequencies.switch_us) / 1e6
    }

    fn insert(&mut self, job: Job) {
        let place = self.jobs.partition_point(|other| other.deadline <= job.deadline);
        self.jobs.insert(place, job);
        self.review_at = self.now;
    }

    fn remove(&mut self, id: JobId) -> Option<Job> {
        let mut job = self.jobs.remove(self.jobs.iter().position(|job| job.id == id)?);
        if let State::Running(slot) = std::mem::replace(&mut job.state, State::Ready) {
            (self.slots[slot].is_busy, self.slots[slot].idle_since) = (false, self.now);
        }
        self.review_at = self.now;
        Some(job)
    }

    /// The call has only now been given a process, so any progress counted so far is dropped.
    pub fn began(&mut self, id: JobId) {
        if let Some(job) = self.jobs.iter_mut().find(|job| job.id == id) {
            job.progress = Default::default();
        }
    }

    pub fn blocked(&mut self, id: JobId) {
        if let Some(job) = self.remove(id) {
            self.blocked.insert(id, (job, self.now));
        }
    }

    /// A blocked call has woken. If it `asks`, it waits for a slot; otherwise it is already
    /// running.
    pub fn woke(&mut self, id: JobId, asks: bool) {
        // A block may be too short to have been reported, and the call is then still in its slot.
        let found = self.blocked.remove(&id).or_else(|| Some((self.remove(id)?, self.now)));
        if let Some((mut job, since)) = found {
            job.blocked += self.now - since;
            job.state = if asks { State::Ready } else { State::Unplaced };
            self.insert(job);
        }
    }

    /// It has ended, or is no longer wanted. Returns how it ran, if it did.
    pub fn finished(&mut self, id: JobId) -> Option<Pace> {
        let job = self.remove(id).or_else(|| Some(self.blocked.remove(&id)?.0))?;
        self.count_end(&job);
        job.pace()
    }

    pub(super) fn count_end(&mut self, job: &Job) {
        self.load.add_end(job, self.now);
        let Boosts { call, queue, top } = &mut self.boosts;
        if let Some(count) = [None, Some(call), Some(queue), Some(top)][job.boost].take() {
            *count += 1;
        }
    }

    /// Moves a running call to `core` if that is idle and as fast. Returns where it is.
    pub fn prefer(&mut self, id: JobId, core: CoreId) -> Option<CoreId> {
        let job = self.jobs.iter_mut().find(|job| job.id == id)?;
        let State::Running(from) = job.state else { return None };
        let speed = |slot: &Slot| (self.units[slot.unit].pool, self.units[slot.unit].level);
        let is_as_good = |slot: &Slot| {
            slot.core == core
                && !(slot.is_busy || self.taken.contains(core))
                && speed(slot) == speed(&self.slots[from])
        };
        let to = self.slots.iter().position(is_as_good).unwrap_or(from);
        (job.state, job.last_slot) = (State::Running(to), Some(to));
        self.slots[from].is_busy = false;
        self.slots[to].is_busy = true;
        Some(self.slots[to].core)
    }

    /// The kernel is running a call on this core. If the core is in use, the next plan moves the
    /// call.
    pub fn seen_on(&mut self, id: JobId, core: CoreId) {
        let Some(job) = self.jobs.iter_mut().find(|job| job.id == id) else { return };
        let found = self.slots.iter().position(|slot| slot.core == core);
        let free = found.filter(|&slot| !self.slots[slot].is_busy && !self.taken.contains(core));
        match job.state {
            State::Running(from) if found == Some(from) => return,
            State::Running(from) => {
                job.state = free.map_or(State::Unplaced, State::Running);
                self.slots[from].is_busy = false;
                free.into_iter().for_each(|slot| self.slots[slot].is_busy = true);
                self.review_at = self.now;
            }
            State::Ready | State::Unplaced => {}
        }
        job.last_slot = free.or(job.last_slot);
    }

    /// Ordinary calls have these cores, which run at the top meanwhile. True if the set has
    /// changed.
    pub fn set_taken(&mut self, cores: CoreSet) -> bool {
        let is_new = std::mem::replace(&mut self.taken, cores) != cores;
        if is_new {
            self.review_at = self.now;
        }
        is_new
    }

    /// Runs every core at the top frequency for this long, for work that may be on any of them.
    /// True if they were not already forced there.
    pub fn force_top(&mut self, span: Duration) -> bool {
        let is_new = self.forced_until <= self.now;
        if is_new {
            self.review_at = self.now;
        }
        self.forced_until = self.forced_until.max(self.now + span.as_secs_f64());
        is_new
    }

    /// Adds the steps that follow from the events so far.
    pub fn plan(&mut self, steps: &mut Vec<Step>) {
        if self.now >= self.refreshed_at + REFRESH_SECONDS {
            self.refresh();
        }
        if self.now >= self.review_at {
            self.review_at = self.refreshed_at + REFRESH_SECONDS;
            self.schedule(steps);
        }
    }

    fn refresh(&mut self) {
        let seconds = self.now - std::mem::replace(&mut self.refreshed_at, self.now);
        let (demands, fill) = self.load.close(seconds, self.slots.len());
        let size = |unit: &Unit| pools::Unit { threads: unit.cores.len(), level: unit.pool };
        let mut sizes = Vec::from_iter(self.units.iter().filter(|it| !it.is_fixed).map(size));
        // Fixed cores take their share of the work.
        let share =
            sizes.iter().map(|it| it.threads).sum::<usize>() as f64 / self.slots.len() as f64;
        pools::divide(&mut sizes, demands, &self.slowness, fill / share.max(f64::EPSILON));
        for (unit, size) in self.units.iter_mut().zip(sizes) {
            self.has_new_settings |= std::mem::replace(&mut unit.pool, size.level) != size.level;
        }
        self.review_at = self.now;
    }

    /// When to plan again if nothing happens.
    pub fn next_review(&self) -> Duration {
        Duration::from_secs_f64(self.review_at) + Duration::from_nanos(1)
    }

    /// The frequency of every core that can be set, if any has changed since this was last asked.
    pub fn take_settings(&mut self) -> Option<Vec<FrequencySetting>> {
        if !std::mem::take(&mut self.has_new_settings) {
            return None;
        }
        let mut settings = Vec::<FrequencySetting>::new();
        for unit in self.units.iter().filter(|unit| !unit.is_fixed) {
            let [pool_khz, khz] =
                [unit.pool, unit.level].map(|level| self.frequencies.levels[level].khz);
            match settings.iter_mut().find(|it| (it.pool_khz, it.khz) == (pool_khz, khz)) {
                Some(setting) => setting.cores |= unit.cores,
                None => settings.push(FrequencySetting { cores: unit.cores, pool_khz, khz }),
            }
        }
        Some(settings)
    }

    /// The pace to assume for work that is too brief to be given a slot.
    pub fn usual_pace(&self) -> Pace {
        self.pace_of(self.units[self.units.len() / 2].level)
    }

    /// The counts since the last call.
    pub fn take_boosts(&mut self) -> Boosts {
        std::mem::take(&mut self.boosts)
    }
}
