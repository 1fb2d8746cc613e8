//! The messages on the agent's socket: one JSON request a line, and one JSON reply a line.

pub mod boost;
pub mod cache;
pub mod guard;
pub mod power;

use std::num::NonZeroUsize;

use manx_policy::pacing::frequencies::{FrequencySetting, FrequencyTable};
use manx_policy::tiles::forest::Forest;
use manx_types::{CoreSet, Tier};
use serde::{Deserialize, Serialize};

use self::boost::{BoostStatus, Command};
use self::cache::{CacheStatus, FunctionReport, Sample, Tiling};
use self::guard::{Episode, GuardStatus, RestraintStatus};
use self::power::PowerStatus;

pub const VERSION: u32 = 1;

#[derive(Debug, Deserialize, Serialize)]
pub struct Envelope {
    pub version: u32,
    #[serde(flatten)]
    pub request: Request,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Request {
    Status,
    Reload,
    /// A Primary's own measurement of its tail latency.
    Report {
        primary: String,
        latency_us: u64,
    },
    /// The guard's history of episodes.
    Why,
    /// Makes the asking process a Primary for as long as it stays connected.
    Cores(Registration),
    /// Replaces the functions of a process that has asked for cores.
    Functions {
        functions: Vec<FunctionReport>,
    },
    /// The reply carries a read-only descriptor of /dev/manx_tile.
    Tables,
    /// The profiled functions, as training data for the forest that sizes tiles.
    Samples,
    Forest(Forest),
    /// Energy and frequencies. Unlike `status`, this does not start any extra measuring.
    Power,
    /// The frequencies and cores that a process which has asked for cores may set.
    #[serde(rename = "gears")]
    Frequencies,
    /// Sets those frequencies, for as long as this connection lasts.
    Pace {
        settings: Vec<FrequencySetting>,
    },
    Boost(Command),
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Registration {
    pub name: String,
    pub allowed: CoreSet,
    pub at_most: Option<NonZeroUsize>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done {},
    Error(String),
    Status(Box<Status>),
    Episodes(Vec<Episode>),
    Cores(Grant),
    Tiling(Tiling),
    Samples(Vec<Sample>),
    Power(Box<PowerStatus>),
    #[serde(rename = "gears")]
    Frequencies(Option<FrequencyTable>),
    Boost(Box<BoostStatus>),
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Grant {
    pub cores: CoreSet,
    /// Whether other cores have owners, so that the server must keep all its threads on `cores`.
    pub has_neighbours: bool,
    pub wants_functions: bool,
    #[serde(rename = "has_gears")]
    pub has_frequencies: bool,
    pub has_boost: bool,
    pub is_boosted: bool,
    /// An estimate of what a busy thread adds at the top frequency.
    pub busy_watts: Option<f64>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Status {
    pub tier: Tier,
    pub cores: Vec<CoreStatus>,
    pub workloads: Vec<WorkloadStatus>,
    /// Rules that match nothing at present.
    pub absent: Vec<String>,
    pub notes: Vec<String>,
    /// The targets that are being missed, and the processes and cores that rules name in vain.
    pub warnings: Vec<String>,
    /// Null while nothing in `[cache]` is on.
    pub cache: Option<CacheStatus>,
    pub power: Option<PowerStatus>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Primary,
    Buffer,
    Harvest,
    Housekeeping,
    Free,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CoreStatus {
    pub core: usize,
    pub node: usize,
    pub role: Role,
    pub owners: Vec<String>,
    /// The workload on the core at the last look, or `kernel`, `other` or `idle`.
    pub running: String,
    pub primary_percent: f64,
    pub harvest_percent: f64,
    /// Work that no rule names, the kernel's included.
    pub other_percent: f64,
    pub module: Option<Loans>,
}

/// The module's figures for a core, since it was loaded.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Loans {
    pub loans: u64,
    pub reclaims: u64,
    pub holds: u64,
    pub moves: u64,
    pub flushes: u64,
    pub barriers: u64,
    pub lent_seconds: f64,
    pub idle_p50_us: Option<f64>,
    pub reclaim_p50_us: Option<f64>,
    pub reclaim_p99_us: Option<f64>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct WorkloadStatus {
    pub name: String,
    pub role: Role,
    pub threads: usize,
    pub vcpus: usize,
    pub cores: CoreSet,
    /// What a Primary VM has besides, for its emulator, I/O and vhost threads.
    #[serde(default)]
    pub emulator_cores: CoreSet,
    /// 100 is one core.
    pub cpu_percent: f64,
    /// Since the agent found it.
    pub cpu_seconds: f64,
    /// These two are for a Primary.
    pub lending: Option<LendingStatus>,
    pub guard: Option<GuardStatus>,
    /// For Harvest work.
    pub restraint: Option<RestraintStatus>,
}

/// How a Primary lends its cores at present, after any throttling by its guard.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct LendingStatus {
    pub buffer: CoreSet,
    pub idle_threshold_us: u32,
    /// How often the harvest region is halved.
    pub region_step: u32,
    pub guard_level: usize,
    pub is_paused: bool,
    /// The mean wait for a core.
    pub delay_us: Option<f64>,
}
