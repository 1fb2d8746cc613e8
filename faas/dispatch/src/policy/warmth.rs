//! Places calls by warmth: how much of their function each core's L2 cache still holds.

use std::time::Duration;

use manx_policy::tiles::placing::CoreCandidate;
use manx_policy::tiles::states::{self, StatesTable, WarmthEstimate};
use manx_types::{CoreId, masks};
use rustc_hash::FxHashMap;

use super::{HandlerId, Policy, PoolId, Sample, State};

/// Queueing behind another process and being moved away again cost about this much.
const MIN_QUEUE_TIME: Duration = Duration::from_micros(250);

#[derive(Debug)]
pub(super) struct Warmth {
    /// For each core, by number, the first core of its L2. Any other core has an L2 to itself.
    leaders: Vec<CoreId>,
    /// What each L2 holds, by its first core.
    tables: FxHashMap<CoreId, StatesTable>,
    all_ways: u32,
    /// Set while the tables come from manx_tile: the id that it gives this server's function zero.
    first_function: Option<u64>,
}

/// How a call was placed on its core.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Placement {
    /// The warmth that it finds. `None` if unknown, or if the core is shared and its time would
    /// mislead.
    pub(super) warmth: Option<f64>,
    /// Set if the call waits for a busy core: the time from which an idle core may take it.
    pub(super) steal_at: Option<Duration>,
    /// The kernel would wake it somewhere else.
    needs_steering: bool,
}

impl PoolId {
    /// The id by which the agent knows the pool.
    #[expect(clippy::cast_possible_truncation, reason = "live pools are never 2^32 apart")]
    pub fn function(self) -> u32 {
        self.0 as u32
    }
}

impl Warmth {
    fn leader(&self, core: CoreId) -> CoreId {
        self.leaders.get(core.0).copied().unwrap_or(core)
    }

    fn function(&self, pool: PoolId) -> u64 {
        self.first_function.unwrap_or(0) + u64::from(pool.function())
    }

    fn ways(&self, tile: Option<u32>) -> u32 {
        tile.unwrap_or_else(|| states::unsized_ways(self.all_ways))
    }

    fn estimate(&self, core: CoreId, pool: PoolId, tile: Option<u32>) -> WarmthEstimate {
        let table = self.tables.get(&self.leader(core));
        table.map(|table| table.estimate(self.function(pool), self.ways(tile))).unwrap_or_default()
    }

    /// Records that the pool runs on this core, and returns the warmth that it found there.
    fn activate(&mut self, core: CoreId, pool: PoolId, tile: Option<u32>) -> f64 {
        let (function, ways, all) = (self.function(pool), self.ways(tile), self.all_ways);
        let leader = self.leader(core);
        let table = self.tables.entry(leader).or_insert_with(|| StatesTable::new(masks::low(all)));
        let warmth = table.warmth(function, ways);
        table.activate(function, ways);
        warmth
    }
}

impl Policy {
    /// Turns on placement by warmth. `leaders` has the first core of each core's L2.
    pub fn follow_warmth(&mut self, leaders: Vec<CoreId>, all_ways: u32) {
        let tables = FxHashMap::default();
        self.warmth = Some(Warmth { leaders, tables, all_ways, first_function: None });
    }

    /// Tiles are by [`PoolId::function`]. With `first_function`, tables come from [`Self::set_table`].
    pub fn set_tiles(&mut self, l2_ways: &[(u32, u32)], first_function: Option<u64>) {
        let Some(warmth) = &mut self.warmth else { return };
        if std::mem::replace(&mut warmth.first_function, first_function) != first_function {
            warmth.tables.clear();
        }
        let l2_ways = FxHashMap::from_iter(l2_ways.iter().copied());
        for (id, pool) in &mut self.pools {
            pool.l2_ways = l2_ways.get(&id.function()).copied();
        }
    }

    pub fn set_table(&mut self, core: CoreId, table: StatesTable) {
        if let Some(warmth) = &mut self.warmth {
            warmth.tables.insert(warmth.leader(core), table);
        }
    }

    /// The handler's last `Run` is to a core that the kernel would not have chosen.
    pub fn needs_steering(&self, id: HandlerId) -> bool {
        self.handlers.get(&id).is_some_and(|handler| handler.placement.needs_steering)
    }

    /// Whether the handler is to wait for the call that has its core, and not preempt it.
    pub fn is_queued(&self, id: HandlerId) -> bool {
        self.handlers.get(&id).and_then(|it| it.placement.steal_at).is_some_and(|at| self.now < at)
    }

    pub(super) fn has_queued(&self) -> bool {
        let is_queued = |id| self.handlers[id].placement.steal_at.is_some();
        self.warmth.is_some()
            && self.cores.empty() > 0
            && self.cores.shared().flatten().any(is_queued)
    }

    /// The expected time until these calls block or end. An overdue one is given its overrun again.
    fn wait_for(&self, running: &[HandlerId]) -> Option<Duration> {
        let left = |id: &HandlerId| {
            let handler = &self.handlers[id];
            let times = &self.pools[&handler.pool].run_times;
            let expected = times.expected(handler.placement.warmth.unwrap_or(1.0));
            expected.abs_diff(self.now.saturating_sub(handler.since))
        };
        (!running.is_empty()).then(|| running.iter().map(left).sum())
    }

    /// The kernel shares a crowded core out in slices, so the number of calls on it matters most.
    /// Warmth decides among equals, and a call waits for a warm core only behind a single other.
    pub(super) fn choose_placement(&self, id: HandlerId) -> (CoreId, Placement) {
        let handler = &self.handlers[&id];
        let (pool, last) = (&self.pools[&handler.pool], handler.last_core);
        let Some(warmth) = self.warmth.as_ref().filter(|_| pool.profile.computes()) else {
            let least_crowded = self.cores.choose(handler.pool, last, |_, there| there.len());
            return (least_crowded, Placement::default());
        };
        let may_queue = matches!(handler.state, State::Idle | State::Held(_));
        let view = |core, there: &[HandlerId]| {
            let estimate = warmth.estimate(core, handler.pool, pool.l2_ways);
            let max_wait = Some(pool.run_times.max_wait(estimate.warmth))
                .filter(|&max_wait| may_queue && there.len() == 1 && max_wait >= MIN_QUEUE_TIME);
            let wait = self.wait_for(there);
            (CoreCandidate { wait, estimate }, max_wait.filter(|_| wait < max_wait))
        };
        let core = self.cores.choose(handler.pool, last, |core, there| {
            let (candidate, max_wait) = view(core, there);
            (if max_wait.is_some() { 0 } else { there.len() }, pool.run_times.rank(candidate))
        });
        let (candidate, max_wait) = view(core, self.cores.running_on(core));
        let max_wait = max_wait.filter(|_| self.cores.empty() > 0);
        let placement = Placement {
            warmth: Some(candidate.estimate.warmth),
            steal_at: max_wait.map(|max_wait| self.now + max_wait),
            needs_steering: max_wait.is_some() || last.is_some_and(|last| last != core),
        };
        (core, placement)
    }

    /// The handler has begun a stretch on this core.
    pub(super) fn note_run(&mut self, id: HandlerId, core: CoreId, has_moved: bool) {
        let (Some(warmth), Some(handler)) = (&mut self.warmth, self.handlers.get_mut(&id)) else {
            return;
        };
        let tile = self.pools[&handler.pool].l2_ways;
        let is_own = warmth.first_function.is_none();
        let found = is_own.then(|| warmth.activate(core, handler.pool, tile));
        if has_moved {
            handler.placement = Placement { warmth: found, ..Placement::default() };
        }
    }

    pub(super) fn forget_shared_warmth(&mut self, core: CoreId) {
        let there = self.cores.running_on(core);
        for id in there.iter().filter(|_| there.len() > 1 && self.warmth.is_some()) {
            self.handlers.entry(*id).and_modify(|handler| handler.placement.warmth = None);
        }
    }

    pub(super) fn learn_warmth(&mut self, id: HandlerId, sample: Sample) {
        let handler = self.handler_mut(id);
        let (pool, placement) = (handler.pool, std::mem::take(&mut handler.placement));
        let pool = self.pool_mut(pool);
        // A pool's first call imports modules, so it is not typical.
        if let Some(warmth) = placement.warmth.filter(|_| pool.profile.has_run) {
            let stretch = sample.running / sample.stretches.blocks.saturating_add(1);
            pool.run_times.observe(warmth, stretch);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;

    use super::super::world::{core_ids, settings};
    use super::super::{CallId, Decision, Ticket};
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// Each pool has one handler, of the same number.
    fn policy(leaders: &[usize]) -> Policy {
        let mut policy = Policy::new(settings(), &core_ids(leaders.len()));
        policy.follow_warmth(leaders.iter().copied().map(CoreId).collect(), 16);
        for pool in 1..=8 {
            assert!(policy.warm(PoolId(pool)));
            policy.spawned(PoolId(pool), HandlerId(pool));
        }
        policy.plan(&mut Vec::new());
        policy
    }

    fn cores_in(policy: &mut Policy) -> Vec<usize> {
        let mut decisions = Vec::new();
        policy.plan(&mut decisions);
        let core = |it| if let Decision::Run { core, .. } = it { Some(core.0) } else { None };
        decisions.into_iter().filter_map(core).collect()
    }

    fn start(policy: &mut Policy, pool: u64) -> usize {
        let ticket = Ticket { depth: Reverse(0), deadline: policy.now, call: CallId(pool) };
        policy.submit(PoolId(pool), ticket);
        cores_in(policy)[0]
    }

    fn finish(policy: &mut Policy, pool: u64, core: usize, running: Duration) {
        policy.seen_on(HandlerId(pool), CoreId(core));
        policy.finished(HandlerId(pool), Sample { running, ..Sample::default() });
    }

    fn call(policy: &mut Policy, pool: u64) -> usize {
        let core = start(policy, pool);
        finish(policy, pool, core, MS);
        core
    }

    #[test]
    fn large_tiles_are_kept_apart_and_each_function_returns_to_its_own() {
        let mut policy = policy(&[0, 1]);
        policy.set_tiles(&[(1, 12), (2, 12), (3, 4), (4, 4)], None);
        let round = [1, 2, 3, 4, 4, 3, 2, 1].map(|pool| call(&mut policy, pool));
        assert_eq!(round, [0, 1, 0, 1, 1, 0, 1, 0]);
    }

    #[test]
    fn siblings_have_one_table() {
        let mut policy = policy(&[0, 0, 2]);
        policy.set_tiles(&[(1, 16), (2, 16)], None);
        assert_eq!([1, 2].map(|pool| call(&mut policy, pool)), [0, 2]);
    }

    #[test]
    fn the_table_follows_where_a_call_really_ran() {
        let mut policy = policy(&[0, 1, 2]);
        assert_eq!(start(&mut policy, 1), 0);
        finish(&mut policy, 1, 2, MS);
        assert_eq!(call(&mut policy, 1), 2);
        assert_eq!(policy.warmth.unwrap().estimate(CoreId(0), PoolId(1), None).warmth, 0.0);
    }

    #[test]
    fn the_modules_tables_replace_the_dispatchers_own() {
        let mut policy = policy(&[0, 1]);
        assert_eq!(call(&mut policy, 1), 0);
        policy.set_tiles(&[], Some(700));
        let mut table = StatesTable::new(0xffff);
        table.activate(701, 4);
        policy.set_table(CoreId(1), table);
        assert_eq!(start(&mut policy, 1), 1);
        assert!(policy.needs_steering(HandlerId(1)));
    }

    #[test]
    fn a_warm_core_is_waited_for_until_an_idle_one_steals_the_call() {
        let mut policy = policy(&[0, 1]);
        for (pool, warmth, running) in [(1, 0.0, 5), (1, 1.0, 2), (2, 1.0, 1)] {
            policy.pool_mut(PoolId(pool)).run_times.observe(warmth, running * MS);
        }
        for pool in [1, 2] {
            start(&mut policy, pool);
            finish(&mut policy, pool, 0, MS);
        }
        assert_eq!([2, 1].map(|pool| start(&mut policy, pool)), [0, 0]);
        assert!(policy.is_queued(HandlerId(1)) && policy.needs_ticks());
        policy.set_time(2 * MS);
        assert!(cores_in(&mut policy).is_empty());
        policy.set_time(4 * MS);
        assert_eq!(cores_in(&mut policy), [1]);
    }
}
