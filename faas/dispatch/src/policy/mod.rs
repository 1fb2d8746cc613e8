//! Decides which of a shard's calls run where, and how many handlers each pool has. It does no I/O.
//!
//! The caller sets the time, reports events, and then collects [`Decision`]s. A pool runs its
//! oldest ready calls on the cores it owns and borrows any core that would otherwise idle. A call
//! that this puts too far behind runs out of turn; see `fairness`.
//!
//! Events change the `roster`. A plan, in `placing`, then looks at the pools that have changed, and
//! at the best of the `backlog`. So a call's cost does not grow with cores, pools or waiting calls.

mod backlog;
mod cores;
mod fairness;
mod limit;
mod placing;
mod pool;
mod profile;
mod roster;
mod shares;
mod sizing;
#[cfg(test)]
mod tests;
mod warmth;
#[cfg(test)]
mod warmth_tests;
#[cfg(test)]
mod world;

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use manx_policy::tiles::states::StatesTable;
use manx_types::{CoreId, CoreSet};
use rustc_hash::FxHashMap;

use self::backlog::Backlog;
pub use self::fairness::MAX_DELAY;
pub use self::limit::HandlerLimit;
use self::placing::Plan;
use self::pool::Pool;
pub use self::pool::PoolRules;
pub use self::profile::{BRIEF_STRETCH, Sample, Stretches};
use self::roster::Roster;
use self::sizing::Sizer;
use self::warmth::{Placement, Warmth};

#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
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
    /// The number of the shard that this policy is for.
    pub shard: usize,
    pub max_handlers_per_pool: usize,
    /// How long a spare handler stays after a burst.
    pub handler_idle: Duration,
    /// The node's cores that are kept unowned for spikes. `None` keeps an eighth of them.
    pub reserve_cores: Option<usize>,
    /// The most calls that one handler can hold.
    pub handler_depth: usize,
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
enum State {
    /// It is about to join a pool, or to leave it.
    #[default]
    Unlisted,
    Idle,
    Running(CoreId),
    /// Its call waits, or it has as many detached calls as it may.
    Blocked,
    /// Ready, but not among its pool's oldest.
    Held(Ticket),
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

impl std::ops::AddAssign for PoolCounts {
    fn add_assign(&mut self, other: Self) {
        self.waiting += other.waiting;
        self.running += other.running;
        self.blocked += other.blocked;
        self.held += other.held;
        self.idle += other.idle;
        self.starting += other.starting;
        self.owned_cores += other.owned_cores;
    }
}

#[derive(Debug)]
pub struct Policy {
    roster: Roster,
    backlog: Backlog,
    sizer: Sizer,
    shares_set_at: Duration,
    /// What the other shards have been told that this one waits for.
    claim: Option<Ticket>,
}

/// Cores and pools.
impl Policy {
    /// It starts with none of the `granted` cores for its own.
    pub fn new(settings: Settings, limit: Arc<HandlerLimit>, granted: CoreSet) -> Self {
        let mut roster = Roster::default();
        roster.cores.set(granted, CoreSet::default());
        let (backlog, sizer) = (Backlog::default(), Sizer { settings, limit });
        Self { roster, backlog, sizer, shares_set_at: Duration::ZERO, claim: None }
    }

    pub fn set_time(&mut self, now: Duration) {
        self.roster.now = now;
    }

    /// `own` is the shard's part of the cores that the node has been `granted`.
    pub fn set_cores(&mut self, granted: CoreSet, own: CoreSet) {
        let loss = self.roster.cores.set(granted, own);
        loss.owners.into_iter().for_each(|pool| self.roster.change(pool).share.owned -= 1);
        loss.displaced.into_iter().for_each(|handler| self.roster.run(handler));
    }

    /// Sets each pool's cores from what it did since the last call of this.
    pub fn set_shares(&mut self) {
        let now = self.roster.now;
        let window = now.saturating_sub(std::mem::replace(&mut self.shares_set_at, now));
        shares::set(&mut self.roster, window, self.sizer.settings.reserve_cores);
    }

    /// Turns on placement by warmth. `leaders` has the first core of each core's L2.
    pub fn follow_warmth(&mut self, leaders: Vec<CoreId>, all_ways: u32) {
        self.roster.warmth = Some(Warmth::new(leaders, all_ways));
    }

    /// Tiles are by [`PoolId::function`]. With `first_function`, tables come from [`Self::set_table`].
    pub fn set_tiles(&mut self, l2_ways: &[(u32, u32)], first_function: Option<u64>) {
        self.roster.warmth.iter_mut().for_each(|warmth| warmth.set_source(first_function));
        let l2_ways = FxHashMap::from_iter(l2_ways.iter().copied());
        for (id, pool) in &mut self.roster.pools {
            pool.footprint.l2_ways = l2_ways.get(&id.function()).copied();
        }
    }

    pub fn set_table(&mut self, core: CoreId, table: StatesTable) {
        if let Some(warmth) = &mut self.roster.warmth {
            warmth.set_table(core, table);
        }
    }

    /// Call this before anything else for a pool. Without it, the pool has the default rules.
    pub fn open(&mut self, pool: PoolId, rules: PoolRules) {
        self.roster.change(pool).rules = rules;
    }

    /// The pool's handlers have turned out to take one call at a time.
    pub fn end_concurrency(&mut self, pool: PoolId) {
        let pool = self.roster.change(pool);
        // A handler that detaches calls would start those queued behind its own too.
        let detaches = pool.members.detached > 0 || pool.rules.concurrency == Some(1);
        pool.rules.concurrency = detaches.then_some(1);
        for id in pool.members.idle.clone() {
            if self.roster.handlers[&id].detached > 0 {
                self.rest(id);
            }
        }
    }

    /// Has a pool hold this many handlers, idle or not, where there is room.
    pub fn keep(&mut self, id: PoolId, handlers: usize, until: Duration) {
        self.roster.change(id).growth.kept = (handlers, until);
        self.sizer.top_up(&mut self.roster, id);
    }

    /// Gives a pool with no handler its first, if there is room. True if one is starting.
    pub fn warm(&mut self, id: PoolId) -> bool {
        self.sizer.warm(&mut self.roster, id)
    }

    /// Retires spare handlers that have been idle for their time, or all of them if `at_once`.
    /// True if any went.
    pub fn shrink(&mut self, at_once: bool) -> bool {
        self.sizer.shrink(&mut self.roster, at_once)
    }

    /// Forgets a pool and retires its handlers, unless it has work. True if it is gone.
    pub fn unload(&mut self, id: PoolId) -> bool {
        let roster = &mut self.roster;
        let Some(pool) = roster.pools.get(&id) else { return true };
        if pool.size() > pool.members.idle.len() || pool.waiting.len() + pool.members.detached > 0 {
            return false;
        }
        pool.members.idle.clone().into_iter().for_each(|idle| self.sizer.retire(roster, idle));
        while roster.cores.transfer(Some(id), None) {}
        let mut pool = roster.pools.remove(&id).expect("it was just found");
        pool.growth.stalled_since = None;
        roster.totals.pools_with_spares -= usize::from(pool.standing.has_spare);
        self.backlog.update(id, &mut pool);
        roster.changed.retain(|&other| other != id);
        true
    }

    /// Moves the decisions that follow from the events so far into `out`, which must be empty.
    pub fn plan(&mut self, out: &mut Vec<Decision>) {
        Plan { roster: &mut self.roster, backlog: &mut self.backlog, sizer: &self.sizer }.make();
        std::mem::swap(out, &mut self.roster.decisions);
        let starved = self.backlog.starved.iter();
        let may_spawn = |id| self.roster.now >= self.roster.pools[&id].growth.no_spawn_until;
        let claim = starved.take(1).find_map(|(ticket, id)| may_spawn(id).then_some(ticket));
        if std::mem::replace(&mut self.claim, claim) != claim {
            self.sizer.limit.set_claim(self.sizer.settings.shard, claim);
        }
    }
}

/// Events.
impl Policy {
    pub fn submit(&mut self, pool: PoolId, ticket: Ticket) {
        let pool = self.roster.change(pool);
        pool.standing.is_stuck = false;
        pool.enqueue(ticket);
    }

    /// Takes a call out of its pool's queue, if it is there.
    pub fn withdraw(&mut self, pool: PoolId, ticket: Ticket) {
        let found = self.roster.pools.get(&pool).map(|it| it.waiting.binary_search(&ticket));
        if let Some(Ok(index)) = found {
            self.roster.change(pool).waiting.remove(index);
        }
    }

    /// Takes the calls that `leaves` selects out of a pool's queue.
    pub fn withdraw_where(&mut self, pool: PoolId, mut leaves: impl FnMut(Ticket) -> bool) {
        if self.counts(pool).waiting > 0 {
            self.roster.change(pool).waiting.retain(|&ticket| !leaves(ticket));
        }
    }

    pub fn spawned(&mut self, pool: PoolId, id: HandlerId) {
        self.sizer.spawned(&mut self.roster, pool, id);
    }

    pub fn spawn_failed(&mut self, pool: PoolId) {
        self.sizer.spawn_failed(&mut self.roster, pool);
    }

    /// The handler's call in progress ended.
    pub fn finished(&mut self, id: HandlerId, sample: Sample) {
        let now = self.roster.now;
        let Some(pool) = self.roster.handlers.get(&id).map(|handler| handler.pool) else { return };
        self.roster.change(pool);
        let handler = self.roster.handlers.get_mut(&id).expect("it was just found");
        let pool = self.roster.pools.get_mut(&pool).expect("it has just changed");
        handler.calls.pop_front();
        (handler.blocks, handler.since) = (0, now);
        // A pool's first call imports modules, so it is not typical.
        let found = std::mem::take(&mut handler.placement).warmth.filter(|_| pool.profile.has_run);
        if let Some(warmth) = found {
            let stretch = sample.running / sample.stretches.blocks.saturating_add(1);
            pool.footprint.run_times.observe(warmth, stretch);
        }
        pool.profile.learn(sample);
        let Some(&next) = handler.calls.front() else { return self.rest(id) };
        pool.delays.leave(id, handler.delay, handler.state, now);
        handler.delay = pool.delays.enter(id, Duration::ZERO, handler.state, now);
        match handler.state {
            State::Held(_) => self.roster.set_state(id, State::Held(next)),
            _ => self.roster.relist(id),
        }
    }

    /// The call in progress goes on in the handler's event loop, and the handler can take another.
    pub fn detached(&mut self, id: HandlerId, sample: Sample) {
        let Some(handler) = self.roster.handlers.get_mut(&id) else { return };
        handler.detached += 1;
        let pool = handler.pool;
        self.roster.change(pool).members.detached += 1;
        self.finished(id, sample);
    }

    pub fn detached_call_ended(&mut self, id: HandlerId) {
        let Some(handler) = self.roster.handlers.get_mut(&id) else { return };
        handler.detached -= 1;
        let (pool, has_no_other) = (handler.pool, handler.calls.is_empty());
        self.roster.change(pool).members.detached -= 1;
        if has_no_other {
            self.rest(id);
        }
    }

    pub fn blocked(&mut self, id: HandlerId) {
        if self.has_call(id) {
            self.roster.set_state(id, State::Blocked);
            self.roster.recall_followers(id);
        }
    }

    /// The handler has woken and waits for a `Run`.
    pub fn asked(&mut self, id: HandlerId, blocks: u32) {
        if self.has_call(id) {
            self.roster.handler_mut(id).blocks = blocks;
            self.roster.set_held(id);
        }
    }

    /// A blocked handler is running again without having asked. If that makes too many, the next
    /// plan holds the youngest.
    pub fn woke(&mut self, id: HandlerId, blocks: u32) {
        if self.has_call(id) && self.roster.handlers[&id].state == State::Blocked {
            self.roster.handler_mut(id).blocks = blocks;
            self.roster.occupy(id);
        }
    }

    /// The kernel, which picks the core of a handler that wakes, has put it on this one.
    pub fn seen_on(&mut self, id: HandlerId, core: CoreId) {
        let Roster { handlers, pools, cores, warmth, .. } = &mut self.roster;
        let Some(handler) = handlers.get_mut(&id) else { return };
        let pool = pools.get_mut(&handler.pool).expect("a pool outlives its handlers");
        if !pool.profile.computes() || !cores.contains(core) {
            return;
        }
        // A handler that woke only to ask for a core has not yet touched its cached state.
        let touched = warmth.as_mut().filter(|_| !matches!(handler.state, State::Held(_)));
        let found = touched.and_then(|it| it.note_run(core, handler.pool, &mut pool.footprint));
        if matches!(handler.state, State::Running(assumed) if assumed != core) {
            handler.placement = Placement { warmth: found, ..Placement::default() };
            self.roster.set_state(id, State::Running(core));
        }
    }

    /// The handler gave back its last call without beginning it.
    pub fn returned(&mut self, id: HandlerId) {
        let Some(handler) = self.roster.handlers.get_mut(&id) else { return };
        let Some(ticket) = handler.calls.pop_back() else { return };
        let pool = handler.pool;
        match handler.calls.is_empty() {
            true => self.roster.set_state(id, State::Idle),
            false => self.roster.relist(id),
        }
        self.submit(pool, ticket);
    }

    /// The handler is dead, and whatever it still held has been answered. No later
    /// decision names it.
    pub fn gone(&mut self, id: HandlerId) {
        self.sizer.remove(&mut self.roster, id);
    }

    /// Gives the handler no more calls, and starts another if its pool would be left with none.
    pub fn replace(&mut self, id: HandlerId) {
        let Some(handler) = self.roster.handlers.get_mut(&id) else { return };
        handler.is_spent = true;
        match handler.calls.is_empty() {
            true => self.rest(id),
            false => self.roster.recall_followers(id),
        }
    }

    /// Moves a handler to another pool, whose next call it will get. False unless it is idle.
    pub fn transfer(&mut self, id: HandlerId, to: PoolId) -> bool {
        let roster = &mut self.roster;
        if roster.handlers.get(&id).is_none_or(|handler| handler.state != State::Idle) {
            return false;
        }
        roster.set_state(id, State::Unlisted);
        let from = std::mem::replace(&mut roster.handler_mut(id).pool, to);
        roster.pool_mut(from).rules.handlers_on_node.fetch_sub(1, Relaxed);
        roster.change(to).rules.handlers_on_node.fetch_add(1, Relaxed);
        roster.set_state(id, State::Idle);
        true
    }

    fn has_call(&self, id: HandlerId) -> bool {
        self.roster.handlers.get(&id).is_some_and(|handler| !handler.calls.is_empty())
    }

    /// For a handler whose ring is empty. It is idle, unless detached calls keep new ones from it.
    fn rest(&mut self, id: HandlerId) {
        let handler = &self.roster.handlers[&id];
        let most = || self.roster.pools[&handler.pool].rules.concurrency.unwrap_or(1);
        let is_full = handler.detached > 0 && (handler.is_spent || handler.detached >= most());
        self.roster.set_state(id, if is_full { State::Blocked } else { State::Idle });
        self.sizer.retire_if_spent(&mut self.roster, id);
    }
}

/// Questions.
impl Policy {
    pub fn counts(&self, pool: PoolId) -> PoolCounts {
        self.roster.pools.get(&pool).map(Pool::counts).unwrap_or_default()
    }

    /// The most calls that the pool has had in progress at once, since this was last called.
    pub fn take_peak(&mut self, id: PoolId) -> usize {
        let take = |pool: &mut Pool| {
            let admitted = pool.admitted();
            std::mem::replace(&mut pool.growth.peak, admitted)
        };
        self.roster.pools.get_mut(&id).map_or(0, take)
    }

    /// The idle handler that the pool's next call will go to.
    pub fn next_handler(&self, pool: PoolId) -> Option<HandlerId> {
        self.roster.pools.get(&pool)?.members.idle.last().copied()
    }

    /// The stretches of the pool's calls that are expected to be brief, as bits. A handler that
    /// wakes into one of those need not ask, or even report.
    pub fn brief_stretches(&self, pool: PoolId) -> u32 {
        self.roster.pools[&pool].profile.brief_stretches()
    }

    /// The handler's last `Run` is to a core that the kernel would not have chosen.
    pub fn needs_steering(&self, id: HandlerId) -> bool {
        self.roster.handlers.get(&id).is_some_and(|handler| handler.placement.needs_steering)
    }

    /// Whether the handler is to wait for the call that has its core, and not preempt it.
    pub fn is_queued(&self, id: HandlerId) -> bool {
        self.roster.handlers.get(&id).is_some_and(|handler| handler.is_queued(self.roster.now))
    }

    /// True while the plan expects something to happen soon, and must be remade if it does not.
    pub fn needs_ticks(&self) -> bool {
        let (totals, backlog) = (&self.roster.totals, &self.backlog);
        totals.long < totals.running
            || totals.with_followers + backlog.stalled + backlog.unvisited > 0
            || self.has_queued()
    }

    /// True while a block or a wake can change the plan, and so should be reported at once.
    pub fn is_contended(&self) -> bool {
        let totals = &self.roster.totals;
        self.backlog.pools + totals.with_followers > 0
            || totals.running > self.roster.cores.len()
            || self.has_queued()
    }

    /// How many calls are running that are not brief.
    pub fn long_calls(&self) -> usize {
        self.roster.totals.long
    }

    /// The handlers of those calls, each with its core.
    pub fn occupants(&self) -> impl Iterator<Item = (HandlerId, CoreId)> {
        let handlers = self.roster.handlers.iter();
        handlers.filter_map(|(&id, it)| Some((id, it.listing.long?.1))).take(self.long_calls())
    }

    pub fn running_calls(&self) -> usize {
        self.roster.totals.running
    }

    /// The next of its cores from `start` on, going round.
    pub fn core_from(&self, start: CoreId) -> Option<CoreId> {
        self.roster.cores.first_from(start).or_else(|| self.roster.cores.first_from(CoreId(0)))
    }

    /// How many cores its pools could use, after the events so far.
    pub fn wanted_cores(&mut self) -> usize {
        self.backlog.update_changed(&mut self.roster);
        self.backlog.wanted_cores
    }

    pub fn empty_cores(&self) -> CoreSet {
        self.roster.cores.empty_cores()
    }

    /// A call whose pool has no handler, and cannot get one unless another shard gives one up.
    pub fn claim(&self) -> Option<Ticket> {
        self.claim
    }

    fn has_queued(&self) -> bool {
        self.roster.totals.queued > 0 && self.roster.cores.empty() > 0
    }
}
