//! Observes what handlers do, and reports it to the policy.

use std::sync::Arc;
use std::task::{self, Wake, Waker};
use std::time::Duration;

use faas_sandbox::{Exit, Template, procfs};
use faas_types::activation::{Outcome, Status};
use tokio::sync::mpsc;

use super::awaiting::LastCall;
use super::{Engine, Message, stateful};
use crate::handler::Handler;
use crate::policy::{HandlerId, PoolId, Sample};

/// A call whose handler dies before beginning it is given to another, up to this many times.
const MAX_DEAD_HANDLERS: u8 = 3;

/// Turns a descriptor's readiness into a message, so that no handler needs a task of its own.
struct MessageWaker {
    message: fn(HandlerId) -> Message,
    handler: HandlerId,
    outbox: mpsc::UnboundedSender<Message>,
}

impl Wake for MessageWaker {
    fn wake(self: Arc<Self>) {
        let _ = self.outbox.send((self.message)(self.handler));
    }
}

pub(super) struct HandlerEntry {
    pub(super) handler: Handler,
    pub(super) pool: PoolId,
    on_bell: Waker,
    on_process: Waker,
    /// Whether the policy was last told that the handler is blocked.
    pub(super) is_blocked: bool,
    /// The process is in SCHED_BATCH, so its wakes preempt nothing.
    pub(super) is_sched_batch: bool,
    /// When it was last seen to start a call, block or wake.
    pub(super) changed_at: Duration,
    /// Set from the end of a speculative stage until its turn.
    pub(super) parked: Option<Sample>,
    pub(super) last_call: Option<LastCall>,
    /// Keeps alive the template of the pool that the handler came from, which it would die with.
    pub(super) foreign_template: Option<Arc<Template>>,
}

impl Engine {
    pub(super) fn add_handler(&mut self, pool: PoolId, mut handler: Handler) {
        self.last_id += 1;
        let id = HandlerId(self.last_id);
        let waker = |message| {
            Arc::new(MessageWaker { message, handler: id, outbox: self.outbox.clone() }).into()
        };
        let (on_bell, on_process) = (waker(Message::Rang), waker(Message::ProcessEvent));
        let outbox = self.outbox.clone();
        handler.start_filter(move || drop(outbox.send(Message::Filtered(id))));
        let entry = HandlerEntry {
            handler,
            pool,
            on_bell,
            on_process,
            is_blocked: false,
            is_sched_batch: false,
            changed_at: self.now,
            parked: None,
            last_call: None,
            foreign_template: None,
        };
        self.handlers.insert(id, entry);
        self.policy.spawned(pool, id);
        self.answer_bell(id);
        self.observe(id);
    }

    pub(super) fn answer_bell(&mut self, id: HandlerId) {
        let Some(entry) = self.handlers.get(&id) else { return };
        entry.handler.poll_bell(&mut task::Context::from_waker(&entry.on_bell));
        self.collect(id);
    }

    pub(super) fn observe(&mut self, id: HandlerId) {
        let Some(entry) = self.handlers.get_mut(&id) else { return };
        let exit = entry.handler.poll_process(&mut task::Context::from_waker(&entry.on_process));
        self.collect(id);
        if let Some(exit) = exit {
            self.handle_exit(id, exit);
        }
    }

    /// Answers a handler's finished calls, and tells the policy what state it is in.
    pub(super) fn collect(&mut self, id: HandlerId) {
        let Some(entry) = self.handlers.get_mut(&id).filter(|it| it.parked.is_none()) else {
            return;
        };
        let finished_on = entry.handler.take_finished_core();
        if let Some(core) = finished_on {
            self.policy.seen_on(id, core);
        }
        let mut has_finished = false;
        let mut moves_to = None;
        while let Some((job, mut outcome, sample)) = entry.handler.take_finished(self.now) {
            entry.last_call = finished_on.map(|core| LastCall { took: outcome.duration, core });
            let turn = job.call.context.turn.clone();
            let is_early = turn.as_ref().is_some_and(|turn| !turn.is_due());
            let is_spent = entry.handler.is_spent(outcome.status);
            if !(is_early || is_spent) {
                self.policy.finished(id, sample);
            }
            self.load.running += job.counted(sample.running, self.now);
            if let Some(pool) = self.pools.by_id.get_mut(&entry.pool) {
                self.pacing.conclude(pool, &job, &mut outcome, self.now);
                pool.retention.note_outcome(&outcome);
                (pool.calls, pool.running) = (pool.calls + 1, pool.running + sample.running);
            }
            if let Some(trial) = &job.call.context.trial {
                trial.note_memory(&job.call.action, procfs::peak_bytes(entry.handler.pid()));
            }
            let is_stage = turn.as_ref().is_some_and(|turn| turn.transaction.get().is_none());
            if is_stage && !is_early && entry.handler.has_changed_files() {
                moves_to = stateful::as_ordinary(&job.call);
            }
            turn.iter().for_each(|turn| turn.finish());
            job.answer(outcome);
            turn.iter().for_each(|turn| turn.buffer.notify_change());
            if is_early {
                return self.park(id, sample);
            } else if is_spent {
                return self.replace(id);
            }
            has_finished = true;
        }
        let has_asked = entry.handler.take_request(self.now);
        let (is_idle, is_blocked) = (entry.handler.front().is_none(), entry.handler.is_blocked());
        if has_finished || entry.is_blocked != is_blocked {
            entry.changed_at = self.now;
        }
        let paced = entry.handler.front().and_then(|job| self.pacing.of(job.key));
        match (std::mem::replace(&mut entry.is_blocked, is_blocked), is_blocked) {
            (_, false) if has_asked => match paced {
                Some((pacer, job)) => {
                    pacer.woke(job, true);
                    self.policy.blocked(id);
                }
                None => self.policy.asked(id, entry.handler.blocks()),
            },
            (false, true) => {
                paced.into_iter().for_each(|(pacer, job)| pacer.blocked(job));
                self.policy.blocked(id);
            }
            (true, false) => {
                paced.into_iter().for_each(|(pacer, job)| pacer.woke(job, false));
                self.policy.woke(id, entry.handler.blocks());
            }
            _ => {}
        }
        let core = entry.handler.take_core();
        let is_contaminated = has_finished && entry.handler.is_contaminated(self.now);
        if is_idle || is_blocked {
            // A handler can block or finish just as it is held. Left stopped, it would never wake.
            entry.handler.release(self.now);
        }
        if is_idle && has_finished {
            self.busy.remove(&id);
        }
        if let Some(core) = core {
            self.seen_on(id, core);
        }
        if is_contaminated {
            self.policy.replace(id);
        } else if let Some(call) = moves_to {
            self.move_to_pool_of(id, &call);
        }
    }

    fn handle_exit(&mut self, id: HandlerId, exit: Exit) {
        let handler = &mut self.handlers.get_mut(&id).expect("it was just observed").handler;
        let may_retry = handler.front().is_some_and(|job| job.dead_handlers < MAX_DEAD_HANDLERS);
        let (front, memory_kill) = (handler.front().map(|job| job.key), handler.memory_kill(exit));
        self.recall(id, usize::from(!may_retry));
        if let Some(job) = front.and_then(|key| self.waiting.get_mut(&key)) {
            job.dead_handlers += 1;
        }
        let message = memory_kill.unwrap_or_else(|| {
            format!("The action did not produce a valid response and exited unexpectedly: {exit}.")
        });
        self.kill(id, Status::DeveloperError, &message, false);
    }

    /// Ends a handler, and fails whatever calls it still has.
    pub(super) fn kill(&mut self, id: HandlerId, status: Status, message: &str, timed_out: bool) {
        let Some(mut entry) = self.handlers.remove(&id) else { return };
        while let Some((job, outcome)) = entry.handler.abort(status, message, self.now) {
            self.pacing.end(job.key);
            job.answer(Outcome { timed_out, ..outcome });
        }
        self.busy.remove(&id);
        self.policy.gone(id);
    }
}
