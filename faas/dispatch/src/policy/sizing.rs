//! Grows pools with a burst and shrinks them after it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::limit::HandlerLimit;
use super::pool::Pool;
use super::roster::{Handler, Roster};
use super::{Decision, HandlerId, PoolId, Settings, State, Ticket};

/// The longest that the admission bound may leave a core without work.
const MAX_STALL: Duration = Duration::from_millis(1);
const SPAWN_BACKOFF: Duration = Duration::from_secs(1);
/// Handlers that a single-use pool keeps ready. The second covers the time that a fork takes.
const FORKED_AHEAD: usize = 2;
/// A pool whose handlers have room for its calls grows only if they are this far behind.
const MAX_CONCURRENT_LAG: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) struct Sizer {
    pub(super) settings: Settings,
    pub(super) limit: Arc<HandlerLimit>,
}

impl Sizer {
    pub(super) fn spawned(&self, roster: &mut Roster, pool: PoolId, id: HandlerId) {
        let changed = roster.change(pool);
        changed.growth.starting -= 1;
        let (is_spent, is_overdrawn) = (changed.rules.is_single_use, changed.growth.overdraft > 0);
        roster.handlers.insert(id, Handler { pool, is_spent, ..Handler::default() });
        roster.set_state(id, State::Idle);
        // Calls that do not overlap stay with the handler that has their globals and files.
        roster.pool_mut(pool).members.idle.rotate_right(1);
        if is_overdrawn && !is_next_the_deepest(roster, pool) {
            self.retire(roster, id);
        }
        self.top_up(roster, pool);
    }

    pub(super) fn spawn_failed(&self, roster: &mut Roster, id: PoolId) {
        let (now, pool) = (roster.now, roster.change(id));
        pool.growth.starting -= 1;
        pool.growth.no_spawn_until = now + SPAWN_BACKOFF;
        self.give_back(pool);
    }

    /// Forgets a handler. No later decision names it.
    pub(super) fn remove(&self, roster: &mut Roster, id: HandlerId) {
        if roster.handlers.contains_key(&id) {
            roster.set_state(id, State::Unlisted);
            let handler = roster.handlers.remove(&id).expect("it was just found");
            let pool = roster.pool_mut(handler.pool);
            pool.members.detached -= handler.detached;
            self.give_back(pool);
        }
        roster.decisions.retain(|decision| decision.handler() != Some(id));
    }

    pub(super) fn retire(&self, roster: &mut Roster, handler: HandlerId) {
        self.remove(roster, handler);
        roster.decisions.push(Decision::Retire { handler });
    }

    /// Retires a handler that has no call left, if it is spent or was given beyond the limits.
    pub(super) fn retire_if_spent(&self, roster: &mut Roster, id: HandlerId) {
        let Handler { pool, is_spent, detached, .. } = roster.handlers[&id];
        let is_overdrawn = roster.pools[&pool].growth.overdraft > 0;
        if detached == 0 && (is_spent || is_overdrawn && !is_next_the_deepest(roster, pool)) {
            self.retire(roster, id);
            self.fork_ahead(roster, pool);
        }
    }

    /// Grows a pool towards its kept size, one handler at a time and only after an import has
    /// worked.
    pub(super) fn top_up(&self, roster: &mut Roster, id: PoolId) {
        let pool = &roster.pools[&id];
        if (1..pool.kept_at(roster.now)).contains(&pool.size()) && pool.growth.starting == 0 {
            self.spawn_spare(roster, id);
        }
    }

    /// Gives a pool with no handler its first, if there is room. True if one is starting.
    pub(super) fn warm(&self, roster: &mut Roster, id: PoolId) -> bool {
        if roster.change(id).size() == 0 && self.make_room(roster, id) {
            spawn(roster, id);
        }
        roster.pools[&id].growth.starting > 0
    }

    /// Starts the handlers that the pool's next call should find ready.
    pub(super) fn fork_ahead(&self, roster: &mut Roster, id: PoolId) {
        let is_short = |pool: &Pool| match pool.rules.is_single_use {
            true => pool.members.idle.len() + pool.growth.starting < FORKED_AHEAD,
            false => pool.size() == 0,
        };
        while is_short(&roster.pools[&id]) && self.spawn_spare(roster, id) {}
    }

    /// Retires spare handlers that have been idle for their time, or all of them if `at_once`.
    /// Each pool keeps its most recently used one, and so its warm globals. True if any went.
    pub(super) fn shrink(&self, roster: &mut Roster, at_once: bool) -> bool {
        let allowance = if at_once { Duration::ZERO } else { self.settings.handler_idle };
        let kept = |pool: &Pool| {
            let ordered = pool.kept_at(roster.now).saturating_sub(pool.admitted());
            let usual = if pool.rules.is_single_use { FORKED_AHEAD } else { 1 };
            if at_once { 1 } else { usual.max(ordered) }
        };
        let pools = roster.pools.values();
        let spares = pools.flat_map(|pool| pool.members.idle.iter().rev().skip(kept(pool)));
        let is_stale = |it: &Handler| it.detached == 0 && it.since + allowance <= roster.now;
        let stale = Vec::from_iter(spares.copied().filter(|id| is_stale(&roster.handlers[id])));
        stale.iter().for_each(|&handler| self.retire(roster, handler));
        !stale.is_empty()
    }

    /// Asks for handlers for a pool that has a free place, a waiting call and no idle handler.
    pub(super) fn grow(&self, roster: &mut Roster, id: PoolId) {
        widen_if_stalled(roster, id);
        let pool = &roster.pools[&id];
        if roster.now < pool.growth.no_spawn_until {
            return;
        }
        // Each call that blocks predicts another, so a pool of waiters doubles. Until the first
        // handler is up, the import may yet fail, and one is enough to find out.
        let places = roster.free_places(pool).max(pool.members.blocked);
        let useful = if pool.admitted() == 0 { 1 } else { places };
        // A nested call is part of work that has been admitted already.
        let room = roster.admission_room(pool).max(pool.nested());
        for _ in pool.growth.starting..useful.min(room).min(handlers_needed(roster, pool)) {
            if !(self.is_below_its_limit(&roster.pools[&id]) && self.make_room(roster, id)) {
                return self.overdraw(roster, id);
            }
            spawn(roster, id);
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.limit.room() == 0 || self.limit.has_claims()
    }

    /// Retires handlers until there is room for those that other shards have claimed.
    pub(super) fn give_way_to_other_shards(&self, roster: &mut Roster) {
        let claims = self.limit.claims_besides(self.settings.shard);
        while let Some(&(ticket, _)) = claims.get(self.limit.room()) {
            let Some(handler) = handler_to_give_way(roster, None, Some(ticket)) else { return };
            self.retire(roster, handler);
        }
    }

    /// Callers may hold every handler that the limits allow while they wait for their calls. So a
    /// call that is deeper than any that its pool has in progress gets a handler regardless. The
    /// deepest call on the node can then always finish, at the cost of one handler for each level.
    fn overdraw(&self, roster: &mut Roster, id: PoolId) {
        if roster.pools[&id].growth.starting == 0 && is_next_the_deepest(roster, id) {
            roster.pool_mut(id).growth.overdraft += 1;
            self.limit.overdraw();
            spawn(roster, id);
        }
    }

    /// Starts a handler that no call is waiting for. No other gives way to such a one.
    fn spawn_spare(&self, roster: &mut Roster, id: PoolId) -> bool {
        let pool = &roster.pools[&id];
        let may_spawn = roster.now >= pool.growth.no_spawn_until
            && self.is_below_its_limit(pool)
            && self.take_place(None);
        may_spawn.then(|| spawn(roster, id)).is_some()
    }

    /// An action that has spilled may have its first handler on a shard in any case.
    fn is_below_its_limit(&self, pool: &Pool) -> bool {
        let own_limit = pool.rules.max_handlers.unwrap_or(usize::MAX);
        let most = self.settings.max_handlers_per_pool.min(own_limit);
        pool.size() == 0 || pool.rules.handlers_on_node.load(Relaxed) < most
    }

    /// Places that other shards have claimed go only to a pool that is `starved` for an older call.
    fn take_place(&self, starved: Option<Ticket>) -> bool {
        let claims = self.limit.claims_besides(self.settings.shard);
        let ahead = claims.iter().filter(|(claim, _)| starved.is_none_or(|own| *claim < own));
        self.limit.try_take(ahead.count())
    }

    /// Takes a place for a handler. At the node's limit, another handler has to give way.
    fn make_room(&self, roster: &mut Roster, id: PoolId) -> bool {
        let pool = &roster.pools[&id];
        let starved = pool.next_ticket().filter(|_| pool.size() == 0);
        // If handlers were given beyond the limit, more than one has to go.
        while !self.take_place(starved) {
            let Some(handler) = handler_to_give_way(roster, Some(id), starved) else {
                return false;
            };
            self.retire(roster, handler);
        }
        true
    }

    fn give_back(&self, pool: &mut Pool) {
        pool.growth.overdraft = pool.growth.overdraft.saturating_sub(1);
        pool.rules.handlers_on_node.fetch_sub(1, Relaxed);
        self.limit.give_back();
    }
}

/// The handler's place under the node's limit has been taken.
fn spawn(roster: &mut Roster, id: PoolId) {
    let pool = roster.change(id);
    pool.growth.starting += 1;
    pool.rules.handlers_on_node.fetch_add(1, Relaxed);
    roster.decisions.push(Decision::Spawn { pool: id });
}

/// The admission bound assumes that blocked calls wake at an even pace. When they do not, it leaves
/// cores idle, so each such stall doubles it.
fn widen_if_stalled(roster: &mut Roster, id: PoolId) {
    let (now, is_bound) = (roster.now, roster.admission_room(&roster.pools[&id]) == 0);
    let growth = &mut roster.change(id).growth;
    if !is_bound {
        growth.stalled_since = None;
    } else if now >= *growth.stalled_since.get_or_insert(now) + MAX_STALL {
        growth.stalled_since = Some(now);
        growth.bound_doublings = growth.bound_doublings.saturating_add(1);
    }
}

/// How many more handlers the waiting calls need. That is one each, unless handlers take several.
fn handlers_needed(roster: &Roster, pool: &Pool) -> usize {
    let (waiting, members) = (pool.waiting.len(), &pool.members);
    let Some(concurrency) = pool.rules.concurrency else { return waiting };
    let is_stuck = |(_, id): &(_, _)| roster.now > roster.handlers[id].since + MAX_CONCURRENT_LAG;
    let work = pool.profile.mean_running().mul_f64(waiting as f64 / members.running.max(1) as f64);
    if work > MAX_CONCURRENT_LAG || pool.nested() > 0 || members.long.first().is_some_and(is_stuck)
    {
        return waiting;
    }
    // A blocked handler is either full, or takes no call until its wait ends.
    let serving = members.running + members.held.len();
    let taken = (members.detached + serving).saturating_sub(members.blocked * concurrency);
    (waiting + taken).div_ceil(concurrency).saturating_sub(serving)
}

fn is_next_the_deepest(roster: &Roster, id: PoolId) -> bool {
    let next = roster.pools[&id].waiting.front().filter(|next| next.depth.0 > 0);
    next.is_some_and(|next| {
        let own = roster.handlers.values().filter(|handler| handler.pool == id);
        own.filter_map(|handler| handler.calls.front()).all(|call| call.depth.0 < next.depth.0)
    })
}

/// The handler that has been idle longest. A pool that has work gives one up only for a pool that
/// is `starved`, and its last one only for an older call. One with a nested call waiting gives up
/// none.
fn handler_to_give_way(
    roster: &Roster,
    newcomer: Option<PoolId>,
    starved: Option<Ticket>,
) -> Option<HandlerId> {
    let is_growing = newcomer.is_some_and(|id| roster.pools[&id].size() > 0);
    if roster.totals.idle == 0 || (is_growing && roster.totals.pools_with_spares == 0) {
        return None;
    }
    let others = roster.pools.iter().filter(|&(&id, pool)| {
        let yields = |ticket| pool.size() > 1 || Some(ticket) < pool.next_ticket();
        Some(id) != newcomer
            && !pool.members.idle.is_empty()
            && pool.nested() == 0
            && (pool.waiting.is_empty() || starved.is_some_and(yields))
    });
    let has_no_call = |id: &&HandlerId| roster.handlers[id].detached == 0;
    let idle = others.filter_map(|(_, pool)| pool.members.idle.iter().find(has_no_call).copied());
    idle.min_by_key(|id| (roster.handlers[id].since, *id))
}
