//! Lays the ready calls out on the pools' threads, earliest deadline first.
//!
//! The whole plan is made again at every event. So a call's wait is just the work that the plan
//! has already put ahead of it, and a call that others have delayed moves up or is boosted in time.

use super::job::{Job, State};
use super::pacer::{LINGER_SECONDS, Pacer, Step};

/// A planned wait is multiplied by this, since more urgent calls will arrive during it.
const WAIT_FACTOR: f64 = 1.5;
/// A waiting call is looked at again within this share of the time to its deadline.
const REVIEW_SHARE: f64 = 0.1;
const SHORTEST_REVIEW_SECONDS: f64 = 250e-6;

/// What the plan has put on one thread.
#[derive(Clone, Copy, Debug, Default)]
struct ThreadQueue {
    is_claimed: bool,
    /// The frequency level that the thread must run at now.
    level: usize,
    /// Seconds until the thread is free.
    wait: f64,
    /// The queued work. `sensitive` is the part of it that scales with frequency.
    work: f64,
    sensitive: f64,
}

#[derive(Debug)]
struct Pool {
    level: usize,
    slots: Vec<usize>,
    /// Slots that may be unclaimed, best last: idle ones, then those whose calls are least urgent.
    open: Vec<usize>,
}

#[derive(Clone, Copy, Debug)]
struct Choice {
    slot: usize,
    /// The level for the call itself. `queue_level` is for the calls ahead of it.
    level: usize,
    queue_level: usize,
    /// The step of boosting, or 0.
    boost: usize,
}

struct Plan<'a> {
    pacer: &'a Pacer,
    /// By slot.
    queues: Vec<ThreadQueue>,
    pool_levels: Vec<usize>,
    /// Slowest first.
    pools: Vec<Pool>,
    /// Each pool's best slot for the call that is being placed.
    candidates: Vec<usize>,
}

impl<'a> Plan<'a> {
    fn new(pacer: &'a Pacer) -> Self {
        let (top, is_forced) = (pacer.frequencies.top(), pacer.now < pacer.forced_until);
        let level = |unit: usize| if is_forced { top } else { pacer.units[unit].pool };
        let pool_levels = Vec::from_iter(pacer.slots.iter().map(|slot| level(slot.unit)));
        let mut queues = Vec::from_iter(
            pool_levels.iter().map(|&level| ThreadQueue { level, ..ThreadQueue::default() }),
        );

        let mut busy_threads = vec![0; pacer.units.len()];
        let running =
            |job: &Job| if let State::Running(slot) = job.state { Some(slot) } else { None };
        let mut order = Vec::from_iter(pacer.jobs.iter().filter_map(running));
        order.iter().for_each(|&slot| busy_threads[pacer.slots[slot].unit] += 1);
        let mut idle = Vec::from_iter((0..queues.len()).filter(|&slot| !pacer.slots[slot].is_busy));
        idle.sort_unstable_by(|&one, &other| {
            let [one, other] = [one, other].map(|slot| &pacer.slots[slot]);
            let by_siblings = busy_threads[other.unit].cmp(&busy_threads[one.unit]);
            by_siblings.then(other.idle_since.total_cmp(&one.idle_since))
        });
        order.extend(idle);

        let mut pools = Vec::<Pool>::new();
        for slot in order {
            if pacer.taken.contains(pacer.slots[slot].core) {
                (queues[slot].is_claimed, queues[slot].level) = (true, top);
                continue;
            }
            let level = pool_levels[slot];
            let index =
                pools.binary_search_by_key(&level, |pool| pool.level).unwrap_or_else(|at| {
                    pools.insert(at, Pool { level, slots: Vec::new(), open: Vec::new() });
                    at
                });
            pools[index].slots.push(slot);
            pools[index].open.push(slot);
        }
        Self { pacer, queues, pool_levels, pools, candidates: Vec::new() }
    }

    fn gather_candidates(&mut self, job: &Job) {
        let (queues, slots) = (&self.queues, &self.pacer.slots);
        let is_own = |slot: usize| job.state == State::Running(slot) || !slots[slot].is_busy;
        let own = job.last_slot.filter(|&slot| !queues[slot].is_claimed && is_own(slot));
        self.candidates.clear();
        for pool in &mut self.pools {
            while pool.open.last().is_some_and(|&slot| queues[slot].is_claimed) {
                pool.open.pop();
            }
            let soonest = || {
                let by_wait = |a: &usize, b: &usize| queues[*a].wait.total_cmp(&queues[*b].wait);
                pool.slots.iter().copied().min_by(by_wait)
            };
            let own = own.filter(|&slot| self.pool_levels[slot] == pool.level);
            self.candidates.extend(own.or(pool.open.last().copied()).or_else(soonest));
        }
    }

    /// The wait for a slot if everything in it ran at this level at least.
    fn wait_at(&self, slot: usize, level: usize) -> f64 {
        let queue = &self.queues[slot];
        queue.wait.min(queue.work + queue.sensitive * self.pacer.slowness[level])
    }

    /// The seconds that a call would have to spare before its deadline.
    fn margin(&self, job: &Job, time_available: f64, choice: Choice) -> f64 {
        let running = job.work_left() * job.forecast.stretch(self.pacer.slowness[choice.level]);
        time_available - WAIT_FACTOR * self.wait_at(choice.slot, choice.queue_level) - running
    }

    fn choose(&mut self, job: &Job, time_available: f64) -> Option<Choice> {
        self.gather_candidates(job);
        let top = self.pacer.frequencies.top();
        let plain = |&slot: &usize| {
            let level = self.pool_levels[slot];
            Choice { slot, level, queue_level: level, boost: 0 }
        };
        let fits = |choice: &Choice| self.margin(job, time_available, *choice) >= 0.0;
        let is_own = |choice: &Choice| job.state == State::Running(choice.slot);
        let is_idle = |choice: &Choice| {
            !self.queues[choice.slot].is_claimed && !self.pacer.slots[choice.slot].is_busy
        };
        let fitting = || self.candidates.iter().map(plain).filter(fits);
        if let Some(slowest) = fitting().next() {
            // One level's saving is not worth a move, a wait, or another call's place.
            let near = || fitting().take_while(|choice| choice.level <= slowest.level + 1);
            return Some(near().find(is_own).or_else(|| near().find(is_idle)).unwrap_or(slowest));
        }
        let boosted = |boost: usize, level: usize| {
            let choices = self.candidates.iter().rev().map(plain).map(move |choice| Choice {
                level: level.max(choice.level),
                queue_level: if boost == 1 { choice.level } else { level.max(choice.level) },
                boost,
                ..choice
            });
            let fitting = choices.filter(fits);
            fitting.min_by_key(|choice| (!is_own(choice), !is_idle(choice)))
        };
        let at_lowest = |boost| (1..=top).find_map(|level| boosted(boost, level));
        at_lowest(1).or_else(|| at_lowest(2)).or_else(|| {
            let key = |slot: usize| (self.wait_at(slot, top), job.state != State::Running(slot));
            let by_wait = |a: &usize, b: &usize| key(*a).partial_cmp(&key(*b)).expect("not NaN");
            let slot = self.candidates.iter().rev().copied().min_by(by_wait)?;
            Some(Choice { slot, level: top, queue_level: top, boost: 3 })
        })
    }

    /// True if the call runs now.
    fn claim(&mut self, job: &Job, choice: Choice) -> bool {
        let (work, wait) = (job.work_left(), self.wait_at(choice.slot, choice.queue_level));
        let queue = &mut self.queues[choice.slot];
        let is_first = !std::mem::replace(&mut queue.is_claimed, true);
        queue.level = queue.level.max(if is_first { choice.level } else { choice.queue_level });
        queue.wait = wait + work * job.forecast.stretch(self.pacer.slowness[choice.level]);
        queue.work += work;
        queue.sensitive += work * job.forecast.sensitivity;
        is_first
    }
}

impl Pacer {
    pub(super) fn schedule(&mut self, steps: &mut Vec<Step>) {
        let (mut plan, mut review_in) = (Plan::new(self), f64::INFINITY);
        let mut place = |job: &Job| {
            let time_available = job.time_available(self.now) - self.switch_seconds();
            // A late call would be first in line for ever.
            let left = Some(job.deadline - self.now).filter(|&left| left > 0.0)?;
            // While ordinary calls run, a call at risk does better by competing with them for all
            // cores.
            let choice = plan
                .choose(job, time_available)
                .filter(|it| it.boost < 2 || self.taken.is_empty())?;
            let margin = plan.margin(job, time_available, choice);
            let runs = plan.claim(job, choice);
            review_in = review_in.min(match runs {
                true if choice.level == self.frequencies.top() => left,
                true => plan.queues[choice.slot].wait + margin / 4.0,
                false if choice.boost == 3 => left,
                false => (margin / 2.0).max(REVIEW_SHARE * left),
            });
            Some((runs.then_some(choice.slot), choice.boost))
        };
        let places = Vec::from_iter(self.jobs.iter().map(&mut place));
        let queues = plan.queues;
        self.review_at = self.review_at.min(self.now + review_in.max(SHORTEST_REVIEW_SECONDS));
        self.assign_slots(&places, steps);
        self.set_levels(&queues);
    }

    /// Applies a plan. A job's entry is its slot, if it runs now, and its step of boosting. A job
    /// with no entry is dismissed.
    fn assign_slots(&mut self, places: &[Option<(Option<usize>, usize)>], steps: &mut Vec<Step>) {
        for slot in self.slots.iter_mut().filter(|slot| slot.is_busy) {
            (slot.is_busy, slot.idle_since) = (false, self.now);
        }
        let (mut jobs, mut places) = (std::mem::take(&mut self.jobs), places.iter());
        let mut runs = Vec::new();
        jobs.retain_mut(|job| {
            let Some(&Some((slot, boost))) = places.next() else {
                job.boost = 3;
                self.count_end(job);
                steps.push(Step::Dismiss { job: job.id });
                return false;
            };
            job.boost = job.boost.max(boost);
            let state = slot.map_or(State::Ready, State::Running);
            let has_changed = std::mem::replace(&mut job.state, state) != state;
            if let Some(slot) = slot {
                (self.slots[slot].is_busy, job.last_slot) = (true, Some(slot));
                runs.extend(
                    has_changed.then_some(Step::Run { job: job.id, core: self.slots[slot].core }),
                );
            } else if has_changed {
                steps.push(Step::Hold { job: job.id });
            }
            true
        });
        // Cores are emptied before they are filled.
        steps.append(&mut runs);
        self.jobs = jobs;
    }

    fn set_levels(&mut self, queues: &[ThreadQueue]) {
        let mut needed = vec![0; self.units.len()];
        for (slot, queue) in self.slots.iter().zip(queues) {
            needed[slot.unit] = queue.level.max(needed[slot.unit]);
        }
        for (unit, needed) in self.units.iter_mut().zip(needed) {
            let falls_at = unit.falls_at.take().unwrap_or(self.now + LINGER_SECONDS);
            if needed < unit.level && self.now < falls_at {
                unit.falls_at = Some(falls_at);
                self.review_at = self.review_at.min(falls_at);
            } else {
                self.has_new_settings |= std::mem::replace(&mut unit.level, needed) != needed;
            }
        }
        if self.now < self.forced_until {
            self.review_at = self.review_at.min(self.forced_until);
        }
    }
}
