//! Places calls by warmth: how much of their function each core's L2 cache still holds.

use std::time::Duration;

use manx_policy::tiles::placing::{CoreCandidate, RunTimes};
use manx_policy::tiles::states::{self, StatesTable, WarmthEstimate};
use manx_types::{CoreId, masks};
use rustc_hash::FxHashMap;

use super::PoolId;

/// Queueing behind another process and being moved away again cost about this much.
const MIN_QUEUE_TIME: Duration = Duration::from_micros(250);
/// How many of the least crowded cores are compared with those where the function last ran.
pub(super) const SAMPLED_CORES: usize = 3;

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

/// What a pool's function leaves in a cache, and what that is worth to it.
#[derive(Debug, Default)]
pub(super) struct Footprint {
    pub(super) run_times: RunTimes,
    pub(super) l2_ways: Option<u32>,
    /// Where it has run, the latest first.
    pub(super) recent_cores: [Option<CoreId>; 2],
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
    pub(super) needs_steering: bool,
}

/// What a call would meet on one core.
#[derive(Clone, Copy, Debug)]
pub(super) struct Prospect {
    pub(super) core: CoreId,
    pub(super) candidate: CoreCandidate,
    /// Set if the core's warmth is worth the wait for its one call: how long to wait at most.
    pub(super) max_wait: Option<Duration>,
}

impl PoolId {
    /// The id by which the agent knows the pool.
    #[expect(clippy::cast_possible_truncation, reason = "live pools are never 2^32 apart")]
    pub fn function(self) -> u32 {
        self.0 as u32
    }
}

impl Footprint {
    /// `wait` is for the calls that run on the core. Only with `may_queue` is it worth waiting.
    pub(super) fn prospect(
        &self,
        core: CoreId,
        candidate: CoreCandidate,
        may_queue: bool,
    ) -> Prospect {
        let saved = may_queue.then(|| self.run_times.max_wait(candidate.estimate.warmth));
        let max_wait = saved.filter(|&it| it >= MIN_QUEUE_TIME && candidate.wait < Some(it));
        Prospect { core, candidate, max_wait }
    }
}

impl Warmth {
    /// `leaders` has the first core of each core's L2.
    pub(super) fn new(leaders: Vec<CoreId>, all_ways: u32) -> Self {
        Self { leaders, tables: FxHashMap::default(), all_ways, first_function: None }
    }

    pub(super) fn set_source(&mut self, first_function: Option<u64>) {
        if std::mem::replace(&mut self.first_function, first_function) != first_function {
            self.tables.clear();
        }
    }

    pub(super) fn set_table(&mut self, core: CoreId, table: StatesTable) {
        self.tables.insert(self.leader(core), table);
    }

    pub(super) fn estimate(&self, core: CoreId, pool: PoolId, of: &Footprint) -> WarmthEstimate {
        let table = self.tables.get(&self.leader(core));
        table.map(|table| table.estimate(self.function(pool), self.ways(of))).unwrap_or_default()
    }

    /// Records that the pool runs on this core, and returns the warmth that it found there. That
    /// is not known while manx_tile keeps the tables.
    pub(super) fn note_run(&mut self, core: CoreId, id: PoolId, of: &mut Footprint) -> Option<f64> {
        if of.recent_cores[0] != Some(core) {
            of.recent_cores = [Some(core), of.recent_cores[0]];
        }
        if self.first_function.is_some() {
            return None;
        }
        let (function, ways, all) = (self.function(id), self.ways(of), self.all_ways);
        let leader = self.leader(core);
        let table = self.tables.entry(leader).or_insert_with(|| StatesTable::new(masks::low(all)));
        let warmth = table.warmth(function, ways);
        table.activate(function, ways);
        Some(warmth)
    }

    fn leader(&self, core: CoreId) -> CoreId {
        self.leaders.get(core.0).copied().unwrap_or(core)
    }

    fn function(&self, pool: PoolId) -> u64 {
        self.first_function.unwrap_or(0) + u64::from(pool.function())
    }

    fn ways(&self, of: &Footprint) -> u32 {
        of.l2_ways.unwrap_or_else(|| states::unsized_ways(self.all_ways))
    }
}
