//! Reads the NUMA nodes: their cores, their distances, and which cores are near whose memory.
//!
//! A node may have memory and no cores (CXL, HBM, a socket that is offline), or cores and no memory.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use manx_types::caches::CacheLevel;
use manx_types::{CoreId, CoreSet, Topology};

use super::{NODES, folder_of};
use crate::sysfs::{folders_in, name_of, read_cores, read_value};

/// The folders named `nodeN` in `parent`, by number.
fn nodes_in(parent: &Path) -> BTreeMap<usize, PathBuf> {
    let numbered =
        |folder: PathBuf| Some((name_of(&folder).strip_prefix("node")?.parse().ok()?, folder));
    folders_in(parent).into_iter().filter_map(numbered).collect()
}

/// Needs the topology's sockets, caches and siblings. With no NUMA, it leaves the one node.
pub(super) fn read(sysroot: &Path, topology: &mut Topology) {
    let folders = nodes_in(&sysroot.join(NODES));
    if folders.is_empty() {
        return;
    }
    let cores_of = |folder: &Path| read_cores(folder.join("cpulist")).unwrap_or_default();
    let mut listed = BTreeMap::from_iter(
        folders.iter().map(|(&node, folder)| (node, cores_of(folder) & topology.online)),
    );
    let unlisted = topology.online - listed.values().copied().collect();
    for core in unlisted.iter() {
        let linked = nodes_in(&folder_of(sysroot, core)).into_keys().next();
        if let Some(node) = linked.or_else(|| node_of_neighbours(topology, &listed, core)) {
            *listed.entry(node).or_default() |= CoreSet::of(core);
        }
    }
    listed.retain(|_, cores| !cores.is_empty());

    // Under `numa=fake`, several nodes list the same cores.
    let mut unplaced = topology.online;
    topology.nodes.clear();
    for (&node, &cores) in &listed {
        topology.nodes.extend(cores.intersects(unplaced).then_some((node, cores & unplaced)));
        unplaced -= cores;
    }
    for (&from, folder) in &folders {
        // A row has a column for each node that exists, whatever the gaps in their numbers.
        let row = read_value(folder.join("distance")).unwrap_or_default();
        let row = Vec::from_iter(row.split_whitespace().map_while(|it| it.parse::<u32>().ok()));
        if row.len() == folders.len() {
            topology.distances.extend(folders.keys().map(|&to| (from, to)).zip(row));
        }
    }
    let has_memory = read_cores(sysroot.join(NODES).join("has_memory")).filter(|it| !it.is_empty());
    let with_memory = folders
        .into_keys()
        .filter(|&node| has_memory.is_none_or(|nodes| nodes.contains(CoreId(node))));
    topology.near_memory = near_memory(topology, &listed, &Vec::from_iter(with_memory));
    topology.near_memory.values_mut().for_each(|cores| *cores |= unplaced);
}

/// The node of a core's siblings, its L3 or its socket, if that lies in exactly one.
fn node_of_neighbours(
    topology: &Topology,
    nodes: &BTreeMap<usize, CoreSet>,
    core: CoreId,
) -> Option<usize> {
    let groups = topology.siblings.get(&core).copied().into_iter();
    let groups = groups.chain(topology.caches.sharers(CacheLevel::L3));
    let groups = groups.chain(topology.sockets.iter().copied());
    groups.filter(|group| group.contains(core)).find_map(|group| {
        let mut there = nodes.iter().filter(|(_, cores)| cores.intersects(group));
        there.next().filter(|_| there.next().is_none()).map(|(&node, _)| node)
    })
}

/// Each memory gets the cores that are closest to it, and each core its closest memory.
fn near_memory(
    topology: &Topology,
    cores: &BTreeMap<usize, CoreSet>,
    with_memory: &[usize],
) -> BTreeMap<usize, CoreSet> {
    let closest = |from: usize, nodes: &[usize]| {
        let rank = |&to: &usize| (to != from, topology.distance(from, to));
        let best = nodes.iter().map(rank).min();
        Vec::from_iter(nodes.iter().copied().filter(|to| Some(rank(to)) == best))
    };
    let with_cores = Vec::from_iter(cores.keys().copied());
    let mut near = BTreeMap::<_, CoreSet>::new();
    for &memory in with_memory {
        near.insert(memory, closest(memory, &with_cores).iter().map(|it| cores[it]).collect());
    }
    for (&node, &own) in cores {
        for memory in closest(node, with_memory) {
            *near.entry(memory).or_default() |= own;
        }
    }
    near
}
