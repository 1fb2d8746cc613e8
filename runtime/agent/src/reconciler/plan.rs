//! One round's decisions: each workload's cores, each guard's throttle, and the changes they need.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use manx_host::cgroup::Trees;
use manx_policy::allocation::{
    Allocation, Constraints, Demand, PrimaryRequest, Requests, allocate,
};
use manx_policy::guard::{CoreLimits, Limits, Throttle};
use manx_policy::lending::{self, Capabilities, LendingPlan};
use manx_protocol::config::AgentConfig;
use manx_types::lending::CorePolicy;
use manx_types::{CoreSet, Topology};

use crate::harvest::change::Change;
use crate::workloads::{Kind, Workload};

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

/// Where a workload is in the cgroup trees.
struct Place {
    scheduling_group: Option<PathBuf>,
    cpuset: Option<PathBuf>,
}

fn demand(workload: &Workload) -> Demand {
    let settings = workload.settings();
    let vcpus = Some(workload.tracker.vcpus())
        .filter(|&count| count > 0 && matches!(workload.kind, Kind::Primary(_)));
    let count = settings.cores.map(usize::from).or(vcpus);
    settings.cpus.map(Demand::Exactly).or(count.map(Demand::Count)).unwrap_or(Demand::Rest)
}

impl Planner<'_> {
    pub fn plan(&self, workloads: &mut [Workload]) -> Plan {
        let all_constraints: Vec<_> =
            workloads.iter().map(|workload| self.constraints(workload)).collect();
        let mut plan =
            Plan { allocation: self.allocate(workloads, &all_constraints), ..Plan::default() };
        let has_harvest = workloads.iter().any(Workload::is_harvest);

        let mut primaries: Vec<_> =
            workloads.iter_mut().filter(|workload| workload.is_primary()).collect();
        let mut throttles = Vec::new();
        for (primary, &cores) in primaries.iter_mut().zip(&plan.allocation.primaries) {
            primary.cores = cores;
            throttles.push(self.throttle(primary));
        }
        let lending_plan = lending::decide(
            self.topology,
            self.config.lending.isolation(),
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

        let places: Vec<_> = workloads.iter().map(|workload| self.place(workload)).collect();
        plan.changes = self.idle(workloads, &places);
        for (index, constraints) in all_constraints.iter().enumerate() {
            if workloads[index].is_harvest() {
                workloads[index].cores = self.harvest_cores(
                    &workloads[index],
                    constraints,
                    workloads.iter().zip(&places),
                    &lending_plan,
                    &mut plan,
                );
            }
            let holds_others = workloads[index].source().path().is_some_and(|outer| {
                let mut others = places.iter().enumerate().filter(|&(at, _)| at != index);
                others.any(|(_, other)| {
                    other.cpuset.as_ref().is_some_and(|inner| inner.starts_with(outer))
                })
            });
            self.confine(
                &mut workloads[index],
                holds_others,
                constraints,
                &mut plan.changes[index],
            );
        }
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

    fn constraints(&self, workload: &Workload) -> Constraints {
        match &workload.kind {
            Kind::Server(registration) => Constraints {
                allowed: registration.allowed & self.topology.online,
                ..Constraints::default()
            },
            _ => workload.tracker.constraints(self.topology, self.trees),
        }
    }

    fn place(&self, workload: &Workload) -> Place {
        let (tracker, path) = (&workload.tracker, workload.source().path());
        Place {
            scheduling_group: workload
                .is_primary()
                .then(|| tracker.scheduling_group(self.trees))
                .flatten(),
            cpuset: path.map(Into::into).or_else(|| tracker.cpuset_of_threads()),
        }
    }

    fn allocate(&self, workloads: &[Workload], all_constraints: &[Constraints]) -> Allocation {
        // An affinity cannot be empty, so work that is lent nothing must have somewhere else to be.
        let needs_dedicated = workloads.iter().any(Workload::is_harvest)
            && self.config.agent.housekeeping_cpus.is_empty()
            && lending::lacks_flushing(self.config.lending.isolation(), self.capabilities);
        let mut requests = Requests {
            housekeeping: self.config.agent.housekeeping_cpus,
            harvest_cores: self.config.lending.harvest_cores.or(needs_dedicated.then_some(1)),
            previous_dedicated: self.previous_dedicated,
            ..Requests::default()
        };
        for (workload, &constraints) in workloads.iter().zip(all_constraints) {
            if workload.is_harvest() {
                requests.harvests.push(constraints);
            }
            if !workload.is_primary() {
                continue;
            }
            let is_alone = workloads.len() == 1 && requests.housekeeping.is_empty();
            let demand = match demand(workload) {
                // A server that has the machine to itself is faster on separate physical cores.
                Demand::Count(count) if is_alone && workload.is_server() => {
                    let fresh =
                        Some(constraints.allowed - workload.worn).filter(|it| it.len() >= count);
                    Demand::Exactly(
                        fresh.unwrap_or(constraints.allowed).iter().take(count).collect(),
                    )
                }
                demand => demand,
            };
            // A starting VM had every spare core until its vCPUs appeared, and must not keep those.
            let is_kept = matches!(demand, Demand::Count(count) if workload.cores.len() <= count);
            let previous = if is_kept { workload.cores } else { CoreSet::default() };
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

    fn harvest_cores<'w>(
        &self,
        harvest: &Workload,
        constraints: &Constraints,
        all: impl Iterator<Item = (&'w Workload, &'w Place)>,
        lending_plan: &LendingPlan,
        plan: &mut Plan,
    ) -> CoreSet {
        let (name, constraints) = (harvest.name(), constraints.suitable());
        let mut barred = CoreSet::default();
        let is_software = self.capabilities.module.is_none();
        for (primary, place) in all.filter(|(other, _)| {
            is_software && other.is_primary() && other.cores.intersects(constraints)
        }) {
            let yields = match &place.scheduling_group {
                Some(group) => harvest.tracker.yields_to(group, self.trees, self.has_autogroups),
                None => self.trees.cpu.is_some() || !self.has_autogroups,
            };
            if !yields {
                barred |= primary.cores;
                plan.notes.insert(format!(
                    "{name} is not lent {}'s cores, because cpu.idle yields only to sibling groups; \
                     load the module, or move it to a top-level slice with CPUWeight=idle",
                    primary.name()
                ));
            }
        }
        let (allocation, housekeeping) = (&plan.allocation, self.config.agent.housekeeping_cpus);
        let cores = lending_plan.harvest_cores(allocation, constraints, housekeeping, barred);
        let consequence = match cores & (lending_plan.closed | barred) {
            forced if is_software && !forced.is_empty() => {
                Some(format!("it runs on core {forced}, which should not be lent"))
            }
            _ if constraints.intersects(allocation.dedicated | allocation.free | housekeeping) => {
                None
            }
            _ => Some("it waits while its Primaries are busy".into()),
        };
        plan.notes.extend(consequence.map(|consequence| {
            format!("{name} has no core of its own, so {consequence}; set `harvest_cores`, or widen its pinning")
        }));
        cores
    }

    fn idle(&self, workloads: &mut [Workload], places: &[Place]) -> Vec<Vec<Change>> {
        let top = self.trees.cpu.as_ref().map(|top| top.path());
        let group_of = |(primary, place): (&Workload, &Place)| match primary.source().path() {
            Some(path) => Some(top?.join(path)),
            None => place.scheduling_group.clone(),
        };
        let primaries: Vec<_> = workloads
            .iter()
            .zip(places)
            .filter(|(workload, _)| workload.is_primary())
            .filter_map(group_of)
            .collect();
        let idle = |workload: &mut Workload| {
            if !workload.is_harvest() {
                return Vec::new();
            }
            let mut changes = workload.tracker.make_idle(self.trees, &primaries);
            if self.config.lending.exclusive_siblings && self.capabilities.has_core_scheduling {
                changes.extend(workload.tracker.separate_siblings());
            }
            changes
        };
        workloads.iter_mut().map(idle).collect()
    }

    fn confine(
        &self,
        workload: &mut Workload,
        holds_others: bool,
        constraints: &Constraints,
        changes: &mut Vec<Change>,
    ) {
        if workload.is_server() {
            return;
        }

        // A cpuset would also bind nested workloads' threads, and would make libvirt's pinning
        // fail.
        let may_use_cpuset =
            !workload.is_domain && workload.source().path().is_some() && !holds_others;

        let Workload { tracker, cores, .. } = workload;
        let (cpuset, online) = (
            Some(*cores).filter(|cores| may_use_cpuset && !cores.is_empty()),
            self.topology.online,
        );
        changes.extend(tracker.set_cpuset(cpuset, constraints, self.trees, online));
        let is_reset = changes.iter().any(Change::resets_masks);
        changes.extend(tracker.set_affinities(*cores, constraints, is_reset, online));
    }
}

fn shortages(primaries: &[&mut Workload]) -> Vec<String> {
    let mut notes = Vec::new();
    for (index, primary) in primaries.iter().enumerate() {
        let (name, has) = (primary.name(), primary.cores.len());
        match demand(primary) {
            Demand::Count(count) if has < count => {
                notes.push(format!("{name} has {has} of the {count} cores that it needs"))
            }
            Demand::Exactly(listed) if !primary.cores.covers(listed) => {
                notes.push(format!(
                    "{name} lacks core {}, which is offline",
                    listed - primary.cores
                ));
            }
            _ => {}
        }
        let are_both_unsized =
            |other: &Workload| demand(other) == Demand::Rest && demand(primary) == Demand::Rest;
        for other in primaries[..index]
            .iter()
            .filter(|other| other.cores.intersects(primary.cores) && !are_both_unsized(other))
        {
            notes.push(format!(
                "{} and {name} share core {}",
                other.name(),
                other.cores & primary.cores
            ));
        }
    }
    notes
}
