//! Chooses a number of cores: on one NUMA node if they fit, and whole physical cores first.

use std::cmp::Reverse;

use manx_types::{CoreSet, Topology};

pub(super) struct Preferences {
    pub count: usize,
    pub from: CoreSet,
    /// Cores that the workload has already, which the new ones should be close to.
    pub has: CoreSet,
    /// The cores that it had in the last round. Moving would cost it its warm caches.
    pub keep: CoreSet,
    pub near: CoreSet,
    pub avoid: CoreSet,
    /// Harvest takes the high numbers and Primaries the low, so that they seldom meet.
    pub from_top: bool,
}

/// Gives fewer than asked only if `from` has fewer.
pub(super) fn pick(topology: &Topology, preferences: &Preferences) -> CoreSet {
    let mut picked: CoreSet =
        (preferences.keep & preferences.from).iter().take(preferences.count).collect();
    for pool in [preferences.from - preferences.avoid, preferences.from] {
        while picked.len() < preferences.count && !picked.covers(pool) {
            let missing = preferences.count - picked.len();
            let candidates = pool - picked;
            let candidates = candidates
                & best_node(topology, preferences, candidates, preferences.has | picked, missing);
            picked |= best_physical_core(
                topology,
                preferences,
                candidates,
                preferences.has | picked,
                missing,
            );
        }
    }
    picked
}

fn best_node(
    topology: &Topology,
    preferences: &Preferences,
    candidates: CoreSet,
    has: CoreSet,
    missing: usize,
) -> CoreSet {
    let nodes = topology.nodes.iter().filter(|(_, node)| node.intersects(candidates));
    let best = nodes.min_by_key(|&(&number, &node)| {
        let room = (node & candidates).len();
        Reverse((
            node.intersects(has),
            room >= missing,
            (node & preferences.near).len(),
            room,
            preferences.from_top.then_some(number),
        ))
    });
    best.map_or(candidates, |(_, &node)| node)
}

/// Sharing a physical core with another workload slows both, so that is the last choice.
fn best_physical_core(
    topology: &Topology,
    preferences: &Preferences,
    candidates: CoreSet,
    has: CoreSet,
    missing: usize,
) -> CoreSet {
    let best = candidates.iter().min_by_key(|&core| {
        let siblings = topology.whole_cores(CoreSet::of(core));
        let position = if preferences.from_top { usize::MAX - core.0 } else { core.0 };
        (!siblings.intersects(has), !candidates.covers(siblings), position)
    });
    let best: CoreSet = best.into_iter().collect();
    (topology.whole_cores(best).or(best) & candidates).iter().take(missing).collect()
}
