//! The machine as a tree: sockets, NUMA nodes, L3s, L2s and physical cores.

use std::collections::BTreeMap;

use manx_types::caches::CacheLevel;
use manx_types::{CoreId, CoreSet, Topology};

/// Cores that share something.
pub(super) struct Domain {
    pub cores: CoreSet,
    /// The numbers of the NUMA nodes that it has cores in.
    pub nodes: Vec<usize>,
    /// All the cores of those nodes.
    pub node_cores: CoreSet,
    /// All the cores of the L3s that it has cores in.
    pub l3_cores: CoreSet,
}

/// The domains of each level, from the whole machine down to the physical cores. A level has each
/// online core once, and each of its domains lies within one of the level above.
pub(super) fn levels(topology: &Topology) -> Vec<Vec<Domain>> {
    let nodes = Vec::from_iter(topology.nodes.values().copied());
    let l3s = Vec::from_iter(topology.caches.sharers(CacheLevel::L3));
    let physical_cores = Vec::from_iter(topology.siblings.values().copied());
    // A core whose L2 is unknown is taken to have one of its own.
    let l2s = Vec::from_iter(topology.caches.sharers(CacheLevel::L2).chain(physical_cores.clone()));
    // An L3 holds several nodes under sub-NUMA clustering, and a node holds several L3s on EPYC.
    let mut upper = [&topology.sockets, &nodes, &l3s];
    upper.sort_by_key(|groups| groups.len());

    let mut levels = vec![vec![topology.online]];
    for groups in upper.into_iter().chain([&l2s, &physical_cores]) {
        let above = &levels[levels.len() - 1];
        let level = divide(above, groups);
        if level.len() > above.len() {
            levels.push(level);
        }
    }
    let domain = |cores: CoreSet| {
        let nodes = topology.nodes.iter().filter(|(_, node)| node.intersects(cores));
        Domain {
            cores,
            nodes: nodes.clone().map(|(&number, _)| number).collect(),
            node_cores: nodes.map(|(_, &node)| node).collect::<CoreSet>().or(cores),
            l3_cores: l3s.iter().copied().filter(|l3| l3.intersects(cores)).collect(),
        }
    };
    levels.into_iter().map(|level| level.into_iter().map(domain).collect()).collect()
}

/// Divides each domain by the first group that has each core. Cores in no group stay together.
fn divide(domains: &[CoreSet], groups: &[CoreSet]) -> Vec<CoreSet> {
    let mut group_of = BTreeMap::<CoreId, usize>::new();
    for (index, group) in groups.iter().enumerate().rev() {
        group_of.extend(group.iter().map(|core| (core, index)));
    }
    let mut parts = BTreeMap::<_, CoreSet>::new();
    for (index, domain) in domains.iter().enumerate() {
        for core in domain.iter() {
            *parts.entry((index, group_of.get(&core))).or_default() |= CoreSet::of(core);
        }
    }
    parts.into_values().collect()
}
