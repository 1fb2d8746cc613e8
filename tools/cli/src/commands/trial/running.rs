//! One run: the load, its batch job and its agent, under perf and pqos.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Error, Result, bail, ensure};
use indicatif::ProgressBar;
use manx_agent::sweep::{self, PqosGroups};
use manx_protocol::client::Client;
use manx_protocol::messages::guard::Episode;
use manx_protocol::messages::{Reply, Request, Status};
use manx_types::Tier;

use super::Options;
use super::groups::{Groups, Home, JOB, LOAD, SERVICE};
use super::jobs::{HOG_MIB, Job, RunningJob};
use super::loads::{Load, Order, Sample, Task};
use super::plan::{Case, Experiment, ROOM_MIB, SERVICE_NAME};
use super::service::Service;
use crate::commands::measure;
use crate::commands::subject::{Subject, Tool};

const POLL: Duration = Duration::from_millis(500);

pub(super) struct Run {
    /// There is none if the service was killed, and the load then failed.
    pub(super) sample: Option<Sample>,
    /// There are none for the operator's service, since the tools would watch its load.
    pub(super) counted: Option<measure::Run>,
    /// In MiB that it passes over or writes each second.
    pub(super) job_rate: Option<f64>,
    pub(super) was_service_killed: bool,
    pub(super) seen: Seen,
}

/// What the agent said during a run.
#[derive(Default)]
pub(super) struct Seen {
    pub(super) was_in_force: bool,
    pub(super) lending_tier: Option<Tier>,
    pub(super) notes: BTreeSet<String>,
    pub(super) episodes: Vec<Episode>,
}

impl Seen {
    fn add(&mut self, status: Status, experiment: &Experiment) {
        self.was_in_force |= (experiment.is_in_force)(&status);
        self.lending_tier = Some(status.tier);
        self.notes.extend(status.notes);
        for power in status.power.into_iter() {
            self.notes.extend(power.notes);
            let refusals = power.boost.into_iter().flat_map(|boost| boost.refusals);
            self.notes.extend(refusals.map(|it| format!("a boost was refused: {}", it.why)));
        }
    }
}

fn start_agent(options: &Options, folder: &Path, config: &str) -> Result<Tool> {
    let (file, socket) = (folder.join("agent.toml"), folder.join("agent.sock"));
    fs::write(&file, config)?;
    let mut agent = Tool::of_our_own("the agent", |command| {
        command.args(["agent", "--config"]).arg(&file).arg("--socket").arg(&socket);
        command.arg("--state-dir").arg(&options.state_dir).arg("--sysroot").arg(&options.sysroot);
    })?;
    agent.wait_until(|| status(&socket).is_some()).map_err(Error::msg)?;
    Ok(agent)
}

fn status(socket: &Path) -> Option<Status> {
    match Client::connect(socket).ok()?.ask(Request::Status).ok()? {
        Reply::Status(status) => Some(*status),
        _ => None,
    }
}

/// The history also has those of earlier runs, and of the machine's own agent.
fn episodes_since(socket: &Path, began: SystemTime) -> Result<Vec<Episode>> {
    let Reply::Episodes(mut episodes) = Client::connect(socket)?.ask(Request::Why)? else {
        bail!("the agent did not give its history");
    };
    episodes.retain(|it| SystemTime::UNIX_EPOCH + Duration::from_millis(it.start) >= began);
    Ok(episodes)
}

/// The built-in service's data, in a process of its own so that the measurement outlives it.
fn hold_data(groups: &Groups) -> Result<RunningJob> {
    let at_once = Job::Hog { after: Duration::ZERO, over: Duration::ZERO };
    let mut holder = RunningJob::start(Order::Job(at_once).words()?)?;
    groups.add(SERVICE, holder.pid())?;
    while holder.progress()?.0 < HOG_MIB.into() {
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(holder)
}

/// Puts the load and the job in their groups, and returns the agent's rules. Those name only the
/// trial's own processes. A server makes itself known.
fn place(
    experiment: &Experiment,
    case: &Case,
    groups: Option<&Groups>,
    load: &Subject,
    job: Option<&RunningJob>,
) -> Result<String> {
    let mut rules = String::from("lending.adopt_batch_jobs = false\n");
    let mut selector = format!("pid = {}", load.pid());
    if let Some(groups) = groups {
        groups
            .add(if matches!(case.load, Load::Own { .. }) { LOAD } else { SERVICE }, load.pid())?;
        selector = groups.selector(SERVICE);
    }
    if !matches!(case.load, Load::Functions { .. } | Load::Stage { .. }) {
        let cores = experiment.cores;
        rules +=
            &format!("primary = [{{ name = '{SERVICE_NAME}', {selector}, cpus = '{cores}' }}]\n");
    }
    let Some(job) = job else { return Ok(rules) };
    let mut selector = format!("pid = {}", job.pid());
    // The agent gives a job that wants cores a group at the top, where it yields to the load too.
    if let Some(groups) = groups.filter(|_| !matches!(case.job, Some(Job::Loop { .. }))) {
        groups.add(JOB, job.pid())?;
        selector = groups.selector(JOB);
    }
    Ok(rules + &format!("harvest = [{{ name = 'trial-job', {selector} }}]\n"))
}

/// Runs `work`, and meanwhile asks the agent what it has in force.
fn watching<T>(socket: &Path, experiment: &Experiment, work: impl FnOnce() -> T) -> (T, Seen) {
    let (ending, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let watcher = scope.spawn(move || {
            let mut seen = Seen::default();
            while ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                status(socket).into_iter().for_each(|status| seen.add(status, experiment));
            }
            seen
        });
        let result = work();
        drop(ending);
        (result, watcher.join().unwrap_or_default())
    })
}

/// Runs `work`, and gives the job's rate from the end of the warm-up.
fn rating<T>(
    job: &mut RunningJob,
    warm_up: Duration,
    work: impl FnOnce() -> T,
) -> (T, Result<f64>) {
    let (ending, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let rater = scope.spawn(move || {
            let _ = ended.recv_timeout(warm_up);
            let from = job.progress()?;
            let _ = ended.recv();
            let to = job.progress()?;
            Ok((to.0 - from.0) / (to.1 - from.1).as_secs_f64())
        });
        let result = work();
        drop(ending);
        (result, rater.join().unwrap_or_else(|_| bail!("the job could not be timed")))
    })
}

fn once(options: &Options, experiment: &Experiment, case: &Case) -> Result<Run> {
    let (folder, began) = (tempfile::tempdir()?, SystemTime::now());
    // The agent may borrow a group that pqos has made, so these go only once both have ended.
    let is_mounted = sweep::is_mounted(&options.sysroot);
    let _classes = is_mounted.then(|| PqosGroups::note(&options.sysroot)).transpose()?;
    let make_groups = || Home::find(&options.sysroot)?.make_groups();
    let groups = experiment.needs_groups().then(make_groups).transpose()?;
    let (mut service, _data) = match (&groups, &case.load) {
        (Some(groups), Load::Own { service, load }) => {
            (Some(Service::start(groups, experiment.cores, service, load)?), None)
        }
        (Some(groups), _) if experiment.has_hog() => (None, Some(hold_data(groups)?)),
        _ => (None, None),
    };
    let task = Task {
        load: case.load.clone(),
        cores: experiment.cores,
        warm_up: case.warm_up(),
        seconds: options.seconds,
        sysroot: options.sysroot.clone(),
        folder: folder.path().into(),
    };
    let (result, socket) = (task.result_file(), task.agent_socket());
    let mut command = vec![std::env::current_exe()?.into()];
    command.extend(Order::Measure(task).words()?.map(OsString::from));
    let subject = Subject::start(&command)?;
    let start_job = |job| RunningJob::start(Order::Job(job).words()?);
    let mut job = case.job.clone().map(start_job).transpose()?;
    let rules = place(experiment, case, groups.as_ref(), &subject, job.as_ref())?;
    if let Some(groups) = groups.as_ref().filter(|_| experiment.has_hog()) {
        groups.leave_room(ROOM_MIB << 20)?;
    }
    let start = |config| start_agent(options, folder.path(), &format!("{rules}{config}"));
    let agent = case.agent.as_ref().map(start).transpose()?;

    job.as_mut().map(RunningJob::progress).transpose()?;
    let measure = || match service {
        Some(_) => Ok((subject.finish()?.0, None)),
        None => measure::watch(subject, &options.sysroot).map(|it| (it.exit_status, Some(it))),
    };
    let watch = || watching(&socket, experiment, measure);
    // A hog may be killed, and has no rate.
    let ((measured, mut seen), job_rate) = match job.as_mut().filter(|_| !experiment.has_hog()) {
        Some(job) => {
            let (watched, rate) = rating(job, case.warm_up(), watch);
            (watched, Some(rate))
        }
        None => (watch(), None),
    };
    let (exit_status, counted) = measured?;
    ensure!(crate::interruption::status().is_none(), "it was interrupted");
    if let Some(mut agent) = agent {
        seen.episodes = episodes_since(&socket, began).with_context(|| agent.complaint())?;
        agent.stop();
        ensure!(agent.child.wait()?.success(), "{}", agent.complaint());
    }
    let was_service_killed = groups.as_ref().is_some_and(Groups::was_service_killed);
    let sample = match read_sample(&result, exit_status) {
        sample if was_service_killed => sample.ok(),
        sample => Some(service.as_mut().map_or(Ok(()), Service::check).and(sample)?),
    };
    Ok(Run { sample, counted, job_rate: job_rate.transpose()?, was_service_killed, seen })
}

fn read_sample(file: &Path, exit_status: u8) -> Result<Sample> {
    let text = fs::read(file).ok();
    let text = text.with_context(|| format!("the load ended with status {exit_status}"))?;
    serde_json::from_slice::<Result<Sample, String>>(&text)?.map_err(Error::msg)
}

/// Each case's runs. The cases take turns, so that a drift in the machine touches them alike.
pub(super) fn in_turns(
    options: &Options,
    experiment: &Experiment,
    bar: &ProgressBar,
) -> Result<Vec<Vec<Run>>> {
    let mut all = Vec::from_iter(experiment.cases.iter().map(|_| Vec::new()));
    for _ in 0..options.rounds {
        for (case, runs) in experiment.cases.iter().zip(&mut all) {
            runs.push(once(options, experiment, case)?);
            bar.inc(1);
        }
    }
    Ok(all)
}
