//! The agent's state, and the round that brings the machine into line with it.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use manx_host::cgroup::Trees;
use manx_host::lend_device::{self, HarvestThread, LendDevice};
use manx_host::sysfs::read_value;
use manx_host::thread;
use manx_policy::allocation::Allocation;
use manx_policy::lending::Capabilities;
use manx_protocol::config::{self, AgentConfig};
use manx_types::{CoreSet, Topology};

use crate::{boost, cache, power};
use crate::daemon::AgentError;
use crate::harvest::record::{self, UndoRecord};
use crate::journal::{self, Journal, Restored};
use crate::workloads::WorkloadTable;
use self::notes::Notes;
use self::plan::{Plan, Planner};
use self::status::Sampler;


#[derive(Debug)]
pub(super) struct Reconciler {
    pub config: AgentConfig,
    pub topology: Topology,
    pub roster: WorkloadTable,
    pub allocation: Allocation,
    pub device: Option<LendDevice>,
    pub cache: cache::CacheController,
    pub power: power::PowerController,
    pub boost: boost::BoostController,
    pub notes: Notes,
    pub sampler: Sampler,
    /// Records that could not be undone, kept for `manx restore`.
    pub leftovers: Vec<UndoRecord>,
    pub sysroot: PathBuf,
    /// The process's affinity at its start.
    own_cores: CoreSet,
    is_embedded: bool,
    began: Instant,
    is_unsaved: bool,
    /// The last round read the workloads' threads.
    has_followed: bool,
}

impl Reconciler {
    pub fn new(config: AgentConfig, sysroot: &Path, is_embedded: bool) -> Result<Self, AgentError> {
        let own_cores = thread::affinity(0).map_err(AgentError::Start)?;
        let topology = match Topology::read(sysroot) {
            // A server must start in a container that hides /sys.
            Err(_) if is_embedded => Topology::flat(own_cores),
            read => read?,
        };
        let mut engine = Self {
            config: AgentConfig::default(),
            topology,
            roster: WorkloadTable::default(),
            allocation: Allocation::default(),
            device: None,
            cache: cache::CacheController::new(sysroot),
            power: power::PowerController::new(sysroot),
            boost: boost::BoostController::new(sysroot),
            notes: Notes::default(),
            sampler: Sampler::default(),
            leftovers: Vec::new(),
            sysroot: sysroot.to_owned(),
            own_cores,
            is_embedded,
            began: Instant::now(),
            is_unsaved: false,
            has_followed: false,
        };
        engine.configure(config).map_err(AgentError::Config)?;
        Ok(engine)
    }

    /// A configuration that is refused changes nothing.
    pub fn configure(&mut self, config: AgentConfig) -> Result<(), String> {
        config.check(self.topology.online)?;
        self.roster.resolve_pids(&config)?;
        self.config = config;
        self.boost.reconsider();
        Ok(())
    }

    fn adopts_batch_jobs(&self) -> bool {
        self.config.lending.adopt_batch_jobs.unwrap_or(!self.is_embedded)
    }

    /// An embedded agent with only its server to manage has nothing to do between requests.
    pub fn is_dormant(&self) -> bool {
        self.roster.has_only_tenants()
            && self.config.rules().next().is_none()
            && !self.adopts_batch_jobs()
            && self.cache.is_idle()
            && !self.config.power.frequency
            && !self.config.boost.is_on()
    }

    /// Takes the module up when it appears, and lets it go when the configuration says so.
    fn attend_to_module(&mut self, as_controller: bool) -> Option<String> {
        let has_harvest = self.adopts_batch_jobs() || !self.config.harvest.is_empty();
        if !self.config.lending.module || self.is_embedded && !has_harvest {
            self.device = None;
        } else if self.device.is_none() {
            match LendDevice::open(&self.sysroot, as_controller) {
                Ok(device) => {
                    tracing::info!("lending through the manx_lend module");
                    self.device = Some(device);
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Some(format!("cannot use the manx_lend module: {error}")),
            }
        }
        None
    }

    fn plan(&mut self, trees: &Trees) -> Plan {
        let scene = Planner {
            config: &self.config,
            topology: &self.topology,
            trees,
            means: Capabilities {
                module: self.device.as_ref().map(LendDevice::supported_flags),
                has_core_scheduling: thread::cookie(0).is_ok(),
            },
            has_autogroups: read_value("/proc/sys/kernel/sched_autogroup_enabled")
                .is_some_and(|value| value == "1"),
            has_region: self.cache.has_region(),
            previous_home: self.allocation.home,
            now: self.began.elapsed(),
        };
        let plan = scene.plan(&mut self.roster.workloads);
        self.allocation = plan.allocation.clone();
        plan
    }

    /// What a first round would do. Nothing is changed.
    pub fn rehearse(&mut self) -> Vec<String> {
        let trees = Trees::find(&self.sysroot);
        let module_note = self.attend_to_module(false);
        self.roster.refresh(&self.config, &trees, self.adopts_batch_jobs());
        self.roster.follow(self.topology.online, |_, _| {});
        let plan = self.plan(&trees);
        let [cache_notes, cache_changes] = self.partition(0, None);
        let mut scene = self.roster.power_scene(&self.topology, false);
        scene.sustained = self.config.boost.sustained();
        let [power_notes, power_changes] = self.power.round(&self.config.power, &scene, None);
        let notes = plan.notes.into_iter().chain(module_note).chain(cache_notes);
        self.notes.replace(notes.chain(power_notes).collect());
        let planned = self.roster.workloads.iter().zip(plan.changes);
        let described = planned.flat_map(|(workload, changes)| {
            changes.into_iter().map(|change| format!("{}: {change}", workload.name()))
        });
        described.chain(cache_changes).chain(power_changes).collect()
    }

    fn partition(&mut self, listed_ns: u64, journal: Option<&Journal>) -> [Vec<String>; 2] {
        let module = self.config.cache.module.or((!self.is_embedded).then_some(true));
        let scene = self.roster.cache_scene(self.topology.online, listed_ns);
        self.cache.round(config::Cache { module, ..self.config.cache }, scene, journal)
    }

    /// `is_watched` says that someone wants the figures, even if no decision needs them.
    pub fn round(&mut self, journal: &Journal, is_watched: bool) {
        if Topology::read_online(&self.sysroot).is_ok_and(|online| online != self.topology.online) {
            self.topology = Topology::read(&self.sysroot).unwrap_or_else(|_| self.topology.clone());
        }
        let trees = Trees::find(&self.sysroot);
        let mut notes: BTreeSet<_> = self.attend_to_module(true).into_iter().collect();
        let listed_ns = lend_device::now_ns();
        let gone = self.roster.refresh(&self.config, &trees, self.adopts_batch_jobs());
        self.retire(gone);
        let follows = is_watched
            || !self.roster.has_only_tenants()
            || self.cache.wants_functions()
            || self.config.boost.is_on();
        if follows {
            self.roster.follow(self.topology.online, |name, changes| {
                self.notes.apply(name, &changes, |_| {})
            });
        }
        self.sampler.sample(&self.topology, self.device.as_ref());

        let mut plan = self.plan(&trees);
        notes.append(&mut plan.notes);
        match self.save(journal) {
            Ok(()) => {
                // Harvest threads must be known to the module before its cores are lent.
                notes.extend(self.instruct_module(&plan, listed_ns).err());
                for (workload, changes) in self.roster.workloads.iter_mut().zip(&plan.changes) {
                    let name = workload.name().to_owned();
                    self.notes.apply(&name, changes, |change| workload.custody.applied(change));
                }
            }
            Err(error) => drop(notes.insert(format!("changing nothing for now: {error}"))),
        }
        let [cache_notes, _] = self.partition(listed_ns, Some(journal));
        // After a pause, a meter's first reading covers all of it.
        let is_metered = std::mem::replace(&mut self.has_followed, follows) && follows;
        let mut scene = self.roster.power_scene(&self.topology, is_metered);
        scene.sustained = self.config.boost.sustained();
        scene.slack_watts = self.boost.slack_watts(&self.config.boost);
        let [power_notes, _] = self.power.round(&self.config.power, &scene, Some(journal));
        self.decide_boosts(journal);
        notes.extend(cache_notes.into_iter().chain(power_notes).chain(self.boost.notes()));
        self.notes.replace(notes);
        self.keep_out_of_the_way();
    }

    /// A round on a Primary's core would delay it, and would count as its work.
    fn keep_out_of_the_way(&mut self) {
        let owned: CoreSet = self.allocation.primaries.iter().copied().collect();
        let allowed = self.own_cores & self.topology.online;
        let wanted =
            (allowed & self.config.agent.housekeeping_cpus).or(allowed - owned).or(self.own_cores);
        if !self.is_embedded && thread::affinity(0).is_ok_and(|now| now != wanted) {
            thread::confine_own_process(wanted);
        }
    }

    fn retire(&mut self, gone: Vec<UndoRecord>) {
        let workloads = &self.roster.workloads;
        let is_foreign =
            |tid| workloads.iter().any(|workload| workload.custody.threads.contains_key(&tid));
        let mut restored = Restored::default();
        for record in gone.into_iter().filter(UndoRecord::has_changed_anything) {
            self.is_unsaved = true;
            if !record::undo(&record, is_foreign, &mut restored) {
                self.leftovers.push(record);
            }
        }
        restored.log_failures();
    }

    fn save(&mut self, journal: &Journal) -> Result<(), journal::JournalError> {
        for workload in &mut self.roster.workloads {
            let custody = &mut workload.custody;
            self.is_unsaved |=
                std::mem::take(&mut custody.is_unsaved) && custody.record.has_changed_anything();
        }
        if self.is_unsaved {
            self.leftovers.retain(|record| record.source.exists() || record.shelter.is_some());
            let records = self.roster.workloads.iter().map(|workload| &workload.custody.record);
            journal.save(records.chain(&self.leftovers))?;
            self.is_unsaved = false;
        }
        Ok(())
    }

    fn instruct_module(&self, plan: &Plan, listed_ns: u64) -> Result<(), String> {
        let Some(device) = &self.device else { return Ok(()) };
        let harvests = self.roster.workloads.iter().filter(|workload| workload.is_harvest());
        let threads: Vec<_> = harvests
            .flat_map(|workload| workload.custody.threads.values())
            .map(|thread| HarvestThread {
                tid: thread.tid,
                reserved: 0,
                start_ticks: thread.start_ticks,
            })
            .take(lend_device::MAX_THREADS)
            .collect();
        device
            .set_harvest(&threads, listed_ns)
            .and_then(|()| device.set_policies(&plan.policies))
            .map_err(|error| format!("the manx_lend module refused its instructions: {error}"))
    }

    /// Puts everything back, and says how many changes the kernel refused.
    pub fn stop(mut self, journal: &Journal) -> Result<usize, journal::JournalError> {
        // The module moves threads by their masks, which must be still while they are put back.
        self.device = None;
        let records = self.roster.workloads.into_iter().map(|workload| workload.custody.record);
        let records = records.filter(UndoRecord::has_changed_anything).chain(self.leftovers).collect();
        let mut restored = Restored::default();
        self.power.stop(journal, &mut restored);
        self.boost.stop(journal, &mut restored);
        self.cache.stop(journal, &mut restored);
        journal.save(&record::undo_all(records, &mut restored))?;
        restored.log_failures();
        Ok(restored.failures.len())
    }

    pub fn report(&mut self, name: &str, latency_us: u64) -> Result<(), String> {
        let primary = self
            .roster
            .workloads
            .iter_mut()
            .find(|workload| workload.name() == name && !workload.is_harvest());
        let primary = primary.ok_or_else(|| format!("no Primary named {name:?} is running"))?;
        let is_followed = self.boost.report_latency(&self.config.boost, name, latency_us);
        if primary.terms().latency_target_us.is_none() && !is_followed {
            return Err(format!("{name} has no `latency_target_us` to hold a report against"));
        }
        primary.worst_report = primary.worst_report.max(Some(Duration::from_micros(latency_us)));
        Ok(())
    }
}
