//! Decides which cores each Primary owns and which are Harvest's own. It does no I/O.

mod emulators;
mod hierarchy;
#[cfg(test)]
mod hierarchy_tests;
mod picking;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use manx_types::{CoreId, CoreSet, Topology};

pub use self::emulators::{EmulatorCores, EmulatorRequest};
use self::picking::{Picker, Preferences};

/// Below this many usable cores, one for Harvest alone would cost the Primaries too much.
const MIN_CORES_TO_DEDICATE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Demand {
    Exactly(CoreSet),
    Count(usize),
    /// Every core that it is allowed and that no other workload is given.
    Rest,
}

/// Where a workload can run, given its affinity and its memory binding.
#[derive(Clone, Copy, Debug, Default)]
pub struct Constraints {
    pub allowed: CoreSet,
    /// Cores that single threads are pinned to.
    pub pinned: CoreSet,
    /// The cores of the NUMA nodes that its memory is bound to.
    pub local: CoreSet,
    /// Where it has been running, and so probably where its memory is.
    pub recent: CoreSet,
}

#[derive(Clone, Copy, Debug)]
pub struct PrimaryRequest {
    pub demand: Demand,
    pub constraints: Constraints,
    pub previous: CoreSet,
    /// Cores that have little boost time left. The workload leaves them if enough others are free.
    pub worn: CoreSet,
}

#[derive(Clone, Debug, Default)]
pub struct Requests {
    pub housekeeping: CoreSet,
    pub primaries: Vec<PrimaryRequest>,
    /// For each Primary that is a VM, by its index.
    pub emulators: BTreeMap<usize, EmulatorRequest>,
    pub harvests: Vec<Constraints>,
    pub harvest_cores: Option<usize>,
    pub previous_dedicated: CoreSet,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allocation {
    /// In the order of the requests. They overlap only where pinning or a shortage forces it.
    pub primaries: Vec<CoreSet>,
    /// What VMs have besides, by their indexes. Many may share the same cores.
    pub emulators: BTreeMap<usize, EmulatorCores>,
    /// The cores that are dedicated to Harvest work.
    pub dedicated: CoreSet,
    /// Cores that nobody needs, which Harvest uses too.
    pub free: CoreSet,
}

impl Allocation {
    /// The cores that any Primary has.
    pub fn owned(&self) -> CoreSet {
        let emulators = self.emulators.values().map(EmulatorCores::all);
        self.primaries.iter().copied().chain(emulators).collect()
    }

    /// The cores that a Primary has only for its emulator threads.
    pub fn emulator_cores(&self, index: usize) -> CoreSet {
        let all = self.emulators.get(&index).map(EmulatorCores::all);
        all.unwrap_or_default() - self.primaries[index]
    }
}

impl Constraints {
    /// The allowed cores that are near its memory, or all of them if none is.
    pub fn suitable(&self) -> CoreSet {
        (self.allowed & self.local).or(self.allowed)
    }
}

/// The cores that Primaries already have, or will need because they are allowed few others.
#[derive(Default)]
struct Wanted {
    by_any: CoreSet,
    by_several: CoreSet,
}

impl Wanted {
    fn new(topology: &Topology, requests: &Requests) -> Self {
        let general = topology.online - topology.isolated - requests.housekeeping;
        let mut wanted = Self::default();
        for request in &requests.primaries {
            let suitable = request.constraints.suitable();
            let cores = match request.demand {
                Demand::Rest if !suitable.covers(general) => suitable,
                Demand::Count(_) => request.previous,
                _ => continue,
            };
            wanted.by_several |= wanted.by_any & cores;
            wanted.by_any |= cores;
        }
        wanted
    }

    /// What the other Primaries want, for the one that wants `own`.
    fn by_others(&self, own: CoreSet) -> CoreSet {
        (self.by_any - own) | self.by_several
    }
}

struct Allocator<'a> {
    topology: &'a Topology,
    requests: &'a Requests,
    picker: Picker<'a>,
    wanted: Wanted,
    result: Allocation,
}

pub fn allocate(topology: &Topology, requests: &Requests) -> Allocation {
    let result = Allocation {
        primaries: vec![CoreSet::default(); requests.primaries.len()],
        free: topology.online - requests.housekeeping,
        ..Allocation::default()
    };
    let usable = result.free.len();
    let wanted = Wanted::new(topology, requests);
    let mut allocator =
        Allocator { topology, requests, picker: Picker::new(topology), wanted, result };
    allocator.give_fixed();
    allocator.give_emulator_pins();
    if let Some(count) = requests.harvest_cores {
        allocator.give_dedicated(count);
    }
    allocator.give_counted();
    // By default, Harvest work gets only a core that no Primary asked for by list or by count.
    let has_harvest = !requests.harvests.is_empty();
    if requests.harvest_cores.is_none() && has_harvest && usable >= MIN_CORES_TO_DEDICATE {
        allocator.give_default_dedicated(usable);
    }
    allocator.give_emulator_pools();
    allocator.give_rest();
    allocator.result
}

/// `count` of the cores in `from`, close together, and on separate physical cores as far as those go.
pub fn separate_cores(topology: &Topology, from: CoreSet, count: usize) -> CoreSet {
    let is_second_thread = |&core: &CoreId| {
        (topology.whole_cores(CoreSet::of(core)) & from).iter().next() != Some(core)
    };
    let avoid = from.iter().filter(is_second_thread).collect();
    Picker::new(topology).pick(&Preferences { count, from, avoid, ..Preferences::default() })
}

impl Allocator<'_> {
    fn give(&mut self, index: usize, cores: CoreSet) {
        self.result.primaries[index] |= cores;
        self.result.free -= cores;
    }

    fn give_fixed(&mut self) {
        let (online, housekeeping) = (self.topology.online, self.requests.housekeeping);
        for (index, request) in self.requests.primaries.iter().enumerate() {
            let pinned = request.constraints.pinned - housekeeping;
            let listed = if let Demand::Exactly(cores) = request.demand { cores } else { pinned };
            self.give(index, (listed | pinned) & online);
        }
    }

    fn give_counted(&mut self) {
        let mut order: Vec<_> = self.requests.primaries.iter().enumerate().collect();
        let count_of = |request: &PrimaryRequest| match request.demand {
            Demand::Count(count) => count,
            _ => 0,
        };
        let is_short =
            order.iter().map(|it| count_of(it.1)).sum::<usize>() > self.result.free.len();
        // Those that have cores keep them, and then those with the fewest choices go first. The
        // large go before the small, which fit in the gaps, unless that would leave the small none.
        order.sort_by_cached_key(|(_, request)| {
            let size = if is_short { 0 } else { count_of(request) };
            (request.previous.is_empty(), request.constraints.suitable().len(), Reverse(size))
        });
        for (index, request) in order {
            let Demand::Count(count) = request.demand else { continue };
            let has = self.result.primaries[index];
            let count = count.saturating_sub(has.len());
            let from = self.result.free & request.constraints.suitable();
            let avoid = self.wanted.by_others(request.previous);
            let fresh = from - request.worn - avoid;
            let preferences = Preferences {
                count,
                from: if from.intersects(request.worn) && fresh.len() >= count {
                    fresh
                } else {
                    from
                },
                has,
                keep: request.previous,
                near: request.constraints.recent,
                avoid,
                is_harvest: false,
            };
            self.give(index, self.picker.pick(&preferences));
        }
    }

    fn add_dedicated(&mut self, count: usize, within: CoreSet) {
        let preferences = Preferences {
            count,
            from: self.result.free & within,
            has: self.result.dedicated,
            keep: self.requests.previous_dedicated,
            near: CoreSet::default(),
            avoid: self.wanted.by_any,
            is_harvest: true,
        };
        let cores = self.picker.pick(&preferences);
        self.result.dedicated |= cores;
        self.result.free -= cores;
    }

    /// Dedicates cores to Harvest work, spread so that as many of its workloads as possible can use
    /// one.
    fn give_dedicated(&mut self, count: usize) {
        let mut all_constraints: Vec<_> =
            self.requests.harvests.iter().map(Constraints::suitable).collect();
        all_constraints.sort_by_cached_key(CoreSet::len);
        for &constraints in &all_constraints {
            if self.result.dedicated.len() < count && !self.result.dedicated.intersects(constraints)
            {
                self.add_dedicated(1, constraints);
            }
        }
        let general = self.topology.online - self.topology.isolated;
        let within = all_constraints.into_iter().collect::<CoreSet>().or(general);
        self.add_dedicated(count - self.result.dedicated.len(), within);
    }

    /// Dedicates a physical core, or one thread on a small machine. It dedicates nothing if a
    /// Primary with [`Demand::Rest`] depends on that core.
    fn give_default_dedicated(&mut self, usable: usize) {
        let before = self.result.clone();
        let threads = self.topology.siblings.values().map(CoreSet::len).max().unwrap_or(1);
        self.give_dedicated(if usable / threads >= MIN_CORES_TO_DEDICATE { threads } else { 1 });
        let is_starved = |request: &PrimaryRequest| {
            let constraints = request.constraints.suitable();
            request.demand == Demand::Rest
                && constraints.intersects(before.free)
                && !constraints.intersects(self.result.free)
        };
        let narrow = self.wanted.by_any & before.free;
        if self.requests.primaries.iter().any(is_starved)
            || narrow.intersects(self.result.dedicated)
        {
            self.result = before;
        }
    }

    /// Shares the free cores among Primaries with [`Demand::Rest`], and any that have no core yet.
    fn give_rest(&mut self) {
        let primaries = &self.requests.primaries;
        let mut order: Vec<_> = (0..primaries.len())
            .filter(|&index| {
                primaries[index].demand == Demand::Rest || self.result.primaries[index].is_empty()
            })
            .collect();
        order.sort_by_cached_key(|&index| primaries[index].constraints.suitable().len());
        // Primaries that are allowed the same cores get the same share.
        let mut shares = HashMap::new();
        let mut shared = CoreSet::default();
        for index in order {
            let constraints = primaries[index].constraints.suitable() & self.topology.online;
            let of_an_equal = shares.get(&constraints).copied();
            let mut cores = of_an_equal.unwrap_or(constraints & self.result.free);
            if cores.is_empty() && self.result.primaries[index].is_empty() {
                let of_the_rest = shared & constraints;
                let ordinary = constraints - self.requests.housekeeping;
                cores =
                    of_the_rest.or(ordinary - self.result.dedicated).or(ordinary).or(constraints);
            }
            shares.entry(constraints).or_insert(cores);
            shared |= cores;
            self.give(index, cores);
            self.result.dedicated -= cores;
        }
    }
}
