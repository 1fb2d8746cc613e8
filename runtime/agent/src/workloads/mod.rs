//! The workloads that are on the machine now, and which threads each has.

mod census;
mod inspector;
mod meter;
mod schedule;
mod search;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem::discriminant;
use std::path::PathBuf;

use manx_host::cgroup::Trees;
use manx_host::clock::thread_cpu_time;
use manx_host::cpuset::Cpusets;
use manx_host::thread::Tid;
use manx_policy::allocation::{Constraints, Demand, EmulatorRequest};
use manx_policy::guard::{Limits, Throttle};
use manx_protocol::config::{AgentConfig, PrimarySettings, Selector};
use manx_protocol::messages::cache::FunctionReport;
use manx_protocol::messages::{Registration, Role};
use manx_types::{CoreSet, Topology};

use self::inspector::{Inspection, Inspector};
use self::meter::Meter;
pub(crate) use self::schedule::Need;
use self::search::SearchTimer;
use crate::containers::{self, Containers};
use crate::harvest::change::Change;
use crate::harvest::discovery::{self, CgroupScan, Found, Source};
use crate::harvest::record::UndoRecord;
use crate::harvest::tracker::{Layout, ThreadTracker};

#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Primary(PrimarySettings),
    /// A function server: a Primary that asks for cores on the socket, and places its own threads.
    Server(Registration),
    Harvest {
        is_batch_job: bool,
    },
}

/// What a plan needs to know of a workload. It is read again only after an inspection.
#[derive(Debug, Default)]
pub(crate) struct Placement {
    pub constraints: Constraints,
    /// The group in which a Primary competes for a core.
    pub scheduling_group: Option<PathBuf>,
    /// Its cpuset, as a path in that tree.
    pub cpuset: Option<PathBuf>,
    /// The groups of Harvest work that do not yield to their siblings.
    pub unyielding: Vec<PathBuf>,
    /// For a Primary VM.
    pub emulator: Option<EmulatorRequest>,
    /// Where its threads were last put.
    pub confined_to: Layout,
}

#[derive(Debug)]
pub(crate) struct Workload {
    pub kind: Kind,
    pub is_domain: bool,
    /// More specific rules have taken all its threads, so it needs no cores.
    pub is_displaced: bool,
    /// A function server runs inside it, and has adopted its settings.
    pub has_server: bool,
    /// For a function server, the settings of the Primary rule that contains it.
    pub adopted_settings: Option<PrimarySettings>,
    pub tracker: ThreadTracker,
    pub meter: Meter,
    pub inspection: Inspection,
    pub placement: Placement,
    /// A Primary's settings for the guard, and its step on the guard's ladder of cores.
    pub limits: Limits,
    pub guard_step: usize,
    pub cores: CoreSet,
    /// What a Primary VM has besides `cores`, for its other threads. Other VMs may have them too.
    pub emulator_cores: CoreSet,
    pub buffer: CoreSet,
    /// Cores with too little boost time left for this workload.
    pub worn: CoreSet,
    pub throttle: Throttle,
}

#[derive(Debug, Default)]
pub(crate) struct WorkloadTable {
    /// In the order of the configuration.
    pub all: Vec<Workload>,
    pub absent: Vec<String>,
    /// The registered function servers, by connection.
    pub servers: BTreeMap<usize, (Source, Registration)>,
    /// The functions that each server last reported, by connection.
    pub functions: BTreeMap<usize, Vec<FunctionReport>>,
    /// The process that each configured pid meant when it was first read, if it meant any.
    processes: BTreeMap<Tid, Option<Source>>,
    pub containers: Containers,
    pub search: SearchTimer,
    pub inspector: Inspector,
}

impl Workload {
    pub fn name(&self) -> &str {
        &self.tracker.record.name
    }

    pub fn source(&self) -> &Source {
        &self.tracker.record.source
    }

    pub fn all_cores(&self) -> CoreSet {
        self.cores | self.emulator_cores
    }

    pub fn is_harvest(&self) -> bool {
        matches!(self.kind, Kind::Harvest { .. })
    }

    pub fn is_batch_job(&self) -> bool {
        matches!(self.kind, Kind::Harvest { is_batch_job: true })
    }

    /// For a `manx batch` job, the group whose attributes hold its pause and its losses.
    pub fn batch_group(&self) -> Option<PathBuf> {
        match self.source() {
            Source::Group { tree, path, .. } if self.is_batch_job() => Some(tree.join(path)),
            _ => None,
        }
    }

    pub fn role(&self) -> Role {
        if self.is_harvest() { Role::Harvest } else { Role::Primary }
    }

    pub fn is_server(&self) -> bool {
        matches!(self.kind, Kind::Server(_))
    }

    pub fn is_primary(&self) -> bool {
        !self.is_harvest() && !self.is_displaced
    }

    pub fn settings(&self) -> PrimarySettings {
        match &self.kind {
            Kind::Primary(settings) => *settings,
            Kind::Server(registration) => {
                let settings = self.adopted_settings.unwrap_or_default();
                PrimarySettings { cores: settings.cores.or(registration.at_most), ..settings }
            }
            Kind::Harvest { .. } => PrimarySettings::default(),
        }
    }

    pub fn demand(&self) -> Demand {
        let settings = self.settings();
        let vcpus = Some(self.tracker.vcpus())
            .filter(|&count| count > 0 && matches!(self.kind, Kind::Primary(_)));
        let count = settings.cores.map(usize::from).or(vcpus);
        settings.cpus.map(Demand::Exactly).or(count.map(Demand::Count)).unwrap_or(Demand::Rest)
    }

    /// Whether its rule says how many cores it has, or which.
    pub fn is_sized_by_rule(&self) -> bool {
        let settings = self.settings();
        settings.cores.is_some() || settings.cpus.is_some()
    }

    /// A thread that two workloads contain belongs to the one that names it most closely.
    fn precedence(&self) -> impl Ord + use<> {
        let (start_ticks, depth) = match self.source() {
            Source::Process { pid, start_ticks } => (Some((*start_ticks, *pid)), 0),
            Source::Group { path, .. } => (None, path.components().count()),
        };
        Reverse((self.is_batch_job(), start_ticks, depth))
    }
}

impl WorkloadTable {
    pub fn has_only_servers(&self) -> bool {
        self.all.iter().all(Workload::is_server)
    }

    /// Binds each pid in a new configuration to its present process, so a reused pid never matches.
    pub fn resolve_pids(&mut self, config: &AgentConfig) {
        let mut processes = BTreeMap::new();
        for (rule, _) in config.rules() {
            let Selector::Pid(pid) = rule.selector else { continue };
            let known = self.processes.get(&pid).cloned();
            processes.insert(pid, known.unwrap_or_else(|| Source::process(pid)));
        }
        self.processes = processes;
    }

    fn find(
        &mut self,
        config: &AgentConfig,
        trees: &Trees,
        adopts_batch_jobs: bool,
    ) -> Vec<(Found, Kind, bool)> {
        let mut found = Vec::new();
        for (source, registration) in self.servers.values() {
            found.push((
                Found { name: registration.name.clone(), source: source.clone() },
                Kind::Server(registration.clone()),
                false,
            ));
        }
        let scan = CgroupScan::new(trees);
        self.containers.refresh(config, trees);
        let was_absent = BTreeSet::from_iter(std::mem::take(&mut self.absent));
        for (rule, settings) in config.rules() {
            let matches = match rule.selector {
                Selector::Pid(pid) => {
                    // What a process started stays in the workload after it has ended.
                    let has_members = |source: &Source| {
                        self.all.iter().any(|known| {
                            known.source() == source && !known.tracker.threads.is_empty()
                        })
                    };
                    let source = self
                        .processes
                        .get(&pid)
                        .and_then(Option::as_ref)
                        .filter(|source| source.exists() || has_members(source));
                    source
                        .map(|source| Found { name: rule.label(), source: source.clone() })
                        .into_iter()
                        .collect()
                }
                Selector::Container(_) | Selector::Label { .. } | Selector::Qos(_) => {
                    self.containers.find(rule)
                }
                _ => scan.find_groups(rule),
            };
            if matches.is_empty() {
                if !was_absent.contains(&rule.label()) {
                    tracing::info!("nothing matches {} at present", rule.label());
                }
                self.absent.push(rule.label());
            }
            let is_domain = matches!(rule.selector, Selector::Domain(_));
            for one in matches {
                let settings = settings.map(|it| containers::settings_for(&one, rule, it, trees));
                let kind = settings.map_or(Kind::Harvest { is_batch_job: false }, Kind::Primary);
                found.push((one, kind, is_domain));
            }
        }
        let jobs = if adopts_batch_jobs { discovery::find_batch_jobs(trees) } else { Vec::new() };
        found
            .extend(jobs.into_iter().map(|job| (job, Kind::Harvest { is_batch_job: true }, false)));
        found
    }

    /// Has the next round search for workloads, and inspect every one.
    pub fn doubt_everything(&mut self) {
        self.search.hasten();
        self.all.iter_mut().for_each(|workload| workload.inspection.turn.ask(Need::Now));
    }

    /// Brings the list up to date if a search is due, and returns the records of workloads that
    /// have left it.
    pub fn refresh(
        &mut self,
        config: &AgentConfig,
        trees: &Trees,
        adopts_batch_jobs: bool,
    ) -> Vec<UndoRecord> {
        if !self.search.is_due(trees) {
            return Vec::new();
        }
        let began = thread_cpu_time();
        let found = self.find(config, trees, adopts_batch_jobs);
        let known = std::mem::take(&mut self.all).into_iter().enumerate();
        let mut before = HashMap::<_, _>::from_iter(
            known.map(|(at, it)| ((it.source().clone(), discriminant(&it.kind)), (at, it))),
        );
        let (mut taken, mut names) = (HashSet::new(), HashSet::new());
        let mut is_same_list = true;
        for (Found { name, source }, kind, is_domain) in found {
            // A workload belongs to the first rule that matches it.
            if !taken.insert((source.clone(), matches!(kind, Kind::Server(_)))) {
                continue;
            }
            let known = before.remove(&(source.clone(), discriminant(&kind)));
            is_same_list &= known.as_ref().is_some_and(|(at, _)| *at == self.all.len());
            let mut workload = match known {
                Some((_, known)) => Workload { kind, is_domain, ..known },
                None => Workload {
                    kind,
                    is_domain,
                    is_displaced: false,
                    has_server: false,
                    adopted_settings: None,
                    tracker: ThreadTracker::new(String::new(), source),
                    meter: Meter::default(),
                    inspection: Inspection::default(),
                    placement: Placement::default(),
                    limits: Limits::default(),
                    guard_step: 0,
                    cores: CoreSet::default(),
                    emulator_cores: CoreSet::default(),
                    buffer: CoreSet::default(),
                    worn: CoreSet::default(),
                    throttle: Throttle::default(),
                },
            };
            // The guard tells workloads apart by name, and a job may be given any.
            let numbered = (2..).map(|number| format!("{name} ({number})"));
            let mut choices = std::iter::once(name.clone()).chain(numbered);
            let is_free = |it: &String| workload.is_server() || names.insert(it.clone());
            workload.tracker.record.name = choices.find(is_free).unwrap_or_default();
            self.all.push(workload);
        }
        if self.has_only_servers() {
            self.all.iter_mut().for_each(|server| server.adopted_settings = None);
        }
        let gone = Vec::from_iter(before.into_values().map(|(_, workload)| workload));
        if !is_same_list || !gone.is_empty() {
            self.inspector.renumber(&mut self.all, &gone);
        }
        self.search.note_search(thread_cpu_time() - began);
        gone.into_iter().map(|gone| gone.tracker.record).collect()
    }

    /// Inspects the workloads that are due. `undo` must act at once on threads that have left one,
    /// since they may be about to join another.
    pub fn follow(
        &mut self,
        trees: &Trees,
        topology: &Topology,
        is_watched: bool,
        undo: impl FnMut(&str, Vec<Change>),
    ) {
        let cpusets = Cpusets::new(trees, topology);
        if !self.inspector.round(&mut self.all, trees, &cpusets, is_watched, undo) {
            self.search.note_change();
        }
    }

    pub fn owner_of(&self, tid: Tid) -> Option<&Workload> {
        let mut containing = self.inspector.census.containing(tid).map(|index| &self.all[index]);
        containing.find(|workload| workload.tracker.threads.contains_key(&tid))
    }

    /// The workloads that `is_wanted` picks have every thread that began before this time.
    pub fn listed_ns(&self, is_wanted: fn(&Workload) -> bool) -> u64 {
        let wanted = self.all.iter().filter(|workload| is_wanted(workload));
        wanted.map(|workload| workload.inspection.listed_ns).min().unwrap_or(0)
    }
}
