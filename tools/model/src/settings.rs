//! Every key of a scenario. presets/defaults.toml gives each its default, meaning and source.

use std::path::PathBuf;

use indexmap::IndexMap;
use serde::Deserialize;

pub(crate) const LINE_BYTES: u64 = 64;
pub(crate) const LINES_PER_KIB: u64 = 1024 / LINE_BYTES;
/// In each structure that has tiles.
pub(crate) const CHUNKS: u32 = 16;
/// A mask of ways has 32 bits.
pub(crate) const MAX_WAYS: u32 = 32;

macro_rules! sections {
    ($(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Debug, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

macro_rules! choices {
    ($(enum $name:ident { $($choice:ident),* })*) => {$(
        #[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq)]
        #[serde(rename_all = "kebab-case")]
        pub enum $name { $($choice),* }
    )*};
}

sections! {
    struct Settings {
        run: Run,
        load: Load,
        machine: Machine,
        memory: Memory,
        network: Network,
        scheduler: Scheduler,
        harvest: Harvest,
        tiles: Tiles,
        accelerators: Accelerators,
        power: Power,
        every_service: Service,
        service: IndexMap<String, Service>,
    }
    struct Run {
        requests: u32,
        warm_up: f64,
        seed: u64,
        seeds: u32,
        sampling: u32,
        belady: bool,
    }
    struct Load {
        arrivals: Arrivals,
        rate: f64,
        burst_ms: f64,
        burst_sigma: f64,
        file: Option<PathBuf>,
        speed: f64,
    }
    struct Machine {
        cores: u32,
        ghz: f64,
        issue_width: u32,
        rob_entries: u32,
        l1i: FirstCache,
        l1d: FirstCache,
        l2: SecondCache,
        l3: ThirdCache,
        l1_tlb: FirstTable,
        l2_tlb: Table,
        btb: Table,
        predictor_kib: u32,
        mispredict_cycles: f64,
        page_walk_cycles: f64,
        replacement: Replacement,
        eviction_candidates: f64,
    }
    struct FirstCache { kib: u32, ways: u32 }
    struct SecondCache { kib: u32, ways: u32, cycles: f64, shared_by: u32 }
    struct ThirdCache { kib_per_core: u32, ways: u32, cycles: f64, shared_by: u32 }
    struct FirstTable { entries: u32, ways: u32 }
    struct Table { entries: u32, ways: u32, cycles: f64 }
    struct Memory {
        latency_ns: f64,
        controllers: u32,
        gb_per_second: f64,
        directory: bool,
        pool_mib: u32,
        pool_cycles: f64,
    }
    struct Network {
        topology: Topology,
        cores_per_node: u32,
        hop_cycles: f64,
        link_bytes: f64,
        remote_us: f64,
    }
    struct Scheduler {
        cores_per_queue: u32,
        dedicated: bool,
        placement: Placement,
        steal_us: f64,
        hardware: bool,
        dispatch_cycles: f64,
        wake_us: f64,
        hardware_queue: bool,
        memory_queue_cycles: f64,
        hardware_queue_cycles: f64,
        chunks: u32,
        chunk_entries: u32,
        managers: u32,
        overflow_entries: u32,
        hardware_switch: bool,
        software_switch_cycles: f64,
        hardware_switch_cycles: f64,
    }
    struct Harvest {
        cores: u32,
        lend: Lend,
        buffer_cores: u32,
        hypervisor_us: f64,
        vm_switch_us: f64,
        flush: Flush,
        software_flush_us: f64,
        hardware_flush_cycles: f64,
        regions: bool,
        region_share: f64,
        job: Footprint,
    }
    struct Footprint {
        code_kib: u32,
        data_kib: u32,
        private_kib: u32,
        private_copies: u32,
        rare_kib: u32,
        branches: u32,
        skew: u32,
        trace: Option<PathBuf>,
    }
    struct Tiles {
        mode: Partitioning,
        slowdown: f64,
        states: u32,
        write_back_cycles: f64,
        voltage_cycles: f64,
        switched: bool,
        classes: u32,
        class_change_us: f64,
    }
    struct Accelerators {
        orchestration: Orchestration,
        traces: Option<PathBuf>,
        one_queue: bool,
        branches: bool,
        transforms: bool,
        deadlines: bool,
        pairs: Vec<[Accelerator; 2]>,
        elements: u32,
        queue_entries: u32,
        overflow_entries: u32,
        entry_kib: f64,
        dma_engines: u32,
        dma_cycles: f64,
        dma_bytes: f64,
        load_ns: f64,
        load_gb_per_second: f64,
        trace_memory_cycles: f64,
        notify_cycles: f64,
        clear_cycles: f64,
        interrupt_cycles: f64,
        manager_us: f64,
        tenant_limit: u32,
        cycles: IndexMap<Accelerator, f64>,
        speedup: IndexMap<Accelerator, f64>,
    }
    struct Power {
        core_watts: f64,
        nominal_ghz: f64,
        leakage: f64,
        tiled_leakage: f64,
        low_voltage: f64,
    }
    struct Service {
        path: String,
        share: f64,
        instances: u32,
        instructions: Option<f64>,
        spread: f64,
        wait_us: f64,
        wait_spread: f64,
        message_kib: f64,
        message_sigma: f64,
        compressed: f64,
        deadline_us: f64,
        footprint: Footprint,
    }
}

choices! {
    enum Arrivals { Poisson, Bursty, Recorded }
    enum Replacement { Lru, Rrip, SharedFirst }
    enum Topology { Mesh, FatTree, LeafSpine }
    enum Placement { RoundRobin, Random, LeastLoaded, Affinity, StateAware }
    enum Lend { Never, Completion, Blocking }
    enum Flush { None, Software, Hardware }
    enum Partitioning { None, Cat, Chunks }
    enum Orchestration { None, Cpu, Manager, Pairs, Direct }
    enum Accelerator { Tcp, Encr, Decr, Rpc, Ser, Dser, Cmp, Dcmp, Ldb }
}

impl Settings {
    /// The last `harvest.cores` are the batch job's.
    pub(crate) fn primary_cores(&self) -> u32 {
        self.machine.cores - self.harvest.cores
    }

    pub(crate) fn cores_per_queue(&self) -> u32 {
        match self.scheduler.cores_per_queue {
            0 => self.primary_cores(),
            cores => cores,
        }
    }

    pub(crate) fn queues(&self) -> u32 {
        self.primary_cores() / self.cores_per_queue()
    }

    pub(crate) fn has_batch_job(&self) -> bool {
        self.harvest.cores > 0 || self.harvest.lend != Lend::Never
    }

    pub(crate) fn has_structure(&self, name: &str) -> bool {
        match name {
            "l3" => self.machine.l3.kib_per_core > 0,
            "pool" => self.memory.pool_mib > 0,
            "l2_tlb" => self.machine.l2_tlb.entries > 0,
            _ => true,
        }
    }

    /// With chunks, a core's States Table governs its own slice.
    pub(crate) fn cores_per_l3(&self) -> u32 {
        match (self.tiles.mode, self.machine.l3.shared_by) {
            (Partitioning::Chunks, _) => 1,
            (_, 0) => self.machine.cores,
            (_, cores) => cores,
        }
    }
}
