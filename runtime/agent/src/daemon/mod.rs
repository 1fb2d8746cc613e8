//! The node agent: the one owner of cores. It runs alone, or as a thread of the function server.

mod boost_scene;
mod cache_scene;
mod engine;
mod meter;
mod notes;
mod plan;
mod power_scene;
pub mod protocol;
mod roster;
mod socket;
mod status;
mod tenant;
mod throttle;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use manx_host::thread::Tid;
use manx_host::tile_device::TileDevice;
use manx_host::topology::TopologyError;
use manx_protocol::config::AgentConfig;
use manx_protocol::messages::{Grant, Registration, Reply, Request, Status};
use manx_protocol::messages::boost::Command;
use manx_protocol::messages::cache::Tiling;
use nix::time::{ClockId, clock_gettime};
use nix::unistd::{Gid, Group};
use serde::Serialize;

use crate::cache::Profiler;
use crate::harvest::discovery::Source;
use crate::journal::{Journal, JournalError};
use crate::reconciler::Reconciler;
use self::socket::Listener;


pub use manx_protocol::client::Client;
pub use self::socket::{SOCKET_FILE, system_socket};
pub use manx_protocol::cores::agent_allocator::AgentAllocator;

const ROUND: Duration = Duration::from_millis(250);
/// With many threads to read, rounds are spaced so that they take this part of a core at most.
const ROUND_COST_RATIO: u32 = 50;
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const DORMANT_ROUND: Duration = Duration::from_secs(2);
/// Figures are kept fresh for this long after someone has asked for them.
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
    #[error("{0} settings could not be put back; `manx restore` tries again")]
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
pub fn rehearse(config: AgentConfig, sysroot: &Path) -> Result<DryRun, AgentError> {
    socket_group(&config).map_err(AgentError::Config)?;
    let mut engine = Reconciler::new(config, sysroot, false)?;
    let changes = engine.rehearse();
    Ok(DryRun { status: engine.status(), changes })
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
    /// Undoes whatever a crashed agent left, and returns once the first round is done.
    pub fn start(options: Options) -> Result<Self, AgentError> {
        Self::start_with(options, None)
    }

    /// The profiler sizes tiles where there are no counters.
    pub fn start_with(options: Options, profiler: Option<Profiler>) -> Result<Self, AgentError> {
        let group = socket_group(&options.config).map_err(AgentError::Config)?;
        let mut engine = Reconciler::new(options.config, &options.sysroot, options.is_embedded)
            .inspect_err(|_| {
                if Journal::exists_in(&options.state_dir).unwrap_or(false) {
                    tracing::warn!("an earlier agent's changes stand; `manx restore` undoes them");
                }
            })?;
        let journal = Journal::open(&options.state_dir)?;
        let (events, received) = mpsc::channel();
        let listening =
            Listener::start(&options.socket, events.clone(), engine.power.clocks.clone())
                .and_then(|listening| listening.admit(group).map(|()| listening))
                .map_err(|cause| AgentError::Listen { path: options.socket, cause })?;

        let (restored, leftovers) = journal.restore_keeping()?;
        if !restored.changes.is_empty() {
            tracing::info!("undid {} changes that the last agent left", restored.changes.len());
        }
        restored.log_failures();
        (engine.leftovers, engine.power.leftovers) = (leftovers.records, leftovers.settings);
        engine.boost.inherit(leftovers.classes);
        engine.cache.start(&options.state_dir, profiler, leftovers.claims);

        let now = Instant::now();
        let mut service = Service {
            engine,
            journal,
            listening,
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

    /// The outcome goes to the log.
    pub fn reload(&self) {
        let _ = self.events.send(Event::Reload);
    }

    /// Leaves the machine as it was found.
    pub fn stop(self) -> Result<(), AgentError> {
        let _ = self.events.send(Event::Stop);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

struct Service {
    engine: Reconciler,
    journal: Journal,
    listening: Listener,
    reload: Loader,
    next_round: Instant,
    watched_until: Instant,
}

impl Service {
    fn run(mut self, events: &Receiver<Event>) -> Result<(), AgentError> {
        loop {
            let due =
                self.engine.power.next_sample().unwrap_or(self.next_round).min(self.next_round);
            match events.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(Event::Stop) => break,
                Ok(Event::Reload) => drop(self.reload()),
                Ok(Event::Left(connection)) => {
                    self.engine.roster.tenants.remove(&connection);
                    self.engine.roster.functions.remove(&connection);
                }
                Ok(Event::Asked(peer, request, answer)) => {
                    let mut file = None;
                    let reply = self.answer(peer, *request, &mut file);
                    let _ = answer.send((reply.unwrap_or_else(Reply::Error), file));
                }
                Err(_) => {}
            }
            if Instant::now() >= self.next_round {
                self.round();
            } else if Instant::now() >= due {
                self.engine.power.sample();
            }
        }
        match self.engine.stop(&self.journal)? {
            0 => Ok(()),
            failures => Err(AgentError::Unrestored(failures)),
        }
    }

    fn round(&mut self) {
        let used = || {
            clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default()
        };
        let (used_before, is_watched) = (used(), Instant::now() < self.watched_until);
        self.engine.round(&self.journal, is_watched);
        let least = if self.engine.is_dormant() && !is_watched { DORMANT_ROUND } else { ROUND };
        self.next_round = Instant::now()
            + ((used() - used_before) * ROUND_COST_RATIO).clamp(least, LONGEST_PAUSE);
    }

    fn reload(&mut self) -> Result<(), String> {
        let group = (self.reload)()
            .and_then(|mut config| {
                // The rack's other servers count on the terms that this one joined with.
                config.boost.rack = self.engine.config.boost.rack;
                let group = socket_group(&config)?;
                self.engine.configure(config).map(|()| group)
            })
            .map_err(|problem| format!("the configuration is unchanged: {problem}"))
            .inspect_err(|problem| tracing::warn!("{problem}"))?;
        tracing::info!("reloaded the configuration");
        self.round();
        self.listening
            .admit(group)
            .map_err(|error| format!("cannot set the socket's group: {error}"))
    }

    fn answer(
        &mut self,
        peer: Peer,
        request: Request,
        file: &mut Option<File>,
    ) -> Result<Reply, String> {
        // Where a server cannot hide this socket from its functions, they are kept out here.
        if self.engine.roster.tenants.values().any(|(tenant, _)| tenant.may_have_started(peer.pid))
        {
            return Err("what a function server starts may not use the agent".into());
        }
        match request {
            Request::Status => {
                let was_watched = Instant::now() < self.watched_until;
                self.watched_until = Instant::now() + WATCH;
                if !was_watched && self.engine.roster.has_only_tenants() {
                    // Nothing has been measuring, and a rate takes two looks.
                    self.round();
                    std::thread::sleep(ROUND / 2);
                    self.round();
                }
                return Ok(Reply::Status(Box::new(self.engine.status())));
            }
            Request::Reload => self.reload()?,
            Request::Report { primary, latency_us } => self.engine.report(&primary, latency_us)?,
            Request::Cores(tenancy) => return self.grant(peer, tenancy).map(Reply::Cores),
            Request::Functions { .. } | Request::Tables
                if !self.engine.roster.tenants.contains_key(&peer.connection) =>
            {
                return Err("ask for cores first".into());
            }
            Request::Functions { functions } => {
                self.engine.roster.functions.insert(peer.connection, functions);
                let first = Tiling::first_function_of(peer.pid);
                return Ok(Reply::Tiling(self.engine.cache.tiling(first)));
            }
            Request::Tables => {
                let opened = TileDevice::open(&self.engine.sysroot, false);
                *file = Some(opened.map_err(|error| format!("cannot open manx_tile: {error}"))?);
            }
            Request::Samples => return Ok(Reply::Samples(self.engine.cache.samples())),
            Request::Forest(forest) => self.engine.cache.set_forest(forest)?,
            Request::Power => {
                self.engine.power.sample();
                return Ok(Reply::Power(self.engine.power_status().into()));
            }
            Request::Gears => return Ok(Reply::Gears(self.engine.power.clocks.offer(peer.pid))),
            Request::Boost(command) => {
                let (engine, is_question) = (&mut self.engine, command == Command::Status {});
                engine.boost.obey(&engine.config.boost, peer.pid, command)?;
                if !is_question {
                    engine.decide_boosts(&self.journal);
                }
                let status = engine.boost.status(&engine.config.boost);
                return Ok(Reply::Boost(status.ok_or("boosting is off")?.into()));
            }
            Request::Pace { .. } => unreachable!("a connection's own thread answers this"),
        }
        Ok(Reply::Done {})
    }

    fn grant(&mut self, peer: Peer, tenancy: Registration) -> Result<Grant, String> {
        let tenants = &mut self.engine.roster.tenants;
        if tenants.get(&peer.connection).is_none_or(|(_, known)| *known != tenancy) {
            let source =
                Source::process(peer.pid).ok_or("the agent cannot see the asking process")?;
            tenants.insert(peer.connection, (source, tenancy));
            self.round();
        }
        let roster = &self.engine.roster;
        let source = &roster.tenants[&peer.connection].0;
        let own = roster.workloads.iter().find(|workload| workload.source() == source);
        let has_neighbours =
            roster.workloads.len() > 1 || !self.engine.config.agent.housekeeping_cpus.is_empty();
        let cores = own.map(|workload| workload.cores).unwrap_or_default();
        Ok(Grant {
            cores,
            has_neighbours,
            wants_functions: self.engine.cache.wants_functions(),
            has_gears: self.engine.config.power.frequency,
            has_boost: self.engine.config.boost.is_on(),
            is_boosted: self.engine.boost.boosted().meets(cores),
            busy_watts: Some(self.engine.power.busy_watts()),
        })
    }
}
