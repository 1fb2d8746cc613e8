//! One round of decisions: cores for everyone, the guards' restraint, and the changes they mean.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use manx_host::cgroup::Trees;
use manx_host::lend_device::Policy;
use manx_policy::allocation::{Allocation, Constraints, Demand, PrimaryRequest, Requests, allocate};
use manx_policy::guard::{Guard, Limits, Observation, Throttle};
use manx_policy::lending::{self, Capabilities, LendingPlan};
use manx_protocol::config::AgentConfig;
use manx_types::{CoreSet, Topology};

use crate::harvest::change::Change;
use crate::workloads::{Kind, Workload};


/// What a round is decided from, besides the workloads.
pub(super) struct Planner<'a> {
    pub config: &'a AgentConfig,
    pub topology: &'a Topology,
    pub trees: &'a Trees,
    pub means: Capabilities,
    pub has_autogroups: bool,
    pub has_region: bool,
    pub previous_home: CoreSet,
    pub now: Duration,
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    pub allocation: Allocation,
    pub policies: Vec<Policy>,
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
    let terms = workload.terms();
    let vcpus = Some(workload.custody.vcpus())
        .filter(|&count| count > 0 && matches!(workload.kind, Kind::Primary(_)));
    let count = terms.cores.map(usize::from).or(vcpus);
    terms.cpus.map(Demand::Exactly).or(count.map(Demand::Count)).unwrap_or(Demand::Rest)
}

impl Planner<'_> {
    pub fn plan(&self, workloads: &mut [Workload]) -> Plan {
        let reaches: Vec<_> = workloads.iter().map(|workload| self.reach(workload)).collect();
        let mut plan = Plan { allocation: self.allocate(workloads, &reaches), ..Plan::default() };
        let has_harvest = workloads.iter().any(Workload::is_harvest);

        let mut primaries: Vec<_> =
            workloads.iter_mut().filter(|workload| workload.is_primary()).collect();
        let mut restraints = Vec::new();
        for (primary, &cores) in primaries.iter_mut().zip(&plan.allocation.primaries) {
            primary.cores = cores;
            restraints.push(self.restrain(primary, has_harvest));
        }
        let terms = lending::decide(
            self.topology,
            &self.config.lending,
            self.means,
            &plan.allocation,
            &restraints,
        );
        for ((primary, &buffer), restraint) in
            primaries.iter_mut().zip(&terms.buffers).zip(restraints)
        {
            (primary.buffer, primary.restraint) = (buffer, restraint);
        }
        plan.notes.extend(shortages(&primaries));

        let places: Vec<_> = workloads.iter().map(|workload| self.place(workload)).collect();
        plan.changes = self.idle(workloads, &places);
        for (index, reach) in reaches.iter().enumerate() {
            if workloads[index].is_harvest() {
                workloads[index].cores = self.harvest_cores(
                    &workloads[index],
                    reach,
                    workloads.iter().zip(&places),
                    &terms,
                    &mut plan,
                );
            }
            let holds_others = workloads[index].source().path().is_some_and(|outer| {
                let mut others = places.iter().enumerate().filter(|&(at, _)| at != index);
                others.any(|(_, other)| {
                    other.cpuset.as_ref().is_some_and(|inner| inner.starts_with(outer))
                })
            });
            self.confine(&mut workloads[index], holds_others, reach, &mut plan.changes[index]);
        }
        plan.notes.extend(terms.notes.into_iter().filter(|_| has_harvest));
        plan.notes.extend(
            workloads.iter().filter(|workload| workload.is_displaced && !workload.has_tenant).map(
                |workload| {
                    format!(
                        "{} has no threads, because narrower rules have them all",
                        workload.name()
                    )
                },
            ),
        );
        plan.policies = terms.policies;
        plan
    }

    fn reach(&self, workload: &Workload) -> Constraints {
        match &workload.kind {
            Kind::Tenant(tenancy) => {
                Constraints { allowed: tenancy.allowed & self.topology.online, ..Constraints::default() }
            }
            _ => workload.custody.reach(self.topology, self.trees),
        }
    }

    fn place(&self, workload: &Workload) -> Place {
        let (custody, path) = (&workload.custody, workload.source().path());
        Place {
            scheduling_group: workload
                .is_primary()
                .then(|| custody.scheduling_group(self.trees))
                .flatten(),
            cpuset: path.map(Into::into).or_else(|| custody.cpuset_of_threads()),
        }
    }

    fn allocate(&self, workloads: &[Workload], reaches: &[Constraints]) -> Allocation {
        // An affinity cannot be empty, so work that is lent nothing must have somewhere else to be.
        let needs_home = workloads.iter().any(Workload::is_harvest)
            && self.config.agent.housekeeping_cpus.is_empty()
            && lending::lacks_flushing(&self.config.lending, self.means);
        let mut requests = Requests {
            housekeeping: self.config.agent.housekeeping_cpus,
            harvest_cores: self.config.lending.harvest_cores.or(needs_home.then_some(1)),
            previous_home: self.previous_home,
            ..Requests::default()
        };
        for (workload, &reach) in workloads.iter().zip(reaches) {
            if workload.is_harvest() {
                requests.harvests.push(reach);
            }
            if !workload.is_primary() {
                continue;
            }
            let is_alone = workloads.len() == 1 && requests.housekeeping.is_empty();
            let demand = match demand(workload) {
                // With nobody to keep off its siblings, a server is faster on separate cores.
                Demand::Count(count) if is_alone && workload.is_tenant() => {
                    let fresh = Some(reach.allowed - workload.worn).filter(|it| it.len() >= count);
                    Demand::Exactly(fresh.unwrap_or(reach.allowed).iter().take(count).collect())
                }
                demand => demand,
            };
            // A machine that is starting has had the rest until its vCPUs appeared.
            let is_kept = matches!(demand, Demand::Count(count) if workload.cores.len() <= count);
            let previous = if is_kept { workload.cores } else { CoreSet::default() };
            requests.primaries.push(PrimaryRequest { demand, reach, previous, worn: workload.worn });
        }
        allocate(self.topology, &requests)
    }

    fn restrain(&self, primary: &mut Workload, has_harvest: bool) -> Throttle {
        let (terms, lending, guard) = (primary.terms(), &self.config.lending, &self.config.guard);
        let micros = |us: std::num::NonZeroU32| Duration::from_micros(us.get().into());
        let limits = Limits {
            configured: Throttle {
                region_step: 0,
                threshold_us: terms.idle_threshold_us.unwrap_or(lending.idle_threshold_us).0,
                buffer_cores: terms.buffer_cores.unwrap_or(lending.buffer_cores),
            },
            cores: primary.cores.len(),
            has_threshold: self.means.module.is_some(),
            has_region: self.has_region,
            max_delay: micros(terms.max_delay_us.unwrap_or(guard.max_delay_us)),
            latency_target: terms.latency_target_us.map(micros),
            relax_after: Duration::from_secs(guard.relax_seconds.get().into()),
        };
        let seen = Observation {
            waited: Duration::from_nanos(primary.meter.waiting_ns),
            turns: primary.meter.turns,
            worst_report: primary.worst_report.take(),
        };
        let level = primary.guard.level();
        if guard.enabled && has_harvest {
            primary.guard.observe(&limits, self.now, seen);
        } else {
            primary.guard = Guard::default();
        }
        let restraint = primary.guard.restraint(&limits);
        if restraint.region_step != primary.restraint.region_step {
            let share = 100 >> restraint.region_step;
            tracing::info!(
                "{}: the guard gives Harvest work {share}% of its region",
                primary.name()
            );
        } else if level != primary.guard.level() {
            tracing::info!(
                "{}: the guard lends {} of {} cores, after {} µs idle",
                primary.name(),
                limits.cores - restraint.buffer_cores,
                limits.cores,
                restraint.threshold_us
            );
        }
        restraint
    }

    fn harvest_cores<'w>(
        &self,
        harvest: &Workload,
        reach: &Constraints,
        all: impl Iterator<Item = (&'w Workload, &'w Place)>,
        terms: &LendingPlan,
        plan: &mut Plan,
    ) -> CoreSet {
        let (name, reach) = (harvest.name(), reach.suitable());
        let mut barred = CoreSet::default();
        let is_software = self.means.module.is_none();
        for (primary, place) in
            all.filter(|(other, _)| is_software && other.is_primary() && other.cores.meets(reach))
        {
            let yields = match &place.scheduling_group {
                Some(group) => harvest.custody.yields_to(group, self.trees, self.has_autogroups),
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
        let cores = terms.harvest_cores(allocation, reach, housekeeping, barred);
        let consequence = match cores & (terms.closed | barred) {
            forced if is_software && !forced.is_empty() => {
                Some(format!("it runs on core {forced}, which should not be lent"))
            }
            _ if reach.meets(allocation.home | allocation.free | housekeeping) => None,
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
            let mut changes = workload.custody.make_idle(self.trees, &primaries);
            if self.config.lending.exclusive_siblings && self.means.has_core_scheduling {
                changes.extend(workload.custody.separate_siblings());
            }
            changes
        };
        workloads.iter_mut().map(idle).collect()
    }

    fn confine(
        &self,
        workload: &mut Workload,
        holds_others: bool,
        reach: &Constraints,
        changes: &mut Vec<Change>,
    ) {
        if workload.is_tenant() {
            return;
        }

        // A cpuset would bind others' threads too, and would make libvirt's own pinning fail.
        let may_use_cpuset =
            !workload.is_domain && workload.source().path().is_some() && !holds_others;

        let Workload { custody, cores, .. } = workload;
        let (cpuset, online) = (
            Some(*cores).filter(|cores| may_use_cpuset && !cores.is_empty()),
            self.topology.online,
        );
        changes.extend(custody.set_cpuset(cpuset, reach, self.trees, online));
        let is_reset = changes.iter().any(Change::resets_masks);
        changes.extend(custody.set_affinities(*cores, reach, is_reset, online));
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
            .filter(|other| other.cores.meets(primary.cores) && !are_both_unsized(other))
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
