//! Which cores are online, and which share a physical core, a cache, a NUMA node or a socket.

use std::collections::BTreeMap;

use crate::caches::Caches;
use crate::{CoreId, CoreSet};

/// The distances that firmware gives from a node to itself, and by default to any other.
const LOCAL_DISTANCE: u32 = 10;
const REMOTE_DISTANCE: u32 = 20;

/// Every set has only online cores. A core whose node, socket or cache is unknown is in none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology {
    pub online: CoreSet,
    /// Cores that `isolcpus` keeps from load balancing.
    pub isolated: CoreSet,
    /// The slower cores of a hybrid CPU.
    pub efficiency_cores: CoreSet,
    pub sockets: Vec<CoreSet>,
    /// Each NUMA node that has online cores. No core is in two.
    pub nodes: BTreeMap<usize, CoreSet>,
    /// From one node to another.
    pub distances: BTreeMap<(usize, usize), u32>,
    /// For each node that has memory, the cores that are closest to that memory.
    pub near_memory: BTreeMap<usize, CoreSet>,
    pub caches: Caches,
    /// For each online core, its physical core's threads.
    pub siblings: BTreeMap<CoreId, CoreSet>,
    /// What sysfs left out, in sentences for the operator.
    pub gaps: Vec<String>,
}

impl Topology {
    /// One node, with no SMT.
    pub fn flat(online: CoreSet) -> Self {
        Self {
            online,
            nodes: [(0, online)].into(),
            siblings: online.iter().map(|core| (core, CoreSet::of(core))).collect(),
            ..Self::default()
        }
    }

    /// `cores`, and every other thread of their physical cores.
    pub fn whole_cores(&self, cores: CoreSet) -> CoreSet {
        cores.iter().filter_map(|core| self.siblings.get(&core).copied()).collect()
    }

    pub fn node_of(&self, core: CoreId) -> usize {
        self.nodes.iter().find(|(_, cores)| cores.contains(core)).map_or(0, |(&node, _)| node)
    }

    pub fn distance(&self, from: usize, to: usize) -> u32 {
        let usual = if from == to { LOCAL_DISTANCE } else { REMOTE_DISTANCE };
        self.distances.get(&(from, to)).copied().unwrap_or(usual)
    }

    /// The cores that are closest to the memory of the nodes whose numbers are in `nodes`.
    pub fn cores_of_nodes(&self, nodes: CoreSet) -> CoreSet {
        nodes.iter().filter_map(|node| self.near_memory.get(&node.0).copied()).collect()
    }
}
