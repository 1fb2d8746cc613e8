//! The network on the package, and the memory controllers on it.
//!
//! A transfer takes each link of its route in turn, first come first served, and cuts through. A
//! stretch's cache misses travel as a few large transfers: the wait of one is that of its lines summed.

use rand::Rng;

use super::running::Cost;
use crate::numbers::{Clock, Picos, Random, from_ns};
use crate::settings::{Settings, Topology};

const LEAVES_PER_POD: usize = 8;
const SPINES_PER_POD: usize = 4;
const TOP_HUBS: usize = 8;
/// No node has more links that leave it, or that its place in a tree accounts for.
const LINKS_PER_NODE: usize = 16;
const TRANSFERS_PER_STRETCH: usize = 2;
/// A request to a line's home or to a controller, for each 64 bytes that come back.
const CONTROL_SHARE: f64 = 16.0 / 64.0;

pub(crate) struct Network<'a> {
    settings: &'a Settings,
    clock: Clock,
    nodes: usize,
    columns: usize,
    links_free_at: Vec<Picos>,
    controllers_free_at: Vec<Picos>,
    /// Each link with its width, as a multiple of `link_bytes`.
    route: Vec<(usize, f64)>,
}

/// From one node to another, over all pairs that start at some evenly spread nodes.
pub(super) fn mean_trip_cycles(settings: &Settings) -> f64 {
    let mut network = Network::new(settings);
    let (nodes, mut hops, mut pairs) = (network.nodes, 0, 0);
    for from in (0..nodes).step_by((nodes / 64) | 1) {
        for to in 0..nodes {
            network.find_route(from, to);
            (hops, pairs) = (hops + network.route.len(), pairs + 1);
        }
    }
    hops as f64 / f64::from(pairs) * settings.network.hop_cycles
}

impl<'a> Network<'a> {
    pub(crate) fn new(settings: &'a Settings) -> Self {
        let nodes = settings.machine.cores.div_ceil(settings.network.cores_per_node) as usize;
        let columns = (nodes - 1).isqrt() + 1;
        Self {
            settings,
            clock: Clock { ghz: settings.machine.ghz },
            nodes,
            columns,
            links_free_at: vec![
                0;
                (columns * columns).next_multiple_of(LEAVES_PER_POD)
                    * LINKS_PER_NODE
            ],
            controllers_free_at: vec![0; settings.memory.controllers as usize],
            route: Vec::new(),
        }
    }

    pub(crate) fn node_of(&self, core: usize) -> usize {
        core / self.settings.network.cores_per_node as usize
    }

    fn find_route(&mut self, from: usize, to: usize) {
        self.route.clear();
        match self.settings.network.topology {
            _ if from == to => {}
            Topology::Mesh => self.through_mesh(from, to),
            Topology::FatTree => self.through_tree(from, to),
            Topology::LeafSpine => self.through_spines(from, to),
        }
    }

    /// Along the row, and then the column.
    fn through_mesh(&mut self, mut node: usize, to: usize) {
        let columns = self.columns;
        while node != to {
            let (direction, next) = match () {
                () if node % columns < to % columns => (0, node + 1),
                () if node % columns > to % columns => (1, node - 1),
                () if node < to => (2, node + columns),
                () => (3, node - columns),
            };
            self.route.push((node * LINKS_PER_NODE + direction, 1.0));
            node = next;
        }
    }

    /// A binary tree, whose links double in width at every second level.
    fn through_tree(&mut self, from: usize, to: usize) {
        let (levels, leaves) = ((from ^ to).ilog2() + 1, self.nodes.next_power_of_two());
        let link = |leaf: usize, level: u32, is_down| {
            (2 * ((leaves + leaf) >> level) + is_down, f64::from(1 << (level / 2)))
        };
        self.route.extend((0..levels).map(|level| link(from, level, 0)));
        self.route.extend((0..levels).rev().map(|level| link(to, level, 1)));
    }

    /// At each level it takes the hub whose two links are free soonest.
    fn through_spines(&mut self, from: usize, to: usize) {
        let free_at = |link: usize| self.links_free_at[link];
        let best = |count: usize, links: &dyn Fn(usize) -> [usize; 2]| {
            (0..count).min_by_key(|&hub| links(hub).map(free_at).into_iter().max()).unwrap_or(0)
        };
        let of_leaves =
            |spine| [from * LINKS_PER_NODE + spine, to * LINKS_PER_NODE + SPINES_PER_POD + spine];
        let spine = best(SPINES_PER_POD, &of_leaves);
        // A spine's links to the top are kept in the spare slots of two of its pod's leaves.
        let slots = |leaf: usize, is_down: usize| {
            (leaf - leaf % LEAVES_PER_POD + 2 * spine + is_down) * LINKS_PER_NODE
                + 2 * SPINES_PER_POD
        };
        let of_spines = |top| [slots(from, 0) + top, slots(to, 1) + top];
        let leaves_pod = from / LEAVES_PER_POD != to / LEAVES_PER_POD;
        let middle = leaves_pod.then(|| of_spines(best(TOP_HUBS, &of_spines)));
        let [up, down] = of_leaves(spine);
        let links = [up].into_iter().chain(middle.into_iter().flatten()).chain([down]);
        self.route.extend(links.map(|link| (link, 1.0)));
    }

    /// Returns the time that it waited for links.
    fn transfer(&mut self, from: usize, to: usize, bytes: f64, now: Picos) -> Picos {
        self.find_route(from, to);
        let mut start = now;
        for &(link, width) in &self.route {
            start = start.max(self.links_free_at[link]);
            let length = self.clock.span(bytes / (self.settings.network.link_bytes * width));
            self.links_free_at[link] = start.saturating_add(length);
        }
        start - now
    }

    /// How long a message takes to arrive whole.
    pub(crate) fn send(&mut self, from: usize, to: usize, bytes: f64, now: Picos) -> Picos {
        let (waited, network) = (self.transfer(from, to, bytes, now), &self.settings.network);
        let length = if from == to { 0.0 } else { bytes / network.link_bytes };
        waited
            .saturating_add(self.clock.span(self.route.len() as f64 * network.hop_cycles + length))
    }

    /// The stall of a stretch's misses behind a steady `load` on the controllers, as in M/D/1.
    pub(crate) fn wait_behind(&self, load: f64, cost: &Cost) -> Picos {
        from_ns(
            cost.memory_bytes / self.settings.memory.gb_per_second * load / (2.0 * (1.0 - load)),
        )
    }

    /// The stall that contention adds to a stretch's misses. Their other latency is in its cycles.
    pub(crate) fn carry_misses(
        &mut self,
        node: usize,
        cost: &Cost,
        now: Picos,
        random: &mut Random,
    ) -> Picos {
        let memory = &self.settings.memory;
        let has_home = memory.directory || self.settings.machine.l3.kib_per_core > 0;
        let [l3_bytes, memory_bytes] =
            [cost.l3_bytes, cost.memory_bytes].map(|bytes| bytes / TRANSFERS_PER_STRETCH as f64);
        let mut stall: Picos = 0;
        for _ in (0..TRANSFERS_PER_STRETCH).filter(|_| l3_bytes + memory_bytes > 0.0) {
            let home = random.random_range(0..self.nodes);
            let controller = random.random_range(0..self.controllers_free_at.len());
            let port = controller * self.nodes / self.controllers_free_at.len();
            let legs = [
                (
                    node,
                    if has_home { home } else { port },
                    (l3_bytes + memory_bytes) * CONTROL_SHARE,
                ),
                (home, port, if has_home { memory_bytes * CONTROL_SHARE } else { 0.0 }),
                (home, node, l3_bytes),
                (port, node, memory_bytes),
            ];
            let mut waited: Picos = 0;
            for (from, to, bytes) in legs.into_iter().filter(|leg| leg.2 > 0.0) {
                waited = waited.max(self.transfer(from, to, bytes, now));
            }
            if memory_bytes > 0.0 {
                let free_at = &mut self.controllers_free_at[controller];
                waited = waited.max(free_at.saturating_sub(now));
                *free_at =
                    now.max(*free_at).saturating_add(from_ns(memory_bytes / memory.gb_per_second));
            }
            stall = stall.max(waited);
        }
        stall
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenario::Plan;

    fn settings(topology: &str) -> Settings {
        let mut plan = Plan::preset("umanycore/umanycore").unwrap();
        plan.set("network.topology", topology);
        plan.cases().unwrap().swap_remove(0).scenario.settings
    }

    #[test]
    fn the_longest_routes_of_32_clusters_are_the_published_ones() {
        for (topology, hops) in [("leaf-spine", 4), ("fat-tree", 10), ("mesh", 10)] {
            let settings = settings(topology);
            let mut network = Network::new(&settings);
            let lengths = (0..32 * 32).map(|pair| {
                network.find_route(pair / 32, pair % 32);
                network.route.len()
            });
            assert_eq!(lengths.max(), Some(hops), "{topology}");
        }
    }

    #[test]
    fn four_transfers_between_two_leaves_pass_side_by_side_and_in_a_tree_they_queue() {
        let waits = |topology| {
            let settings = settings(topology);
            let mut network = Network::new(&settings);
            [(); 5].map(|()| network.transfer(0, 31, 32_000.0, 0) / 1_000_000)
        };
        assert_eq!(waits("leaf-spine"), [0, 0, 0, 0, 1]);
        assert_eq!(waits("fat-tree"), [0, 1, 2, 3, 4]);
    }
}
