//! Chooses which ready calls run. A plan looks only at the pools that have changed.

use super::backlog::Backlog;
use super::roster::{Roster, recount};
use super::sizing::Sizer;
use super::{Decision, HandlerId, PoolId, State};

const STARTS_PER_CORE: usize = 4;
/// How many pools with no handler a plan tries to find one for, at the node's limit.
const STARVED_PER_PLAN: usize = 8;

pub(super) struct Plan<'a> {
    pub(super) roster: &'a mut Roster,
    pub(super) backlog: &'a mut Backlog,
    pub(super) sizer: &'a Sizer,
}

impl Plan<'_> {
    pub(super) fn make(mut self) {
        self.roster.find_overdue();
        self.backlog.rotate(self.roster);
        self.spread();
        self.feed_starved_pools();
        self.for_each_backlogged(|plan, id| {
            plan.draw_on_reserve(id);
            plan.fill_entitlement(id);
        });
        self.lend_idle_cores();
        self.for_each_backlogged(Self::start_waiters);
        self.take_back_loans();
        self.for_each_backlogged(|plan, id| {
            plan.run_late_calls(id);
            plan.prefer_oldest(id);
        });
        self.spread();
        self.conclude();
    }

    /// A step may change more pools, and those get the step too.
    fn for_each_backlogged(&mut self, step: impl Fn(&mut Self, PoolId)) {
        let mut index = 0;
        while let Some(&id) = self.roster.changed.get(index) {
            let pool = self.roster.pool_mut(id);
            if !(pool.waiting.is_empty() && pool.members.held.is_empty()) {
                step(self, id);
            }
            index += 1;
        }
    }

    fn conclude(&mut self) {
        let is_saturated = self.roster.is_saturated();
        while let Some(id) = self.roster.changed.pop() {
            let pool = self.roster.pools.get_mut(&id).expect("it is listed");
            pool.has_changed = false;
            // Calls that have only just started can fill the cores, but held calls prove a surplus.
            if pool.waiting.is_empty() || !pool.members.held.is_empty() {
                (pool.growth.stalled_since, pool.growth.bound_doublings) = (None, 0);
            } else if is_saturated {
                pool.growth.stalled_since = None;
            }
            let has_spare = pool.waiting.is_empty() && !pool.members.idle.is_empty();
            recount(
                &mut self.roster.totals.pools_with_spares,
                &mut pool.standing.has_spare,
                has_spare,
            );
            self.backlog.update(id, pool);
        }
    }

    /// Moves handlers that share a core to empty ones, except those that wait for a warm cache.
    /// None may wait while a call is held, or every plan would lend the empty core and take it
    /// back.
    fn spread(&mut self) {
        while self.roster.cores.empty() > 0 {
            let Roster { handlers, totals, now, cores, .. } = &*self.roster;
            let is_long = |id: &&HandlerId| handlers[id].listing.long.is_some();
            let moves = |id: &&HandlerId| !handlers[id].is_queued(*now) || totals.held > 0;
            let surplus =
                cores.crowded().find_map(|there| there.iter().filter(is_long).skip(1).find(moves));
            let Some(&id) = surplus else { return };
            self.roster.run(id);
        }
    }

    /// At the node's limit, pools with no handler ask for one before others can reuse theirs.
    fn feed_starved_pools(&mut self) {
        if !self.sizer.is_full() {
            return;
        }
        self.sizer.give_way_to_other_shards(self.roster);
        self.backlog.update_changed(self.roster);
        for (_, id) in self.backlog.starved.iter().take(STARVED_PER_PLAN) {
            self.sizer.grow(self.roster, id);
        }
    }

    /// Gives unowned cores at once to a pool that was not overloaded and now has calls waiting.
    fn draw_on_reserve(&mut self, id: PoolId) {
        let roster = &mut *self.roster;
        let pool = &roster.pools[&id];
        let is_spike = roster.totals.running >= roster.cores.len()
            && !pool.share.was_overloaded
            && pool.share.usage.ready > pool.profile.high_ready();
        if is_spike {
            let ready = pool.members.running + pool.members.held.len() + pool.waiting.len();
            for _ in pool.entitled()..pool.capped(ready) {
                if !roster.cores.transfer(None, Some(id)) {
                    break;
                }
                roster.pool_mut(id).share.owned += 1;
            }
        }
    }

    fn fill_entitlement(&mut self, id: PoolId) {
        loop {
            self.post_followers(id);
            let pool = &self.roster.pools[&id];
            if pool.members.running >= pool.entitled() || !self.advance(id) {
                return;
            }
        }
    }

    /// Idle cores go to the oldest ready calls, whichever pool they belong to.
    fn lend_idle_cores(&mut self) {
        if self.roster.unused_cores() > 0 {
            self.backlog.update_changed(self.roster);
        }
        while self.roster.unused_cores() > 0 {
            let Some((_, id)) = self.backlog.contenders.iter().next() else { return };
            self.roster.change(id);
            if self.advance(id) {
                self.post_followers(id);
            } else {
                self.roster.pool_mut(id).standing.is_stuck = true;
            }
            self.backlog.update(id, self.roster.pool_mut(id));
        }
    }

    /// Calls that block at once are started several to a core. One at a time, each start would
    /// wait for two wakes, and the cores would idle for most of that.
    fn start_waiters(&mut self, id: PoolId) {
        loop {
            let (roster, pool) = (&*self.roster, &self.roster.pools[&id]);
            let may_start = pool.profile.blocks_first()
                && !pool.waiting.is_empty()
                && pool.headroom() > 0
                && roster.totals.running < roster.cores.len() * STARTS_PER_CORE
                && !roster.is_saturated()
                && pool.members.held.is_empty();
            let Some(&handler) = pool.members.idle.last().filter(|_| may_start) else { return };
            self.start(id, handler);
        }
    }

    fn take_back_loans(&mut self) {
        if self.roster.totals.long > self.roster.cores.len() {
            self.backlog.update_changed(self.roster);
        }
        while self.roster.totals.long > self.roster.cores.len() {
            let Some((_, id)) = self.backlog.borrowers.iter().next_back() else { return };
            let &(_, youngest) = self.roster.pools[&id].members.long.last().expect("it borrows");
            self.hold(youngest);
            self.backlog.update(id, self.roster.pool_mut(id));
        }
    }

    fn run_late_calls(&mut self, id: PoolId) {
        while let Some(late) = self.roster.late_call(id) {
            let Some(yielding) = self.roster.yielding_to(late) else { return };
            self.hold(yielding);
            self.roster.run(late);
        }
    }

    fn prefer_oldest(&mut self, id: PoolId) {
        while let Some(&(oldest_held, handler)) = self.roster.pools[&id].members.held.first() {
            let long = self.roster.pools[&id].members.long.iter().rev();
            let mut younger = long.take_while(|&&(ticket, _)| ticket > oldest_held);
            let Some(&(_, youngest)) = younger.find(|it| !self.roster.is_catching_up(it.1)) else {
                return;
            };
            self.hold(youngest);
            self.roster.run(handler);
        }
    }

    fn hold(&mut self, id: HandlerId) {
        self.roster.set_held(id);
        self.roster.decisions.push(Decision::Hold { handler: id });
    }

    /// Runs one more of the pool's calls, on a place that is free. False if none can run yet.
    fn advance(&mut self, id: PoolId) -> bool {
        if let Some(late) = self.roster.late_call(id) {
            self.roster.run(late);
            return true;
        }
        let pool = &self.roster.pools[&id];
        let held = pool.members.held.first().copied();
        let Some(&next) = pool.waiting.front() else {
            return held.map(|(_, handler)| self.roster.run(handler)).is_some();
        };
        // Strictly by age, no new call would start until every older one had done its work, and
        // then the cores would idle through the newcomers' first wait. Starting them early costs
        // the older calls only a brief stretch each.
        let starts_early = || pool.profile.blocks_first() && self.roster.admission_room(pool) > 0;
        let is_next = held.is_none_or(|(ticket, _)| next < ticket || starts_early());
        match (pool.members.idle.last().copied().filter(|_| is_next), held) {
            (Some(handler), _) => self.start(id, handler),
            (None, Some((_, handler))) => self.roster.run(handler),
            (None, None) => {
                self.sizer.grow(self.roster, id);
                return false;
            }
        }
        true
    }

    /// Queues brief calls behind running handlers, which then go from call to call without a wake.
    fn post_followers(&mut self, id: PoolId) {
        loop {
            let Roster { pools, handlers, decisions, totals, cores, now, .. } = &mut *self.roster;
            let pool = pools.get_mut(&id).expect("it is listed");
            let is_due = !pool.waiting.is_empty() && pool.members.held.is_empty();
            let Some(&to) = pool.members.feedable.last().filter(|_| is_due) else { return };
            let Some(handler) = handlers.get_mut(&to).filter(|it| it.pool == id) else {
                pool.members.feedable.pop();
                continue;
            };
            // When cores are short, handlers on borrowed cores get no more calls, so the owners
            // get them back.
            let must_drain = handler.listing.is_borrowing
                && totals.running > cores.len()
                && pool.members.running > pool.entitled();
            let may_feed = matches!(handler.state, State::Running(_))
                && !(must_drain || handler.is_spent || handler.is_overdue(*now));
            let room = pool
                .rules
                .concurrency
                .map_or(usize::MAX, |most| most.saturating_sub(handler.detached));
            let depth = pool.depth().min(self.sizer.settings.handler_depth).min(room);
            let free = if may_feed { depth.saturating_sub(handler.calls.len()) } else { 0 };
            let count = free.min(pool.waiting.len());
            for ticket in pool.waiting.drain(..count) {
                handler.calls.push_back(ticket);
                decisions.push(Decision::Post { handler: to, call: ticket.call });
            }
            if count > 0 {
                self.roster.relist(to);
            }
            if count == free {
                self.roster.handler_mut(to).listing.is_feedable = false;
                self.roster.pool_mut(id).members.feedable.pop();
            }
        }
    }

    /// Gives an idle handler a core and the pool's next call.
    fn start(&mut self, id: PoolId, handler: HandlerId) {
        let pool = self.roster.change(id);
        let ticket = pool.waiting.pop_front().expect("only waiting calls are posted");
        pool.growth.peak = pool.growth.peak.max(pool.admitted() + 1);
        let is_single_use = pool.rules.is_single_use;
        self.roster.handler_mut(handler).calls.push_back(ticket);
        self.roster.run(handler);
        self.roster.decisions.push(Decision::Post { handler, call: ticket.call });
        if is_single_use {
            self.sizer.fork_ahead(self.roster, id);
        }
    }
}
