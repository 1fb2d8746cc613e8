//! Decides which calls run where, and how many handlers each pool has. It does no I/O.
//!
//! The caller sets the time, reports events, and then collects [`Decision`]s. A pool runs its
//! oldest ready calls on the cores it owns and borrows any core that would otherwise idle. A call
//! that this puts too far behind runs out of turn; see [`fairness`].

mod cores;
mod fairness;
mod moving;
mod placing;
mod pool;
mod profile;
mod shares;
mod sizing;
#[cfg(test)]
mod tests;
mod warmth;
#[cfg(test)]
mod world;

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::Duration;

use manx_types::CoreId;
use rustc_hash::FxHashMap;

use self::cores::Cores;
use self::fairness::Delay;
pub use self::fairness::MAX_DELAY;
use self::pool::Pool;
pub use self::profile::{BRIEF_STRETCH, Sample, Stretches};
use self::warmth::{Placement, Warmth};

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct PoolId(pub u64);

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct HandlerId(pub u64);

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct CallId(pub u64);

/// A call's place in line. The least ticket is served first.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Ticket {
    /// How many functions wait for the call. Each holds a handler meanwhile, so deeper goes first.
    pub depth: Reverse<u16>,
    /// Every call may wait equally long, so earliest deadline first is also oldest first.
    pub deadline: Duration,
    pub call: CallId,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Decision {
    /// Hand the call to the handler, behind any that it has.
    Post { handler: HandlerId, call: CallId },
    /// Let the handler run on this core. Without `must_steer`, its calls are so brief that any core
    /// will do.
    Run { handler: HandlerId, core: CoreId, must_steer: bool },
    /// Stop the handler until the next `Run`, or until it is seen to be blocked or idle.
    Hold { handler: HandlerId },
    /// Take back the calls that the handler has not begun, and report each as `returned`.
    Recall { handler: HandlerId },
    /// Start a handler, and report `spawned` or `spawn_failed`.
    Spawn { pool: PoolId },
    /// End an idle handler. The policy has already forgotten it.
    Retire { handler: HandlerId },
}

impl Decision {
    fn handler(self) -> Option<HandlerId> {
        match self {
            Self::Post { handler, .. }
            | Self::Run { handler, .. }
            | Self::Hold { handler }
            | Self::Recall { handler }
            | Self::Retire { handler } => Some(handler),
            Self::Spawn { .. } => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub max_handlers: usize,
    pub max_handlers_per_pool: usize,
    /// How long a spare handler stays after a burst.
    pub handler_idle: Duration,
    /// Cores kept unowned for spikes. `None` keeps an eighth of them.
    pub reserve_cores: Option<usize>,
    /// The most calls that one handler can hold.
    pub handler_depth: usize,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum State {
    Idle,
    Running(CoreId),
    Blocked,
    /// Ready, but not among its pool's oldest.
    Held(Ticket),
}

#[derive(Debug)]
struct Handler {
    pool: PoolId,
    state: State,
    /// The call in progress, then those queued behind it (its followers).
    calls: VecDeque<Ticket>,
    /// When the state or the call in progress last changed.
    since: Duration,
    last_core: Option<CoreId>,
    placement: Placement,
    /// How often the call in progress has blocked.
    blocks: u32,
    delay: Delay,
    /// It is retired as soon as it has no call.
    is_spent: bool,
}

/// A pool as an operator sees it.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct PoolCounts {
    pub waiting: usize,
    pub running: usize,
    pub blocked: usize,
    pub held: usize,
    pub idle: usize,
    pub starting: usize,
    pub owned_cores: usize,
}

impl PoolCounts {
    pub fn handlers(&self) -> usize {
        self.running + self.blocked + self.held + self.idle
    }
}

#[derive(Debug)]
pub struct Policy {
    settings: Settings,
    now: Duration,
    cores: Cores,
    warmth: Option<Warmth>,
    pools: FxHashMap<PoolId, Pool>,
    handlers: FxHashMap<HandlerId, Handler>,
    /// Every running handler, of every pool.
    running: Vec<HandlerId>,
    /// Pools that may have calls waiting or held.
    backlogged: Vec<PoolId>,
    starting: usize,
    shares_set_at: Duration,
    decisions: Vec<Decision>,
}

impl Policy {
    pub fn new(settings: Settings, cores: &[CoreId]) -> Self {
        Self {
            settings,
            now: Duration::ZERO,
            cores: Cores::new(cores),
            warmth: None,
            pools: FxHashMap::default(),
            handlers: FxHashMap::default(),
            running: Vec::new(),
            backlogged: Vec::new(),
            starting: 0,
            shares_set_at: Duration::ZERO,
            decisions: Vec::new(),
        }
    }

    pub fn set_time(&mut self, now: Duration) {
        self.now = now;
    }

    /// Adopts a new grant. Handlers on cores that left it are moved by the next plan.
    pub fn set_cores(&mut self, cores: &[CoreId]) {
        if self.cores.ids().eq(cores.iter().copied()) {
            return;
        }
        self.cores = Cores::new(cores);
        self.pools.values_mut().for_each(|pool| pool.owned = 0);
        for id in self.running.clone() {
            self.run(id);
        }
    }

    /// Each of the pool's handlers will run one call and be retired.
    pub fn make_single_use(&mut self, pool: PoolId) {
        self.pools.entry(pool).or_default().is_single_use = true;
        self.make_exclusive(pool);
    }

    /// None of the pool's calls will be queued behind another, which might be waiting for it.
    pub fn make_exclusive(&mut self, pool: PoolId) {
        self.pools.entry(pool).or_default().is_exclusive = true;
    }

    pub fn submit(&mut self, pool: PoolId, ticket: Ticket) {
        let queue = self.pools.entry(pool).or_default();
        queue.accrue(self.now);
        queue.enqueue(ticket);
        self.want(pool);
    }

    /// Takes the calls that `leaves` selects out of a pool's queue.
    pub fn withdraw(&mut self, pool: PoolId, mut leaves: impl FnMut(CallId) -> bool) {
        if let Some(queue) = self.pools.get_mut(&pool) {
            queue.accrue(self.now);
            queue.waiting.retain(|ticket| !leaves(ticket.call));
        }
    }

    /// The handler's call in progress ended.
    pub fn finished(&mut self, id: HandlerId, sample: Sample) {
        let Some(handler) = self.handlers.get_mut(&id) else { return };
        handler.calls.pop_front();
        handler.blocks = 0;
        handler.since = self.now;
        let (pool, state, next) = (handler.pool, handler.state, handler.calls.front().copied());
        self.learn_warmth(id, sample);
        self.pool_mut(pool).profile.learn(sample);
        if next.is_some() {
            self.forget_delay(id);
        }
        match (next, state) {
            (None, _) => {
                self.set_state(id, State::Idle);
                self.retire_if_spent(id);
            }
            (Some(next), State::Held(_)) => self.set_state(id, State::Held(next)),
            _ => {}
        }
    }

    pub fn blocked(&mut self, id: HandlerId) {
        if self.handlers.get(&id).is_some_and(|handler| handler.state != State::Idle) {
            self.set_state(id, State::Blocked);
            self.recall_followers(id);
        }
    }

    /// The handler has woken and waits for a `Run`.
    pub fn asked(&mut self, id: HandlerId, blocks: u32) {
        if self.handlers.get(&id).is_some_and(|handler| handler.state != State::Idle) {
            self.handler_mut(id).blocks = blocks;
            self.set_state(id, State::Held(self.ticket(id)));
            self.recall_followers(id);
        }
    }

    /// A blocked handler is running again without having asked. If that makes too many, the next
    /// plan holds the youngest.
    pub fn woke(&mut self, id: HandlerId, blocks: u32) {
        if self.handlers.get(&id).is_some_and(|handler| handler.state == State::Blocked) {
            self.handler_mut(id).blocks = blocks;
            self.occupy(id);
        }
    }

    /// The kernel, which picks the core of a handler that wakes, has put it on this one.
    pub fn seen_on(&mut self, id: HandlerId, core: CoreId) {
        let Some(state) = self.handlers.get(&id).map(|handler| handler.state) else { return };
        if !self.must_steer(id) || !self.cores.contains(core) {
            return;
        }
        let has_moved = matches!(state, State::Running(assumed) if assumed != core);
        // A handler that woke only to ask for a core has not yet touched its cached state.
        if !matches!(state, State::Held(_)) {
            self.note_run(id, core, has_moved);
        }
        if has_moved {
            self.set_state(id, State::Running(core));
        }
    }

    /// The handler gave back its last call without beginning it.
    pub fn returned(&mut self, id: HandlerId) {
        let Some(handler) = self.handlers.get_mut(&id) else { return };
        let Some(ticket) = handler.calls.pop_back() else { return };
        let pool = handler.pool;
        if handler.calls.is_empty() {
            self.set_state(id, State::Idle);
        }
        self.submit(pool, ticket);
    }

    /// The handler is dead, and whatever it still held has been answered. No later
    /// decision names it.
    pub fn gone(&mut self, id: HandlerId) {
        if let Some(pool) = self.handlers.get(&id).map(|handler| handler.pool) {
            self.set_state(id, State::Idle);
            let pool = self.pool_mut(pool);
            pool.idle.retain(|&other| other != id);
            pool.overdraft = pool.overdraft.saturating_sub(1);
            self.handlers.remove(&id);
        }
        self.decisions.retain(|decision| decision.handler() != Some(id));
    }

    /// Moves the decisions that follow from the events so far into `out`, which must be empty.
    pub fn plan(&mut self, out: &mut Vec<Decision>) {
        self.place();
        std::mem::swap(out, &mut self.decisions);
    }

    /// The stretches of the pool's calls that are expected to be brief, as bits. A handler that
    /// wakes into one of those need not ask, or even report.
    pub fn brief_stretches(&self, pool: PoolId) -> u32 {
        self.pools[&pool].profile.brief_stretches()
    }

    /// True while the plan expects something to happen soon, and must be remade if it does not.
    pub fn needs_ticks(&self) -> bool {
        self.long_running(&self.running).count() < self.running.len()
            || self.has_followers()
            || self.has_queued()
            || self.backlogged.iter().any(|id| self.pools[id].stalled_since.is_some())
    }

    /// True while a block or a wake can change the plan, and so should be reported at once.
    pub fn is_contended(&self) -> bool {
        !self.backlogged.is_empty()
            || self.running.len() > self.cores.len()
            || self.has_followers()
            || self.has_queued()
    }

    /// True while a call is running that is not brief.
    pub fn has_long_work(&self) -> bool {
        self.long_running(&self.running).next().is_some()
    }

    /// The handlers of the running calls that are not brief, each with its core.
    pub fn occupants(&self) -> impl Iterator<Item = (HandlerId, CoreId)> {
        self.long_running(&self.running).filter_map(|id| Some((id, self.handlers[&id].last_core?)))
    }

    fn has_followers(&self) -> bool {
        self.running.iter().any(|id| self.handlers[id].calls.len() > 1)
    }

    pub fn counts(&self, pool: PoolId) -> PoolCounts {
        self.pools.get(&pool).map(Pool::counts).unwrap_or_default()
    }

    fn pool_mut(&mut self, pool: PoolId) -> &mut Pool {
        self.pools.get_mut(&pool).expect("a pool outlives its handlers and calls")
    }

    fn handler_mut(&mut self, id: HandlerId) -> &mut Handler {
        self.handlers.get_mut(&id).expect("lists hold only live handlers")
    }

    fn ticket(&self, id: HandlerId) -> Ticket {
        self.handlers[&id].calls[0]
    }

    fn want(&mut self, pool: PoolId) {
        if !std::mem::replace(&mut self.pool_mut(pool).is_backlogged, true) {
            self.backlogged.push(pool);
        }
    }

    fn must_steer(&self, id: HandlerId) -> bool {
        self.pools[&self.handlers[&id].pool].profile.computes()
    }
}
