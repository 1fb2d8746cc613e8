//! Decides which of the Primaries' cores are lent, and so where each Harvest workload may run.

use std::collections::{BTreeMap, HashSet};

use manx_types::lending::{CorePolicy, Isolation};
use manx_types::{CoreId, CoreSet, Topology};

use crate::allocation::Allocation;
use crate::guard::Throttle;

/// What this machine can enforce.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    /// The isolation that the manx_lend module supports. `None` if the module is not in use.
    pub module: Option<Isolation>,
    pub has_core_scheduling: bool,
}

impl Capabilities {
    /// Whether Harvest work can be kept off an SMT sibling just while a Primary runs beside it.
    pub fn can_part_siblings(self) -> bool {
        self.has_core_scheduling || self.module.is_some_and(|module| module.exclusive_siblings)
    }
}

#[derive(Debug, Default)]
pub struct LendingPlan {
    /// For each Primary, the cores that it does not lend.
    pub buffers: Vec<CoreSet>,
    /// Cores that no Harvest thread should use.
    pub closed: CoreSet,
    pub policies: Vec<CorePolicy>,
    /// Why lending differs from what was asked.
    pub notes: Vec<String>,
}

/// Whether a flush or a barrier is wanted that this machine cannot do. No core is then lent.
pub fn lacks_flushing(wanted: Isolation, capabilities: Capabilities) -> bool {
    let supported = capabilities.module.unwrap_or_default();
    wanted.flush_l1d && !supported.flush_l1d || wanted.branch_barrier && !supported.branch_barrier
}

/// A core is not lent if the isolation that was asked for cannot be enforced on it.
pub fn decide(
    topology: &Topology,
    wanted: Isolation,
    capabilities: Capabilities,
    allocation: &Allocation,
    throttles: &[Throttle],
) -> LendingPlan {
    let mut plan = LendingPlan::default();
    let owned = allocation.owned();
    let supported = capabilities.module.unwrap_or_default();
    let isolation = Isolation {
        exclusive_siblings: wanted.exclusive_siblings && supported.exclusive_siblings,
        flush_l1d: wanted.flush_l1d && supported.flush_l1d,
        branch_barrier: wanted.branch_barrier && supported.branch_barrier,
    };
    if lacks_flushing(wanted, capabilities) {
        plan.closed |= owned;
        plan.notes.push(match capabilities.module {
            Some(_) => "no core is lent, because this CPU has no branch barrier (IBPB)".into(),
            None => {
                "no core is lent, because `flush_l1d` and `branch_barrier` need the module".into()
            }
        });
    }
    if wanted.exclusive_siblings && !capabilities.can_part_siblings() {
        let physical = owned.iter().map(|core| topology.whole_cores(CoreSet::of(core)));
        let shared: CoreSet = physical.filter(|threads| threads.len() > 1).collect();
        plan.closed |= shared;
        plan.notes.extend((!shared.is_empty()).then(|| {
            format!("cores {shared} are not lent, because `exclusive_siblings` needs the module or core scheduling")
        }));
    }
    if capabilities.module.is_none() && throttles.iter().any(|throttle| throttle.threshold_us > 0) {
        plan.notes.push("`idle_threshold_us` has no effect without the module".into());
    }

    // Hundreds of Primaries may share the same cores, on the same terms.
    let terms = throttles.iter().enumerate().flat_map(|(index, throttle)| {
        let (cores, emulator) = (allocation.primaries[index], allocation.emulator_cores(index));
        // A VM holds back the same share of its emulator's cores as of its vCPUs'.
        let held_back =
            emulator.len() * throttle.buffer_cores.min(cores.len()) / cores.len().max(1);
        [(cores, throttle.buffer_cores), (emulator, held_back)]
            .map(|(cores, buffer_cores)| (cores, buffer_cores, throttle.threshold_us))
    });
    let mut thresholds = BTreeMap::<CoreId, u32>::new();
    for (cores, buffer_cores, threshold_us) in HashSet::<_>::from_iter(terms) {
        if buffer_cores > 0 {
            // Whole physical cores first, so that a buffer core has an idle sibling too.
            let mut order: Vec<_> = cores.iter().collect();
            order.sort_by_cached_key(|&core| topology.whole_cores(CoreSet::of(core)).iter().next());
            plan.closed |= order.into_iter().take(buffer_cores).collect();
        }
        for core in cores.iter() {
            let threshold = thresholds.entry(core).or_default();
            *threshold = threshold_us.max(*threshold);
        }
    }
    let buffer = |(index, &cores)| (allocation.emulator_cores(index) | cores) & plan.closed;
    plan.buffers = allocation.primaries.iter().enumerate().map(buffer).collect();
    let policy = |(core, threshold_us)| CorePolicy {
        core,
        is_lent: !plan.closed.contains(core),
        isolation,
        threshold_us,
    };
    plan.policies = thresholds.into_iter().map(policy).collect();
    plan
}

impl LendingPlan {
    /// The cores for one Harvest workload. `barred` are the cores of Primaries that the kernel
    /// would not make it yield to. It always gets a core, since an affinity cannot be empty.
    pub fn harvest_cores(
        &self,
        allocation: &Allocation,
        constraints: CoreSet,
        housekeeping: CoreSet,
        barred: CoreSet,
    ) -> CoreSet {
        let own = (allocation.dedicated | allocation.free) & (constraints - self.closed);
        let lent = constraints - housekeeping - self.closed - barred;
        let last_resort = constraints.iter().next_back().into_iter().collect();
        (own.or(constraints & housekeeping) | lent).or(last_resort)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(list: &str) -> CoreSet {
        list.parse().unwrap()
    }

    /// Harvest's cores, where a Primary owns 1-2 of two physical cores, 0-1 and 2-3, and 4 is free.
    fn lent(wanted: Isolation, capabilities: Capabilities, buffer_cores: usize) -> (String, usize) {
        let mut topology = Topology::flat(set("0-4"));
        for core in 0..4 {
            topology
                .siblings
                .insert(CoreId(core), [core, core ^ 1].map(CoreId).into_iter().collect());
        }
        let allocation = Allocation {
            primaries: vec![set("1-2")],
            dedicated: set("3"),
            free: set("4"),
            ..Allocation::default()
        };
        let plan = decide(
            &topology,
            wanted,
            capabilities,
            &allocation,
            &[Throttle { buffer_cores, ..Throttle::default() }],
        );
        let cores = plan.harvest_cores(&allocation, set("0-4"), set("0"), CoreSet::default());
        (cores.to_string(), plan.notes.len())
    }

    #[test]
    fn a_pause_leaves_harvest_its_own_cores() {
        let cores = |buffer| lent(Isolation::default(), Capabilities::default(), buffer).0;
        assert_eq!([0, 1, 2].map(cores), ["1-4", "2-4", "3-4"]);
    }

    #[test]
    fn isolation_that_cannot_be_enforced_stops_lending() {
        let module = |branch_barrier| Capabilities {
            module: Some(Isolation { exclusive_siblings: true, flush_l1d: true, branch_barrier }),
            ..Capabilities::default()
        };
        let barrier = || Isolation { branch_barrier: true, ..Isolation::default() };
        assert_eq!(lent(barrier(), module(true), 0), ("1-4".into(), 0));
        assert_eq!(lent(barrier(), module(false), 0), ("3-4".into(), 1));
        let siblings = || Isolation { exclusive_siblings: true, ..Isolation::default() };
        assert_eq!(lent(siblings(), Capabilities::default(), 0), ("4".into(), 1));
        assert_eq!(
            lent(siblings(), Capabilities { module: None, has_core_scheduling: true }, 0).0,
            "1-4"
        );
    }
}
