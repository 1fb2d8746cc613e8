//! Decides where interrupts and unbound kernel work run, so that they stay off Primaries' cores.

use manx_types::{CoreSet, Topology};

/// No CPU is given the interrupts or the kernel work that were spread over more than this many.
const MAX_CROWDING: usize = 32;

/// The cores that no Primary owns.
#[derive(Debug)]
pub struct Room<'a> {
    topology: &'a Topology,
    owned: CoreSet,
    /// Those that share no physical core with a Primary, and then all of them.
    choices: [CoreSet; 2],
}

impl<'a> Room<'a> {
    pub fn new(topology: &'a Topology, owned: CoreSet) -> Self {
        let others = topology.online - topology.isolated - owned;
        Self { topology, owned, choices: [others - topology.whole_cores(owned), others] }
    }

    /// The fewest CPUs that may take the work of `cores`.
    pub fn needed_for(&self, cores: CoreSet) -> usize {
        (cores & self.topology.online).len().div_ceil(MAX_CROWDING).max(1)
    }

    pub fn cores(&self) -> CoreSet {
        self.choices[1]
    }

    /// The part of `mask` that is off the Primaries' cores, if that is large enough.
    pub fn within(&self, mask: CoreSet) -> Option<CoreSet> {
        if !mask.intersects(self.owned) {
            return Some(mask);
        }
        let needed = self.needed_for(mask);
        self.choices.into_iter().map(|cores| cores & mask).find(|cores| cores.len() >= needed)
    }

    /// Where an interrupt goes, or `None` if it stays. It leaves its `mask` only if the kernel or a
    /// driver chose that, and then stays within `default`, the machine's mask for new interrupts.
    pub fn for_interrupt(
        &self,
        mask: CoreSet,
        is_drivers: bool,
        default: CoreSet,
    ) -> Option<CoreSet> {
        let nodes = self.topology.nodes.values().copied().filter(|node| node.intersects(mask));
        let is_pinned = !is_drivers && !nodes.clone().any(|node| mask.covers(node));
        if is_pinned || !mask.intersects(self.owned) {
            return self.within(mask);
        }
        let near = if is_drivers { nodes.collect::<CoreSet>() & default } else { mask };
        let near = Some(near).filter(|cores| !cores.is_empty());
        near.and_then(|cores| self.within(cores)).or_else(|| self.within(default))
    }
}
