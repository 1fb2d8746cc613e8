//! Chooses which ready calls run, and on which cores.

use std::time::Duration;

use super::{Decision, HandlerId, Policy, PoolId, State, Ticket};

/// A call that was expected to be brief and has run this long is treated as a long one.
const OVERDUE: Duration = Duration::from_millis(1);
const STARTS_PER_CORE: usize = 4;

impl Policy {
    pub(super) fn place(&mut self) {
        self.recall_from_overdue();
        self.spread();
        self.grow_empty_pools();
        let mut contenders = std::mem::take(&mut self.backlogged);
        for &pool in &contenders {
            self.draw_on_reserve(pool);
            self.fill_entitlement(pool);
        }
        self.lend_idle_cores(&mut contenders);
        for &pool in &contenders {
            self.start_waiters(pool);
        }
        self.backlogged.append(&mut contenders);
        self.take_back_loans();
        for index in 0..self.backlogged.len() {
            let (pool, now) = (self.backlogged[index], self.now);
            self.pool_mut(pool).accrue(now);
            self.run_late_calls(pool);
            self.prefer_oldest(pool);
        }
        self.spread();
        let is_saturated = !self.backlogged.is_empty() && self.is_saturated();
        self.backlogged.retain(|id| {
            let Some(pool) = self.pools.get_mut(id) else { return false };
            // Calls that have only just started can fill the cores, but held calls prove a surplus.
            if pool.waiting.is_empty() || !pool.held.is_empty() {
                (pool.stalled_since, pool.bound_doublings) = (None, 0);
            } else if is_saturated {
                pool.stalled_since = None;
            }
            pool.is_backlogged = !(pool.waiting.is_empty() && pool.held.is_empty());
            pool.is_backlogged
        });
    }

    fn is_overdue(&self, id: HandlerId) -> bool {
        self.now.saturating_sub(self.handlers[&id].since) > OVERDUE
    }

    /// Moves handlers that share a core to empty ones, except those that wait for a warm cache.
    /// None may wait while a call is held, or every plan would lend the empty core and take it
    /// back.
    fn spread(&mut self) {
        while self.cores.empty() > 0 {
            let is_any_held = || self.backlogged.iter().any(|id| self.counts(*id).held > 0);
            let moves = |&id: &HandlerId| !self.is_queued(id) || is_any_held();
            let surplus = |running| self.long_running(running).skip(1).find(moves);
            let Some(id) = self.cores.shared().find_map(surplus) else { return };
            self.run(id);
        }
    }

    /// The number of empty cores, less those that brief calls, which run anywhere, may be using.
    fn unused_cores(&self) -> usize {
        let brief = self.running.iter().filter(|&&id| !self.must_steer(id)).count();
        self.cores.empty().min(self.cores.len().saturating_sub(brief))
    }

    /// Whether there are at least as many long-running calls as cores.
    fn is_saturated(&self) -> bool {
        self.long_running(&self.running).count() >= self.cores.len()
    }

    fn recall_from_overdue(&mut self) {
        for index in 0..self.running.len() {
            if self.is_overdue(self.running[index]) {
                self.recall_followers(self.running[index]);
            }
        }
    }

    /// Gives unowned cores at once to a pool that was not overloaded and now has calls waiting.
    fn draw_on_reserve(&mut self, id: PoolId) {
        let pool = &self.pools[&id];
        let is_spike = !pool.was_overloaded
            && self.running.len() >= self.cores.len()
            && pool.usage.ready > pool.profile.high_ready();
        if is_spike {
            let demand = pool.capped(pool.running.len() + pool.held.len() + pool.waiting.len());
            for _ in pool.entitled()..demand {
                if !self.cores.transfer(None, Some(id)) {
                    break;
                }
                self.pool_mut(id).owned += 1;
            }
        }
    }

    fn fill_entitlement(&mut self, id: PoolId) {
        loop {
            self.post_followers(id);
            let pool = &self.pools[&id];
            if pool.running.len() >= pool.entitled() || !self.advance(id) {
                return;
            }
        }
    }

    /// Idle cores go to the oldest ready calls, whichever pool they belong to.
    fn lend_idle_cores(&mut self, contenders: &mut [PoolId]) {
        let mut eligible = contenders.len();
        while self.unused_cores() > 0 {
            let candidates = contenders[..eligible].iter().enumerate();
            let oldest = candidates.filter_map(|(index, &id)| Some((self.next_ticket(id)?, index)));
            let Some((_, index)) = oldest.min() else { return };
            if self.pools[&contenders[index]].headroom() > 0 && self.advance(contenders[index]) {
                self.post_followers(contenders[index]);
            } else {
                eligible -= 1;
                contenders.swap(index, eligible);
            }
        }
    }

    /// Calls that block at once are started several to a core. One at a time, each start would
    /// wait for two wakes, and the cores would idle for most of that.
    fn start_waiters(&mut self, id: PoolId) {
        loop {
            let pool = &self.pools[&id];
            let may_start = pool.profile.blocks_first()
                && !pool.waiting.is_empty()
                && pool.headroom() > 0
                && self.running.len() < self.cores.len() * STARTS_PER_CORE
                && !self.is_saturated()
                && pool.held.is_empty();
            let Some(&handler) = pool.idle.last().filter(|_| may_start) else { return };
            self.start(id, handler);
        }
    }

    fn take_back_loans(&mut self) {
        while self.running.len() > self.cores.len()
            && self.long_running(&self.running).count() > self.cores.len()
        {
            let borrows = |id: &HandlerId| {
                let pool = &self.pools[&self.handlers[id].pool];
                self.long_running(&pool.running).count() > pool.entitled()
            };
            let borrowers = self.long_running(&self.running).filter(borrows);
            let Some(youngest) = borrowers.max_by_key(|&id| self.ticket(id)) else { return };
            self.hold(youngest);
        }
    }

    fn prefer_oldest(&mut self, id: PoolId) {
        while let Some((oldest_held, handler)) = self.oldest_held(id) {
            let running = self.long_running(&self.pools[&id].running);
            let youngest =
                running.filter(|&id| !self.is_catching_up(id)).max_by_key(|&id| self.ticket(id));
            let Some(youngest) = youngest.filter(|&other| self.ticket(other) > oldest_held) else {
                return;
            };
            self.hold(youngest);
            self.run(handler);
        }
    }

    /// Leaves out handlers that should block or finish sooner than they could be stopped. The
    /// policy never holds those, and holds no other call to make room for them.
    pub(super) fn long_running<'a>(
        &'a self,
        running: &'a [HandlerId],
    ) -> impl Iterator<Item = HandlerId> + 'a {
        running.iter().copied().filter(|&id| {
            let handler = &self.handlers[&id];
            !self.pools[&handler.pool].profile.is_brief_after(handler.blocks) || self.is_overdue(id)
        })
    }

    pub(super) fn hold(&mut self, id: HandlerId) {
        self.recall_followers(id);
        self.set_state(id, State::Held(self.ticket(id)));
        self.decisions.push(Decision::Hold { handler: id });
    }

    fn oldest_held(&self, id: PoolId) -> Option<(Ticket, HandlerId)> {
        self.pools[&id].held.first().copied()
    }

    pub(super) fn next_ticket(&self, id: PoolId) -> Option<Ticket> {
        let held = self.oldest_held(id).map(|(ticket, _)| ticket);
        held.into_iter().chain(self.pools[&id].waiting.front().copied()).min()
    }

    /// Runs one more of the pool's calls, on a place that is free. False if none can run yet.
    fn advance(&mut self, id: PoolId) -> bool {
        if let Some(late) = self.late_call(id) {
            self.run(late);
            return true;
        }
        let pool = &self.pools[&id];
        let held = self.oldest_held(id);
        let Some(&next) = pool.waiting.front() else {
            return held.map(|(_, handler)| self.run(handler)).is_some();
        };
        // Strictly by age, no new call would start until every older one had done its work, and
        // then the cores would idle through the newcomers' first wait. Starting them early costs
        // the older calls only a brief stretch each.
        let starts_early = || pool.profile.blocks_first() && self.admission_room(id) > 0;
        let is_next = held.is_none_or(|(ticket, _)| next < ticket || starts_early());
        match (pool.idle.last().copied().filter(|_| is_next), held) {
            (Some(handler), _) => self.start(id, handler),
            (None, Some((_, handler))) => self.run(handler),
            (None, None) => {
                self.grow(id);
                return false;
            }
        }
        true
    }

    /// How many more of the pool's calls could run now.
    pub(super) fn free_places(&self, id: PoolId) -> usize {
        let pool = &self.pools[&id];
        let places = pool.entitled().saturating_sub(pool.running.len()).max(self.unused_cores());
        places.min(pool.headroom())
    }

    /// How many more calls the admission bound lets in.
    pub(super) fn admission_room(&self, id: PoolId) -> usize {
        let pool = &self.pools[&id];
        let bound = pool.profile.admission_bound(pool.running.len() + self.free_places(id));
        let widened = bound.saturating_mul(2_usize.saturating_pow(pool.bound_doublings));
        widened.saturating_sub(pool.admitted())
    }

    /// Queues brief calls behind running handlers, which then go from call to call without a wake.
    fn post_followers(&mut self, id: PoolId) {
        let pool = &self.pools[&id];
        let depth = pool.profile.depth().min(self.settings.handler_depth);
        if depth == 1 || pool.is_exclusive || pool.waiting.is_empty() || !pool.held.is_empty() {
            return;
        }
        // When cores are short, handlers on borrowed cores get no more calls, so the owners get
        // them back.
        let is_crowded = self.running.len() > self.cores.len();
        let feedable = if is_crowded { pool.entitled() } else { usize::MAX };
        for index in 0..pool.running.len().min(feedable) {
            let handler = self.pools[&id].running[index];
            if !(self.is_overdue(handler) || self.handlers[&handler].is_spent) {
                let free = depth.saturating_sub(self.handlers[&handler].calls.len());
                for _ in 0..free.min(self.pools[&id].waiting.len()) {
                    self.post(id, handler);
                }
            }
        }
    }

    /// Gives an idle handler a core and the pool's next call.
    fn start(&mut self, id: PoolId, handler: HandlerId) {
        self.run(handler);
        self.post(id, handler);
        let pool = self.pool_mut(id);
        pool.peak = pool.peak.max(pool.admitted());
        self.fork_ahead(id);
    }

    fn post(&mut self, id: PoolId, handler: HandlerId) {
        let now = self.now;
        let pool = self.pool_mut(id);
        pool.accrue(now);
        let ticket = pool.waiting.pop_front().expect("only waiting calls are posted");
        self.handler_mut(handler).calls.push_back(ticket);
        self.decisions.push(Decision::Post { handler, call: ticket.call });
    }
}
