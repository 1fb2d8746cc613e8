//! Lends cores: plans a round, journals it, and instructs the manx_lend module.

use std::collections::BTreeMap;
use std::path::Path;

use manx_host::cgroup::Trees;
use manx_host::lend_device::LendDevice;
use manx_host::sysfs::read_value;
use manx_host::thread;
use manx_policy::allocation::Allocation;
use manx_policy::lending::Capabilities;
use manx_protocol::config::AgentConfig;
use manx_types::{CoreSet, Topology};

use super::plan::{Plan, Planner};
use super::rescheduler::Rescheduler;
use crate::harvest::record::{self, UndoRecord};
use crate::journal::{Journal, JournalError, Restored};
use crate::workloads::{Workload, WorkloadTable};

/// An unchanged list of Harvest threads goes to the module again after a round for each this many
/// threads, so that the module lets go of a child that left before any inspection saw it.
const RESENT_THREADS: usize = 500;

#[derive(Debug, Default)]
pub(crate) struct Lender {
    pub device: Option<LendDevice>,
    /// The last round's.
    pub allocation: Allocation,
    /// Records that could not be undone, kept for `manx restore`.
    pub leftovers: Vec<UndoRecord>,
    rescheduler: Rescheduler,
    is_unsaved: bool,
    /// The revision of the threads that the module has, and the rounds since it was given them.
    sent: Option<(u64, usize)>,
}

impl Lender {
    /// Opens the module once it is loaded, and closes it when it is not wanted. Returns a note if
    /// it is loaded and cannot be opened.
    pub(super) fn update_device(
        &mut self,
        sysroot: &Path,
        is_wanted: bool,
        as_controller: bool,
    ) -> Option<String> {
        if !is_wanted {
            self.device = None;
        } else if self.device.is_none() {
            match LendDevice::find(sysroot, as_controller) {
                Ok(Some(device)) => {
                    tracing::info!("lending through the manx_lend module");
                    (self.device, self.sent) = (Some(device), None);
                }
                Ok(None) => {}
                Err(error) => return Some(format!("cannot use the manx_lend module: {error}")),
            }
        }
        None
    }

    pub(super) fn plan(
        &mut self,
        config: &AgentConfig,
        topology: &Topology,
        trees: &Trees,
        has_region: bool,
        guard_steps: &BTreeMap<String, usize>,
        workloads: &mut [Workload],
    ) -> Plan {
        let planner = Planner {
            config,
            topology,
            trees,
            capabilities: Capabilities {
                module: self.device.as_ref().map(LendDevice::supported_isolation),
                has_core_scheduling: thread::cookie(0).is_ok(),
            },
            has_autogroups: read_value("/proc/sys/kernel/sched_autogroup_enabled")
                .is_some_and(|value| value == "1"),
            has_region,
            previous_dedicated: self.allocation.dedicated,
            guard_steps,
        };
        let plan = planner.plan(workloads);
        self.allocation = plan.allocation.clone();
        plan
    }

    /// Runs the rescheduler on the cores that are lent, unless the module does its job. Returns a
    /// note if it cannot run.
    pub(super) fn reschedule(&mut self, is_wanted: bool, workloads: &[Workload]) -> Option<String> {
        let is_needed = is_wanted && self.device.is_none();
        let borrowers = workloads.iter().filter(|workload| is_needed && workload.is_harvest());
        let borrowed: CoreSet = borrowers.map(|workload| workload.cores).collect();
        self.rescheduler.cover(borrowed & self.allocation.owned())
    }

    /// Undoes the changes to workloads that no rule matches any more.
    pub(super) fn retire(&mut self, gone: Vec<UndoRecord>, workloads: &WorkloadTable) {
        let is_foreign = |tid| workloads.owner_of(tid).is_some();
        let mut restored = Restored::default();
        for record in gone.into_iter().filter(UndoRecord::has_changed_anything) {
            self.is_unsaved = true;
            if !record::undo(&record, is_foreign, &mut restored) {
                self.leftovers.push(record);
            }
        }
        restored.log_failures();
    }

    /// Writes the journal, if it lacks anything that undoing this round would need.
    pub(super) fn save(
        &mut self,
        journal: &Journal,
        workloads: &mut [Workload],
    ) -> Result<(), JournalError> {
        for workload in &mut *workloads {
            let tracker = &mut workload.tracker;
            self.is_unsaved |=
                std::mem::take(&mut tracker.is_unsaved) && tracker.record.has_changed_anything();
        }
        if self.is_unsaved {
            self.leftovers.retain(|record| record.source.exists() || record.idle_cgroup.is_some());
            let records = workloads.iter().map(|workload| &workload.tracker.record);
            record::save(journal, records.chain(&self.leftovers))?;
            self.is_unsaved = false;
        }
        Ok(())
    }

    pub(super) fn update_module(
        &mut self,
        plan: &Plan,
        workloads: &WorkloadTable,
    ) -> Result<(), String> {
        let Some(device) = &self.device else { return Ok(()) };
        let refused = |error| format!("the manx_lend module refused its instructions: {error}");
        let harvests = workloads.all.iter().filter(|it| it.is_harvest());
        let count: usize = harvests.clone().map(|it| it.tracker.threads.len()).sum();
        let revision = workloads.inspector.revision;
        let unchanged = self.sent.take().filter(|&(sent, _)| sent == revision);
        let waited = unchanged.map(|(_, rounds)| rounds + 1);
        let waited = waited.filter(|rounds| rounds * RESENT_THREADS < count);
        if waited.is_none() {
            let threads = harvests.flat_map(|workload| workload.tracker.threads.values());
            let listed_ns = workloads.listed_ns(Workload::is_harvest);
            device.set_harvest(threads, listed_ns).map_err(refused)?;
        }
        self.sent = Some((revision, waited.unwrap_or(0)));
        device.set_policies(&plan.policies).map_err(refused)
    }
}
