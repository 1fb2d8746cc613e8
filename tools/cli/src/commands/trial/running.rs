//! One run: the load, its batch job and its agent, under perf and pqos.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, ensure};
use indicatif::ProgressBar;
use manx_agent::sweep::{self, PqosGroups};
use manx_protocol::client::Client;
use manx_protocol::messages::{Reply, Request, Status};
use manx_types::Tier;

use super::Options;
use super::loads::{Job, Load, Order, Sample, Task};
use super::plan::{Case, Experiment};
use crate::commands::measure;
use crate::commands::subject::{Subject, Tool};

const POLL: Duration = Duration::from_millis(500);

pub(super) struct Run {
    pub(super) sample: Sample,
    pub(super) counted: measure::Run,
    /// The job's work, in MiB of its loop each second.
    pub(super) job_rate: Option<f64>,
    pub(super) seen: Seen,
}

/// What the agent said during a run.
#[derive(Default)]
pub(super) struct Seen {
    pub(super) was_in_force: bool,
    pub(super) lending_tier: Option<Tier>,
    pub(super) notes: BTreeSet<String>,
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

fn words(order: &Order) -> Result<[OsString; 2]> {
    Ok(["trial-load".into(), serde_json::to_string(order)?.into()])
}

struct RunningJob {
    tool: Tool,
    line: BufReader<UnixStream>,
}

impl RunningJob {
    fn start(job: Job) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let (words, output) = (words(&Order::Job(job))?, OwnedFd::from(theirs.try_clone()?));
        let tool = Tool::of_our_own("the job", |command| {
            command.args(words).stdin(OwnedFd::from(theirs)).stdout(output);
        })?;
        Ok(Self { tool, line: BufReader::new(ours) })
    }

    fn progress(&mut self) -> Result<(f64, Instant)> {
        let mut answer = String::new();
        let _ =
            self.line.get_mut().write_all(b"\n").and_then(|()| self.line.read_line(&mut answer));
        Ok((answer.trim().parse().ok().with_context(|| self.tool.complaint())?, Instant::now()))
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

/// Only the trial's own processes are named. A server makes itself known.
fn rules(experiment: &Experiment, case: &Case, load: i32, job: Option<&RunningJob>) -> String {
    let mut rules = String::from("lending.adopt_batch_jobs = false\n");
    if matches!(case.load, Load::Service { .. }) {
        let cores = experiment.cores;
        rules += &format!("primary = [{{ name = 'service', pid = {load}, cpus = '{cores}' }}]\n");
    }
    if let Some(job) = job {
        rules += &format!("harvest = [{{ name = 'job', pid = {} }}]\n", job.tool.child.id());
    }
    rules
}

fn once(options: &Options, experiment: &Experiment, case: &Case) -> Result<Run> {
    let folder = tempfile::tempdir()?;
    // The agent may borrow a group that pqos has made, so these go only once both have ended.
    let is_mounted = sweep::is_mounted(&options.sysroot);
    let _groups = is_mounted.then(|| PqosGroups::note(&options.sysroot)).transpose()?;
    let task = Task {
        load: case.load.clone(),
        cores: experiment.cores,
        seconds: options.seconds,
        sysroot: options.sysroot.clone(),
        folder: folder.path().into(),
    };
    let (result, socket) = (task.result_file(), task.agent_socket());
    let mut command = vec![std::env::current_exe()?.into()];
    command.extend(words(&Order::Measure(task))?);
    let subject = Subject::start(&command)?;
    let mut job = case.job.map(RunningJob::start).transpose()?;
    let rules = rules(experiment, case, subject.pid(), job.as_ref());
    let start = |config| start_agent(options, folder.path(), &format!("{rules}{config}"));
    let agent = case.agent.as_ref().map(start).transpose()?;

    let before = job.as_mut().map(RunningJob::progress).transpose()?;
    let (ending, ended) = mpsc::channel::<()>();
    let (counted, seen) = std::thread::scope(|scope| {
        let watcher = scope.spawn(move || {
            let mut seen = Seen::default();
            while ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                status(&socket).into_iter().for_each(|status| seen.add(status, experiment));
            }
            seen
        });
        let counted = measure::watch(subject, &options.sysroot);
        drop(ending);
        (counted, watcher.join().unwrap_or_default())
    });
    let counted = counted?;
    ensure!(crate::interruption::status().is_none(), "it was interrupted");
    let after = job.as_mut().map(RunningJob::progress).transpose()?;
    let job_rate =
        before.zip(after).map(|(from, to)| (to.0 - from.0) / (to.1 - from.1).as_secs_f64());
    if let Some(mut agent) = agent {
        agent.stop();
        ensure!(agent.child.wait()?.success(), "{}", agent.complaint());
    }
    let text = fs::read(result).ok();
    let text =
        text.with_context(|| format!("the load ended with status {}", counted.exit_status))?;
    let sample = serde_json::from_slice::<Result<Sample, String>>(&text)?.map_err(Error::msg)?;
    Ok(Run { sample, counted, job_rate, seen })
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
