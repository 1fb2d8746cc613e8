//! Checks calls in progress: their time, their memory, and waits that they did not announce.

use std::time::Duration;

use faas_sandbox::{memory_message, procfs, timeout_message};
use faas_types::activation::Status;

use super::Engine;
use crate::job::CANCELLED;
use crate::policy::HandlerId;

/// How often calls are checked, and so how late a time limit can be enforced.
pub(super) const INTERVAL: Duration = Duration::from_millis(10);
/// Reading /proc takes tens of microseconds. A handler that has run for a whole interval is read
/// every time; the others can be many, so they take turns, and only once their call is this old.
const ROUND_ROBIN_AGE: Duration = Duration::from_millis(100);
const TURNS_PER_ROUND: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Monitor {
    pub(super) last: Duration,
    /// Handlers that are still to have their turn.
    round_robin: Vec<HandlerId>,
}

impl Engine {
    pub(super) fn monitor(&mut self) {
        self.monitor.last = self.now;
        self.review_turns();
        self.dismiss_overheld();
        // A held call uses neither time nor memory.
        let needs_look = |id: &HandlerId| {
            let handler = &self.handlers[id].handler;
            let is_cancelled =
                || handler.front().is_some_and(|job| job.call.context.is_cancelled());
            if handler.is_held() { is_cancelled() } else { handler.age(self.now) >= INTERVAL }
        };
        let due: Vec<_> = self.busy.iter().copied().filter(needs_look).collect();
        let refills_round_robin = self.monitor.round_robin.is_empty();
        for id in due {
            self.collect(id);
            let Some(entry) = self.handlers.get(&id) else { continue };
            let (handler, limits) = (&entry.handler, entry.handler.limits);
            let Some(job) = handler.front() else { continue };
            if job.call.context.is_cancelled() {
                self.stop_call(id, Status::InternalError, CANCELLED, false);
            } else if job.counted(handler.age(self.now), self.now) >= limits.timeout() {
                let message = format!("{}.", timeout_message(&limits));
                self.stop_call(id, Status::DeveloperError, &message, true);
            } else if !entry.is_blocked
                && !handler.is_held()
                && self.now >= entry.changed_at + INTERVAL
            {
                self.examine(id);
            } else if refills_round_robin && handler.age(self.now) >= ROUND_ROBIN_AGE {
                self.monitor.round_robin.push(id);
            }
        }
        let rest = self.monitor.round_robin.len().saturating_sub(TURNS_PER_ROUND);
        for id in self.monitor.round_robin.split_off(rest) {
            self.examine(id);
        }
    }

    pub(super) fn examine(&mut self, id: HandlerId) {
        let Some(entry) = self.handlers.get_mut(&id) else { return };
        let vitals = procfs::vitals(entry.handler.pid());
        entry.handler.set_asleep(vitals.is_asleep, self.now);
        self.enforce_memory_limit(id, vitals.memory_bytes);
        self.collect(id);
        self.locate(id);
    }

    pub(super) fn enforce_memory_limit(&mut self, id: HandlerId, used_bytes: usize) {
        let limit = self.handlers.get(&id).map(|entry| entry.handler.limits.memory_bytes());
        if let Some(limit) = limit.filter(|&limit| used_bytes > limit) {
            self.stop_call(id, Status::DeveloperError, &memory_message(limit), false);
        }
    }

    /// Kills a handler because of its call in progress, after taking back the calls queued behind
    /// it. A handler that has meanwhile moved on to the next call is spared.
    fn stop_call(&mut self, id: HandlerId, status: Status, message: &str, timed_out: bool) {
        let front = |engine: &Self| engine.handlers[&id].handler.front().map(|job| job.call.id);
        let culprit = front(self);
        self.recall(id, 1);
        self.collect(id);
        if front(self).is_none_or(|call| Some(call) == culprit) {
            self.kill(id, status, message, timed_out);
        }
    }
}
