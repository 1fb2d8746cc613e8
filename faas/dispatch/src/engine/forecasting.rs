//! Forecasts each call that has a deadline, and learns from it when it ends.

use std::sync::Arc;
use std::time::Duration;

use faas_types::activation::{Outcome, Status};
use manx_policy::pacing::history::Observation;
use manx_policy::pacing::{JobId, Pace, Pacer};

use super::pacing::{BRIEF_HURRY, Pacing};
use super::pools::Pool;
use super::shard::Shard;
use crate::job::Job;
use crate::policy::BRIEF_STRETCH;
use crate::power::{SharedProfile, features};

/// One in this many of a brief function's calls is learnt from.
const BRIEF_SAMPLING: u64 = 32;

/// What a pool keeps of its function's history.
pub(super) struct PoolHistory {
    profile: SharedProfile,
    /// The function's calls are so brief that pacing them would cost more than running them.
    is_brief: bool,
}

impl Pacing {
    /// True if the pacer has taken the call.
    pub(super) fn offer(&mut self, shard: &mut Shard, job: &mut Job) -> bool {
        let Some(due) = job.call.context.due.filter(|_| shard.number == 0) else { return false };
        // An idle server does no housekeeping, so it may not know what the agent now offers.
        if self.pacer.is_none() {
            self.power_info = shard.node.services.allocator.power_info();
        }
        let Some(frequencies) = &self.power_info.frequencies else { return false };
        (self.last_wanted, job.is_sampled) = (shard.now, true);
        let start = || {
            Pacer::new(Arc::clone(frequencies), shard.cores.iter().copied().collect(), shard.now)
        };
        let pacer = self.pacer.get_or_insert_with(start);
        let pool = shard.pools.get_mut(job.pool);
        let machine = &frequencies.machine;
        let known = pool.history.get_or_insert_with(|| PoolHistory {
            profile: self.profiles.open(&pool.deployed, machine),
            is_brief: false,
        });
        if known.is_brief {
            return false;
        }
        let features = job.features.insert(features::of(&job.call.payload).into());
        let forecast = known.profile.lock().on(machine).and_then(|it| it.forecast(Some(features)));
        // Forecasts leave out the import, so a pool with no handler is not paced.
        let is_taken = forecast
            .filter(|it| it.running.high >= BRIEF_STRETCH.as_secs_f64())
            .filter(|_| shard.policy.counts(job.pool).handlers() > 0)
            .is_some_and(|forecast| pacer.submit(JobId(job.key.0), due, forecast));
        if is_taken {
            self.gate(job.key);
        }
        is_taken
    }

    /// Estimates a finished call's energy, and adds its times to its function's history.
    pub(super) fn conclude(
        &mut self,
        pool: &mut Pool,
        job: &Job,
        outcome: &mut Outcome,
        now: Duration,
    ) {
        let running = outcome.times.running;
        let is_brief = running < BRIEF_STRETCH;
        let paced = self.end(job.key);
        let mut power = paced.unwrap_or(Pace::FULL).power;
        if let Some(pacer) = self.pacer.as_mut().filter(|_| is_brief && paced.is_none()) {
            power = pacer.usual_pace().power;
            match job.call.context.due {
                None => self.brief_running += running,
                // The call used over half of its time, so speed the cores up for the next ones.
                Some(due) if now + now > due + job.submitted => _ = pacer.force_top(BRIEF_HURRY),
                Some(_) => {}
            }
        }
        outcome.joules =
            self.power_info.busy_watts.map(|watts| watts * power * running.as_secs_f64());

        // A pool's first call pays for lazy imports, so it is not typical.
        let is_sampled = job.is_sampled && outcome.status == Status::Success && pool.calls > 0;
        // A boosted core is faster than any frequency in the table, so its times would mislead.
        let known = pool.history.as_mut().filter(|_| is_sampled && !self.power_info.is_boosted);
        let Some((known, frequencies)) = known.zip(self.power_info.frequencies.as_ref()) else {
            return;
        };
        if known.is_brief && is_brief && pool.calls % BRIEF_SAMPLING != 0 {
            return;
        }
        let slowness = paced.unwrap_or(Pace::FULL).slowness;
        let seen = Observation {
            features: job.features.as_deref(),
            running_seconds: running.as_secs_f64(),
            blocked_seconds: outcome.times.blocked.as_secs_f64(),
            joules: outcome.joules.unwrap_or_default(),
            slowness,
            khz: frequencies.nearest(slowness),
        };
        let profile = &mut *known.profile.lock();
        self.profiles.learn(profile, &frequencies.machine, seen);
        let forecast = profile.on(&frequencies.machine).and_then(|history| history.forecast(None));
        known.is_brief = forecast.is_some_and(|it| it.running.high < BRIEF_STRETCH.as_secs_f64());
    }
}
