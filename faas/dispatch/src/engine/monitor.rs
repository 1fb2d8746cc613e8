//! Checks calls in progress: their time, their memory, and waits that they did not announce.

use std::time::Duration;

use faas_sandbox::timeout_message;
use faas_types::activation::Status;

use super::scheduler::Scheduler;
use crate::handler::Failure;
use crate::policy::HandlerId;

/// How often calls are checked, and so how late a time limit can be enforced.
pub(super) const INTERVAL: Duration = Duration::from_millis(10);
/// A handler that has run for a whole interval is sampled every time. The others can be many, so
/// they take turns, and only once their call is this old.
const ROUND_ROBIN_AGE: Duration = Duration::from_millis(100);
const TURNS_PER_ROUND: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Monitor {
    last: Duration,
    /// Handlers that are still to have their turn.
    round_robin: Vec<HandlerId>,
}

impl Monitor {
    pub(super) fn run_if_due(&mut self, scheduler: &mut Scheduler) {
        let now = scheduler.shard.now;
        if now < self.last + INTERVAL {
            return;
        }
        self.last = now;
        scheduler.review_turns();
        scheduler.pacing.dismiss_overheld(&mut scheduler.shard);
        let handlers = &scheduler.shard.handlers;
        // A held call uses neither time nor memory.
        let needs_look = |id: &HandlerId| {
            let handler = &handlers.by_id[id].handler;
            let is_cancelled =
                || handler.front().is_some_and(|job| job.call.context.is_cancelled());
            if handler.is_held() { is_cancelled() } else { handler.age(now) >= INTERVAL }
        };
        let due = Vec::from_iter(handlers.busy.iter().copied().filter(needs_look));
        let with_detached = Vec::from_iter(handlers.with_detached.iter().copied());
        let refills = self.round_robin.is_empty();
        for id in due {
            if check(scheduler, id) && refills {
                self.round_robin.push(id);
            }
        }
        for id in with_detached {
            scheduler.expire_detached(id);
            self.round_robin.extend(refills.then_some(id));
        }
        let rest = self.round_robin.len().saturating_sub(TURNS_PER_ROUND);
        for id in self.round_robin.split_off(rest) {
            let entry = scheduler.shard.handlers.by_id.get(&id);
            if entry.is_some_and(|it| !it.is_sampled && now >= it.tree_due) {
                scheduler.sample(id);
            }
        }
    }
}

/// True if the handler is to wait its turn to be sampled.
fn check(scheduler: &mut Scheduler, id: HandlerId) -> bool {
    scheduler.collect(id);
    let now = scheduler.shard.now;
    let Some(entry) = scheduler.shard.handlers.by_id.get(&id) else { return false };
    let (handler, limits) = (&entry.handler, entry.handler.limits);
    let Some(job) = handler.front() else { return false };
    if job.call.context.is_cancelled() {
        scheduler.stop_call(id, &Failure::cancelled());
    } else if job.counted(handler.age(now), now) >= limits.timeout() {
        let message = format!("{}.", timeout_message(&limits));
        scheduler
            .stop_call(id, &Failure { status: Status::DeveloperError, message, timed_out: true });
    } else if entry.is_blocked || handler.is_held() || now < entry.changed_at + INTERVAL {
        return handler.age(now) >= ROUND_ROBIN_AGE;
    } else if !entry.is_sampled {
        scheduler.sample(id);
    }
    false
}
