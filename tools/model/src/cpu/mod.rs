//! The core model. Structures keep their contents from one request to the next, so that pollution,
//! flushes and partitions show in the time of what runs afterwards.
//!
//! With a sampling of k, each structure has one set in k, and streams have one line in k.

mod belady;
mod cache;
pub(crate) mod network;
mod partitioning;
mod pipeline;
mod predictor;
pub mod probes;
pub mod profiling;
mod running;
mod tiles;

use manx_policy::tiles::states::StatesTable;
use manx_types::masks;

use self::belady::Log;
use self::cache::Cache;
use self::pipeline::{Batches, Counts, Penalties, Pipeline};
use self::predictor::Predictor;
pub(crate) use self::running::Work;
use self::tiles::ChunkTable;
pub(crate) use self::tiles::{TILED, TileSizes};
use crate::numbers::small;
use crate::settings::{CHUNKS, LINES_PER_KIB, Machine, Partitioning, Settings};

const POOL_WAYS: u32 = 16;
/// For all the L2s together. Each takes 8 bytes.
const MAX_LOGGED: usize = 32 << 20;

/// The physical chunk for each value of an address's chunk bits.
type ChunkMap = [u8; CHUNKS as usize];

#[derive(Clone, Debug)]
struct Core {
    /// For code, and for data.
    l1: [Cache; 2],
    l1_tlbs: [Cache; 2],
    l2_tlb: Option<Cache>,
    btb: Cache,
    predictor: Predictor,
    chunks: ChunkTable,
    states: StatesTable,
    /// The function that ran last, and its ways of the L3.
    function: Option<usize>,
    l3_ways: u32,
}

pub(crate) struct Processor<'a> {
    settings: &'a Settings,
    penalties: Penalties,
    cores: Vec<Core>,
    l2: Vec<Cache>,
    l3: Vec<Cache>,
    /// Each function's ways of the L2 and the L3, if its class of service is fixed.
    pub(crate) classes: Vec<[u32; 2]>,
    pools: Vec<Cache>,
    logs: Vec<Log>,
    batches: Batches,
    /// The services' events since measuring began.
    pub(crate) counts: Counts,
    /// Every access that has been simulated.
    pub(crate) accesses: u64,
}

/// How many instructions, or misses, a core overlaps. It grows with the square root of the window.
fn parallelism(machine: &Machine) -> f64 {
    (f64::from(machine.rob_entries) / 32.0).sqrt().max(1.0)
}

/// With no stall.
fn instructions_per_cycle(machine: &Machine) -> f64 {
    parallelism(machine).min(machine.issue_width.into())
}

impl<'a> Processor<'a> {
    pub(crate) fn new(settings: &'a Settings, cores: u32) -> Self {
        let (machine, sampling) = (&settings.machine, u64::from(settings.run.sampling));
        let chunks = if settings.tiles.mode == Partitioning::Chunks { CHUNKS } else { 1 };
        let table = |entries: u64, ways: u32, chunks: u32| {
            let unit = sampling * u64::from(ways * chunks);
            Cache::new(small((entries + unit / 2) / unit).max(1) * chunks, ways)
        };
        let private = |entries, ways, chunks| {
            let (candidates, region) = (machine.eviction_candidates, settings.harvest.region_share);
            table(entries, ways, chunks).with_policy(machine.replacement, candidates, region)
        };
        let lines = |kib: u32| u64::from(kib) * LINES_PER_KIB;
        let (first_tlb, second_tlb) = (&machine.l1_tlb, &machine.l2_tlb);
        let core = Core {
            l1: [&machine.l1i, &machine.l1d].map(|l1| private(lines(l1.kib), l1.ways, 1)),
            l1_tlbs: [first_tlb; 2].map(|tlb| private(tlb.entries.into(), tlb.ways, 1)),
            l2_tlb: (second_tlb.entries > 0)
                .then(|| private(second_tlb.entries.into(), second_tlb.ways, chunks)),
            btb: table(machine.btb.entries.into(), machine.btb.ways, chunks),
            predictor: Predictor::new(
                machine.predictor_kib as usize * 1024 / settings.run.sampling as usize,
            ),
            chunks: ChunkTable::new(settings.tiles.states),
            states: StatesTable::new(masks::low(machine.l2.ways)),
            function: None,
            l3_ways: u32::MAX,
        };
        let each = |sharers: u32, size: u32| 0..if size == 0 { 0 } else { cores.div_ceil(sharers) };
        let (l2, l3, sharers) = (&machine.l2, &machine.l3, settings.cores_per_l3());
        let l3_lines = lines(l3.kib_per_core) * u64::from(sharers);
        let (pool_mib, node) = (settings.memory.pool_mib, settings.network.cores_per_node);
        let l2s = each(l2.shared_by, l2.kib);
        let logs = if settings.run.belady { l2s.len() } else { 0 };
        Self {
            settings,
            penalties: Penalties::new(settings, network::mean_trip_cycles(settings)),
            cores: vec![core; cores as usize],
            logs: vec![Log::new(MAX_LOGGED / l2s.len()); logs],
            l2: l2s.map(|_| private(lines(l2.kib), l2.ways, chunks)).collect(),
            l3: each(sharers, l3.kib_per_core).map(|_| table(l3_lines, l3.ways, chunks)).collect(),
            classes: Vec::new(),
            pools: each(node, pool_mib)
                .map(|_| table(lines(pool_mib) * 1024, POOL_WAYS, 1))
                .collect(),
            counts: Counts::default(),
            accesses: 0,
            batches: Batches::default(),
        }
    }

    fn l2_of(&self, core: usize) -> usize {
        core / self.settings.machine.l2.shared_by as usize
    }

    fn l3_of(&self, core: usize) -> usize {
        core / self.settings.cores_per_l3() as usize
    }

    /// The batch job keeps its own part of the L3 on a lent core, if it has one.
    fn pipeline(&mut self, core: usize, is_batch: bool) -> (Pipeline<'_>, &Penalties) {
        let has_own_l3 =
            is_batch && self.settings.harvest.cores > 0 && self.settings.cores_per_l3() > 1;
        let (l2, l3) =
            (self.l2_of(core), self.l3_of(if has_own_l3 { self.cores.len() - 1 } else { core }));
        let node = core / self.settings.network.cores_per_node as usize;
        let (core, mut l3) = (&mut self.cores[core], self.l3.get_mut(l3));
        if let Some(l3) = &mut l3 {
            l3.fillable = masks::low(l3.ways()) & core.l3_ways;
        }
        let pipeline = Pipeline {
            core,
            l2: &mut self.l2[l2],
            l3,
            pool: self.pools.get_mut(node).filter(|_| !is_batch),
            log: self.logs.get_mut(l2).filter(|_| !is_batch),
            counts: Counts::default(),
            batches: &mut self.batches,
            last_line: 0,
        };
        (pipeline, &self.penalties)
    }

    pub(crate) fn start_measuring(&mut self) {
        self.counts = Counts::default();
        self.logs.iter_mut().for_each(Log::start_counting);
    }

    /// `None` unless `run.belady` asked for it.
    pub(crate) fn best_l2_hit_rate(&self) -> Option<f64> {
        let replays =
            self.logs.iter().zip(&self.l2).map(|(log, l2)| log.replay(l2.sets(), l2.ways()));
        let (hits, references) = replays.reduce(|sum, more| (sum.0 + more.0, sum.1 + more.1))?;
        Some(hits as f64 / references.max(1) as f64)
    }
}
