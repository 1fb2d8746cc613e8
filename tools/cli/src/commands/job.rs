//! `manx job`

use std::path::Path;

use anyhow::{Context, bail, ensure};
use indicatif::HumanBytes;
use manx_host::batch::{Job, JobState, JobStatus};
use manx_host::cgroup::CpuGroup;
use manx_report::aligned;

use crate::client::output;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Show the jobs on this machine
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Freeze a job until it is resumed
    Pause(Named),
    /// Let a paused job run again
    Resume(Named),
}

#[derive(Debug, clap::Args)]
pub struct Named {
    /// The job's name, as `manx job list` shows it
    name: String,
}

pub fn run(command: Command) -> anyhow::Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "only root can see jobs' names and pause them; run this with sudo"
    );
    let jobs = Job::live(&CpuGroup::top(Path::new("/"))?);
    match command {
        Command::List { json } => {
            let all: Vec<_> = jobs.iter().map(Job::status).collect();
            output::either(json, &all, || table(&all))
        }
        Command::Pause(Named { name }) => {
            find(&jobs, &name)?.pause().with_context(|| format!("cannot pause {name}"))
        }
        Command::Resume(Named { name }) => {
            find(&jobs, &name)?.resume().with_context(|| format!("cannot resume {name}"))
        }
    }
}

fn find<'a>(jobs: &'a [Job], name: &str) -> anyhow::Result<&'a Job> {
    let names: Vec<_> = jobs.iter().map(Job::name).collect();
    match names.iter().position(|other| other == name) {
        Some(position) => Ok(&jobs[position]),
        None if names.is_empty() => bail!("no job is named {name:?}; none is running"),
        None => bail!("no job is named {name:?}; the jobs are {}", names.join(", ")),
    }
}

fn table(jobs: &[JobStatus]) -> Vec<String> {
    let heading = ["JOB", "STATE", "PROCESSES", "CPU", "PEAK MEMORY", "SLOWED", "FROZEN"];
    let seconds = |seconds: f64| format!("{seconds:.1} s");
    let row = |job: &JobStatus| {
        let state = match job.state {
            JobState::Running => "running",
            JobState::Paused => "paused",
            JobState::Frozen => "frozen",
        };
        vec![
            job.name.clone(),
            state.into(),
            job.processes.to_string(),
            job.cpu_seconds.map_or("-".into(), seconds),
            job.peak_memory_bytes.map_or("-".into(), |bytes| HumanBytes(bytes).to_string()),
            seconds(job.losses.slowed_seconds),
            seconds(job.losses.frozen_seconds),
        ]
    };
    let rows = [heading.map(String::from).to_vec()].into_iter().chain(jobs.iter().map(row));
    aligned(&Vec::from_iter(rows), 2)
}
