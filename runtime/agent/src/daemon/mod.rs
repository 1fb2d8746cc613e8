//! The agent's thread, which answers requests and runs rounds between them.
//!
//! It runs alone, or as a thread of the function server.

mod exporter;
mod metrics;
mod socket;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use manx_host::clock::thread_cpu_time;
use manx_host::doctor;
use manx_host::thread::{self, Tid};
use manx_host::tile_device::TileDevice;
use manx_host::topology::{self, TopologyError};
use manx_protocol::config::AgentConfig;
use manx_protocol::messages::boost::Command;
use manx_protocol::messages::cache::Tiling;
use manx_protocol::messages::{Grant, Registration, Reply, Request, Status};
use manx_types::Topology;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Gid, Group};
use serde::Serialize;

use self::exporter::Exporter;
use self::socket::Listener;
use crate::cache::Profiler;
use crate::harvest::discovery::Source;
use crate::journal::{Journal, JournalError};
use crate::reconciler::Reconciler;
use crate::recovery;

const ROUND: Duration = Duration::from_millis(250);
/// With many workloads, rounds are spaced out to take at most 1/80 of a core.
const ROUND_COST_RATIO: u32 = 80;
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const DORMANT_ROUND: Duration = Duration::from_secs(2);
/// After a status request, rounds keep measuring for this long.
const WATCH: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error("bad configuration: {0}")]
    Config(String),
    #[error(transparent)]
    Topology(#[from] TopologyError),
    #[error(transparent)]
    Journal(#[from] JournalError),
    #[error("cannot listen on {path}: {cause}")]
    Listen { path: PathBuf, cause: io::Error },
    #[error("cannot start the agent: {0}")]
    Start(io::Error),
    #[error("cannot put back {0} of the settings; `sudo manx restore` tries again")]
    Unrestored(usize),
}

/// Reads the configuration afresh.
pub type Loader = Box<dyn Fn() -> Result<AgentConfig, String> + Send>;

pub struct Options {
    pub config: AgentConfig,
    pub reload: Loader,
    pub sysroot: PathBuf,
    pub state_dir: PathBuf,
    pub socket: PathBuf,
    /// An embedded agent leaves `manx batch` jobs and the module alone, unless configured.
    pub is_embedded: bool,
}

#[derive(Clone, Copy, Debug)]
struct Peer {
    connection: usize,
    pid: Tid,
}

#[derive(Debug)]
enum Event {
    Asked(Peer, Box<Request>, Sender<(Reply, Option<File>)>),
    Left(usize),
    /// The guard wants a Primary to lend more or less.
    Replan,
    Reload,
    Stop,
}

#[derive(Debug, Serialize)]
pub struct DryRun {
    #[serde(flatten)]
    pub status: Status,
    pub changes: Vec<String>,
}

/// What an agent would do first, without doing it.
pub fn dry_run(
    config: AgentConfig,
    sysroot: &Path,
    state_dir: &Path,
) -> Result<DryRun, AgentError> {
    socket_group(&config).map_err(AgentError::Config)?;
    let mut reconciler = new_reconciler(config, sysroot, false)?;
    if let Some(problem) = reconciler.config.missing_cores(reconciler.topology.online).first() {
        return Err(AgentError::Config(problem.clone()));
    }
    let changes = reconciler.dry_run(state_dir);
    let mut status = reconciler.status();
    // One round is too short to show whether RAPL's counters move.
    status.power.iter_mut().for_each(|power| power.tier = doctor::energy(sysroot).tier);
    Ok(DryRun { status, changes })
}

fn new_reconciler(
    config: AgentConfig,
    sysroot: &Path,
    is_embedded: bool,
) -> Result<Reconciler, AgentError> {
    let own_cores = thread::affinity(0).map_err(AgentError::Start)?;
    let topology = match topology::read(sysroot) {
        // A server must start in a container that hides /sys.
        Err(TopologyError::Unreadable(_)) if is_embedded => Topology::flat(own_cores),
        // With no rules, it changes only its own threads.
        Err(_) if is_embedded && config.rules().next().is_none() => Topology::flat(own_cores),
        read => read?,
    };
    let mut reconciler = Reconciler::new(sysroot, topology, own_cores, is_embedded);
    reconciler.configure(config).map_err(AgentError::Config)?;
    Ok(reconciler)
}

fn socket_group(config: &AgentConfig) -> Result<Option<Gid>, String> {
    let find = |name: &String| {
        let group = Group::from_name(name).ok().flatten();
        group
            .map(|group| group.gid)
            .ok_or_else(|| format!("`socket_group` {name:?} is not a group here"))
    };
    config.agent.socket_group.as_ref().map(find).transpose()
}

#[derive(Debug)]
pub struct Agent {
    events: Sender<Event>,
    thread: JoinHandle<Result<(), AgentError>>,
}

impl Agent {
    /// Undoes whatever a crashed agent left, and returns once the first round is done. `profiler`
    /// sizes tiles on a machine that has no performance counters.
    pub fn start(options: Options, profiler: Profiler) -> Result<Self, AgentError> {
        // It keeps files open for each lent core and each job, which the usual 1,024 cannot hold.
        if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
        }
        let group = socket_group(&options.config).map_err(AgentError::Config)?;
        let mut reconciler = new_reconciler(options.config, &options.sysroot, options.is_embedded)
            .inspect_err(|_| {
                if Journal::exists_in(&options.state_dir).unwrap_or(false) {
                    tracing::warn!("an earlier agent's changes stand; `manx restore` undoes them");
                }
            })?;
        let journal = Journal::open(&options.state_dir)?;
        let (events, received) = mpsc::channel();
        let listener =
            Listener::start(&options.socket, events.clone(), reconciler.power.clocks.clone())
                .and_then(|listener| listener.admit(group).map(|()| listener))
                .map_err(|cause| AgentError::Listen { path: options.socket, cause })?;
        let exporter = Exporter::new(events.clone());

        let (restored, leftovers) = recovery::restore_keeping(&journal)?;
        if !restored.changes.is_empty() {
            tracing::info!("undid {} changes that the last agent left", restored.changes.len());
        }
        restored.log_failures();
        reconciler.lender.leftovers = leftovers.records;
        reconciler.unlisted = leftovers.unlisted;
        reconciler.steering = leftovers.steering;
        reconciler.power.leftovers = leftovers.settings;
        reconciler.boost.inherit(leftovers.classes);
        reconciler.cache.start(&options.state_dir, profiler, leftovers.claims);
        let wake = events.clone();
        let replan = move || drop(wake.send(Event::Replan));
        let started = reconciler.guard.start(&options.state_dir, leftovers.undos, replan);
        started.map_err(AgentError::Start)?;

        let now = Instant::now();
        let mut service = Service {
            reconciler,
            journal,
            listener,
            exporter,
            reload: options.reload,
            next_round: now,
            watched_until: now,
        };
        let (ready, is_ready) = mpsc::channel();
        let run = move || {
            service.round();
            let _ = ready.send(());
            service.run(&received)
        };
        let thread = std::thread::Builder::new()
            .name("agent".into())
            .spawn(run)
            .map_err(AgentError::Start)?;
        let _ = is_ready.recv();
        Ok(Self { events, thread })
    }

    /// Reads the configuration again. The outcome goes to the log.
    pub fn reload(&self) {
        let _ = self.events.send(Event::Reload);
    }

    /// Stops the agent, and restores every setting that it changed.
    pub fn stop(self) -> Result<(), AgentError> {
        let _ = self.events.send(Event::Stop);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

struct Service {
    reconciler: Reconciler,
    journal: Journal,
    listener: Listener,
    exporter: Exporter,
    reload: Loader,
    next_round: Instant,
    watched_until: Instant,
}

impl Service {
    fn run(mut self, events: &Receiver<Event>) -> Result<(), AgentError> {
        loop {
            let tick = self.reconciler.power.next_tick();
            let due = tick.unwrap_or(self.next_round).min(self.next_round);
            match events.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(Event::Stop) => break,
                Ok(Event::Replan) => self.reconciler.replan(&self.journal),
                Ok(Event::Reload) => drop(self.reload()),
                Ok(Event::Left(connection)) => {
                    let workloads = &mut self.reconciler.workloads;
                    workloads.functions.remove(&connection);
                    if workloads.servers.remove(&connection).is_some() {
                        workloads.search.hasten();
                    }
                }
                Ok(Event::Asked(peer, request, answer)) => {
                    let mut file = None;
                    let reply = self.answer(peer, *request, &mut file);
                    let _ = answer.send((reply.unwrap_or_else(Reply::Error), file));
                }
                Err(_) => {}
            }
            if tick.is_some_and(|tick| Instant::now() >= tick) {
                self.reconciler.tick_power(&self.journal);
            }
            if Instant::now() >= self.next_round {
                self.round();
            }
        }
        match self.reconciler.stop(&self.journal)? {
            0 => Ok(()),
            failures => Err(AgentError::Unrestored(failures)),
        }
    }

    fn round(&mut self) {
        let (used_before, is_watched) = (thread_cpu_time(), Instant::now() < self.watched_until);
        // An address that is taken, or not yet up at boot, must not cost Primaries their protection.
        let address = self.reconciler.config.agent.metrics_listen;
        self.reconciler.metrics_problem = self.exporter.listen(address).err();
        self.reconciler.round(&self.journal, is_watched);
        let least = if self.reconciler.is_dormant() && !is_watched { DORMANT_ROUND } else { ROUND };
        self.next_round = Instant::now()
            + ((thread_cpu_time() - used_before) * ROUND_COST_RATIO).clamp(least, LONGEST_PAUSE);
    }

    fn reload(&mut self) -> Result<(), String> {
        let group = (self.reload)()
            .and_then(|mut config| {
                // The rack's other servers rely on the limits that this one joined with.
                config.boost.rack = self.reconciler.config.boost.rack;
                let group = socket_group(&config)?;
                self.reconciler.check_cores(&config)?;
                self.reconciler.configure(config).map(|()| group)
            })
            .map_err(|problem| format!("the configuration is unchanged: {problem}"))
            .inspect_err(|problem| tracing::warn!("{problem}"))?;
        tracing::info!("reloaded the configuration");
        self.round();
        self.listener
            .admit(group)
            .map_err(|error| format!("cannot set the socket's group: {error}"))?;
        let Some(problem) = &self.reconciler.metrics_problem else { return Ok(()) };
        Err(format!("{problem}. The configuration is in force, and the agent keeps trying"))
    }

    fn answer(
        &mut self,
        peer: Peer,
        request: Request,
        file: &mut Option<File>,
    ) -> Result<Reply, String> {
        // A server may be unable to hide this socket from its functions, so they are refused here.
        if self
            .reconciler
            .workloads
            .servers
            .values()
            .any(|(server, _)| server.may_have_started(peer.pid))
        {
            return Err("what a function server starts may not use the agent".into());
        }
        match request {
            Request::Status => {
                let was_watched = Instant::now() < self.watched_until;
                self.watched_until = Instant::now() + WATCH;
                if !was_watched && self.reconciler.workloads.has_only_servers() {
                    // Nothing has been measuring, and a rate needs two samples.
                    self.round();
                    std::thread::sleep(ROUND / 2);
                    self.round();
                }
                return Ok(Reply::Status(Box::new(self.reconciler.status())));
            }
            Request::Reload => self.reload()?,
            Request::Report { primary, latency_us } => {
                self.reconciler.report(&primary, latency_us)?
            }
            Request::Why => return Ok(Reply::Episodes(self.reconciler.guard.episodes())),
            Request::Cores(registration) => {
                return self.grant(peer, registration).map(Reply::Cores);
            }
            Request::Functions { .. } | Request::Tables
                if !self.reconciler.workloads.servers.contains_key(&peer.connection) =>
            {
                return Err("ask for cores first".into());
            }
            Request::Functions { functions } => {
                self.reconciler.workloads.functions.insert(peer.connection, functions);
                let first = Tiling::first_function_of(peer.pid);
                return Ok(Reply::Tiling(self.reconciler.cache.tiling(first)));
            }
            Request::Tables => {
                let opened = TileDevice::open(&self.reconciler.sysroot, false);
                *file = Some(opened.map_err(|error| format!("cannot open manx_tile: {error}"))?);
            }
            Request::Samples => return Ok(Reply::Samples(self.reconciler.cache.samples())),
            Request::Forest(forest) => self.reconciler.cache.set_forest(forest)?,
            Request::Power => {
                self.reconciler.power.sample();
                return Ok(Reply::Power(self.reconciler.power_status().into()));
            }
            Request::Frequencies => {
                return Ok(Reply::Frequencies(self.reconciler.power.clocks.offer(peer.pid)));
            }
            Request::Boost(command) => {
                let (reconciler, is_question) =
                    (&mut self.reconciler, command == Command::Status {});
                reconciler.boost.handle(&reconciler.config.boost, peer.pid, command)?;
                if !is_question {
                    reconciler.decide_boosts(&self.journal);
                }
                let status = reconciler.boost.status(&reconciler.config.boost);
                return Ok(Reply::Boost(status.ok_or("boosting is off")?.into()));
            }
            Request::Pace { .. } => unreachable!("a connection's own thread answers this"),
        }
        Ok(Reply::Done {})
    }

    fn grant(&mut self, peer: Peer, registration: Registration) -> Result<Grant, String> {
        let servers = &mut self.reconciler.workloads.servers;
        if servers.get(&peer.connection).is_none_or(|(_, known)| *known != registration) {
            let source =
                Source::process(peer.pid).ok_or("the agent cannot see the asking process")?;
            servers.insert(peer.connection, (source, registration));
            self.reconciler.workloads.search.hasten();
            self.round();
        }
        let workloads = &self.reconciler.workloads;
        let source = &workloads.servers[&peer.connection].0;
        let own = workloads.all.iter().find(|workload| workload.source() == source);
        let has_neighbours =
            workloads.all.len() > 1 || !self.reconciler.config.agent.housekeeping_cpus.is_empty();
        let cores = own.map(|workload| workload.cores).unwrap_or_default();
        Ok(Grant {
            cores,
            has_neighbours,
            wants_functions: self.reconciler.cache.wants_functions(),
            has_frequencies: self.reconciler.config.power.frequency,
            has_boost: self.reconciler.config.boost.is_on(),
            is_boosted: self.reconciler.boost.boosted().intersects(cores),
            busy_watts: Some(self.reconciler.power.busy_watts()),
        })
    }
}
