//! Turns an allocation into what each core and each Harvest workload may do. It does no I/O.

use std::collections::BTreeMap;

use manx_host::lend_device::{self, Policy};
use manx_protocol::config::Lending;
use manx_types::{CoreId, CoreSet, Topology};

use crate::allocation::Allocation;
use crate::guard::Throttle;


/// What this machine can enforce.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    /// The flags that the module supports, if it is in use.
    pub module: Option<u32>,
    pub has_core_scheduling: bool,
}

#[derive(Debug, Default)]
pub struct LendingPlan {
    /// For each Primary, the cores that it does not lend.
    pub buffers: Vec<CoreSet>,
    /// Cores that no Harvest thread should use.
    pub closed: CoreSet,
    pub policies: Vec<Policy>,
    /// Why lending differs from what was asked.
    pub notes: Vec<String>,
}

fn flags(lending: &Lending) -> u32 {
    let flag = |is_set, flag| if is_set { flag } else { 0 };
    flag(lending.exclusive_siblings, lend_device::EXCLUSIVE_SIBLINGS)
        | flag(lending.flush_l1d, lend_device::FLUSH_L1D)
        | flag(lending.branch_barrier, lend_device::BRANCH_BARRIER)
}

pub fn lacks_flushing(lending: &Lending, means: Capabilities) -> bool {
    flags(lending) & !means.module.unwrap_or(0) & !lend_device::EXCLUSIVE_SIBLINGS != 0
}

/// Isolation that was asked for and cannot be given stops the lending that would need it.
pub fn decide(
    topology: &Topology,
    lending: &Lending,
    means: Capabilities,
    allocation: &Allocation,
    restraints: &[Throttle],
) -> LendingPlan {
    let mut terms = LendingPlan::default();
    let owned: CoreSet = allocation.primaries.iter().copied().collect();
    let lacking = flags(lending) & !means.module.unwrap_or(0);
    if lacks_flushing(lending, means) {
        terms.closed |= owned;
        terms.notes.push(match means.module {
            Some(_) => "no core is lent, because this CPU has no branch barrier (IBPB)".into(),
            None => {
                "no core is lent, because `flush_l1d` and `branch_barrier` need the module".into()
            }
        });
    }
    if lacking & lend_device::EXCLUSIVE_SIBLINGS != 0 && !means.has_core_scheduling {
        let physical = owned.iter().map(|core| topology.whole_cores(CoreSet::of(core)));
        let shared: CoreSet = physical.filter(|threads| threads.len() > 1).collect();
        terms.closed |= shared;
        terms.notes.extend((!shared.is_empty()).then(|| {
            format!("cores {shared} are not lent, because `exclusive_siblings` needs the module or core scheduling")
        }));
    }
    if means.module.is_none() && restraints.iter().any(|restraint| restraint.threshold_us > 0) {
        terms.notes.push("`idle_threshold_us` has no effect without the module".into());
    }

    let mut thresholds = BTreeMap::<CoreId, u32>::new();
    for (&cores, restraint) in allocation.primaries.iter().zip(restraints) {
        // Whole physical cores first, so that a buffer core has an idle sibling too.
        let mut order: Vec<_> = cores.iter().collect();
        order.sort_by_key(|&core| topology.whole_cores(CoreSet::of(core)).iter().next());
        terms.closed |= order.into_iter().take(restraint.buffer_cores).collect();
        for core in cores.iter() {
            let threshold = thresholds.entry(core).or_default();
            *threshold = restraint.threshold_us.max(*threshold);
        }
    }
    terms.buffers = allocation.primaries.iter().map(|&cores| cores & terms.closed).collect();
    let policy = |(core, threshold_us): (CoreId, u32)| Policy {
        cpu: core.0.try_into().unwrap_or(u32::MAX),
        mode: if terms.closed.contains(core) {
            lend_device::MODE_KEEP
        } else {
            lend_device::MODE_LEND
        },
        flags: flags(lending) & !lacking,
        threshold_us,
    };
    terms.policies = thresholds.into_iter().map(policy).collect();
    terms
}

impl LendingPlan {
    /// The cores for one Harvest workload. `barred` are those of Primaries that it would not
    /// yield to. It always gets one, since an affinity cannot be empty.
    pub fn harvest_cores(
        &self,
        allocation: &Allocation,
        reach: CoreSet,
        housekeeping: CoreSet,
        barred: CoreSet,
    ) -> CoreSet {
        let own = (allocation.home | allocation.free) & (reach - self.closed);
        let lent = reach - housekeeping - self.closed - barred;
        let last_resort = reach.iter().next_back().into_iter().collect();
        (own.or(reach & housekeeping) | lent).or(last_resort)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(list: &str) -> CoreSet {
        list.parse().unwrap()
    }

    /// Harvest's cores, where a Primary owns 1-2 of two physical cores, 0-1 and 2-3, and 4 is free.
    fn lent(lending: Lending, means: Capabilities, buffer_cores: usize) -> (String, usize) {
        let mut topology = Topology::flat(set("0-4"));
        for core in 0..4 {
            topology
                .siblings
                .insert(CoreId(core), [core, core ^ 1].map(CoreId).into_iter().collect());
        }
        let allocation = Allocation { primaries: vec![set("1-2")], home: set("3"), free: set("4") };
        let terms = decide(
            &topology,
            &lending,
            means,
            &allocation,
            &[Throttle { buffer_cores, ..Throttle::default() }],
        );
        let cores = terms.harvest_cores(&allocation, set("0-4"), set("0"), CoreSet::default());
        (cores.to_string(), terms.notes.len())
    }

    #[test]
    fn a_pause_leaves_harvest_its_own_cores() {
        let cores = |buffer| lent(Lending::default(), Capabilities::default(), buffer).0;
        assert_eq!([0, 1, 2].map(cores), ["1-4", "2-4", "3-4"]);
    }

    #[test]
    fn isolation_that_cannot_be_enforced_stops_lending() {
        let module = |flags| Capabilities { module: Some(flags), ..Capabilities::default() };
        let barrier = || Lending { branch_barrier: true, ..Lending::default() };
        assert_eq!(lent(barrier(), module(7), 0), ("1-4".into(), 0));
        assert_eq!(lent(barrier(), module(3), 0), ("3-4".into(), 1));
        let siblings = || Lending { exclusive_siblings: true, ..Lending::default() };
        assert_eq!(lent(siblings(), Capabilities::default(), 0), ("4".into(), 1));
        assert_eq!(lent(siblings(), Capabilities { module: None, has_core_scheduling: true }, 0).0, "1-4");
    }
}
