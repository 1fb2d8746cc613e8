//! The task that owns every handler. In each turn it takes in events, plans, and acts on the plan.

mod acting;
mod awaiting;
mod core_caps;
mod forecasting;
mod housekeeping;
mod monitor;
mod observing;
mod pacing;
pub(super) mod pools;
mod short_slices;
mod speculating;
mod stateful;
mod tiling;
pub(super) mod warming;

use std::cmp::Reverse;
use std::num::NonZeroU16;
use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Weak};
use std::time::Duration;

use faas_config::Config;
use faas_sandbox::LaunchError;
use faas_speculation::Turn;
use faas_types::action::Isolation;
use faas_types::activation::{Outcome, Status};
use faas_types::allotment::Caps;
use faas_types::clock;
use faas_types::deployed::Deployed;
use faas_types::namespace::Namespace;
use faas_types::source::Instance;
use manx_host::topology;
use manx_types::CoreId;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{mpsc, oneshot};
use tokio::task;
use tokio::time::Instant;

use self::awaiting::Streak;
use self::housekeeping::{Housekeeping, MemoryReading};
use self::monitor::Monitor;
use self::observing::HandlerEntry;
use self::pacing::Pacing;
use self::pools::{Pools, Snapshot};
use self::short_slices::ShortSlices;
use self::speculating::Load;
use self::tiling::TileModule;
use self::warming::{Demand, PoolOrder, Timings};
use super::call::{Call, Lineage};
use super::callers::{HandlerNumber, RecentTransactions};
use super::handler::Handler;
use super::job::{CANCELLED, Job};
use super::policy::{self, CallId, Decision, HandlerId, Policy, PoolId, Ticket};
use super::ring;
use super::services::Services;
use crate::power::Profiles;

/// How often the engine plans again while the passing of time can change the plan.
const REPLAN_INTERVAL: Duration = Duration::from_millis(1);
const MESSAGES_PER_TURN: usize = 256;

#[derive(Debug)]
pub(super) enum Message {
    Call(Box<Job>),
    Warm(Box<Job>),
    WarmLater(Box<Call>, Weak<()>),
    Survey(oneshot::Sender<Vec<Demand>>),
    /// Pool sizes from the pool warmer, and how long they stay in force.
    Orders(Vec<PoolOrder>, Duration),
    Calling(HandlerNumber, Arc<Namespace>, oneshot::Sender<Lineage>),
    CheckFiles(Arc<Deployed>, Option<Arc<Turn>>, oneshot::Sender<()>),
    Rang(HandlerId),
    /// A handler has printed something, or has died.
    ProcessEvent(HandlerId),
    /// Its effect filter has stopped it, or let it go on.
    Filtered(HandlerId),
    Spawned(PoolId, Box<Result<Handler, LaunchError>>),
    Measured(MemoryReading),
    Stopping,
    Cancelled,
    Snapshot(oneshot::Sender<Snapshot>),
}

pub(super) struct Engine {
    config: Config,
    services: Services,
    outbox: mpsc::UnboundedSender<Message>,
    policy: Policy,
    cores: Vec<CoreId>,
    pools: Pools,
    handlers: FxHashMap<HandlerId, HandlerEntry>,
    /// Handlers that have a call.
    busy: FxHashSet<HandlerId>,
    /// Calls that no handler has.
    waiting: FxHashMap<CallId, Box<Job>>,
    /// Handlers whose stage began before its turn, until that is settled.
    early: Vec<HandlerId>,
    load: Load,
    pub(super) shown_load: Arc<AtomicU32>,
    pub(super) timings: Arc<Timings>,
    /// The demand of pools that have been unloaded since the last survey.
    unsurveyed: FxHashMap<Instance, Demand>,
    now: Duration,
    streak: Streak<Option<task::Id>>,
    short_slices: ShortSlices,
    monitor: Monitor,
    module: TileModule,
    pacing: Pacing,
    housekeeping: Housekeeping,
    /// Whether handlers report blocking and waking as they happen. While every call can have a
    /// core, reports would change nothing, so they are turned off to save system calls.
    is_watching: bool,
    is_stopping: bool,
    last_id: u64,
    last_number: HandlerNumber,
    recent_transactions: RecentTransactions,
    decisions: Vec<Decision>,
}

impl Engine {
    pub(super) fn new(
        config: &Config,
        services: Services,
        profiles: Arc<Profiles>,
        outbox: mpsc::UnboundedSender<Message>,
    ) -> Self {
        let settings = policy::Settings {
            max_handlers: config.functions.max_handlers.get(),
            max_handlers_per_pool: config.functions.max_handlers_per_action.get(),
            handler_idle: Duration::from_secs(config.functions.spare_handler_seconds.into()),
            reserve_cores: config.dispatch.reserve_cores,
            handler_depth: ring::SLOTS,
        };
        let mut policy = Policy::new(settings, &services.launcher.cores());
        if config.dispatch.warm_cores {
            let caches = topology::read(Path::new("/")).unwrap_or_default().caches;
            tiling::follow_warmth(&mut policy, &caches);
        }
        Self {
            policy,
            module: TileModule::default(),
            pacing: Pacing::new(profiles),
            housekeeping: Housekeeping::new(config),
            cores: services.launcher.cores(),
            config: config.clone(),
            services,
            outbox,
            pools: Pools::default(),
            handlers: FxHashMap::default(),
            busy: FxHashSet::default(),
            waiting: FxHashMap::default(),
            early: Vec::new(),
            load: Load::default(),
            shown_load: Arc::default(),
            timings: Arc::default(),
            unsurveyed: FxHashMap::default(),
            now: Duration::ZERO,
            streak: Streak::default(),
            short_slices: ShortSlices::default(),
            monitor: Monitor::default(),
            is_watching: false,
            is_stopping: false,
            last_id: 0,
            last_number: HandlerNumber(0),
            recent_transactions: RecentTransactions::default(),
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
            if let Some(id) = self.await_lone_call() {
                messages.push(Message::Rang(id));
                self.turn(&mut messages);
            }
            // Moving a timer costs more than letting it fire, so it is only ever brought forward.
            let due = self.tick_interval().map(|interval| self.now + interval);
            if let Some(due) = due.filter(|&due| next_tick.is_none_or(|armed| due < armed)) {
                timer.as_mut().reset(Instant::now() + (due - self.now));
                next_tick = Some(due);
            }
        }
    }

    fn tick_interval(&self) -> Option<Duration> {
        let usual = if self.is_watching && self.policy.needs_ticks() {
            Some(REPLAN_INTERVAL)
        } else if self.busy.is_empty() {
            self.housekeeping_interval()
        } else {
            Some(monitor::INTERVAL)
        };
        let review = self.pacing.next_review().map(|at| at.saturating_sub(self.now));
        usual.into_iter().chain(review).min()
    }

    fn turn(&mut self, messages: &mut Vec<Message>) {
        self.now = clock::monotonic();
        self.policy.set_time(self.now);
        self.pacing.pacer.iter_mut().for_each(|pacer| pacer.set_time(self.now));
        let mut has_cancelled = false;
        for message in messages.drain(..) {
            match message {
                Message::Call(job) => {
                    self.streak.note(job.caller);
                    self.submit(job);
                }
                Message::Warm(job) => self.warm(*job),
                Message::WarmLater(call, workflow) => self.warm_for(&call, workflow),
                Message::Survey(answer) => drop(answer.send(self.survey())),
                Message::Orders(orders, lease) => self.apply_orders(orders, lease),
                Message::Calling(caller, namespace, answer) => {
                    _ = answer.send(self.lineage(caller, &namespace));
                }
                Message::CheckFiles(action, early, done) => {
                    self.check_files(&action, early.as_ref());
                    _ = done.send(());
                }
                Message::Rang(id) => self.answer_bell(id),
                Message::ProcessEvent(id) => self.observe(id),
                Message::Spawned(pool, started) => match *started {
                    Ok(mut handler) => {
                        self.pools.report_warm(pool, &mut handler);
                        self.note_loaded(pool, handler.pid());
                        self.apply_core_cap(pool, &mut handler);
                        self.add_handler(pool, handler);
                    }
                    Err(error) => self.spawn_failed(pool, &error),
                },
                Message::Measured(reading) => self.apply_memory_reading(&reading),
                Message::Filtered(id) => self.examine(id),
                Message::Stopping => {
                    (self.is_stopping, has_cancelled) = (true, true);
                    self.waiting.values().for_each(|job| job.withdraw());
                }
                Message::Cancelled => has_cancelled = true,
                Message::Snapshot(answer) => drop(answer.send(self.snapshot())),
            }
        }
        if has_cancelled {
            self.expire_waiting();
            self.review_turns();
        }
        if self.now >= self.monitor.last + monitor::INTERVAL {
            self.monitor();
        }
        if self.now >= self.housekeeping.last + housekeeping::INTERVAL {
            self.do_housekeeping();
        }
        self.read_module();
        self.settle();
        self.set_frequencies();
    }

    fn lineage(&self, caller: HandlerNumber, namespace: &Namespace) -> Lineage {
        let mut handlers = self.busy.iter().map(|id| &self.handlers[id].handler);
        let job = handlers.find(|handler| handler.number == caller).and_then(Handler::in_progress);
        let call =
            job.map(|job| &job.call).filter(|it| it.context.namespace.name == namespace.name);
        let late =
            || Lineage { transaction: self.recent_transactions.of(caller), ..Lineage::UNKNOWN };
        call.map_or_else(late, |Call { id, context, .. }| Lineage {
            caller: context.turn.as_ref().filter(|turn| turn.is_due()).map(|_| *id),
            depth: context.depth.saturating_add(1),
            deadline: Some(context.deadline),
            transaction: context.transaction.as_ref().map(|transaction| transaction.id()),
        })
    }

    fn pool_for(&mut self, call: &Call) -> PoolId {
        let pool = self.pools.for_call(call, &self.services, self.now);
        if call.action.isolation == Isolation::Fresh {
            self.policy.make_single_use(pool);
        }
        if call.action.is_filtered {
            self.policy.make_exclusive(pool);
        }
        if call.action.caps != Caps::default() {
            let count = |cap: Option<NonZeroU16>| cap.map(|it| it.get().into());
            self.policy.cap(pool, count(call.action.caps.cores), count(call.action.caps.handlers));
        }
        pool
    }

    fn warm(&mut self, job: Job) {
        let pool = self.pool_for(&job.call);
        if self.policy.warm(pool) {
            self.pools.await_warm(pool, job);
            self.housekeeping.note_activity();
        } else {
            job.answer(Outcome::new(Status::Success, faas_types::json::EMPTY));
        }
    }

    fn submit(&mut self, mut job: Box<Job>) {
        if self.is_stopping {
            job.withdraw();
        }
        if job.call.context.is_cancelled() {
            return job.refuse(Outcome::error(Status::InternalError, CANCELLED), self.now);
        }
        self.last_id += 1;
        job.key = CallId(self.last_id);
        self.housekeeping.note_activity();
        let pool = self.pool_for(&job.call);
        if job.call.context.trial.is_none() {
            self.pool(pool).retention.note_call();
        }
        if self.offer_to_pacer(pool, &mut job) {
            self.waiting.insert(job.key, job);
        } else {
            self.enqueue(pool, job);
        }
    }

    fn enqueue(&mut self, pool: PoolId, job: Box<Job>) {
        let context = &job.call.context;
        let (depth, deadline) = (Reverse(context.depth), context.deadline);
        self.policy.submit(pool, Ticket { depth, deadline, call: job.key });
        self.waiting.insert(job.key, job);
    }
}
