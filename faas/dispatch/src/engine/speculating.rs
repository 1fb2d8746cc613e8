//! Handlers that run a stage before its turn.
//!
//! One that finishes early is parked: whatever the stage left in its memory must not serve another
//! call unless the stage commits. A squashed stage's handler is killed.

use std::sync::atomic::Ordering;
use std::time::Duration;

use faas_speculation::Phase;
use faas_types::activation::Status;

use super::Engine;
use crate::job::CANCELLED;
use crate::policy::{HandlerId, Sample};

/// Load is a mean over about this long.
const LOAD_MEMORY: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub(super) struct Load {
    /// The running time of calls that have ended since the last measurement. Early stages do not
    /// count, or speculation would throttle itself.
    pub(super) running: Duration,
    measured_at: Duration,
}

impl Engine {
    pub(super) fn park(&mut self, id: HandlerId, sample: Sample) {
        let Some(entry) = self.handlers.get_mut(&id) else { return };
        (entry.parked, entry.is_blocked) = (Some(sample), false);
        entry.handler.release(self.now);
        self.policy.blocked(id);
        self.busy.remove(&id);
    }

    /// Kills a handler, and starts another in its place.
    pub(super) fn replace(&mut self, id: HandlerId) {
        let Some(pool) = self.handlers.get(&id).map(|entry| entry.pool) else { return };
        self.kill(id, Status::InternalError, CANCELLED, false);
        self.policy.warm(pool);
    }

    /// Acts on the stages whose turns have come, and on those that have been squashed.
    pub(super) fn review_turns(&mut self) {
        for id in std::mem::take(&mut self.early) {
            let Some(entry) = self.handlers.get_mut(&id) else { continue };
            match entry.handler.turn().map(|turn| turn.phase()) {
                Some(Phase::Ahead | Phase::Committing) => self.early.push(id),
                Some(Phase::Squashed(_)) => self.replace(id),
                Some(Phase::Due(_)) | None => {
                    entry.parked.take().into_iter().for_each(|it| self.policy.finished(id, it))
                }
            }
        }
    }

    /// Updates the moving average of the share of the cores' time that calls use.
    pub(super) fn measure_load(&mut self) {
        let elapsed = self.now - std::mem::replace(&mut self.load.measured_at, self.now);
        let capacity = elapsed.as_secs_f32() * self.cores.len() as f32;
        let pools = self.pools.by_id.keys().map(|&pool| self.policy.counts(pool).running);
        // Brief calls show as time that has ended, and long ones only as cores that are full now.
        let ended = std::mem::take(&mut self.load.running).as_secs_f32() / capacity;
        let is_saturated = self.policy.has_long_work()
            && pools.sum::<usize>() >= self.cores.len()
            && self.early.is_empty();
        let recent = if is_saturated { 1.0 } else { ended.min(1.0) };
        let weight = elapsed.div_duration_f32(LOAD_MEMORY).min(1.0);
        let old = f32::from_bits(self.shown_load.load(Ordering::Relaxed));
        self.shown_load.store((old + (recent - old) * weight).to_bits(), Ordering::Relaxed);
    }
}
