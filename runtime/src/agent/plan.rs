//! One round of decisions: cores for everyone, the guards' restraint, and the changes they mean.

use std::collections::BTreeSet;
use std::time::Duration;

use super::roster::{Kind, Workload};
use crate::CoreSet;
use crate::allocation::{Allocation, Claim, Demand, Reach, Requests, allocate};
use crate::config::AgentConfig;
use crate::hardware::cgroup::Trees;
use crate::hardware::lend_device::Policy;
use crate::hardware::topology::Topology;
use crate::harvest::change::Change;
use crate::harvest::guard::{Guard, Limits, Observation, Restraint};
use crate::harvest::terms::{self, Means, Terms};

/// What a round is decided from, besides the workloads.
pub(super) struct Scene<'a> {
    pub config: &'a AgentConfig,
    pub topology: &'a Topology,
    pub trees: &'a Trees,
    pub means: Means,
    pub has_autogroups: bool,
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

fn demand(workload: &Workload) -> Demand {
    let terms = workload.terms();
    let vcpus = Some(workload.custody.vcpus())
        .filter(|&count| count > 0 && matches!(workload.kind, Kind::Primary(_)));
    let count = terms.cores.map(usize::from).or(vcpus);
    terms.cpus.map(Demand::Exactly).or(count.map(Demand::Count)).unwrap_or(Demand::Rest)
}

impl Scene<'_> {
    pub fn plan(&self, workloads: &mut [Workload]) -> Plan {
        let reaches: Vec<_> = workloads.iter().map(|workload| self.reach(workload)).collect();
        let mut plan = Plan { allocation: self.allocate(workloads, &reaches), ..Plan::default() };
        let has_harvest = workloads.iter().any(Workload::is_harvest);

        let mut primaries: Vec<_> =
            workloads.iter_mut().filter(|workload| !workload.is_harvest()).collect();
        let mut restraints = Vec::new();
        for (primary, &cores) in primaries.iter_mut().zip(&plan.allocation.primaries) {
            primary.cores = cores;
            restraints.push(self.restrain(primary, has_harvest));
        }
        let terms = terms::decide(
            self.topology,
            &self.config.lending,
            self.means,
            &plan.allocation,
            &restraints,
        );
        for ((primary, &buffer), restraint) in
            primaries.iter_mut().zip(&terms.buffers).zip(restraints)
        {
            (primary.buffer, primary.threshold_us) = (buffer, restraint.threshold_us);
        }
        plan.notes.extend(shortages(&primaries));

        for (index, reach) in reaches.iter().enumerate() {
            if workloads[index].is_harvest() {
                workloads[index].cores =
                    self.harvest_cores(&workloads[index], reach, workloads, &terms, &mut plan);
            }
            plan.changes.push(self.changes(workloads, index, reach));
        }
        plan.notes.extend(terms.notes.into_iter().filter(|_| has_harvest));
        plan.policies = terms.policies;
        plan
    }

    fn reach(&self, workload: &Workload) -> Reach {
        match &workload.kind {
            Kind::Tenant(tenancy) => {
                Reach { allowed: tenancy.allowed & self.topology.online, ..Reach::default() }
            }
            _ => workload.custody.reach(self.topology),
        }
    }

    fn allocate(&self, workloads: &[Workload], reaches: &[Reach]) -> Allocation {
        let mut requests = Requests {
            housekeeping: self.config.agent.housekeeping_cpus,
            harvest_cores: self.config.lending.harvest_cores,
            previous_home: self.previous_home,
            ..Requests::default()
        };
        for (workload, &reach) in workloads.iter().zip(reaches) {
            if workload.is_harvest() {
                requests.harvests.push(reach);
                continue;
            }
            let demand = demand(workload);
            // A machine that is starting has had the rest until its vCPUs appeared.
            let is_kept = matches!(demand, Demand::Count(count) if workload.cores.len() <= count);
            let previous = if is_kept { workload.cores } else { CoreSet::default() };
            requests.primaries.push(Claim { demand, reach, previous });
        }
        allocate(self.topology, &requests)
    }

    fn restrain(&self, primary: &mut Workload, has_harvest: bool) -> Restraint {
        let (terms, lending, guard) = (primary.terms(), &self.config.lending, &self.config.guard);
        let micros = |us: std::num::NonZeroU32| Duration::from_micros(us.get().into());
        let limits = Limits {
            configured: Restraint {
                threshold_us: terms.idle_threshold_us.unwrap_or(lending.idle_threshold_us).0,
                buffer_cores: terms.buffer_cores.unwrap_or(lending.buffer_cores),
            },
            cores: primary.cores.len(),
            has_threshold: self.means.module.is_some(),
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
        if level != primary.guard.level() {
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

    fn harvest_cores(
        &self,
        harvest: &Workload,
        reach: &Reach,
        all: &[Workload],
        terms: &Terms,
        plan: &mut Plan,
    ) -> CoreSet {
        let (name, reach) = (harvest.name(), reach.suitable());
        let mut barred = CoreSet::default();
        if self.means.module.is_none() && !harvest.custody.threads.is_empty() {
            let scope = harvest.custody.yields_within(self.trees, self.has_autogroups);
            for primary in
                all.iter().filter(|other| !other.is_harvest() && other.cores.meets(reach))
            {
                let group = primary.custody.scheduling_group(self.trees);
                let yields = match (&scope, group) {
                    (Some(scope), Some(group)) => group.starts_with(scope),
                    _ => {
                        primary.custody.threads.is_empty()
                            || self.trees.cpu.is_none() && !self.has_autogroups
                    }
                };
                if !yields {
                    barred |= primary.cores;
                    plan.notes.insert(format!(
                        "{name} gets none of {}'s cores, because cpu.idle yields only to sibling \
                         groups; load the module, or move it to a top-level slice with \
                         CPUWeight=idle",
                        primary.name()
                    ));
                }
            }
        }
        let housekeeping = self.config.agent.housekeeping_cpus;
        let allocation = &plan.allocation;
        if !reach.meets(allocation.home | allocation.free | housekeeping) {
            plan.notes.insert(format!(
                "{name} has no core of its own, so it waits while its Primaries are busy; set \
                 `harvest_cores`, or widen its pinning"
            ));
        }
        terms.harvest_cores(allocation, reach, housekeeping, barred)
    }

    fn changes(&self, workloads: &mut [Workload], index: usize, reach: &Reach) -> Vec<Change> {
        let path = workloads[index].source().path();
        let is_inside = |other: &Workload| {
            other
                .source()
                .path()
                .zip(path)
                .is_some_and(|(inner, outer)| inner != outer && inner.starts_with(outer))
        };
        let has_nested = workloads.iter().any(is_inside);
        let has_lodger = || {
            let pids = workloads.iter().filter(|other| other.source().path().is_none());
            let mut groups = pids.filter_map(|other| other.custody.cpuset_of_threads());
            groups.any(|group| path.is_some_and(|path| group.starts_with(path)))
        };
        // A cpuset would bind others' threads too, and would make libvirt's own pinning fail.
        let may_use_cpuset =
            !has_nested && !workloads[index].is_domain && path.is_some() && !has_lodger();

        let workload = &mut workloads[index];
        let (is_harvest, custody) = (workload.is_harvest(), &mut workload.custody);
        let mut changes = Vec::new();
        if is_harvest {
            changes = custody.make_idle(self.trees);
            if self.config.lending.exclusive_siblings && self.means.has_core_scheduling {
                changes.extend(custody.separate_siblings());
            }
        }
        if !matches!(workload.kind, Kind::Tenant(_)) && !workload.cores.is_empty() {
            let cpuset = custody.cpuset(self.trees).filter(|_| may_use_cpuset);
            changes.extend(custody.confine(workload.cores, reach, cpuset, self.topology.online));
        }
        changes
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
