//! Decides which cores each Primary owns and which are Harvest's own. It does no I/O.

mod picking;
pub mod pools;
#[cfg(test)]
mod tests;

use manx_types::{CoreSet, Topology};

use self::picking::{Preferences, pick};

/// Below this many usable cores, one for Harvest alone would cost the Primaries too much.
const FEWEST_CORES_FOR_A_HOME: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Demand {
    Exactly(CoreSet),
    Count(usize),
    /// Whatever it is allowed that nobody else is given.
    Rest,
}

/// Where a workload's owner, and its memory, let it run.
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
    pub reach: Constraints,
    pub previous: CoreSet,
    /// It leaves these if it can have all that it needs elsewhere.
    pub worn: CoreSet,
}

#[derive(Clone, Debug, Default)]
pub struct Requests {
    pub housekeeping: CoreSet,
    pub primaries: Vec<PrimaryRequest>,
    pub harvests: Vec<Constraints>,
    pub harvest_cores: Option<usize>,
    pub previous_home: CoreSet,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allocation {
    /// In the order of the claims. They overlap only where pinning or shortage forces it.
    pub primaries: Vec<CoreSet>,
    /// Harvest's own cores.
    pub home: CoreSet,
    /// Cores that nobody needs, which Harvest uses too.
    pub free: CoreSet,
}

impl Constraints {
    /// The allowed cores, less those far from its memory if that leaves any.
    pub fn suitable(&self) -> CoreSet {
        (self.allowed & self.local).or(self.allowed)
    }
}

struct Allocator<'a> {
    topology: &'a Topology,
    requests: &'a Requests,
    result: Allocation,
}

pub fn allocate(topology: &Topology, requests: &Requests) -> Allocation {
    let result = Allocation {
        primaries: vec![CoreSet::default(); requests.primaries.len()],
        home: CoreSet::default(),
        free: topology.online - requests.housekeeping,
    };
    let usable = result.free.len();
    let mut allocator = Allocator { topology, requests, result };
    allocator.give_fixed();
    if let Some(count) = requests.harvest_cores {
        allocator.give_home(count);
    }
    allocator.give_counted();
    // A default home comes only out of what no Primary asked for by name or number.
    let has_harvest = !requests.harvests.is_empty();
    if requests.harvest_cores.is_none() && has_harvest && usable >= FEWEST_CORES_FOR_A_HOME {
        allocator.give_default_home(usable);
    }
    allocator.give_rest();
    allocator.result
}

impl Allocator<'_> {
    fn give(&mut self, index: usize, cores: CoreSet) {
        self.result.primaries[index] |= cores;
        self.result.free -= cores;
    }

    fn give_fixed(&mut self) {
        let (online, housekeeping) = (self.topology.online, self.requests.housekeeping);
        for (index, claim) in self.requests.primaries.iter().enumerate() {
            let pinned = claim.reach.pinned - housekeeping;
            let listed = if let Demand::Exactly(cores) = claim.demand { cores } else { pinned };
            self.give(index, (listed | pinned) & online);
        }
    }

    /// Cores that someone else has, or that someone with few choices will want.
    fn wanted_by_others(&self, except: Option<usize>) -> CoreSet {
        let general = self.topology.online - self.topology.isolated - self.requests.housekeeping;
        let others =
            self.requests.primaries.iter().enumerate().filter(|&(index, _)| Some(index) != except);
        let wanted = others.map(|(_, claim)| match claim.demand {
            Demand::Rest if !claim.reach.suitable().covers(general) => claim.reach.suitable(),
            Demand::Count(_) => claim.previous,
            _ => CoreSet::default(),
        });
        wanted.collect()
    }

    fn give_counted(&mut self) {
        let mut order: Vec<_> = self.requests.primaries.iter().enumerate().collect();
        // Those that have cores keep them, and then those with the fewest choices go first.
        order.sort_by_key(|(_, claim)| (claim.previous.is_empty(), claim.reach.suitable().len()));
        for (index, claim) in order {
            let Demand::Count(count) = claim.demand else { continue };
            let has = self.result.primaries[index];
            let count = count.saturating_sub(has.len());
            let from = self.result.free & claim.reach.suitable();
            let avoid = self.wanted_by_others(Some(index));
            let fresh = from - claim.worn - avoid;
            let wish = Preferences {
                count,
                from: if from.meets(claim.worn) && fresh.len() >= count { fresh } else { from },
                has,
                keep: claim.previous,
                near: claim.reach.recent,
                avoid,
                from_top: false,
            };
            self.give(index, pick(self.topology, &wish));
        }
    }

    fn add_to_home(&mut self, count: usize, within: CoreSet) {
        let wish = Preferences {
            count,
            from: self.result.free & within,
            has: self.result.home,
            keep: self.requests.previous_home,
            near: CoreSet::default(),
            avoid: self.wanted_by_others(None),
            from_top: true,
        };
        let cores = pick(self.topology, &wish);
        self.result.home |= cores;
        self.result.free -= cores;
    }

    /// Spreads the home so that as many Harvest workloads as possible can reach it.
    fn give_home(&mut self, count: usize) {
        let mut reaches: Vec<_> = self.requests.harvests.iter().map(Constraints::suitable).collect();
        reaches.sort_by_key(CoreSet::len);
        for &reach in &reaches {
            if self.result.home.len() < count && !self.result.home.meets(reach) {
                self.add_to_home(1, reach);
            }
        }
        let general = self.topology.online - self.topology.isolated;
        let within = reaches.into_iter().collect::<CoreSet>().or(general);
        self.add_to_home(count - self.result.home.len(), within);
    }

    /// One core, physical if there are enough, unless a Primary that takes the rest depends on it.
    fn give_default_home(&mut self, usable: usize) {
        let before = self.result.clone();
        let threads = self.topology.siblings.values().map(CoreSet::len).max().unwrap_or(1);
        self.give_home(if usable / threads >= FEWEST_CORES_FOR_A_HOME { threads } else { 1 });
        let is_starved = |claim: &PrimaryRequest| {
            let reach = claim.reach.suitable();
            claim.demand == Demand::Rest
                && reach.meets(before.free)
                && !reach.meets(self.result.free)
        };
        let narrow = self.wanted_by_others(None) & before.free;
        if self.requests.primaries.iter().any(is_starved) || narrow.meets(self.result.home) {
            self.result = before;
        }
    }

    /// Also places any other Primary that has been left with nothing.
    fn give_rest(&mut self) {
        let claims = &self.requests.primaries;
        let mut order: Vec<_> = (0..claims.len())
            .filter(|&index| {
                claims[index].demand == Demand::Rest || self.result.primaries[index].is_empty()
            })
            .collect();
        order.sort_by_key(|&index| claims[index].reach.suitable().len());
        let mut shares: Vec<(CoreSet, CoreSet)> = Vec::new();
        for index in order {
            let reach = claims[index].reach.suitable() & self.topology.online;
            let of_an_equal = shares.iter().find(|(other, _)| *other == reach).map(|share| share.1);
            let mut cores = of_an_equal.unwrap_or(reach & self.result.free);
            if cores.is_empty() && self.result.primaries[index].is_empty() {
                let of_the_rest = shares.iter().map(|share| share.1).collect::<CoreSet>() & reach;
                let ordinary = reach - self.requests.housekeeping;
                cores = of_the_rest.or(ordinary - self.result.home).or(ordinary).or(reach);
            }
            shares.push((reach, cores));
            self.give(index, cores);
            self.result.home -= cores;
        }
    }
}
