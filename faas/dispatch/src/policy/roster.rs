//! The state of every pool, handler and core, and the counts that spare a plan from scanning them.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use manx_policy::tiles::placing::CoreCandidate;
use manx_types::CoreId;
use rustc_hash::FxHashMap;

use super::cores::Cores;
use super::fairness::{Delay, MAX_DELAY, SLICE};
use super::pool::Pool;
use super::warmth::{Placement, Prospect, SAMPLED_CORES, Warmth};
use super::{Decision, HandlerId, PoolId, State, Ticket};

/// A call that was expected to be brief and has run this long is treated as a long one.
const OVERDUE: Duration = Duration::from_millis(1);
const LIVE: &str = "lists hold only live handlers";
const OUTLIVES: &str = "a pool outlives its handlers and calls";

#[derive(Debug, Default)]
pub(super) struct Handler {
    pub(super) pool: PoolId,
    pub(super) state: State,
    /// The call in progress, then those queued behind it (its followers).
    pub(super) calls: VecDeque<Ticket>,
    /// How many more calls go on in its event loop.
    pub(super) detached: usize,
    /// When the state or the call in progress last changed.
    pub(super) since: Duration,
    pub(super) last_core: Option<CoreId>,
    pub(super) placement: Placement,
    /// How often the call in progress has blocked.
    pub(super) blocks: u32,
    pub(super) delay: Delay,
    /// It is retired as soon as it has no call.
    pub(super) is_spent: bool,
    pub(super) listing: Listing,
}

/// The lists and totals that have a handler.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Listing {
    /// Set while it runs long work: anything but what should block or end sooner than it could be
    /// stopped. The policy holds only long work, and holds it only for other long work.
    pub(super) long: Option<(Ticket, CoreId)>,
    is_unsteered: bool,
    has_followers: bool,
    is_queued: bool,
    has_timer: bool,
    pub(super) is_feedable: bool,
    /// It began to run when its pool already used all the cores that it is entitled to.
    pub(super) is_borrowing: bool,
}

/// Counts of handlers, over all pools.
#[derive(Debug, Default)]
pub(super) struct Totals {
    pub(super) idle: usize,
    pub(super) held: usize,
    pub(super) running: usize,
    pub(super) long: usize,
    /// Those whose calls are so brief that they run on any core.
    pub(super) unsteered: usize,
    pub(super) with_followers: usize,
    /// Those that wait behind another for a warm core.
    pub(super) queued: usize,
    /// As of the last plan: the pools that have an idle handler and no call waiting.
    pub(super) pools_with_spares: usize,
}

#[derive(Debug, Default)]
pub(super) struct Roster {
    pub(super) now: Duration,
    pub(super) pools: FxHashMap<PoolId, Pool>,
    pub(super) handlers: FxHashMap<HandlerId, Handler>,
    pub(super) cores: Cores,
    pub(super) warmth: Option<Warmth>,
    pub(super) totals: Totals,
    /// The pools that the next plan must look at.
    pub(super) changed: Vec<PoolId>,
    /// When each handler that has brief work or followers may become overdue, soonest first.
    timers: BinaryHeap<Reverse<(Duration, HandlerId)>>,
    pub(super) decisions: Vec<Decision>,
}

impl Handler {
    pub(super) fn is_overdue(&self, now: Duration) -> bool {
        now > self.since + OVERDUE
    }

    /// Whether it waits for the call that has its core, and does not preempt it.
    pub(super) fn is_queued(&self, now: Duration) -> bool {
        self.placement.steal_at.is_some_and(|at| now < at)
    }
}

pub(super) fn recount(total: &mut usize, was_counted: &mut bool, is_counted: bool) {
    *total = *total + usize::from(is_counted) - usize::from(*was_counted);
    *was_counted = is_counted;
}

/// Readies a pool for a change of its counts.
fn touch(pool: &mut Pool, id: PoolId, now: Duration, changed: &mut Vec<PoolId>) {
    pool.accrue(now);
    if !std::mem::replace(&mut pool.has_changed, true) {
        changed.push(id);
    }
}

impl Roster {
    pub(super) fn pool_mut(&mut self, id: PoolId) -> &mut Pool {
        self.pools.get_mut(&id).expect(OUTLIVES)
    }

    /// The pool, for a change that the next plan must take into account.
    pub(super) fn change(&mut self, id: PoolId) -> &mut Pool {
        let pool = self.pools.entry(id).or_default();
        touch(pool, id, self.now, &mut self.changed);
        pool
    }

    pub(super) fn handler_mut(&mut self, id: HandlerId) -> &mut Handler {
        self.handlers.get_mut(&id).expect(LIVE)
    }

    pub(super) fn must_steer(&self, id: HandlerId) -> bool {
        self.pools[&self.handlers[&id].pool].profile.computes()
    }

    /// The number of empty cores, less those that brief calls, which run anywhere, may be using.
    pub(super) fn unused_cores(&self) -> usize {
        self.cores.empty().min(self.cores.len().saturating_sub(self.totals.unsteered))
    }

    /// Whether there are at least as many long calls running as cores.
    pub(super) fn is_saturated(&self) -> bool {
        self.totals.long >= self.cores.len().max(1)
    }

    /// How many more of the pool's calls could run now.
    pub(super) fn free_places(&self, pool: &Pool) -> usize {
        let places = pool.entitled().saturating_sub(pool.members.running).max(self.unused_cores());
        places.min(pool.headroom())
    }

    /// How many more calls the admission bound lets in.
    pub(super) fn admission_room(&self, pool: &Pool) -> usize {
        let bound = pool.profile.admission_bound(pool.members.running + self.free_places(pool));
        let widened = bound.saturating_mul(2_usize.saturating_pow(pool.growth.bound_doublings));
        widened.saturating_sub(pool.admitted())
    }

    pub(super) fn run(&mut self, id: HandlerId) {
        let core = self.occupy(id);
        self.decisions.push(Decision::Run { handler: id, core, must_steer: self.must_steer(id) });
    }

    pub(super) fn occupy(&mut self, id: HandlerId) -> CoreId {
        let handler = &self.handlers[&id];
        let (core, placement) = match self.warmth.as_ref().filter(|_| self.must_steer(id)) {
            Some(warmth) => self.place_by_warmth(handler, warmth),
            None => {
                (self.cores.least_crowded(handler.pool, handler.last_core), Placement::default())
            }
        };
        self.handler_mut(id).placement = placement;
        self.set_state(id, State::Running(core));
        core
    }

    /// Takes its core from a handler that is ready. It stays with its call.
    pub(super) fn set_held(&mut self, id: HandlerId) {
        self.recall_followers(id);
        self.set_state(id, State::Held(self.handlers[&id].calls[0]));
    }

    pub(super) fn recall_followers(&mut self, id: HandlerId) {
        if self.handlers[&id].calls.len() > 1 {
            self.decisions.push(Decision::Recall { handler: id });
        }
    }

    /// The one place where a handler changes state, so that every list and count follows.
    pub(super) fn set_state(&mut self, id: HandlerId, state: State) {
        let (now, totals) = (self.now, &mut self.totals);
        let handler = self.handlers.get_mut(&id).expect(LIVE);
        let pool = self.pools.get_mut(&handler.pool).expect(OUTLIVES);
        touch(pool, handler.pool, now, &mut self.changed);
        let delay = pool.delays.leave(id, handler.delay, handler.state, now);
        handler.delay = pool.delays.enter(id, delay, state, now);
        handler.since = now;
        let (entitled, members) = (pool.entitled(), &mut pool.members);
        let before = std::mem::replace(&mut handler.state, state);
        match before {
            State::Unlisted => {}
            State::Idle => {
                let place = members.idle.iter().rposition(|&other| other == id);
                members.idle.remove(place.expect("an idle handler is listed"));
                totals.idle -= 1;
            }
            State::Blocked => members.blocked -= 1,
            State::Held(ticket) => {
                members.held.remove(&(ticket, id));
                totals.held -= 1;
            }
            State::Running(core) => {
                members.running -= 1;
                totals.running -= 1;
                self.cores.leave(core, id);
            }
        }
        match state {
            State::Unlisted => {}
            State::Idle => {
                members.idle.push(id);
                totals.idle += 1;
            }
            State::Blocked => members.blocked += 1,
            State::Held(ticket) => {
                members.held.insert((ticket, id));
                totals.held += 1;
            }
            State::Running(core) => {
                handler.last_core = Some(core);
                handler.listing.is_borrowing = members.running >= entitled;
                members.running += 1;
                totals.running += 1;
                self.cores.enter(core, id);
            }
        }
        self.relist(id);
        if self.warmth.is_some() {
            self.update_placements(before, state);
        }
    }

    /// Updates the placements of the handlers whose core has lost or gained one.
    fn update_placements(&mut self, before: State, after: State) {
        if let (State::Running(core), 1..) = (before, self.totals.queued) {
            if let &[alone] = self.cores.running_on(core) {
                self.handler_mut(alone).placement.steal_at = None;
                self.relist(alone);
            }
        }
        if let State::Running(core) = after {
            // The times of calls that share a core say nothing of its cache.
            if let [.., one, other] = *self.cores.running_on(core) {
                [one, other]
                    .into_iter()
                    .for_each(|id| self.handler_mut(id).placement.warmth = None);
            }
        }
    }

    /// Brings the lists and totals up to date after any change to the handler.
    pub(super) fn relist(&mut self, id: HandlerId) {
        let handler = self.handlers.get_mut(&id).expect(LIVE);
        let pool = self.pools.get_mut(&handler.pool).expect(OUTLIVES);
        let (is_overdue, totals) = (handler.is_overdue(self.now), &mut self.totals);
        let running = match handler.state {
            State::Running(core) => handler.calls.front().map(|&ticket| (ticket, core)),
            _ => None,
        };
        let long = running.filter(|_| is_overdue || !pool.profile.is_brief_after(handler.blocks));
        let (is_running, listing) = (running.is_some(), &mut handler.listing);
        if long != listing.long {
            touch(pool, handler.pool, self.now, &mut self.changed);
            if let Some((ticket, core)) = std::mem::replace(&mut listing.long, long) {
                pool.members.long.remove(&(ticket, id));
                self.cores.count_long(core, -1);
                totals.long -= 1;
            }
            if let Some((ticket, core)) = long {
                pool.members.long.insert((ticket, id));
                self.cores.count_long(core, 1);
                totals.long += 1;
            }
        }
        let is_unsteered = is_running && !pool.profile.computes();
        let has_followers = is_running && handler.calls.len() > 1;
        let is_queued = is_running && handler.placement.steal_at.is_some();
        recount(&mut totals.unsteered, &mut listing.is_unsteered, is_unsteered);
        recount(&mut totals.with_followers, &mut listing.has_followers, has_followers);
        recount(&mut totals.queued, &mut listing.is_queued, is_queued);
        if !is_running || is_overdue {
            return;
        }
        if (long.is_none() || has_followers) && !std::mem::replace(&mut listing.has_timer, true) {
            self.timers.push(Reverse((handler.since + OVERDUE, id)));
        }
        if !listing.is_feedable && handler.calls.len() < pool.depth() {
            listing.is_feedable = true;
            pool.members.feedable.push(id);
        }
    }

    /// Counts overdue work as long, and takes back the calls that wait behind it.
    pub(super) fn find_overdue(&mut self) {
        while let Some(&Reverse((_, id))) = self.timers.peek().filter(|it| it.0.0 < self.now) {
            self.timers.pop();
            let Some(handler) = self.handlers.get_mut(&id) else { continue };
            handler.listing.has_timer = false;
            if handler.is_overdue(self.now) && matches!(handler.state, State::Running(_)) {
                self.recall_followers(id);
            }
            self.relist(id);
        }
    }
}

/// The rules of [`super::fairness`]. A call's pool must have accrued up to now.
impl Roster {
    pub(super) fn delay(&self, id: HandlerId) -> Duration {
        let handler = &self.handlers[&id];
        self.pools[&handler.pool].delays.read(handler.delay, handler.state, self.now)
    }

    /// The pool's most delayed held call, if it is late.
    pub(super) fn late_call(&self, id: PoolId) -> Option<HandlerId> {
        self.pools[&id].delays.most_delayed().filter(|&handler| self.delay(handler) >= MAX_DELAY)
    }

    /// Whether a running call was late, and is not yet to be held for an older one.
    pub(super) fn is_catching_up(&self, id: HandlerId) -> bool {
        self.delay(id) > MAX_DELAY - SLICE
    }

    /// Late calls take the places of the youngest that are not catching up, and then of the least
    /// delayed.
    pub(super) fn yielding_to(&self, late: HandlerId) -> Option<HandlerId> {
        let long = self.pools[&self.handlers[&late].pool].members.long.iter().rev();
        let able = long.map(|it| it.1).filter(|&id| self.delay(id) + SLICE <= self.delay(late));
        let youngest = able.clone().find(|&id| !self.is_catching_up(id));
        youngest.or_else(|| able.min_by_key(|&id| self.delay(id)))
    }
}

impl Roster {
    /// The kernel shares a crowded core out in slices, so the number of calls on it matters most.
    /// Warmth decides among equals, and a call waits for a warm core only behind a single other.
    fn place_by_warmth(&self, handler: &Handler, warmth: &Warmth) -> (CoreId, Placement) {
        let (cores, last) = (&self.cores, handler.last_core);
        let footprint = &self.pools[&handler.pool].footprint;
        let may_queue = matches!(handler.state, State::Idle | State::Held(_));
        let view = |core| {
            let (estimate, there) =
                (warmth.estimate(core, handler.pool, footprint), cores.running_on(core));
            let candidate = CoreCandidate { wait: self.wait_for(there), estimate };
            footprint.prospect(core, candidate, may_queue && there.len() == 1)
        };
        let rank = |&Prospect { core, candidate, max_wait }: &Prospect| {
            let crowd = if max_wait.is_some() { 0 } else { cores.running_on(core).len() };
            (crowd, footprint.run_times.rank(candidate), cores.preference(core, handler.pool, last))
        };
        let is_idle = |core: &CoreId| cores.contains(*core) && cores.running_on(*core).is_empty();
        let ideal = last.filter(is_idle).map(view).filter(|it| it.candidate.estimate.warmth >= 1.0);
        let best = ideal.or_else(|| {
            let known = footprint.recent_cores.into_iter().flatten();
            let known = known.filter(|&core| cores.contains(core));
            let sampled = cores.least_crowded_in_turn().take(SAMPLED_CORES);
            let preferred = cores.least_crowded(handler.pool, last);
            let mut seen = [None; SAMPLED_CORES + 3];
            let is_new = |&(index, core): &(usize, CoreId)| {
                seen[index] = Some(core);
                !seen[..index].contains(&Some(core))
            };
            let candidates = known.chain([preferred]).chain(sampled).enumerate().filter(is_new);
            candidates.map(|(_, core)| view(core)).min_by_key(rank)
        });
        let Prospect { core, candidate, max_wait } = best.expect("a core is preferred");
        let max_wait = max_wait.filter(|_| cores.empty() > 0);
        let placement = Placement {
            warmth: Some(candidate.estimate.warmth),
            steal_at: max_wait.map(|max_wait| self.now + max_wait),
            needs_steering: max_wait.is_some() || last.is_some_and(|last| last != core),
        };
        (core, placement)
    }

    /// The expected time until these calls block or end. An overdue one is given its overrun again.
    fn wait_for(&self, running: &[HandlerId]) -> Option<Duration> {
        let left = |id: &HandlerId| {
            let handler = &self.handlers[id];
            let times = &self.pools[&handler.pool].footprint.run_times;
            let expected = times.expected(handler.placement.warmth.unwrap_or(1.0));
            expected.abs_diff(self.now.saturating_sub(handler.since))
        };
        (!running.is_empty()).then(|| running.iter().map(left).sum())
    }
}
