//! Grows pools with a burst and shrinks them after it.

use std::collections::VecDeque;
use std::time::Duration;

use super::fairness::Delay;
use super::pool::Pool;
use super::warmth::Placement;
use super::{Decision, Handler, HandlerId, Policy, PoolId, State};

/// The longest that the admission bound may leave a core without work.
const MAX_STALL: Duration = Duration::from_millis(1);
const SPAWN_BACKOFF: Duration = Duration::from_secs(1);
/// Handlers that a single-use pool keeps ready. The second covers the time that a fork takes.
const FORKED_AHEAD: usize = 2;

impl Policy {
    pub fn spawned(&mut self, pool: PoolId, id: HandlerId) {
        self.end_spawn(pool);
        // Calls that do not overlap stay with the handler that has their globals and files.
        self.pool_mut(pool).idle.insert(0, id);
        let handler = Handler {
            pool,
            state: State::Idle,
            calls: VecDeque::new(),
            since: self.now,
            last_core: None,
            placement: Placement::default(),
            blocks: 0,
            delay: Delay::default(),
            is_spent: self.pools[&pool].is_single_use,
        };
        self.handlers.insert(id, handler);
        if self.pools[&pool].overdraft > 0 && !self.is_next_the_deepest(pool) {
            self.retire(id);
        }
        self.top_up(pool);
    }

    /// The idle handler that the pool's next call will go to.
    pub fn next_handler(&self, pool: PoolId) -> Option<HandlerId> {
        self.pools.get(&pool)?.idle.last().copied()
    }

    /// Moves a handler to another pool, whose next call it will get. False unless it is idle.
    pub fn transfer(&mut self, id: HandlerId, to: PoolId) -> bool {
        let Some(handler) = self.handlers.get_mut(&id).filter(|it| it.state == State::Idle) else {
            return false;
        };
        let from = std::mem::replace(&mut handler.pool, to);
        self.pool_mut(from).idle.retain(|&other| other != id);
        self.pools.entry(to).or_default().idle.push(id);
        true
    }

    /// Limits the cores that a pool's calls run on, and its handlers.
    pub fn cap(&mut self, id: PoolId, cores: Option<usize>, handlers: Option<usize>) {
        let pool = self.pools.entry(id).or_default();
        (pool.max_cores, pool.max_handlers) = (cores, handlers);
    }

    /// Has a pool hold this many handlers, idle or not, where there is room.
    pub fn keep(&mut self, id: PoolId, handlers: usize, until: Duration) {
        self.pools.entry(id).or_default().kept = (handlers, until);
        self.top_up(id);
    }

    /// The most calls that the pool has had in progress at once, since this was last called.
    pub fn take_peak(&mut self, id: PoolId) -> usize {
        let take = |pool: &mut Pool| {
            let admitted = pool.admitted();
            std::mem::replace(&mut pool.peak, admitted)
        };
        self.pools.get_mut(&id).map_or(0, take)
    }

    /// Grows a pool towards its kept size, one handler at a time and only after an import has
    /// worked.
    fn top_up(&mut self, id: PoolId) {
        let pool = &self.pools[&id];
        let is_short = (1..pool.kept_at(self.now)).contains(&pool.size()) && pool.starting == 0;
        if is_short && self.may_spawn_spare(id) {
            self.spawn(id);
        }
    }

    /// Gives a pool with no handler its first, if there is room. True if one is starting.
    pub fn warm(&mut self, id: PoolId) -> bool {
        if self.pools.entry(id).or_default().size() == 0 && self.make_room(id) {
            self.spawn(id);
        }
        self.pools[&id].starting > 0
    }

    pub fn spawn_failed(&mut self, pool: PoolId) {
        self.end_spawn(pool);
        let (now, pool) = (self.now, self.pool_mut(pool));
        pool.no_spawn_until = now + SPAWN_BACKOFF;
        pool.overdraft = pool.overdraft.saturating_sub(1);
    }

    /// Forgets a pool and retires its handlers, unless it has work. True if it is gone.
    pub fn unload(&mut self, id: PoolId) -> bool {
        let Some(pool) = self.pools.get(&id) else { return true };
        if pool.size() > pool.idle.len() || !pool.waiting.is_empty() {
            return false;
        }
        for handler in pool.idle.clone() {
            self.retire(handler);
        }
        while self.cores.transfer(Some(id), None) {}
        self.backlogged.retain(|&other| other != id);
        self.pools.remove(&id);
        true
    }

    /// Retires spare handlers that have been idle for their time, or all of them if `at_once`.
    /// Each pool keeps its most recently used one, and so its warm globals. True if any went.
    pub fn shrink(&mut self, at_once: bool) -> bool {
        let allowance = if at_once { Duration::ZERO } else { self.settings.handler_idle };
        let kept = |pool: &Pool| {
            let ordered = pool.kept_at(self.now).saturating_sub(pool.admitted());
            let usual = if pool.is_single_use { FORKED_AHEAD } else { 1 };
            if at_once { 1 } else { usual.max(ordered) }
        };
        let spares = self.pools.values().flat_map(|pool| pool.idle.iter().rev().skip(kept(pool)));
        let is_stale = |id: &HandlerId| self.handlers[id].since + allowance <= self.now;
        let stale: Vec<_> = spares.copied().filter(is_stale).collect();
        stale.iter().for_each(|&handler| self.retire(handler));
        !stale.is_empty()
    }

    /// The admission bound assumes that blocked calls wake at an even pace. When they do not, it
    /// leaves cores idle, so each such stall doubles it.
    fn widen_if_stalled(&mut self, id: PoolId) {
        let (now, is_bound) = (self.now, self.admission_room(id) == 0);
        let pool = self.pool_mut(id);
        if !is_bound {
            pool.stalled_since = None;
        } else if now >= *pool.stalled_since.get_or_insert(now) + MAX_STALL {
            (pool.stalled_since, pool.bound_doublings) =
                (Some(now), pool.bound_doublings.saturating_add(1));
        }
    }

    /// Asks for handlers for a pool that has a free place, a waiting call and no idle handler.
    pub(super) fn grow(&mut self, id: PoolId) {
        self.widen_if_stalled(id);
        let (places, room) = (self.free_places(id), self.admission_room(id));
        let pool = &self.pools[&id];
        if self.now < pool.no_spawn_until {
            return;
        }
        // Each call that blocks predicts another, so a pool of waiters doubles. Until the first
        // handler is up, the import may yet fail, and one is enough to find out.
        let useful = if pool.admitted() == 0 { 1 } else { places.max(pool.blocked) };
        // A nested call is part of work that has been admitted already.
        let room = room.max(pool.nested());
        let wanted = useful.min(room).min(pool.waiting.len()).saturating_sub(pool.starting);
        for _ in 0..wanted {
            if !(self.is_below_its_limit(id) && self.make_room(id)) {
                return self.overdraw(id);
            }
            self.spawn(id);
        }
    }

    /// Callers may hold every handler that the limits allow while they wait for their calls. So a
    /// call that is deeper than any that its pool has in progress gets a handler regardless. The
    /// deepest call on the node can then always finish, at the cost of one handler for each level.
    fn overdraw(&mut self, id: PoolId) {
        if self.pools[&id].starting == 0 && self.is_next_the_deepest(id) {
            self.pool_mut(id).overdraft += 1;
            self.spawn(id);
        }
    }

    fn is_next_the_deepest(&self, id: PoolId) -> bool {
        let next = self.pools[&id].waiting.front().filter(|next| next.depth.0 > 0);
        next.is_some_and(|next| {
            let own = self.handlers.values().filter(|handler| handler.pool == id);
            own.filter_map(|handler| handler.calls.front()).all(|call| call.depth.0 < next.depth.0)
        })
    }

    /// Gives the handler no more calls, and starts another if its pool would be left with none.
    pub fn replace(&mut self, id: HandlerId) {
        let Some(handler) = self.handlers.get_mut(&id) else { return };
        handler.is_spent = true;
        match handler.state {
            State::Idle => self.retire_if_spent(id),
            _ => self.recall_followers(id),
        }
    }

    /// Retires a handler that has just become idle, if it is spent or was given beyond the limits.
    pub(super) fn retire_if_spent(&mut self, handler: HandlerId) {
        let Handler { pool: id, is_spent, .. } = self.handlers[&handler];
        if is_spent || self.pools[&id].overdraft > 0 && !self.is_next_the_deepest(id) {
            self.retire(handler);
            self.fork_ahead(id);
        }
    }

    /// Starts the handlers that the pool's next call should find ready.
    pub(super) fn fork_ahead(&mut self, id: PoolId) {
        loop {
            let pool = &self.pools[&id];
            let is_short = match pool.is_single_use {
                true => pool.idle.len() + pool.starting < FORKED_AHEAD,
                false => pool.size() == 0,
            };
            if !(is_short && self.may_spawn_spare(id)) {
                return;
            }
            self.spawn(id);
        }
    }

    /// Whether a handler that no call is waiting for may start. No other gives way to such a one.
    fn may_spawn_spare(&self, id: PoolId) -> bool {
        self.now >= self.pools[&id].no_spawn_until && self.is_below_its_limit(id) && !self.is_full()
    }

    fn is_below_its_limit(&self, id: PoolId) -> bool {
        let pool = &self.pools[&id];
        pool.size()
            < self.settings.max_handlers_per_pool.min(pool.max_handlers.unwrap_or(usize::MAX))
    }

    fn spawn(&mut self, id: PoolId) {
        self.starting += 1;
        self.pool_mut(id).starting += 1;
        self.decisions.push(Decision::Spawn { pool: id });
    }

    /// At the node's limit, pools with no handler ask for one before others can reuse theirs.
    pub(super) fn grow_empty_pools(&mut self) {
        if self.is_full() {
            let mut newcomers = self.backlogged.clone();
            newcomers.retain(|id| self.pools[id].size() == 0);
            newcomers.sort_by_key(|&id| self.next_ticket(id));
            newcomers.into_iter().for_each(|id| self.grow(id));
        }
    }

    fn is_full(&self) -> bool {
        self.handlers.len() + self.starting >= self.settings.max_handlers
    }

    /// At the node's limit, the handler that has been idle longest gives way. A pool that has work
    /// gives one up only to a pool with none, and its last one only to an older call. One that
    /// has a nested call waiting gives up none.
    fn make_room(&mut self, newcomer: PoolId) -> bool {
        // If handlers were given beyond the limit, more than one has to go.
        while self.is_full() {
            let Some(handler) = self.handler_to_give_way(newcomer) else { return false };
            self.retire(handler);
        }
        true
    }

    fn handler_to_give_way(&self, newcomer: PoolId) -> Option<HandlerId> {
        let has_none = self.pools[&newcomer].size() == 0;
        let others = self.pools.iter().filter(|&(&id, pool)| {
            let yields = || pool.size() > 1 || self.next_ticket(newcomer) < self.next_ticket(id);
            id != newcomer
                && !pool.idle.is_empty()
                && pool.nested() == 0
                && (pool.waiting.is_empty() || (has_none && yields()))
        });
        let idle = others.filter_map(|(_, pool)| pool.idle.first().copied());
        idle.min_by_key(|id| (self.handlers[id].since, *id))
    }

    fn retire(&mut self, handler: HandlerId) {
        self.gone(handler);
        self.decisions.push(Decision::Retire { handler });
    }

    fn end_spawn(&mut self, pool: PoolId) {
        self.starting -= 1;
        self.pool_mut(pool).starting -= 1;
    }
}
