//! Carries out the policy's decisions.

use std::sync::atomic::Ordering::Relaxed;

use super::Scheduler;
use crate::engine::spawning::{self, AFTERWARDS};
use crate::policy::{CallId, Decision, HandlerId};

const OVERSUBSCRIBED_PER_CORE: usize = 4;
/// A decision of the pacer can change the policy's, and the reverse. This bounds that loop.
const MAX_PACING_ROUNDS: usize = 4;

impl Scheduler {
    /// Plans and acts until acting changes nothing that the policy knows.
    pub(in crate::engine) fn settle(&mut self) {
        while let Some(id) = self.pacing.next_look(self.shard.now) {
            self.sample(id);
        }
        let mut decisions = std::mem::take(&mut self.decisions);
        for round in 1.. {
            self.pacing.pace(&mut self.shard);
            self.shard.policy.plan(&mut decisions);
            let has_recalled = self.act(&decisions);
            decisions.clear();
            let moves_pacer = round < MAX_PACING_ROUNDS && self.pacing.follow_plan(&mut self.shard);
            if !(self.update_watch() | has_recalled | moves_pacer) {
                break;
            }
        }
        self.decisions = decisions;
        self.pacing.set_frequencies(&self.shard);
    }

    /// Chooses every capped pool's cores again, after the node's cores have changed.
    pub(in crate::engine) fn follow_grant(&mut self) {
        let shard = &mut self.shard;
        self.pacing.stop(shard);
        shard.pools.by_id.values_mut().for_each(|pool| pool.allowed_cores.clear());
        for entry in shard.handlers.by_id.values_mut() {
            shard.pools.apply_core_cap(entry.pool, &mut entry.handler, &shard.cores);
            entry.handler.steering.unpin(&shard.cores);
        }
    }

    fn should_watch(&self) -> bool {
        let shard = &self.shard;
        shard.handlers.busy.len() > shard.own_cores
            || shard.policy.is_contended()
            || self.pacing.has_calls()
            || self.pacing.pacer.is_some() && shard.policy.long_calls() > 0
    }

    /// Turns handlers' reports of blocking on or off. True if some have just been turned on.
    fn update_watch(&mut self) -> bool {
        self.is_watching = self.should_watch();
        if !self.is_watching || self.shard.handlers.unwatched.is_empty() {
            return false;
        }
        for id in Vec::from_iter(self.shard.handlers.unwatched.drain()) {
            self.shard.handlers.get(id).inspect(|handler| handler.set_watched(true));
            self.collect(id);
        }
        true
    }

    /// True if calls came back.
    ///
    /// The kernel would often wake a handler beside a running one, and take milliseconds to move it
    /// to the idle core. So a handler is steered: pinned for just the moment of its wake, which
    /// leaves every core to its threads and subprocesses.
    fn act(&mut self, decisions: &[Decision]) -> bool {
        let (now, is_pinning) = (self.shard.now, self.shard.node.config.dispatch.pin_handlers);
        self.is_watching = self.should_watch();
        // Other shards' calls are not seen here, so any of them may contend.
        let is_contended = self.is_watching || self.shard.own_cores < self.shard.cores.len();
        // With many brief calls, each wake would preempt the server, so handlers become
        // SCHED_BATCH. The gap between the two thresholds keeps them from changing class at every
        // call.
        let (busy, cores) = (self.shard.handlers.busy.len(), self.shard.own_cores.max(1));
        let is_crowded = busy > cores && self.shard.policy.long_calls() == 0;
        let is_oversubscribed = is_crowded && busy > OVERSUBSCRIBED_PER_CORE * cores;
        for (index, &decision) in decisions.iter().enumerate() {
            let shard = &mut self.shard;
            match decision {
                Decision::Post { handler, call } => self.post(handler, call),
                Decision::Run { handler, core, must_steer } => {
                    let first_call = match decisions.get(index + 1) {
                        Some(&Decision::Post { handler: to, call }) if to == handler => Some(call),
                        _ => None,
                    };
                    let core = self.pacing.core_for(shard, handler, first_call, core);
                    if must_steer {
                        self.short_slices.raise(now);
                        self.pacing.steered(handler, now);
                    }
                    let entry = shard.handlers.entry(handler);
                    if is_pinning {
                        entry.handler.steering.pin(core);
                    } else if must_steer && (is_contended || shard.policy.needs_steering(handler)) {
                        entry.handler.steering.steer(core);
                    }
                    let stays_batch = is_oversubscribed || (entry.is_sched_batch && is_crowded);
                    entry.set_sched_batch(match must_steer {
                        true => shard.policy.is_queued(handler),
                        false => stays_batch,
                    });
                    entry.changed_at = now;
                    entry.handler.release(now);
                }
                Decision::Hold { handler } => shard.handlers.entry(handler).handler.hold(now),
                Decision::Recall { .. } => {}
                Decision::Spawn { pool } => {
                    self.serials.1 = self.serials.1.wrapping_add(1);
                    spawning::spawn(shard, pool, self.serials.1);
                }
                Decision::Retire { handler } => self.retire(handler),
            }
        }
        // Wakes wait until every call is in its ring. Recalls wait until the rings hold all that
        // the policy thinks they do.
        let mut has_recalled = false;
        for &decision in decisions {
            match decision {
                Decision::Post { handler, .. } if self.last_posted != Some(handler) => {
                    self.last_posted = Some(handler);
                    self.shard.handlers.entry(handler).handler.wake();
                }
                Decision::Recall { handler } => has_recalled |= self.recall(handler, 1),
                _ => {}
            }
        }
        for &decision in decisions.iter().filter(|_| !is_pinning) {
            if let Decision::Run { handler, must_steer: true, .. } = decision {
                let steering = &mut self.shard.handlers.entry(handler).handler.steering;
                if steering.is_pinned() {
                    steering.unpin(&self.shard.cores);
                }
            }
        }
        has_recalled
    }

    fn retire(&mut self, id: HandlerId) {
        if let Some(handler) = self.shard.handlers.remove(id).filter(|it| it.is_single_use) {
            tokio::spawn(async move {
                tokio::time::sleep(AFTERWARDS).await;
                drop(handler);
            });
        }
    }

    fn post(&mut self, id: HandlerId, call: CallId) {
        let handlers = &mut self.shard.handlers;
        let job = self.shard.waiting.remove(&call).expect("the policy posts only waiting calls");
        let entry = handlers.by_id.get_mut(&id).expect("decisions name only live handlers");
        let (now, context) = (self.shard.now, &job.call.context);
        self.last_posted = None;
        if let Some(mark) = &context.start_mark {
            mark.set();
        }
        if entry.handler.front().is_none() {
            entry.handler.set_watched(self.is_watching);
            entry.changed_at = now;
            handlers.busy.insert(id);
            handlers.unwatched.extend((!self.is_watching).then_some(id));
        }
        if let Some(turn) = &context.turn {
            turn.has_started.store(true, Relaxed);
            self.stages.early.extend((!turn.is_due()).then_some(id));
        }
        if let Some(transaction) = &context.transaction {
            self.recent_transactions.note(entry.handler.number, transaction.id());
        }
        self.pacing.posted(call, id);
        let brief_stretches = self.shard.policy.brief_stretches(entry.pool);
        entry.handler.post(job, now, self.shard.epoch_ms, brief_stretches);
    }

    /// Requeues the calls that a handler has not begun, beyond its first `keep`. True if any.
    pub(super) fn recall(&mut self, id: HandlerId, keep: usize) -> bool {
        let shard = &mut self.shard;
        let before = shard.waiting.len();
        while let Some(job) =
            shard.handlers.by_id.get_mut(&id).and_then(|it| it.handler.recall(keep))
        {
            shard.policy.returned(id);
            self.pacing.returned(job.key);
            shard.waiting.insert(job.key, job);
        }
        shard.waiting.len() > before
    }
}
