//! The agent's state, and the round that makes the machine match the configuration.

mod boost_inputs;
mod cache_inputs;
mod group_index;
mod lender;
mod notes;
mod plan;
mod power_inputs;
mod rescheduler;
mod shortages;
mod status;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use manx_host::cgroup::Trees;
use manx_host::topology::{Hotplug, TopologyError};
use manx_host::{scheduling, thread};
use manx_protocol::config::{self, AgentConfig, Rule, Selector};
use manx_types::{CoreSet, Topology};

use self::lender::Lender;
use self::notes::Notes;
use self::plan::Plan;
use self::status::Sampler;
use crate::boost::BoostController;
use crate::cache::CacheController;
use crate::guard::GuardController;
use crate::harvest::change::Change;
use crate::harvest::record::{self, UndoRecord};
use crate::interrupts::Steering;
use crate::journal::{self, Journal, JournalError, Restored};
use crate::power::PowerController;
use crate::unlisted::{self, Confinement, Unlisted};
use crate::workloads::{Need, WorkloadTable};

#[derive(Debug)]
pub(crate) struct Reconciler {
    pub config: AgentConfig,
    pub topology: Topology,
    hotplug: Hotplug,
    pub workloads: WorkloadTable,
    pub unlisted: Unlisted,
    pub steering: Steering,
    pub lender: Lender,
    pub guard: GuardController,
    pub cache: CacheController,
    pub power: PowerController,
    pub boost: BoostController,
    /// Why the metrics are not served where they should be.
    pub metrics_problem: Option<String>,
    notes: Notes,
    sampler: Sampler,
    pub sysroot: PathBuf,
    /// The process's affinity at its start.
    own_cores: CoreSet,
    is_embedded: bool,
    /// The last round read the workloads' threads.
    has_followed: bool,
}

impl Reconciler {
    /// `own_cores` is the affinity that the process started with. Call [`Self::configure`] next.
    pub fn new(sysroot: &Path, topology: Topology, own_cores: CoreSet, is_embedded: bool) -> Self {
        Self {
            config: AgentConfig::default(),
            topology,
            hotplug: Hotplug::default(),
            workloads: WorkloadTable::default(),
            unlisted: Unlisted::default(),
            steering: Steering::default(),
            lender: Lender::default(),
            guard: GuardController::new(sysroot),
            cache: CacheController::new(sysroot),
            power: PowerController::new(sysroot),
            boost: BoostController::new(sysroot),
            metrics_problem: None,
            notes: Notes::default(),
            sampler: Sampler::default(),
            sysroot: sysroot.to_owned(),
            own_cores,
            is_embedded,
            has_followed: false,
        }
    }

    /// A configuration that is refused changes nothing.
    pub fn configure(&mut self, config: AgentConfig) -> Result<(), String> {
        config.check()?;
        self.workloads.resolve_pids(&config);
        self.workloads.containers.reset(&self.sysroot);
        self.config = config;
        self.workloads.doubt_everything();
        self.boost.retry_speed_select();
        self.steering.hasten();
        Ok(())
    }

    /// Refuses a configuration that asks for missing cores, unless the present one does so too.
    /// A starting agent skips this: every Primary would lose its protection for one rule's sake.
    pub fn check_cores(&self, config: &AgentConfig) -> Result<(), String> {
        let known = self.config.missing_cores(self.topology.online);
        let mut problems = config.missing_cores(self.topology.online).into_iter();
        problems.find(|problem| !known.contains(problem)).map_or(Ok(()), Err)
    }

    /// What the rules name that is gone. Other absent work may yet start, but a process cannot.
    fn stale_rules(&self) -> BTreeSet<String> {
        let stale = |(rule, _): (&Rule, _)| {
            let Selector::Pid(pid) = rule.selector else { return None };
            let label = Some(rule.label()).filter(|it| self.workloads.absent.contains(it))?;
            Some(format!("{label:?} names pid {pid}, which is not a running user process"))
        };
        let cores = self.config.missing_cores(self.topology.online);
        self.config.rules().filter_map(stale).chain(cores).collect()
    }

    fn adopts_batch_jobs(&self) -> bool {
        self.config.lending.adopt_batch_jobs.unwrap_or(!self.is_embedded)
    }

    /// The cores that interrupts and unbound kernel work are to be kept off. Those settings are the
    /// whole machine's, so by default only the one agent that has the system's journal changes them.
    fn shielded_cores(&self, state_dir: &Path) -> CoreSet {
        let by_default = !self.is_embedded && state_dir == Path::new(journal::SYSTEM_FOLDER);
        let is_on = self.config.agent.steer_interrupts.unwrap_or(by_default);
        if is_on { self.lender.allocation.owned() } else { CoreSet::default() }
    }

    /// Whether rounds can be rare, as for an embedded agent that manages only its own server.
    pub fn is_dormant(&self) -> bool {
        self.workloads.has_only_servers()
            && self.config.rules().next().is_none()
            && !self.adopts_batch_jobs()
            && !self.config.agent.confine_unlisted
            && self.cache.is_idle()
            && !self.config.power.frequency
            && !self.config.boost.is_on()
    }

    fn update_lend_device(&mut self, as_controller: bool) -> Option<String> {
        let has_harvest = self.adopts_batch_jobs() || !self.config.harvest.is_empty();
        let is_wanted = self.config.lending.module && (has_harvest || !self.is_embedded);
        self.lender.update_device(&self.sysroot, is_wanted, as_controller)
    }

    fn plan(&mut self, trees: &Trees) -> Plan {
        let (has_region, steps) = (self.cache.has_region(), self.guard.core_steps());
        let workloads = &mut self.workloads.all;
        self.lender.plan(&self.config, &self.topology, trees, has_region, &steps, workloads)
    }

    /// What a first round would do. Nothing is changed.
    pub fn dry_run(&mut self, state_dir: &Path) -> Vec<String> {
        let trees = Trees::find(&self.sysroot);
        let module_note = self.update_lend_device(false);
        self.workloads.refresh(&self.config, &trees, self.adopts_batch_jobs());
        self.workloads.follow(&trees, &self.topology, false, |_, _| {});
        let plan = self.plan(&trees);
        let [cache_notes, cache_changes] = self.partition(None);
        let mut inputs = self.workloads.power_inputs(&self.topology, false);
        inputs.sustained = self.config.boost.sustained();
        let [power_notes, power_changes] = self.power.round(&self.config.power, &inputs, None);
        let shielded = self.shielded_cores(state_dir);
        let steered = self.steering.dry_run(shielded, &self.sysroot, &self.topology);
        let notes = plan.notes.into_iter().chain(module_note).chain(cache_notes);
        let notes = notes.chain(self.topology.gaps.iter().cloned());
        let notes = notes.chain(self.steering.notes.clone());
        let unnamed = self.workloads.containers.note(&self.config, &self.workloads.absent);
        self.notes.replace(notes.chain(power_notes).chain(unnamed).collect());
        self.notes.replace_warnings(self.stale_rules());
        let planned = self.workloads.all.iter().zip(plan.changes);
        let described = planned.flat_map(|(workload, changes)| {
            changes.into_iter().map(|change| format!("{}: {change}", workload.name()))
        });
        let guard_changes = self.guard.dry_run(&self.config.guard, &self.workloads.all);
        let confine = |cores| {
            let confinement =
                Confinement::new(&self.sysroot, cores, &self.topology, &self.workloads.all);
            confinement.confine(&self.workloads.all, self.topology.online)
        };
        let confined = self.config.agent.unlisted_cores().into_iter().flat_map(confine);
        let described = described.chain(confined.map(|it| format!("{}: {it}", unlisted::NAME)));
        described
            .chain(steered)
            .chain(guard_changes)
            .chain(cache_changes)
            .chain(power_changes)
            .collect()
    }

    /// Returns a note if the journal cannot be written.
    fn confine_unlisted(&mut self, journal: &Journal) -> Option<String> {
        let (cores, machine) =
            (self.config.agent.unlisted_cores(), (&*self.sysroot, &self.topology));
        let changes = self.unlisted.round(cores, machine, &self.workloads.all, journal);
        let applied = changes.map(|changes| self.notes.apply(unlisted::NAME, &changes, |_| {}));
        applied.err().map(|error| format!("{} stays where it is: {error}", unlisted::NAME))
    }

    fn partition(&mut self, journal: Option<&Journal>) -> [Vec<String>; 2] {
        let module = self.config.cache.module.or((!self.is_embedded).then_some(true));
        let inputs = self.workloads.cache_inputs();
        let config = config::Cache { module, ..self.config.cache };
        self.cache.round(config, &self.topology, inputs, journal)
    }

    /// Returns a note if the topology cannot be read.
    fn follow_hotplug(&mut self) -> Option<String> {
        match self.hotplug.update(&self.sysroot, &mut self.topology) {
            Ok(true) => {
                self.workloads.doubt_everything();
                // The kernel drops the events on a core that goes offline.
                self.lender.reschedule(false, &[]);
            }
            Ok(false) => {}
            // A server may be in a container that hides /sys.
            Err(TopologyError::Unreadable(_)) if self.is_embedded => {}
            Err(error) => return Some(format!("using cores {}: {error}", self.topology.online)),
        }
        None
    }

    /// With `is_watched`, it measures for a status request even if no decision needs that.
    pub fn round(&mut self, journal: &Journal, is_watched: bool) {
        let hotplug_note = self.follow_hotplug();
        let trees = Trees::find(&self.sysroot);
        let mut notes: BTreeSet<_> = self.update_lend_device(true).into_iter().collect();
        notes.extend(self.topology.gaps.iter().cloned().chain(hotplug_note));
        let gone = self.workloads.refresh(&self.config, &trees, self.adopts_batch_jobs());
        self.guard.release_departed(&self.config.guard, &self.workloads.all);
        self.lender.retire(gone, &self.workloads);
        self.unlisted.explain_mask(&mut self.workloads.all);
        let follows = is_watched
            || self.config.agent.confine_unlisted
            || !self.workloads.has_only_servers()
            || self.cache.wants_functions()
            || self.config.boost.is_on();
        if follows {
            self.workloads.follow(&trees, &self.topology, is_watched, |name, changes| {
                self.notes.apply(name, &changes, |_| {})
            });
        }
        self.sampler.sample(&self.topology, self.lender.device.as_ref());
        self.sampler.sample_busy_time(is_watched);

        notes.append(&mut self.lend(&trees, journal));
        // The cores of a folder that stands in for a machine are not this machine's.
        let reschedules = self.config.lending.reschedule && self.sysroot == Path::new("/");
        notes.extend(self.lender.reschedule(reschedules, &self.workloads.all));
        notes.extend(self.confine_unlisted(journal));
        let shielded = self.shielded_cores(journal.folder());
        self.steering.round(shielded, &self.sysroot, &self.topology, journal);
        notes.extend(self.steering.notes.clone());
        let apply = |name: &str, changes: &[Change]| self.notes.apply(name, changes, |_| {});
        notes.extend(self.guard.round(&self.config.guard, &self.workloads.all, journal, apply));
        self.workloads.all.iter_mut().for_each(|workload| workload.inspection.is_fresh = false);
        let [cache_notes, _] = self.partition(Some(journal));
        // A meter's first reading after a pause covers the whole pause, so it is not used.
        let is_metered = std::mem::replace(&mut self.has_followed, follows) && follows;
        let mut inputs = self.workloads.power_inputs(&self.topology, is_metered);
        inputs.sustained = self.config.boost.sustained();
        let [power_notes, _] = self.power.round(&self.config.power, &inputs, Some(journal));
        self.decide_boosts(journal);
        notes.extend(cache_notes.into_iter().chain(power_notes).chain(self.boost.notes()));
        notes.extend(self.workloads.containers.note(&self.config, &self.workloads.absent));
        self.notes.replace(notes);
        let warnings = self.stale_rules().into_iter().chain(self.metrics_problem.clone());
        self.notes.replace_warnings(warnings.collect());
        self.avoid_primary_cores();
    }

    /// Carries out a step of the guard's. It searches for nothing and inspects nothing, and touches
    /// only the workloads whose cores change. The next round shows any notes.
    pub fn replan(&mut self, journal: &Journal) {
        self.lend(&Trees::find(&self.sysroot), journal);
        if self.cache.has_region() {
            self.partition(Some(journal));
        }
    }

    /// Plans the cores, journals the changes and makes them. Returns notes for the operator.
    fn lend(&mut self, trees: &Trees, journal: &Journal) -> BTreeSet<String> {
        let mut plan = self.plan(trees);
        let planned = plan.changes.iter().enumerate().filter(|(_, changes)| !changes.is_empty());
        if let Err(error) = self.lender.save(journal, &mut self.workloads.all) {
            planned
                .for_each(|(index, _)| self.workloads.all[index].inspection.turn.ask(Need::Soon));
            plan.notes.insert(format!("changing nothing for now: {error}"));
            return plan.notes;
        }
        // Harvest threads must be known to the module before its cores are lent.
        let refusal = self.lender.update_module(&plan, &self.workloads).err();
        for (index, changes) in planned {
            let tracker = &mut self.workloads.all[index].tracker;
            let name = tracker.record.name.clone();
            self.notes.apply(&name, changes, |change| tracker.applied(change));
        }
        plan.notes.extend(refusal);
        plan.notes
    }

    /// On a Primary's core, a round would delay the Primary and count as its work.
    fn avoid_primary_cores(&mut self) {
        let owned = self.lender.allocation.owned();
        let allowed = self.own_cores & self.topology.online;
        let wanted =
            (allowed & self.config.agent.housekeeping_cpus).or(allowed - owned).or(self.own_cores);
        if !self.is_embedded && thread::affinity(0).is_ok_and(|now| now != wanted) {
            scheduling::confine_own_process(wanted);
        }
    }

    /// Restores every setting, and returns how many changes the kernel refused.
    pub fn stop(mut self, journal: &Journal) -> Result<usize, JournalError> {
        // Closing the module releases the Harvest threads that it holds.
        self.lender.device = None;
        let mut restored = Restored::default();
        let guard_saved = self.guard.stop(journal, &mut restored);
        let records = self.workloads.all.into_iter().map(|workload| workload.tracker.record);
        let records =
            records.filter(UndoRecord::has_changed_anything).chain(self.lender.leftovers).collect();
        self.power.stop(journal, &mut restored);
        self.boost.stop(journal, &mut restored);
        self.cache.stop(journal, &mut restored);
        record::save(journal, &record::undo_all(records, &mut restored))?;
        self.unlisted.stop(&[], journal, &mut restored)?;
        self.steering.stop(journal, &mut restored)?;
        restored.log_failures();
        guard_saved.map(|()| restored.failures.len())
    }

    pub fn report(&mut self, name: &str, latency_us: u64) -> Result<(), String> {
        let primary = self
            .workloads
            .all
            .iter()
            .find(|workload| workload.name() == name && !workload.is_harvest());
        let primary = primary.ok_or_else(|| format!("no Primary named {name:?} is running"))?;
        let is_followed = self.boost.report_latency(&self.config.boost, name, latency_us);
        if primary.settings().latency_target_us.is_none() && !is_followed {
            return Err(format!("{name} has no `latency_target_us` to hold a report against"));
        }
        self.guard.report(name, Duration::from_micros(latency_us));
        Ok(())
    }
}
