//! The messages about cache tiles and resctrl classes.

use std::fmt;

use manx_policy::tiles::Tile;
use manx_types::{CoreSet, Tier};
use serde::{Deserialize, Serialize};

/// A function server's report on one function that it has loaded.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct FunctionReport {
    pub id: u32,
    pub name: String,
    /// Changes whenever the function's code does.
    pub revision: String,
    /// Its template process first, and then its handlers. Their descendants belong to it too.
    pub pids: Vec<i32>,
    /// `calls` and `running_us` are totals since the function was loaded.
    pub calls: u64,
    pub running_us: u64,
    pub tile: Option<Tile>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Tiling {
    /// In manx_tile's tables, a function's number is this plus its id.
    pub first_function: u64,
    /// The id and the L2 ways of each function that has a tile.
    pub l2_ways: Vec<(u32, u32)>,
    pub has_module: bool,
}

impl Tiling {
    /// The server's pid goes in the high half, so that two servers' functions never share a number.
    pub fn first_function_of(server: i32) -> u64 {
        u64::from(server.unsigned_abs()) << 32
    }

    /// The server's process id, as the agent sees it.
    pub fn server(&self) -> u32 {
        (self.first_function >> 32) as u32
    }
}

/// Where a tile's size came from.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Annotation,
    /// The function is being profiled, and this is the size under test.
    Trial,
    Counters,
    Model,
    Forest,
}

/// A profiled function, as the forest learns it.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Sample {
    pub features: [f64; 3],
    pub targets: [f64; 2],
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CacheStatus {
    /// Software means that functions are only placed by their state, and nothing is partitioned.
    pub tier: Tier,
    /// The root group comes first.
    pub classes: Vec<ClassStatus>,
    pub functions: Vec<FunctionStatus>,
    pub module: Option<ModuleStatus>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ClassStatus {
    pub group: String,
    pub holder: String,
    pub schemata: Vec<String>,
    pub threads: Option<usize>,
    pub cores: CoreSet,
    /// These are null where the counter is unavailable.
    pub occupancy_bytes: Option<u64>,
    pub bytes_per_second: Option<f64>,
    /// Whether either leaves out an L3 whose counter is unavailable.
    #[serde(default)]
    pub is_partial: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct FunctionStatus {
    pub name: String,
    pub tile: Option<Tile>,
    pub source: Option<Source>,
    pub group: Option<String>,
    /// The cores that hold its state, if the module follows them.
    pub warm_cores: Option<CoreSet>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ModuleStatus {
    pub switching_cores: CoreSet,
    /// Masks go to the recording back end, and not to the CPU.
    pub is_recording: bool,
    pub switches: u64,
    pub mask_writes: u64,
}

impl fmt::Display for Source {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Annotation => "annotation",
            Self::Trial => "being profiled",
            Self::Counters => "hardware counters",
            Self::Model => "simulated",
            Self::Forest => "forest",
        })
    }
}
