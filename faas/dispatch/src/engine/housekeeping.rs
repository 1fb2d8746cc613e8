//! A shard's slow work: its load, its pools' cores, expired calls and idle processes.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::time::ClockId;

use super::scheduler::Scheduler;
use super::shard::Shard;
use super::trading;

/// How often cores are moved between pools.
const INTERVAL: Duration = Duration::from_millis(200);
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// Load is a mean over about this long.
const LOAD_MEMORY: Duration = Duration::from_millis(500);
/// An action spills once its overlapping calls come at this rate for each shard, or at this rate
/// in all while its home's thread is busy. It stays spilled while a shard has a quarter of it.
const SPILL_CALLS_PER_SECOND: f64 = 1000.0;
const BUSY_SHARE: f64 = 0.5;
const SPILL_LEASE: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(super) struct Housekeeping {
    last: Duration,
    /// The thread's CPU time then.
    used: Duration,
    /// Calls have come, or actions have been loaded, since then.
    pub(super) has_activity: bool,
    had_activity: bool,
}

impl Housekeeping {
    /// The timer's period when no call is in progress. A shard with nothing loaded does not wake.
    pub(super) fn idle_interval(&self, shard: &Shard) -> Option<Duration> {
        let is_active = self.has_activity || self.had_activity;
        (!shard.pools.by_id.is_empty() || shard.node.services.launcher.shared_imports() > 0)
            .then_some(if is_active { INTERVAL } else { IDLE_INTERVAL })
    }

    /// True if it was due.
    pub(super) fn run_if_due(&mut self, scheduler: &mut Scheduler) -> bool {
        let now = scheduler.shard.now;
        if now < self.last + INTERVAL {
            return false;
        }
        let elapsed = now - std::mem::replace(&mut self.last, now);
        measure_load(scheduler, elapsed);
        trading::renew_grant(&scheduler.shard.node);
        scheduler.pacing.renew(&mut scheduler.shard);
        scheduler.expire_waiting();
        let shard = &mut scheduler.shard;
        shard.policy.set_shares();
        shard.policy.shrink(false);
        self.spill(shard, elapsed);
        unload_unwanted(shard);
        // A call that has not ended may use more memory afterwards.
        let has_calls = shard.handlers.have_calls() || !shard.waiting.is_empty();
        self.had_activity = std::mem::replace(&mut self.has_activity, has_calls);
        if self.had_activity {
            shard.node.memory_changed.notify_one();
        }
        true
    }

    /// Lets every shard run its own calls of the actions that are too much for one.
    fn spill(&mut self, Shard { node, pools, now, .. }: &mut Shard, elapsed: Duration) {
        let used = ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(self.used, Duration::from);
        let busy_share = (used - std::mem::replace(&mut self.used, used)).div_duration_f64(elapsed);
        let shards = if busy_share >= BUSY_SHARE { 1 } else { node.shards.len() };
        for pool in pools.by_id.values_mut() {
            let rate =
                f64::from(std::mem::take(&mut pool.overlapping_calls)) / elapsed.as_secs_f64();
            let traffic = &pool.deployed.traffic;
            let share = if traffic.is_spilled(*now) { 0.25 } else { shards as f64 };
            if rate >= SPILL_CALLS_PER_SECOND * share && node.may_spill(&pool.deployed) {
                traffic.spill_until(*now + SPILL_LEASE);
            }
        }
    }
}

/// Updates the moving average of the number of cores that the shard's calls use.
fn measure_load(scheduler: &mut Scheduler, elapsed: Duration) {
    // Brief calls show as time that has ended, and long ones only as cores that are full now.
    let ended = std::mem::take(&mut scheduler.finished_running).div_duration_f32(elapsed);
    let shard = &scheduler.shard;
    let pools = shard.pools.by_id.keys().map(|&pool| shard.policy.counts(pool).running);
    let is_saturated = shard.policy.long_calls() > 0
        && pools.sum::<usize>() >= shard.own_cores
        && scheduler.stages.early.is_empty();
    let recent = if is_saturated { ended.max(shard.own_cores as f32) } else { ended };
    let recent = recent.min(shard.cores.len() as f32);
    let weight = elapsed.div_duration_f32(LOAD_MEMORY).min(1.0);
    let old = f32::from_bits(shard.port().load.load(Relaxed));
    // A shard with nothing loaded would never bring the figure down.
    let new = if shard.pools.by_id.is_empty() { 0.0 } else { old + (recent - old) * weight };
    shard.port().load.store(new.to_bits(), Relaxed);
}

/// Unloads old revisions, pools whose time is up, and templates that lost their last handler to
/// the node's limit.
fn unload_unwanted(shard: &mut Shard) {
    let (functions, shards) = (&shard.node.config.functions, shard.node.shards.len());
    let keep_alive = Duration::from_secs(functions.keep_alive_seconds.into());
    let spare_time = Duration::from_secs(functions.spare_handler_seconds.into());
    shard.node.services.launcher.expire_shared_imports(keep_alive);
    let is_crowded = shard.pools.by_id.len() * shards > functions.max_handlers.get();
    let pools = shard.pools.by_id.iter().filter(|&(&id, pool)| {
        // The handlers of an action that has spilled here are spares.
        let kept_until = pool.last_called + if pool.is_home { keep_alive } else { spare_time };
        pool.deployed.is_superseded()
            || pool.retention.is_over(kept_until, shard.now)
            || (is_crowded && shard.policy.counts(id).handlers() == 0)
    });
    for id in Vec::from_iter(pools.map(|(&id, _)| id)) {
        shard.unload(id);
    }
}
