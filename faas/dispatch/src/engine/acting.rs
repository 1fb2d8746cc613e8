//! Carries out the policy's decisions.

use manx_host::scheduling;

use super::Engine;
use super::observing::HandlerEntry;
use super::pools::AFTERWARDS;
use crate::policy::{CallId, Decision, HandlerId};

const OVERSUBSCRIBED_PER_CORE: usize = 4;
/// A decision of the pacer can change the policy's, and the reverse. This bounds that loop.
const MAX_PACING_ROUNDS: usize = 4;
const LIVE: &str = "decisions name only live handlers";

impl HandlerEntry {
    fn set_sched_batch(&mut self, is_sched_batch: bool) {
        if std::mem::replace(&mut self.is_sched_batch, is_sched_batch) != is_sched_batch {
            scheduling::set_sched_batch(self.handler.pid(), is_sched_batch);
        }
    }
}

impl Engine {
    /// Plans and acts until acting changes nothing that the policy knows.
    pub(super) fn settle(&mut self) {
        let mut decisions = std::mem::take(&mut self.decisions);
        for round in 1.. {
            self.pace();
            self.policy.plan(&mut decisions);
            let has_recalled = self.act(&decisions);
            decisions.clear();
            let moves_pacer = self.pacing.pacer.is_some()
                && round < MAX_PACING_ROUNDS
                && self.dismiss_stuck() | self.report_ordinary_calls() | self.hurry_for_waiting();
            if !(self.update_watch() | has_recalled | moves_pacer) {
                break;
            }
        }
        self.decisions = decisions;
    }

    fn should_watch(&self) -> bool {
        self.busy.len() > self.cores.len()
            || self.policy.is_contended()
            || self.pacing.has_calls()
            || self.pacing.pacer.is_some() && self.policy.has_long_work()
    }

    /// Turns handlers' reports of blocking on or off. True if they have just been turned on.
    fn update_watch(&mut self) -> bool {
        let should_watch = self.should_watch();
        let begins = !std::mem::replace(&mut self.is_watching, should_watch) && should_watch;
        if begins {
            for id in self.busy.iter().copied().collect::<Vec<_>>() {
                self.handlers[&id].handler.set_watched(true);
                self.collect(id);
            }
        }
        begins
    }

    /// True if calls came back.
    ///
    /// The kernel would often wake a handler beside a running one, and take milliseconds to move it
    /// to the idle core. So a handler is steered: pinned for just the moment of its wake, which
    /// leaves every core to its threads and subprocesses.
    fn act(&mut self, decisions: &[Decision]) -> bool {
        let now = self.now;
        let is_pinning = self.config.dispatch.pin_handlers;
        let is_contended = self.should_watch();
        // With many brief calls, each wake would preempt the server, so handlers become
        // SCHED_BATCH. The gap between the two thresholds keeps them from changing class at every
        // call.
        let is_crowded = self.busy.len() > self.cores.len() && !self.policy.has_long_work();
        let is_oversubscribed =
            is_crowded && self.busy.len() > OVERSUBSCRIBED_PER_CORE * self.cores.len();
        for (index, &decision) in decisions.iter().enumerate() {
            match decision {
                Decision::Post { handler, call } => self.post(handler, call),
                Decision::Run { handler, core, must_steer } => {
                    let first_call = match decisions.get(index + 1) {
                        Some(&Decision::Post { handler: to, call }) if to == handler => Some(call),
                        _ => None,
                    };
                    let core = self.paced_core(handler, first_call, core);
                    if must_steer {
                        self.short_slices.raise(now);
                        self.pacing.steered(handler, now);
                    }
                    let is_steering = is_contended || self.policy.needs_steering(handler);
                    let is_queued = self.policy.is_queued(handler);
                    let entry = self.entry(handler);
                    if is_pinning {
                        entry.handler.pin(core);
                    } else if must_steer && is_steering {
                        entry.handler.steer(core);
                    }
                    entry.set_sched_batch(
                        is_queued
                            || (!must_steer
                                && (is_oversubscribed || (entry.is_sched_batch && is_crowded))),
                    );
                    entry.changed_at = now;
                    entry.handler.release(now);
                }
                Decision::Hold { handler } => self.entry(handler).handler.hold(now),
                Decision::Recall { .. } => {}
                Decision::Spawn { pool } => self.spawn(pool),
                Decision::Retire { handler } => self.retire(handler),
            }
        }
        // Wakes wait until every call is in its ring. Recalls wait until the rings hold all that
        // the policy thinks they do.
        let mut has_recalled = false;
        for &decision in decisions {
            match decision {
                Decision::Post { handler, .. } => self.entry(handler).handler.wake(),
                Decision::Recall { handler } => has_recalled |= self.recall(handler, 1),
                _ => {}
            }
        }
        for &decision in decisions.iter().filter(|_| !is_pinning) {
            if let Decision::Run { handler, must_steer: true, .. } = decision {
                let entry = self.handlers.get_mut(&handler).expect(LIVE);
                if entry.handler.is_pinned() {
                    entry.handler.unpin(&self.cores);
                }
            }
        }
        has_recalled
    }

    fn retire(&mut self, id: HandlerId) {
        if let Some(entry) = self.handlers.remove(&id).filter(|entry| entry.handler.is_single_use) {
            tokio::spawn(async move {
                tokio::time::sleep(AFTERWARDS).await;
                drop(entry);
            });
        }
    }

    fn entry(&mut self, id: HandlerId) -> &mut HandlerEntry {
        self.handlers.get_mut(&id).expect(LIVE)
    }

    fn post(&mut self, id: HandlerId, call: CallId) {
        let job = self.waiting.remove(&call).expect("the policy posts only waiting calls");
        let entry = self.handlers.get_mut(&id).expect(LIVE);
        if let Some(mark) = &job.call.context.start_mark {
            mark.set();
        }
        if entry.handler.front().is_none() {
            entry.handler.set_watched(self.is_watching);
            entry.changed_at = self.now;
            self.busy.insert(id);
        }
        if let Some(turn) = &job.call.context.turn {
            turn.has_started.store(true, std::sync::atomic::Ordering::Relaxed);
            self.early.extend((!turn.is_due()).then_some(id));
        }
        if let Some(transaction) = &job.call.context.transaction {
            self.recent_transactions.note(entry.handler.number, transaction.id());
        }
        self.pacing.posted(call, id);
        entry.handler.post(job, self.now, self.policy.brief_stretches(entry.pool));
    }

    /// Requeues the calls that a handler has not begun, beyond its first `keep`. True if any.
    pub(super) fn recall(&mut self, id: HandlerId, keep: usize) -> bool {
        let before = self.waiting.len();
        while let Some(job) = self.handlers.get_mut(&id).and_then(|it| it.handler.recall(keep)) {
            self.policy.returned(id);
            self.pacing.returned(job.key);
            self.waiting.insert(job.key, job);
        }
        self.waiting.len() > before
    }
}
