//! The workloads that are on the machine now, and which threads each has.

mod meter;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use manx_host::cgroup::Trees;
use manx_host::process;
use manx_host::thread::{Thread, Tid};
use manx_policy::guard::{Limits, Throttle};
use manx_protocol::config::{AgentConfig, PrimarySettings, Selector};
use manx_protocol::messages::cache::FunctionReport;
use manx_protocol::messages::{Registration, Role};
use manx_types::CoreSet;

use self::meter::Meter;
use crate::harvest::change::Change;
use crate::harvest::discovery::{self, CgroupScan, Found, Source};
use crate::harvest::record::UndoRecord;
use crate::harvest::tracker::ThreadTracker;

#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Primary(PrimarySettings),
    /// A function server: a Primary that asks for cores on the socket, and places its own threads.
    Server(Registration),
    Harvest {
        is_batch_job: bool,
    },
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
    /// A Primary's settings for the guard, and its step on the guard's ladder of cores.
    pub limits: Limits,
    pub guard_step: usize,
    pub cores: CoreSet,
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
    /// The process that each configured pid meant when it was first read.
    processes: BTreeMap<Tid, Source>,
}

impl Workload {
    pub fn name(&self) -> &str {
        &self.tracker.record.name
    }

    pub fn source(&self) -> &Source {
        &self.tracker.record.source
    }

    pub fn is_harvest(&self) -> bool {
        matches!(self.kind, Kind::Harvest { .. })
    }

    pub fn is_batch_job(&self) -> bool {
        matches!(self.kind, Kind::Harvest { is_batch_job: true })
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
    pub fn resolve_pids(&mut self, config: &AgentConfig) -> Result<(), String> {
        let mut processes = BTreeMap::new();
        for (rule, _) in config.rules() {
            let Selector::Pid(pid) = rule.selector else { continue };
            let source = self.processes.get(&pid).cloned().or_else(|| Source::process(pid));
            let problem = || {
                format!("{:?} names pid {pid}, which is not a running user process", rule.label())
            };
            processes.insert(pid, source.ok_or_else(problem)?);
        }
        self.processes = processes;
        Ok(())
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
        let was_absent = std::mem::take(&mut self.absent);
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
                        .filter(|source| source.exists() || has_members(source));
                    source
                        .map(|source| Found { name: rule.label(), source: source.clone() })
                        .into_iter()
                        .collect()
                }
                _ => scan.find_groups(rule),
            };
            if matches.is_empty() {
                if !was_absent.contains(&rule.label()) {
                    tracing::info!("nothing matches {} at present", rule.label());
                }
                self.absent.push(rule.label());
            }
            let kind = settings.map_or(Kind::Harvest { is_batch_job: false }, Kind::Primary);
            let is_domain = matches!(rule.selector, Selector::Domain(_));
            found.extend(matches.into_iter().map(|one| (one, kind.clone(), is_domain)));
        }
        let jobs = if adopts_batch_jobs { discovery::find_batch_jobs(trees) } else { Vec::new() };
        found
            .extend(jobs.into_iter().map(|job| (job, Kind::Harvest { is_batch_job: true }, false)));
        found
    }

    /// Brings the list up to date, and returns the records of workloads that have left it.
    pub fn refresh(
        &mut self,
        config: &AgentConfig,
        trees: &Trees,
        adopts_batch_jobs: bool,
    ) -> Vec<UndoRecord> {
        let found = self.find(config, trees, adopts_batch_jobs);
        let mut before = std::mem::take(&mut self.all);
        for (Found { name, source }, kind, is_domain) in found {
            // A workload belongs to the first rule that matches it.
            if self.all.iter().any(|taken| {
                *taken.source() == source && taken.is_server() == matches!(kind, Kind::Server(_))
            }) {
                continue;
            }
            let is_same = |known: &Workload| {
                *known.source() == source
                    && std::mem::discriminant(&known.kind) == std::mem::discriminant(&kind)
            };
            let mut workload = match before.iter().position(is_same) {
                Some(position) => Workload { kind, is_domain, ..before.swap_remove(position) },
                None => Workload {
                    kind,
                    is_domain,
                    is_displaced: false,
                    has_server: false,
                    adopted_settings: None,
                    tracker: ThreadTracker::new(String::new(), source),
                    meter: Meter::default(),
                    limits: Limits::default(),
                    guard_step: 0,
                    cores: CoreSet::default(),
                    buffer: CoreSet::default(),
                    worn: CoreSet::default(),
                    throttle: Throttle::default(),
                },
            };
            workload.tracker.record.name = name;
            self.all.push(workload);
        }
        if self.has_only_servers() {
            self.all.iter_mut().for_each(|server| server.adopted_settings = None);
        }
        before.into_iter().map(|gone| gone.tracker.record).collect()
    }

    /// Reads every workload's threads. `undo` must act at once on those that have left one, since
    /// they may be about to join another.
    pub fn follow(&mut self, online: CoreSet, mut undo: impl FnMut(&str, Vec<Change>)) {
        let mut order: Vec<_> = self.all.iter_mut().collect();
        order.sort_by_key(|workload| workload.precedence());
        let members = divide_threads(&mut order);

        let mut has_undone = false;
        for (workload, threads) in order.iter_mut().zip(&members) {
            let changes = workload.tracker.release_all_but(threads, online);
            has_undone |= !changes.is_empty();
            undo(workload.name(), changes);
        }
        for (workload, mut threads) in order.into_iter().zip(members) {
            if has_undone {
                threads =
                    threads.into_keys().filter_map(|tid| Some((tid, Thread::read(tid)?))).collect();
            }
            workload.tracker.follow(threads, online);
            workload.meter.read(&workload.tracker);
        }
    }
}

/// Gives each thread to the first workload that contains it.
fn divide_threads(order: &mut [&mut Workload]) -> Vec<BTreeMap<Tid, Thread>> {
    let mut members: Vec<_> =
        order.iter().map(|workload| workload.tracker.record.members()).collect();
    order.iter_mut().for_each(|workload| workload.has_server = false);
    for inner in 0..order.len() {
        let Source::Process { pid, .. } = *order[inner].source() else { continue };
        let mut adopted = None;
        for outer in (inner + 1..order.len()).rev() {
            if !members[outer].contains_key(&pid) {
                // A descendant that has moved into a group that a rule names belongs to that
                // group's workload.
                if order[outer].source().path().is_some() {
                    let mut own = std::mem::take(&mut members[inner]);
                    own.retain(|tid, _| !members[outer].contains_key(tid));
                    members[inner] = own;
                }
            } else if let (Kind::Server(_), Kind::Primary(settings)) =
                (&order[inner].kind, &order[outer].kind)
            {
                adopted = Some(*settings);
                order[outer].has_server = true;
            }
        }
        order[inner].adopted_settings = adopted;
    }

    let own_threads = process::threads_of(nix::unistd::Pid::this().as_raw());
    let mut taken = BTreeSet::new();
    for (workload, threads) in order.iter_mut().zip(&mut members) {
        let (is_server, had_any) = (workload.is_server(), !threads.is_empty());
        threads.retain(|tid, _| (is_server || !own_threads.contains(tid)) && taken.insert(*tid));
        workload.is_displaced = had_any && threads.is_empty() && !is_server;
        if workload.is_displaced {
            workload.cores = CoreSet::default();
        }
    }
    members
}
