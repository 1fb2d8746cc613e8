//! Observes what handlers do, and reports it to the policy.

use std::sync::Arc;
use std::task::Context;

use faas_sandbox::{Exit, LaunchError, memory_message, procfs};
use faas_types::activation::{Outcome, Status};

use super::Scheduler;
use crate::engine::handlers::LastCall;
use crate::engine::sampler::Reading;
use crate::engine::{spawning, stages};
use crate::handler::{Failure, Finished, Handler};
use crate::job::Job;
use crate::policy::{HandlerId, PoolId, Sample};

/// A call whose handler dies before beginning it is given to another, up to this many times.
const MAX_DEAD_HANDLERS: u8 = 3;

impl Scheduler {
    pub(in crate::engine) fn spawned(&mut self, to: PoolId, started: Result<Handler, LaunchError>) {
        let shard = &mut self.shard;
        let mut handler = match started {
            Ok(handler) => handler,
            Err(error) => return spawning::fail(shard, &mut self.pacing, to, &error),
        };
        let pool = shard.pools.get_mut(to);
        for job in pool.warming.drain(..) {
            let logs = handler.take_import().map(|import| import.logs).unwrap_or_default();
            job.answer(Outcome { logs, ..Outcome::new(Status::Success, faas_types::json::EMPTY) });
        }
        if pool.is_home {
            pool.retention.note_loaded(&pool.deployed, &shard.node, handler.pid(), shard.now);
        }
        shard.pools.apply_core_cap(to, &mut handler, &shard.cores);
        let inbox = Arc::clone(shard.inbox());
        let id = shard.handlers.add(handler, to, &inbox, shard.now);
        let on_change = move || inbox.run(move |engine| engine.scheduler.sample(id));
        shard.handlers.entry(id).handler.start_filter(on_change);
        shard.policy.spawned(to, id);
        self.answer_bell(id);
        self.observe(id);
    }

    pub(in crate::engine) fn answer_bell(&mut self, id: HandlerId) {
        let Some(entry) = self.shard.handlers.by_id.get(&id) else { return };
        entry.handler.poll_bell(&mut Context::from_waker(&entry.on_bell));
        self.collect(id);
    }

    pub(in crate::engine) fn observe(&mut self, id: HandlerId) {
        let Some(entry) = self.shard.handlers.by_id.get_mut(&id) else { return };
        let exit = entry.handler.poll_process(&mut Context::from_waker(&entry.on_process));
        self.collect(id);
        self.collect_detached(id);
        if let Some(exit) = exit {
            self.handle_exit(id, exit);
        }
    }

    /// Answers a handler's finished calls, and tells the policy what state it is in.
    pub(in crate::engine) fn collect(&mut self, id: HandlerId) {
        let (handlers, now) = (&mut self.shard.handlers, self.shard.now);
        let Some(entry) = handlers.by_id.get_mut(&id).filter(|it| it.parked.is_none()) else {
            return;
        };
        let policy = &mut self.shard.policy;
        let finished_on = entry.handler.take_finished_core();
        finished_on.into_iter().for_each(|core| policy.seen_on(id, core));
        let (mut has_finished, mut moves_to) = (false, None);
        while let Some(finished) = entry.handler.take_finished(now, self.shard.epoch_ms) {
            has_finished = true;
            let (job, mut outcome, sample) = match finished {
                Finished::Call(job, outcome, sample) => (job, outcome, sample),
                Finished::Detached(call, sample) => {
                    self.pacing.end(call);
                    policy.detached(id, sample);
                    handlers.with_detached.insert(id);
                    continue;
                }
            };
            entry.last_call = finished_on.map(|core| LastCall { took: outcome.duration, core });
            let turn = job.call.context.turn.clone();
            let is_early = turn.as_ref().is_some_and(|turn| !turn.is_due());
            let is_spent = entry.handler.is_spent(outcome.status);
            if !(is_early || is_spent) {
                policy.finished(id, sample);
            }
            self.finished_running += job.counted(sample.running, now);
            if let Some(pool) = self.shard.pools.by_id.get_mut(&entry.pool) {
                self.pacing.conclude(pool, &job, &mut outcome, now);
                pool.retention.note_outcome(&outcome);
                (pool.calls, pool.running) = (pool.calls + 1, pool.running + sample.running);
            }
            let is_stage = turn.as_ref().is_some_and(|turn| turn.transaction.get().is_none());
            if is_stage && !is_early && entry.handler.has_changed_files() {
                moves_to = stages::as_ordinary(&job.call);
            }
            turn.iter().for_each(|turn| turn.finish());
            answer(&entry.handler, *job, outcome);
            turn.iter().for_each(|turn| turn.buffer.notify_change());
            if is_early {
                return self.park(id, sample);
            } else if is_spent {
                return self.replace(id);
            }
        }
        if self.follow_state(id, has_finished) {
            self.shard.policy.replace(id);
        } else if let Some(call) = moves_to {
            stages::move_to_pool_of(&mut self.shard, id, &call);
        }
    }

    /// Tells the policy whether the handler has blocked or woken. True if it is contaminated.
    fn follow_state(&mut self, id: HandlerId, has_finished: bool) -> bool {
        let shard = &mut self.shard;
        let (entry, policy, now) = (shard.handlers.entry(id), &mut shard.policy, shard.now);
        let has_asked = entry.handler.take_request(now);
        let (is_idle, is_blocked) = (entry.handler.front().is_none(), entry.handler.is_blocked());
        if has_finished || entry.is_blocked != is_blocked {
            entry.changed_at = now;
        }
        let paced = entry.handler.front().and_then(|job| self.pacing.of(job.key));
        match (std::mem::replace(&mut entry.is_blocked, is_blocked), is_blocked) {
            (_, false) if has_asked => match paced {
                Some((pacer, job)) => {
                    pacer.woke(job, true);
                    policy.blocked(id);
                }
                None => policy.asked(id, entry.handler.blocks()),
            },
            (false, true) => {
                paced.into_iter().for_each(|(pacer, job)| pacer.blocked(job));
                policy.blocked(id);
            }
            (true, false) => {
                paced.into_iter().for_each(|(pacer, job)| pacer.woke(job, false));
                policy.woke(id, entry.handler.blocks());
            }
            _ => {}
        }
        let core = entry.handler.take_core();
        let is_contaminated = has_finished && entry.handler.is_contaminated(now);
        if is_idle || is_blocked {
            // A handler can block or finish just as it is held. Left stopped, it would never wake.
            entry.handler.release(now);
        }
        if is_idle && has_finished {
            shard.handlers.set_idle(id);
        }
        core.into_iter().for_each(|core| self.pacing.seen_on(shard, id, core));
        is_contaminated
    }

    /// Answers the detached calls that the handler has sent results for.
    fn collect_detached(&mut self, id: HandlerId) {
        let shard = &mut self.shard;
        let Some(entry) = shard.handlers.by_id.get_mut(&id) else { return };
        let Some(detached) = &mut entry.handler.detached else { return };
        let ended = detached.take_ended(shard.now, shard.epoch_ms);
        if std::mem::take(&mut detached.has_declined) {
            shard.policy.end_concurrency(entry.pool);
        }
        self.answer_detached(id, ended);
    }

    /// Fails the detached calls that are past their time limit or cancelled. They cannot be
    /// stopped alone, so their handler takes no more calls, and ends after its others.
    pub(in crate::engine) fn expire_detached(&mut self, id: HandlerId) {
        let shard = &mut self.shard;
        let Some(entry) = shard.handlers.by_id.get_mut(&id) else { return };
        let Some(detached) = &mut entry.handler.detached else { return };
        let expired = detached.take_expired(shard.now, shard.epoch_ms);
        if !expired.is_empty() {
            shard.policy.replace(id);
            self.answer_detached(id, expired);
        }
    }

    fn answer_detached(&mut self, id: HandlerId, ended: Vec<(Box<Job>, Outcome)>) {
        let shard = &mut self.shard;
        let entry = shard.handlers.entry(id);
        for (job, outcome) in ended {
            if let Some(pool) = shard.pools.by_id.get_mut(&entry.pool) {
                pool.retention.note_outcome(&outcome);
                pool.calls += 1;
            }
            shard.policy.detached_call_ended(id);
            answer(&entry.handler, *job, outcome);
        }
        if entry.handler.detached.as_ref().is_some_and(|it| it.is_empty()) {
            shard.handlers.with_detached.remove(&id);
        }
    }

    fn park(&mut self, id: HandlerId, sample: Sample) {
        let entry = self.shard.handlers.entry(id);
        (entry.parked, entry.is_blocked) = (Some(sample), false);
        entry.handler.release(self.shard.now);
        self.shard.policy.blocked(id);
        self.shard.handlers.set_idle(id);
    }

    /// Has the sampler look at a handler.
    pub(in crate::engine) fn sample(&mut self, id: HandlerId) {
        if let Some(entry) = self.shard.handlers.by_id.get_mut(&id) {
            self.sampler.ask(id, entry, self.shard.now, self.pacing.pacer.is_some());
        }
    }

    pub(in crate::engine) fn apply(&mut self, reading: &Reading) {
        let id = reading.handler;
        self.collect(id);
        let Some(entry) = self.shard.handlers.by_id.get_mut(&id) else { return };
        (entry.is_sampled, entry.tree_due) = (false, reading.tree_due.unwrap_or(entry.tree_due));
        if entry.changed_at <= reading.at {
            entry.handler.set_asleep(reading.vitals.is_asleep, self.shard.now);
            // Handlers are not pinned, so the frequency has to follow the call.
            if let Some(core) = reading.core.filter(|_| entry.handler.is_unexplained()) {
                self.pacing.seen_on(&mut self.shard, id, core);
            }
            self.collect(id);
        }
        self.enforce_memory_limit(id, reading.vitals.memory_bytes);
    }

    pub(crate) fn enforce_memory_limit(&mut self, id: HandlerId, used_bytes: usize) {
        let limit = self.shard.handlers.get(id).map(|handler| handler.limits.memory_bytes());
        if let Some(limit) = limit.filter(|&limit| used_bytes > limit) {
            self.stop_call(id, &Failure::of_action(memory_message(limit)));
        }
    }

    /// Kills a handler because of its call in progress, after taking back the calls queued behind
    /// it. A handler that has meanwhile moved on to the next call is spared.
    pub(in crate::engine) fn stop_call(&mut self, id: HandlerId, failure: &Failure) {
        let front = |it: &Self| Some(it.shard.handlers.get(id)?.front()?.key);
        let culprit = front(self);
        self.recall(id, 1);
        self.collect(id);
        if front(self).is_none_or(|call| Some(call) == culprit) {
            self.kill(id, failure);
        }
    }

    fn handle_exit(&mut self, id: HandlerId, exit: Exit) {
        let Some(handler) = self.shard.handlers.get(id) else { return };
        let may_retry = handler.front().is_some_and(|job| job.dead_handlers < MAX_DEAD_HANDLERS);
        let (front, memory_kill) = (handler.front().map(|job| job.key), handler.memory_kill(exit));
        self.recall(id, usize::from(!may_retry));
        if let Some(job) = front.and_then(|key| self.shard.waiting.get_mut(&key)) {
            job.dead_handlers += 1;
        }
        let message = memory_kill.unwrap_or_else(|| {
            format!("The action did not produce a valid response and exited unexpectedly: {exit}.")
        });
        self.kill(id, &Failure::of_action(message));
    }

    /// Kills a handler, and starts another in its place.
    pub(super) fn replace(&mut self, id: HandlerId) {
        let pool = self.shard.handlers.entry(id).pool;
        self.kill(id, &Failure::cancelled());
        self.shard.policy.warm(pool);
    }

    /// Ends a handler, and fails whatever calls it still has.
    fn kill(&mut self, id: HandlerId, failure: &Failure) {
        let Some(handler) = self.shard.handlers.remove(id) else { return };
        for (job, outcome) in handler.abort(failure, self.shard.now, self.shard.epoch_ms) {
            self.pacing.end(job.key);
            job.answer(outcome);
        }
        self.shard.policy.gone(id);
    }
}

fn answer(handler: &Handler, job: Job, outcome: Outcome) {
    if let Some(trial) = &job.call.context.trial {
        trial.note_memory(&job.call.action, procfs::peak_bytes(handler.pid()));
    }
    job.answer(outcome);
}
