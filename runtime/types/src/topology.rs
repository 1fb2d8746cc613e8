//! Which cores are online, which share a physical core, and which share memory.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use manx_host::sysfs::{folders_in, name_of, read_value};

use crate::{CoreId, CoreSet};


const CPUS: &str = "sys/devices/system/cpu";

#[derive(Debug, thiserror::Error)]
#[error("cannot read the list of online cores from {0}")]
pub struct TopologyError(PathBuf);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology {
    pub online: CoreSet,
    /// Cores that `isolcpus` keeps from load balancing.
    pub isolated: CoreSet,
    /// Each NUMA node that has online cores.
    pub nodes: BTreeMap<usize, CoreSet>,
    /// For each online core, its physical core's threads.
    pub siblings: BTreeMap<CoreId, CoreSet>,
}

fn read_list(path: PathBuf) -> Option<CoreSet> {
    read_value(path)?.parse().ok()
}

impl Topology {
    pub fn read_online(sysroot: &Path) -> Result<CoreSet, TopologyError> {
        let path = sysroot.join(CPUS).join("online");
        read_list(path.clone()).filter(|online| !online.is_empty()).ok_or(TopologyError(path))
    }

    pub fn read(sysroot: &Path) -> Result<Self, TopologyError> {
        let cpus = sysroot.join(CPUS);
        let mut topology = Self::flat(Self::read_online(sysroot)?);
        let online = topology.online;
        topology.isolated = read_list(cpus.join("isolated")).unwrap_or_default() & online;
        for (core, siblings) in &mut topology.siblings {
            let listed = read_list(cpus.join(format!("cpu{core}/topology/thread_siblings_list")));
            *siblings |= listed.unwrap_or_default() & online;
        }
        let node = |folder: PathBuf| {
            let number = name_of(&folder).strip_prefix("node")?.parse().ok()?;
            let cores = read_list(folder.join("cpulist"))? & online;
            (!cores.is_empty()).then_some((number, cores))
        };
        let folders = folders_in(&sysroot.join("sys/devices/system/node"));
        let nodes: BTreeMap<_, _> = folders.into_iter().filter_map(node).collect();
        if nodes.values().copied().collect::<CoreSet>() == online {
            topology.nodes = nodes;
        }
        Ok(topology)
    }

    /// One node, with no SMT.
    pub fn flat(online: CoreSet) -> Self {
        Self {
            online,
            isolated: CoreSet::default(),
            nodes: [(0, online)].into(),
            siblings: online.iter().map(|core| (core, CoreSet::of(core))).collect(),
        }
    }

    /// `cores`, and every other thread of their physical cores.
    pub fn whole_cores(&self, cores: CoreSet) -> CoreSet {
        cores.iter().filter_map(|core| self.siblings.get(&core).copied()).collect()
    }

    pub fn node_of(&self, core: CoreId) -> usize {
        self.nodes.iter().find(|(_, cores)| cores.contains(core)).map_or(0, |(&node, _)| node)
    }

    /// The cores of the nodes whose numbers are in `nodes`.
    pub fn cores_of_nodes(&self, nodes: CoreSet) -> CoreSet {
        nodes.iter().filter_map(|node| self.nodes.get(&node.0).copied()).collect()
    }
}
