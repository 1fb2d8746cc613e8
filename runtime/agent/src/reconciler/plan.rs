//! One round's decisions: each workload's cores, each guard's throttle, and the changes they need.
//!
//! Cores are decided for every workload, from what is already known. Files and threads are read
//! only for a workload that has just been inspected, or whose cores have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use manx_host::cgroup::Trees;
use manx_host::cpuset::Cpusets;
use manx_policy::allocation::{
    self, Allocation, Demand, EmulatorRequest, PrimaryRequest, Requests, allocate,
};
use manx_policy::guard::{CoreLimits, Limits, Throttle};
use manx_policy::lending::{self, Capabilities, LendingPlan};
use manx_protocol::config::AgentConfig;
use manx_types::lending::CorePolicy;
use manx_types::{CoreSet, Topology};

use super::group_index::{GroupIndex, Unions};
use super::shortages::shortages;
use crate::harvest::change::Change;
use crate::harvest::tracker::Layout;
use crate::workloads::{Kind, Need, Placement, Workload};

/// A workload that is kept from many Primaries' cores has a note for only this many of them.
const MAX_NAMED: usize = 3;

/// What a round is decided from, besides the workloads.
pub(super) struct Planner<'a> {
    pub config: &'a AgentConfig,
    pub topology: &'a Topology,
    pub trees: &'a Trees,
    pub capabilities: Capabilities,
    pub has_autogroups: bool,
    pub has_region: bool,
    pub previous_dedicated: CoreSet,
    /// Each Primary's step on the guard's ladder of cores, by name.
    pub guard_steps: &'a BTreeMap<String, usize>,
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    pub allocation: Allocation,
    pub policies: Vec<CorePolicy>,
    /// In the order of the workloads.
    pub changes: Vec<Vec<Change>>,
    pub notes: BTreeSet<String>,
}

impl Planner<'_> {
    pub fn plan(&self, workloads: &mut [Workload]) -> Plan {
        workloads.iter_mut().for_each(|workload| self.survey(workload));
        let mut plan = Plan { allocation: self.allocate(workloads), ..Plan::default() };
        let has_harvest = workloads.iter().any(Workload::is_harvest);

        let mut primaries: Vec<_> =
            workloads.iter_mut().filter(|workload| workload.is_primary()).collect();
        let mut throttles = Vec::new();
        for (index, primary) in primaries.iter_mut().enumerate() {
            primary.cores = plan.allocation.primaries[index];
            primary.emulator_cores = plan.allocation.emulator_cores(index);
            throttles.push(self.throttle(primary));
        }
        let lending_plan = lending::decide(
            self.topology,
            self.config.lending.isolation(self.capabilities),
            self.capabilities,
            &plan.allocation,
            &throttles,
        );
        for ((primary, &buffer), throttle) in
            primaries.iter_mut().zip(&lending_plan.buffers).zip(throttles)
        {
            (primary.buffer, primary.throttle) = (buffer, throttle);
        }
        plan.notes.extend(shortages(&primaries));

        plan.changes = self.idle(workloads);
        for (index, cores) in self.lend(workloads, &lending_plan, &mut plan) {
            workloads[index].cores = cores;
        }
        let layouts = self.layouts(workloads, &plan.allocation);
        self.confine_all(workloads, &layouts, &mut plan.changes);
        plan.notes.extend(lending_plan.notes.into_iter().filter(|_| has_harvest));
        plan.notes.extend(
            workloads.iter().filter(|workload| workload.is_displaced && !workload.has_server).map(
                |workload| {
                    format!(
                        "{} has no threads, because narrower rules have them all",
                        workload.name()
                    )
                },
            ),
        );
        plan.policies = lending_plan.policies;
        plan
    }

    fn survey(&self, workload: &mut Workload) {
        let is_primary = workload.is_primary();
        let Workload { kind, tracker, inspection, placement, .. } = workload;
        if let Kind::Server(registration) = kind {
            placement.constraints.allowed = registration.allowed & self.topology.online;
        } else if inspection.is_fresh {
            placement.constraints = tracker.constraints(self.topology, self.trees);
            placement.emulator = (is_primary && tracker.vcpus() > 0)
                .then(|| tracker.emulator_request(placement.constraints.allowed, self.topology));
        }
        if inspection.is_fresh {
            let path = tracker.record.source.path();
            placement.cpuset = path.map(Into::into).or_else(|| tracker.cpuset_of_threads());
            placement.scheduling_group =
                is_primary.then(|| tracker.scheduling_group(self.trees)).flatten();
        }
    }

    fn allocate(&self, workloads: &[Workload]) -> Allocation {
        // An affinity cannot be empty, so work that is lent nothing must have somewhere else to be.
        let needs_dedicated = workloads.iter().any(Workload::is_harvest)
            && self.config.agent.housekeeping_cpus.is_empty()
            && lending::lacks_flushing(
                self.config.lending.isolation(self.capabilities),
                self.capabilities,
            );
        let mut requests = Requests {
            housekeeping: self.config.agent.housekeeping_cpus,
            harvest_cores: self.config.lending.harvest_cores.or(needs_dedicated.then_some(1)),
            previous_dedicated: self.previous_dedicated,
            ..Requests::default()
        };
        for workload in workloads {
            let constraints = workload.placement.constraints;
            if workload.is_harvest() {
                requests.harvests.push(constraints);
            }
            if !workload.is_primary() {
                continue;
            }
            let is_alone = workloads.len() == 1 && requests.housekeeping.is_empty();
            // Only a server that has all of a core's threads may set its frequency.
            let may_spread = is_alone && workload.is_server() && !self.config.power.frequency;
            let demand = match workload.demand() {
                // A server that has the machine to itself is faster on separate physical cores.
                Demand::Count(count) if may_spread => {
                    let fresh =
                        Some(constraints.allowed - workload.worn).filter(|it| it.len() >= count);
                    let from = fresh.unwrap_or(constraints.allowed);
                    Demand::Exactly(allocation::separate_cores(self.topology, from, count))
                }
                demand => demand,
            };
            // A starting VM had every spare core until its vCPUs appeared, and must not keep those.
            let is_kept = matches!(demand, Demand::Count(count) if workload.cores.len() <= count);
            let previous = if is_kept { workload.cores } else { CoreSet::default() };
            if let Some(emulator) = workload.placement.emulator {
                let wants_pool = !workload.is_sized_by_rule();
                let request = EmulatorRequest {
                    pinned: emulator.pinned,
                    allowed: if wants_pool { emulator.allowed } else { CoreSet::default() },
                    busy_cores: workload.meter.emulator_cores_used(),
                    previous: workload.emulator_cores,
                };
                requests.emulators.insert(requests.primaries.len(), request);
            }
            requests.primaries.push(PrimaryRequest {
                demand,
                constraints,
                previous,
                worn: workload.worn,
            });
        }
        allocate(self.topology, &requests)
    }

    /// Works out the Primary's settings for the guard, and what its present step allows.
    fn throttle(&self, primary: &mut Workload) -> Throttle {
        let (settings, lending, guard) =
            (primary.settings(), &self.config.lending, &self.config.guard);
        let micros = |us: std::num::NonZeroU32| Duration::from_micros(us.get().into());
        let limits = CoreLimits {
            configured: Throttle {
                region_step: 0,
                threshold_us: settings.idle_threshold_us.unwrap_or(lending.idle_threshold_us).0,
                buffer_cores: settings.buffer_cores.unwrap_or(lending.buffer_cores),
            },
            cores: primary.cores.len(),
            has_threshold: self.capabilities.module.is_some(),
            has_region: self.has_region,
        };
        primary.limits = Limits {
            cores: limits,
            max_delay: micros(settings.max_delay_us.unwrap_or(guard.max_delay_us)),
            latency_target: settings.latency_target_us.map(micros),
            relax_after: Duration::from_secs(guard.relax_seconds.get().into()),
            min_disk_bytes_per_second: u64::from(guard.min_disk_mib.get()) << 20,
        };
        let step = self.guard_steps.get(primary.name()).copied().unwrap_or(0);
        let last_step = std::mem::replace(&mut primary.guard_step, step);
        let throttle = limits.throttle(step);
        if throttle.region_step != primary.throttle.region_step {
            let share = 100 >> throttle.region_step;
            tracing::info!(
                "{}: the guard gives Harvest work {share}% of its region",
                primary.name()
            );
        } else if step != last_step && throttle != primary.throttle {
            tracing::info!(
                "{}: the guard lends {} of {} cores, after {} µs idle",
                primary.name(),
                limits.cores - throttle.buffer_cores,
                limits.cores,
                throttle.threshold_us
            );
        }
        throttle
    }

    /// The index and the cores of each Harvest workload.
    fn lend(
        &self,
        workloads: &[Workload],
        lending_plan: &LendingPlan,
        plan: &mut Plan,
    ) -> Vec<(usize, CoreSet)> {
        // The groups' weights matter with the module too: it cannot stop a thread that is inside a
        // system call, or a kernel worker.
        let rivals = workloads.iter().enumerate().filter(|(_, it)| it.is_primary());
        let rivals = GroupIndex::new(rivals.filter_map(|(index, primary)| {
            let ungrouped = self.trees.cpu.is_none().then_some(Path::new(""));
            Some((primary.placement.scheduling_group.as_deref().or(ungrouped)?, index))
        }));
        let all = rivals.workloads(rivals.under(Path::new("")));
        let rivals_cores = Unions::new(all.map(|index| workloads[index].all_cores()).collect());

        let mut given = Vec::new();
        for (index, harvest) in workloads.iter().enumerate().filter(|(_, it)| it.is_harvest()) {
            let suitable = harvest.placement.constraints.suitable();
            let beside = harvest.placement.unyielding.iter().flat_map(|it| rivals.beside(it));
            let beside =
                Vec::from_iter(beside.filter(|it| rivals_cores.of(it).intersects(suitable)));
            let barred = beside.iter().map(|range| rivals_cores.of(range)).collect();
            let named = beside.into_iter().flat_map(|range| rivals.workloads(range));
            let named =
                named.map(|it| &workloads[it]).filter(|it| it.all_cores().intersects(suitable));
            plan.notes.extend(named.take(MAX_NAMED).map(|primary| {
                format!(
                    "{} is not lent {}'s cores, because cpu.idle yields only to sibling groups; \
                     move it to a top-level slice with CPUWeight=idle",
                    harvest.name(),
                    primary.name()
                )
            }));
            given.push((index, self.harvest_cores(harvest, barred, lending_plan, plan)));
        }
        given
    }

    /// `barred` are the cores of the Primaries that it would not yield to.
    fn harvest_cores(
        &self,
        harvest: &Workload,
        barred: CoreSet,
        lending_plan: &LendingPlan,
        plan: &mut Plan,
    ) -> CoreSet {
        let (name, constraints) = (harvest.name(), harvest.placement.constraints.suitable());
        // The module holds a thread on a closed core.
        let unenforced = match self.capabilities.module {
            Some(_) => barred,
            None => barred | lending_plan.closed,
        };
        let (allocation, housekeeping) = (&plan.allocation, self.config.agent.housekeeping_cpus);
        let cores = lending_plan.harvest_cores(allocation, constraints, housekeeping, barred);
        let mut own = allocation.dedicated | allocation.free | housekeeping;
        if self.config.lending.isolation(self.capabilities).exclusive_siblings {
            own -= self.topology.whole_cores(allocation.owned());
        }
        let consequence = match cores & unenforced {
            forced if !forced.is_empty() => {
                Some(format!("it runs on core {forced}, which should not be lent"))
            }
            _ if constraints.intersects(own) => None,
            _ => Some("it waits while its Primaries are busy".into()),
        };
        plan.notes.extend(consequence.map(|consequence| {
            format!("{name} has no core of its own, so {consequence}; set `harvest_cores`, or widen its pinning")
        }));
        cores
    }

    fn idle(&self, workloads: &mut [Workload]) -> Vec<Vec<Change>> {
        let is_due = |workload: &Workload| workload.is_harvest() && workload.inspection.is_fresh;
        let top = self.trees.cpu.as_ref().map(|top| top.path());
        let group_of = |(index, primary): (usize, &Workload)| match primary.source().path() {
            Some(path) => Some((top?.join(path), index)),
            None => Some((primary.placement.scheduling_group.clone()?, index)),
        };
        let primaries = workloads.iter().enumerate().filter(|(_, it)| it.is_primary());
        let primaries = GroupIndex::new(primaries.filter_map(group_of));
        let holds_primary = |group: &Path| !primaries.under(group).is_empty();
        // Cookies also part Harvest jobs from each other, so by default they are the last resort.
        let by_default =
            self.capabilities.module.is_none() && workloads.iter().any(Workload::is_primary);
        let gives_cookies = self.capabilities.has_core_scheduling
            && self.config.lending.exclusive_siblings.unwrap_or(by_default);
        let idle = |workload: &mut Workload| {
            if !is_due(workload) {
                return Vec::new();
            }
            let Workload { tracker, placement, .. } = workload;
            let mut changes = tracker.make_idle(self.trees, &holds_primary);
            if gives_cookies {
                changes.extend(tracker.separate_siblings());
            }
            placement.unyielding = tracker.unyielding_groups(self.trees, self.has_autogroups);
            changes
        };
        workloads.iter_mut().map(idle).collect()
    }

    /// Where each workload's threads go, once every workload has its cores.
    fn layouts(&self, workloads: &[Workload], allocation: &Allocation) -> Vec<Layout> {
        let mut primary_indexes = 0..;
        let layout = |workload: &Workload| {
            let Workload { cores, placement, .. } = workload;
            let index = workload.is_primary().then(|| primary_indexes.next()).flatten();
            let emulator = match index.and_then(|index| allocation.emulators.get(&index)) {
                None => *cores,
                Some(_) if workload.is_sized_by_rule() => *cores - placement.constraints.pinned,
                Some(given) if given.has_room => given.pooled,
                // The kernel wakes a thread on whichever of these is idle.
                Some(given) => given.pooled | *cores | self.config.agent.housekeeping_cpus,
            };
            Layout {
                cores: *cores,
                allowed: placement.constraints.allowed,
                emulator,
                emulator_pins: placement.emulator.unwrap_or_default().pinned,
            }
        };
        workloads.iter().map(layout).collect()
    }

    /// Confines the workloads that have just been inspected, or whose cores have changed.
    fn confine_all(
        &self,
        workloads: &mut [Workload],
        layouts: &[Layout],
        changes: &mut [Vec<Change>],
    ) {
        let all = || workloads.iter().enumerate();
        let cpusets =
            GroupIndex::new(all().filter_map(|(at, it)| Some((it.placement.cpuset.as_ref()?, at))));
        let is_due = |&(index, it): &(usize, &Workload)| {
            !it.is_server()
                && (it.inspection.is_fresh || layouts[index] != it.placement.confined_to)
        };
        let due = all().filter(is_due).map(|(index, workload)| {
            let inside = workload.source().path().map(|outer| cpusets.under(outer));
            (index, cpusets.workloads(inside.unwrap_or_default()).any(|other| other != index))
        });
        let limits = Cpusets::new(self.trees, self.topology);
        for (index, holds_others) in Vec::from_iter(due) {
            let (workload, changes) = (&mut workloads[index], &mut changes[index]);
            if !workload.inspection.is_fresh && workload.tracker.reread(&limits) {
                workload.inspection.turn.ask(Need::Soon);
            }
            workload.placement.confined_to = layouts[index];
            self.confine(workload, holds_others, changes);
        }
    }

    fn confine(&self, workload: &mut Workload, holds_others: bool, changes: &mut Vec<Change>) {
        // A cpuset would also bind nested workloads' threads, and would make libvirt's pinning
        // fail.
        let may_use_cpuset =
            !workload.is_domain && workload.source().path().is_some() && !holds_others;

        let Workload { tracker, placement: Placement { confined_to: layout, .. }, .. } = workload;
        let online = self.topology.online;
        let of_cpuset = Some(&*layout).filter(|layout| may_use_cpuset && !layout.cores.is_empty());
        changes.extend(tracker.set_cpuset(of_cpuset, self.trees, online));
        let is_reset = changes.iter().any(Change::resets_masks);
        changes.extend(tracker.set_affinities(layout, is_reset, online));
    }
}
