//! Which cores are online, which share a physical core, and which share memory.

use std::collections::BTreeMap;

use crate::{CoreId, CoreSet};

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

impl Topology {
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
