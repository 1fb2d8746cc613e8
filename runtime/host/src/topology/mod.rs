//! Reads the machine's topology from sysfs.
//!
//! Sysfs states most facts several times: each member of a group lists the others, and has the
//! group's id too. So a file that is missing, empty or unreadable seldom loses anything. What is
//! lost goes into [`Topology::gaps`].

mod caches;
mod groups;
mod nodes;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use manx_types::caches::CacheLevel;
use manx_types::{CoreId, CoreSet, MAX_CORES, Topology};

use self::groups::{Membership, group};
use crate::sysfs::{read_cores, read_number, read_value};

const CPUS: &str = "sys/devices/system/cpu";
const NODES: &str = "sys/devices/system/node";
/// Only a hybrid Intel CPU has this.
const EFFICIENCY_CORES: &str = "sys/devices/cpu_atom/cpus";
/// How often a topology that has gaps is read again.
const RETRY_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum TopologyError {
    #[error("cannot read the list of online cores from {0}")]
    Unreadable(PathBuf),
    #[error(
        "cores {0} are online, but the agent can manage only cores that are numbered below \
         {MAX_CORES}; take the others offline"
    )]
    TooManyCores(String),
}

pub fn read_online(sysroot: &Path) -> Result<CoreSet, TopologyError> {
    let path = sysroot.join(CPUS).join("online");
    let list = read_value(&path).unwrap_or_default();
    match list.parse::<CoreSet>() {
        Ok(online) if !online.is_empty() => Ok(online),
        // An affinity that had any of the others could not be restored.
        Err(_) if CoreSet::parse_clipped(&list).is_ok() => Err(TopologyError::TooManyCores(list)),
        _ => Err(TopologyError::Unreadable(path)),
    }
}

fn folder_of(sysroot: &Path, core: CoreId) -> PathBuf {
    sysroot.join(CPUS).join(format!("cpu{core}"))
}

pub fn read(sysroot: &Path) -> Result<Topology, TopologyError> {
    let mut topology = Topology::flat(read_online(sysroot)?);
    let (online, cpus) = (topology.online, sysroot.join(CPUS));
    topology.isolated = read_cores(cpus.join("isolated")).unwrap_or_default() & online;
    topology.efficiency_cores =
        read_cores(sysroot.join(EFFICIENCY_CORES)).unwrap_or_default() & online;

    let file = |core, name| folder_of(sysroot, core).join("topology").join(name);
    let list = |core, names: [&'static str; 2]| {
        names.into_iter().find_map(|name| read_cores(file(core, name)).filter(|it| !it.is_empty()))
    };
    // An id that the kernel does not know is -1, which is not read as a number.
    let socket = |core| Membership {
        listed: list(core, ["package_cpus_list", "core_siblings_list"]),
        id: read_number::<u32>(file(core, "physical_package_id")),
    };
    topology.sockets = group(online, socket).into_iter().map(|it| it.cores).collect();
    // A core's id is no substitute for the list, since some CPUs repeat the ids in each die.
    let physical_core = |core| Membership {
        listed: list(core, ["thread_siblings_list", "core_cpus_list"]),
        id: None,
    };
    let physical_cores = Vec::from_iter(group(online, physical_core).iter().map(|it| it.cores));
    for &threads in &physical_cores {
        topology.siblings.extend(threads.iter().map(|core| (core, threads)));
    }
    topology.caches = caches::read(sysroot, online);
    nodes::read(sysroot, &mut topology);

    let has_smt = read_value(cpus.join("smt/active")).is_some_and(|it| it == "1");
    topology.gaps = gaps(&topology, physical_cores.into_iter().collect(), has_smt);
    let isolated = read_value(cpus.join("isolated"));
    if let Some(list) = isolated.filter(|list| CoreSet::parse_clipped(list).is_err()) {
        topology.gaps.push(format!("sysfs lists {list:?} as isolated, so no core counts as such"));
    }
    Ok(topology)
}

/// A level that no core has is no gap: a virtual machine may have no L3, and a kernel no NUMA.
fn gaps(topology: &Topology, with_siblings: CoreSet, has_smt: bool) -> Vec<String> {
    let levels: [(_, CoreSet, _); 4] = [
        ("SMT siblings", with_siblings, has_smt),
        ("L3", topology.caches.sharers(CacheLevel::L3).collect(), false),
        ("NUMA node", topology.nodes.values().copied().collect(), false),
        ("socket", topology.sockets.iter().copied().collect(), false),
    ];
    let gap = |(level, known, is_expected): (&str, CoreSet, bool)| {
        let unknown = topology.online - known;
        (!unknown.is_empty() && (is_expected || !known.is_empty())).then(|| {
            format!("sysfs shows no {level} for core {unknown}, so work there may be placed badly")
        })
    };
    levels.into_iter().filter_map(gap).collect()
}

/// Notices cores and memory that come or go.
#[derive(Debug, Default)]
pub struct Hotplug {
    nodes_with_memory: Option<String>,
    /// The kernel lists a core as online before it has made the core's folders. So after a change,
    /// the topology is read until two readings agree.
    is_settled: bool,
    /// Set while the topology has gaps.
    retry_at: Option<Instant>,
}

impl Hotplug {
    /// Brings `topology` up to date, and returns whether it has changed.
    pub fn update(
        &mut self,
        sysroot: &Path,
        topology: &mut Topology,
    ) -> Result<bool, TopologyError> {
        let nodes_with_memory = read_value(sysroot.join(NODES).join("has_memory"));
        if read_online(sysroot)? == topology.online
            && nodes_with_memory == self.nodes_with_memory
            && self.is_settled
            && self.retry_at.is_none_or(|at| Instant::now() < at)
        {
            return Ok(false);
        }
        let now = read(sysroot)?;
        let retry_at = (!now.gaps.is_empty()).then(|| Instant::now() + RETRY_INTERVAL);
        *self = Self { nodes_with_memory, is_settled: now == *topology, retry_at };
        *topology = now;
        Ok(!self.is_settled)
    }
}
