//! Chooses a number of cores that are as close together as the free ones allow.
//!
//! It finds the lowest level of the hierarchy at which one domain holds them all. It then fills
//! that domain from the top down, in few and nearby parts, and with whole physical cores first.

use std::cell::OnceCell;
use std::cmp::Reverse;

use manx_types::{CoreSet, Topology};

use super::hierarchy::{self, Domain};

#[derive(Default)]
pub(super) struct Preferences {
    pub count: usize,
    pub from: CoreSet,
    /// Cores that the workload has already, which the new ones should be close to.
    pub has: CoreSet,
    /// The cores that it had in the last round. Moving would cost it its warm caches.
    pub keep: CoreSet,
    /// Where it has been running, and so probably where its memory is.
    pub near: CoreSet,
    pub avoid: CoreSet,
    /// Harvest takes the slow cores and the high numbers, and Primaries the fast and the low, so
    /// that they seldom meet.
    pub is_harvest: bool,
}

pub(super) struct Picker<'a> {
    topology: &'a Topology,
    /// Built when first needed. In most rounds every workload keeps its cores.
    levels: OnceCell<Vec<Vec<Domain>>>,
}

/// One workload's search, part of the way through.
struct Search<'a> {
    topology: &'a Topology,
    preferences: &'a Preferences,
    picked: CoreSet,
}

/// How well a domain suits a search. The least is best, and an earlier field counts for more.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct Rank {
    is_apart: bool,
    /// To the furthest node that the workload has cores in.
    distance: u32,
    is_too_small: bool,
    /// If it is too small, the distance within which the nodes around it have enough.
    reach: u32,
    kept: Reverse<usize>,
    /// How many of the missing cores it has.
    supplied: Reverse<usize>,
    near: Reverse<usize>,
    /// Workloads are spread over the nodes, each of which has memory and bandwidth of its own. But the
    /// last part of a large workload goes in the tightest gap.
    room_in_nodes: Reverse<Option<usize>>,
    /// They are packed into the caches, which leaves whole ones for those that come later.
    room_in_l3s: usize,
    room: usize,
    position: usize,
}

impl<'a> Picker<'a> {
    pub fn new(topology: &'a Topology) -> Self {
        Self { topology, levels: OnceCell::new() }
    }

    /// Gives fewer than asked only if `from` has fewer.
    pub fn pick(&self, preferences: &Preferences) -> CoreSet {
        let topology = self.topology;
        let kept = preferences.keep & preferences.from;
        if kept.len() >= preferences.count {
            return kept.iter().take(preferences.count).collect();
        }
        let mut search = Search { topology, preferences, picked: CoreSet::default() };
        let mut pool = preferences.from & topology.online;
        let slow = topology.efficiency_cores;
        let other_kind = if preferences.is_harvest { topology.online - slow } else { slow };
        for last_resort in [preferences.avoid - kept, other_kind] {
            let preferred = pool - last_resort;
            if preferred.len() >= search.missing() {
                pool = preferred;
            } else {
                search.picked |= preferred;
                pool -= preferred;
            }
        }
        if pool.len() <= search.missing() {
            return search.picked | pool;
        }
        // A workload that grows, or has lost a core, stays with its memory if there is room.
        let nodes = topology.nodes.values().filter(|node| node.intersects(preferences.keep));
        let at_home = pool & nodes.copied().collect();
        if at_home.len() >= search.missing() {
            pool = at_home;
        }
        search.fill(self.levels.get_or_init(|| hierarchy::levels(topology)), pool);
        search.picked
    }
}

impl Search<'_> {
    fn missing(&self) -> usize {
        self.preferences.count - self.picked.len()
    }

    fn owned(&self) -> CoreSet {
        (self.preferences.has | self.picked) & self.topology.online
    }

    /// `pool` has enough cores.
    fn fill(&mut self, levels: &[Vec<Domain>], pool: CoreSet) {
        // Sharing a physical core with another workload slows both, so that is the last choice.
        let unshared = pool - self.topology.whole_cores(self.topology.online - pool - self.owned());
        let (owned, missing) = (self.owned(), self.missing());
        let holder_at = |depth: usize| {
            [unshared, pool].into_iter().find_map(|usable| {
                let holders = levels[depth].iter().filter(|domain| {
                    domain.cores.covers(owned) && (domain.cores & usable).len() >= missing
                });
                Some((depth, self.best(holders, pool)?))
            })
        };
        let (depth, holder) = (0..levels.len()).rev().find_map(holder_at).unwrap_or((0, pool));
        for usable in [unshared & holder, pool & holder] {
            while self.missing() > 0 && !self.picked.covers(usable) {
                let part = self.next_part(&levels[depth + 1..], usable - self.picked);
                self.picked |= part.iter().take(self.missing()).collect();
            }
        }
    }

    /// Goes down through the best domain of each level, until all that is left of one is needed.
    fn next_part(&self, levels: &[Vec<Domain>], mut part: CoreSet) -> CoreSet {
        for level in levels {
            if part.len() <= self.missing() {
                break;
            }
            let inside = level.iter().filter(|domain| domain.cores.intersects(part));
            part = self.best(inside, part).map_or(part, |best| best & part);
        }
        part
    }

    fn best<'d>(
        &self,
        domains: impl Iterator<Item = &'d Domain>,
        pool: CoreSet,
    ) -> Option<CoreSet> {
        let Preferences { keep, near, is_harvest, .. } = *self.preferences;
        let (owned, missing) = (self.owned(), self.missing());
        let own_nodes = self.topology.nodes.iter().filter(|(_, node)| node.intersects(owned));
        let own_nodes = Vec::from_iter(own_nodes.map(|(&number, _)| number));
        let rank = |domain: &&Domain| {
            let free = domain.cores & pool;
            let room = free.len();
            let position = match is_harvest {
                true => free.iter().next_back().map(|core| usize::MAX - core.0),
                false => free.iter().next().map(|core| core.0),
            };
            Rank {
                is_apart: !domain.cores.intersects(owned),
                distance: own_nodes.iter().map(|&it| self.distance(domain, it)).max().unwrap_or(0),
                is_too_small: room < missing,
                reach: if room < missing { self.reach(domain, pool) } else { 0 },
                kept: Reverse((free & keep).len()),
                supplied: Reverse(room.min(missing)),
                near: Reverse((domain.node_cores & near).len()),
                room_in_nodes: Reverse(owned.is_empty().then(|| (domain.node_cores & pool).len())),
                room_in_l3s: (domain.l3_cores & pool).len(),
                room,
                position: position.unwrap_or(0),
            }
        };
        domains.min_by_key(rank).map(|domain| domain.cores)
    }

    /// A domain whose node is unknown counts as the furthest.
    fn distance(&self, domain: &Domain, node: usize) -> u32 {
        domain.nodes.iter().map(|&it| self.topology.distance(it, node)).min().unwrap_or(u32::MAX)
    }

    fn reach(&self, domain: &Domain, pool: CoreSet) -> u32 {
        let nodes = self.topology.nodes.iter().filter(|(_, cores)| cores.intersects(pool));
        let mut rooms = Vec::from_iter(
            nodes.map(|(&node, &cores)| (self.distance(domain, node), (cores & pool).len())),
        );
        rooms.sort_unstable();
        let mut missing = self.missing();
        let last = rooms.into_iter().find(|&(_, room)| {
            missing = missing.saturating_sub(room);
            missing == 0
        });
        last.map_or(u32::MAX, |(distance, _)| distance)
    }
}
