//! The task that owns every handler. It tells the policy what happened and does what it decides.

use std::sync::Arc;
use std::task::{self, Wake, Waker};
use std::time::Duration;

use manx_runtime::cores::CoreId;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::handler::Handler;
use super::housekeeping::{self, Housekeeping, MemoryReading};
use super::patrol::{self, Patrol};
use super::policy::{self, CallId, Decision, HandlerId, Policy, PoolId, Ticket};
use super::pools::Pools;
use super::urgency::Urgency;
use super::{Call, Services, Snapshot, ring};
use crate::clock;
use crate::config::Config;
use crate::entity::activation::{Outcome, Status};
use crate::sandbox::{Exit, LaunchError};

/// How often plans are made while time alone can change them.
const EXPECTANT_TICK: Duration = Duration::from_millis(1);
const MESSAGES_PER_TURN: usize = 256;
/// A call is given to another handler when one dies without beginning it, but not for ever.
const MAX_DEAD_HANDLERS: u8 = 3;

#[derive(Debug)]
pub(super) struct Job {
    pub(super) call: Call,
    pub(super) submitted: Duration,
    /// Assigned when the engine receives the job.
    key: CallId,
    dead_handlers: u8,
    answer: oneshot::Sender<Outcome>,
}

impl Job {
    pub(super) fn new(call: Call, answer: oneshot::Sender<Outcome>) -> Self {
        Self { call, submitted: clock::monotonic(), key: CallId(0), dead_handlers: 0, answer }
    }

    pub(super) fn answer(self, outcome: Outcome) {
        let _ = self.answer.send(outcome);
    }

    /// For a call that never reached a handler.
    pub(super) fn refuse(self, mut outcome: Outcome, now: Duration) {
        outcome.times.queued = now.saturating_sub(self.submitted).saturating_sub(outcome.duration);
        self.answer(outcome);
    }
}

#[derive(Debug)]
pub(super) enum Message {
    Call(Box<Job>),
    Rang(HandlerId),
    /// A handler printed or died.
    Stirred(HandlerId),
    Spawned(PoolId, Box<Result<Handler, LaunchError>>),
    Measured(MemoryReading),
    Snapshot(oneshot::Sender<Snapshot>),
}

/// Turns a descriptor's readiness into a message, which spares each handler a task.
struct Alarm {
    message: fn(HandlerId) -> Message,
    handler: HandlerId,
    outbox: mpsc::UnboundedSender<Message>,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        let _ = self.outbox.send((self.message)(self.handler));
    }
}

pub(super) struct Member {
    pub(super) handler: Handler,
    pub(super) pool: PoolId,
    on_bell: Waker,
    on_process: Waker,
    /// What the policy was last told.
    pub(super) is_blocked: bool,
    /// When it was last seen to start a call, block or wake.
    pub(super) changed_at: Duration,
}

pub(super) struct Engine {
    pub(super) config: Config,
    pub(super) services: Services,
    pub(super) outbox: mpsc::UnboundedSender<Message>,
    pub(super) policy: Policy,
    pub(super) cores: Vec<CoreId>,
    pub(super) pools: Pools,
    pub(super) members: FxHashMap<HandlerId, Member>,
    /// Handlers that have a call.
    pub(super) busy: FxHashSet<HandlerId>,
    /// Calls that no handler has.
    pub(super) waiting: FxHashMap<CallId, Box<Job>>,
    pub(super) now: Duration,
    pub(super) urgency: Urgency,
    pub(super) patrol: Patrol,
    pub(super) housekeeping: Housekeeping,
    /// Whether handlers report blocking and waking as they happen. While every call can have a
    /// core those change nothing, and so they cost a call no system call.
    is_watching: bool,
    last_key: u64,
    decisions: Vec<Decision>,
}

impl Engine {
    pub(super) fn new(
        config: &Config,
        services: Services,
        outbox: mpsc::UnboundedSender<Message>,
    ) -> Self {
        let settings = policy::Settings {
            max_handlers: config.functions.max_handlers.get(),
            max_handlers_per_pool: config.functions.max_handlers_per_action.get(),
            handler_idle: Duration::from_secs(config.functions.spare_handler_seconds.into()),
            reserve_cores: config.dispatch.reserve_cores,
            handler_depth: ring::SLOTS,
        };
        Self {
            policy: Policy::new(settings, &services.launcher.cores()),
            housekeeping: Housekeeping::new(config),
            cores: services.launcher.cores(),
            config: config.clone(),
            services,
            outbox,
            pools: Pools::default(),
            members: FxHashMap::default(),
            busy: FxHashSet::default(),
            waiting: FxHashMap::default(),
            now: Duration::ZERO,
            urgency: Urgency::default(),
            patrol: Patrol::default(),
            is_watching: false,
            last_key: 0,
            decisions: Vec::new(),
        }
    }

    pub(super) async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Message>) {
        let mut messages = Vec::new();
        let mut timer = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
        let mut next_tick = None;
        loop {
            tokio::select! {
                biased;
                () = &mut timer, if next_tick.is_some() => next_tick = None,
                _ = inbox.recv_many(&mut messages, MESSAGES_PER_TURN) => {}
            }
            self.turn(&mut messages);
            // Moving a timer costs more than letting it fire, so it is only ever brought forward.
            let due = self.tick_interval().map(|interval| self.now + interval);
            if let Some(due) = due.filter(|&due| next_tick.is_none_or(|armed| due < armed)) {
                timer.as_mut().reset(Instant::now() + (due - self.now));
                next_tick = Some(due);
            }
        }
    }

    fn tick_interval(&self) -> Option<Duration> {
        if self.is_watching && self.policy.is_expectant() {
            Some(EXPECTANT_TICK)
        } else if self.busy.is_empty() {
            self.housekeeping_interval()
        } else {
            Some(patrol::INTERVAL)
        }
    }

    fn turn(&mut self, messages: &mut Vec<Message>) {
        self.now = clock::monotonic();
        self.policy.set_time(self.now);
        for message in messages.drain(..) {
            match message {
                Message::Call(job) => self.submit(job),
                Message::Rang(id) => self.answer_bell(id),
                Message::Stirred(id) => self.observe(id),
                Message::Spawned(pool, started) => match *started {
                    Ok(handler) => self.enlist(pool, handler),
                    Err(error) => self.spawn_failed(pool, &error),
                },
                Message::Measured(reading) => self.apply_memory_reading(&reading),
                Message::Snapshot(answer) => drop(answer.send(self.snapshot())),
            }
        }
        if self.now >= self.patrol.last + patrol::INTERVAL {
            self.patrol();
        }
        if self.now >= self.housekeeping.last + housekeeping::INTERVAL {
            self.keep_house();
        }
        self.settle();
    }

    /// Plans and acts until acting gives the policy no news.
    fn settle(&mut self) {
        let mut decisions = std::mem::take(&mut self.decisions);
        loop {
            self.policy.plan(&mut decisions);
            let mut has_news = self.act(&decisions);
            decisions.clear();
            let should_watch = self.should_watch();
            if !std::mem::replace(&mut self.is_watching, should_watch) && should_watch {
                for id in self.busy.iter().copied().collect::<Vec<_>>() {
                    self.members[&id].handler.set_watched(true);
                    self.collect(id);
                }
                has_news = true;
            }
            if !has_news {
                self.decisions = decisions;
                return;
            }
        }
    }

    fn should_watch(&self) -> bool {
        self.busy.len() > self.cores.len() || self.policy.is_contended()
    }

    /// True if calls came back, so that the policy must plan again.
    fn act(&mut self, decisions: &[Decision]) -> bool {
        let now = self.now;
        let mut has_news = false;
        // The kernel would often wake a handler beside a running one, and take milliseconds to
        // move it to the idle core. Steering confines it for just the moment of the wake, so its
        // threads and subprocesses still have every core.
        let is_pinning = self.config.dispatch.pin_handlers;
        let is_steering = !is_pinning && self.should_watch();
        for &decision in decisions {
            match decision {
                Decision::Post { handler, call } => self.post(handler, call),
                Decision::Run { handler, core, is_firm } => {
                    let Some(member) = self.members.get_mut(&handler) else { continue };
                    if is_firm {
                        self.urgency.raise(now);
                    }
                    if is_pinning || (is_firm && is_steering) {
                        member.handler.pin(core);
                    }
                    member.changed_at = now;
                    member.handler.set_held(false, now);
                }
                Decision::Hold { handler } => {
                    self.members
                        .get_mut(&handler)
                        .into_iter()
                        .for_each(|member| member.handler.set_held(true, now));
                }
                Decision::Recall { .. } => {}
                Decision::Spawn { pool } => self.spawn(pool),
                Decision::Retire { handler } => drop(self.members.remove(&handler)),
            }
        }
        // Wakes wait until every call is in its ring. Recalls wait until the rings hold all that
        // the policy thinks they do.
        for &decision in decisions {
            match decision {
                Decision::Post { handler, .. } => self.members[&handler].handler.wake(),
                Decision::Recall { handler } => has_news |= self.recall(handler, 1),
                _ => {}
            }
        }
        for &decision in decisions.iter().filter(|_| is_steering) {
            if let Decision::Run { handler, is_firm: true, .. } = decision {
                let member = self.members.get_mut(&handler);
                member.into_iter().for_each(|member| member.handler.unpin(&self.cores));
            }
        }
        has_news
    }

    fn submit(&mut self, mut job: Box<Job>) {
        self.last_key += 1;
        job.key = CallId(self.last_key);
        let pool = self.pools.for_call(&job.call, &self.services, self.now);
        self.policy.submit(pool, Ticket { deadline: job.call.context.deadline, call: job.key });
        self.waiting.insert(job.key, job);
        self.housekeeping.note_activity();
    }

    fn post(&mut self, id: HandlerId, call: CallId) {
        let job = self.waiting.remove(&call).expect("the policy posts only waiting calls");
        let member = self.members.get_mut(&id).expect("the policy posts only to live handlers");
        if let Some(mark) = &job.call.context.start_mark {
            mark.set();
        }
        if member.handler.front().is_none() {
            member.handler.set_watched(self.is_watching);
            member.changed_at = self.now;
            self.busy.insert(id);
        }
        member.handler.post(job, self.now, self.policy.brief_stretches(member.pool));
    }

    /// Requeues the calls that a handler has not begun, beyond its first `keep`. True if any.
    pub(super) fn recall(&mut self, id: HandlerId, keep: usize) -> bool {
        let before = self.waiting.len();
        while let Some(job) =
            self.members.get_mut(&id).and_then(|member| member.handler.recall(keep))
        {
            self.policy.returned(id);
            self.waiting.insert(job.key, job);
        }
        self.waiting.len() > before
    }

    fn enlist(&mut self, pool: PoolId, handler: Handler) {
        self.last_key += 1;
        let id = HandlerId(self.last_key);
        let alarm =
            |message| Arc::new(Alarm { message, handler: id, outbox: self.outbox.clone() }).into();
        let (on_bell, on_process) = (alarm(Message::Rang), alarm(Message::Stirred));
        self.members.insert(
            id,
            Member { handler, pool, on_bell, on_process, is_blocked: false, changed_at: self.now },
        );
        self.policy.spawned(pool, id);
        self.answer_bell(id);
        self.observe(id);
    }

    fn answer_bell(&mut self, id: HandlerId) {
        let Some(member) = self.members.get(&id) else { return };
        member.handler.poll_bell(&mut task::Context::from_waker(&member.on_bell));
        self.collect(id);
    }

    fn observe(&mut self, id: HandlerId) {
        let Some(member) = self.members.get_mut(&id) else { return };
        let exit = member.handler.poll_process(&mut task::Context::from_waker(&member.on_process));
        self.collect(id);
        if let Some(exit) = exit {
            self.bury(id, exit);
        }
    }

    /// Answers a handler's finished calls, and tells the policy what state it is in.
    pub(super) fn collect(&mut self, id: HandlerId) {
        let Some(member) = self.members.get_mut(&id) else { return };
        let mut has_finished = false;
        while let Some((job, outcome, sample)) = member.handler.take_finished(self.now) {
            self.policy.finished(id, sample);
            job.answer(outcome);
            has_finished = true;
        }
        let (is_idle, is_blocked) = (member.handler.front().is_none(), member.handler.is_blocked());
        if has_finished || member.is_blocked != is_blocked {
            member.changed_at = self.now;
        }
        match (std::mem::replace(&mut member.is_blocked, is_blocked), is_blocked) {
            (false, true) => self.policy.blocked(id),
            (true, false) => self.policy.woke(id, member.handler.blocks()),
            _ => {}
        }
        if let Some(core) = member.handler.take_core() {
            self.policy.seen_on(id, core);
        }
        if is_idle || is_blocked {
            // A hold can cross the handler's own report. Left stopped, it would never wake.
            member.handler.set_held(false, self.now);
        }
        if is_idle && has_finished {
            self.busy.remove(&id);
        }
    }

    fn bury(&mut self, id: HandlerId, exit: Exit) {
        let handler = &mut self.members.get_mut(&id).expect("it was just observed").handler;
        let may_retry = handler.front().is_some_and(|job| job.dead_handlers < MAX_DEAD_HANDLERS);
        let front = handler.front().map(|job| job.key);
        self.recall(id, usize::from(!may_retry));
        if let Some(job) = front.and_then(|key| self.waiting.get_mut(&key)) {
            job.dead_handlers += 1;
        }
        let message =
            format!("The action did not produce a valid response and exited unexpectedly: {exit}.");
        self.kill(id, Status::DeveloperError, &message, false);
    }

    /// Ends a handler, and fails whatever calls it still has.
    pub(super) fn kill(&mut self, id: HandlerId, status: Status, message: &str, timed_out: bool) {
        let Some(mut member) = self.members.remove(&id) else { return };
        while let Some((job, outcome)) = member.handler.abort(status, message, self.now) {
            job.answer(Outcome { timed_out, ..outcome });
        }
        self.busy.remove(&id);
        self.policy.gone(id);
    }
}
