//! `manx trial`: each mechanism that a machine offers, measured off and on.

mod functions;
mod groups;
mod jobs;
pub mod loads;
mod plan;
mod report;
mod running;
mod service;

use std::collections::BTreeMap;
use std::io;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use manx_agent::journal::{self, Journal};
use manx_agent::recovery;
use manx_host::doctor::Diagnosis;
use manx_host::inventory::{self, Inventory};
use manx_protocol::client::{Client, system_socket};

use self::plan::{Mechanism, Plan};
use self::report::{Outcome, Report};
use super::draft::Draft;
use crate::client::output;
use crate::interruption;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Go ahead without asking
    #[arg(long, short)]
    yes: bool,
    /// Try only these
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    only: Vec<Mechanism>,
    /// Measure this service instead of the built-in one: a shell command that stays in the foreground
    #[arg(long, value_name = "COMMAND", requires = "load", value_parser = script)]
    service: Option<String>,
    /// A shell command that sends requests to the service and ends. It is run over and over
    #[arg(long, value_name = "COMMAND", requires = "service", value_parser = script)]
    load: Option<String>,
    /// A folder on the disk to flood, which should be the service's disk
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    disk: PathBuf,
    /// Where to write the report
    #[arg(long, value_name = "FILE", default_value = "manx-trial.html")]
    html: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// How often each case runs
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// How long each run is measured
    #[arg(long, default_value_t = 4.0, value_parser = seconds)]
    seconds: f64,
    /// The frequency that a boost starts from [default: the CPU's base frequency]
    #[arg(long, value_name = "MHZ")]
    sustained_mhz: Option<NonZeroU32>,
    /// The most that the server may draw with a boost [default: RAPL's package limits]
    #[arg(long, value_name = "WATTS")]
    share_watts: Option<NonZeroU32>,
    /// The interpreter for functions
    #[arg(long, value_name = "PATH", default_value = "python3")]
    python: PathBuf,
    /// Where to keep the journal
    #[arg(long, value_name = "DIR", default_value = journal::SYSTEM_FOLDER)]
    state_dir: PathBuf,
    /// Take the hardware from DIR/sys
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = super::folder)]
    sysroot: PathBuf,
}

fn seconds(text: &str) -> Result<f64, String> {
    super::positive(text).and_then(|it| (it <= 600.0).then_some(it).ok_or("600 is the most".into()))
}

fn script(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("the command is empty") } else { Ok(text.into()) }
}

fn ask() -> Result<bool> {
    eprint!("Go ahead? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).context("cannot read the answer")?;
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

/// Puts back what an agent that was killed has left.
fn restore(state_dir: &Path) -> Result<Vec<String>> {
    let journal = Journal::open(state_dir).with_context(|| {
        format!(
            "cannot keep a journal in {}; run as root, or give --state-dir",
            state_dir.display()
        )
    });
    Ok(recovery::restore(&journal?)?.failures)
}

/// The kernel shows a new frequency limit a moment after it is written.
fn differences(sysroot: &Path, found: &BTreeMap<String, String>) -> Vec<String> {
    let is_back = || inventory::settings(sysroot) == *found;
    if !is_back() {
        std::thread::sleep(Duration::from_secs(1));
    }
    let now = inventory::settings(sysroot);
    let value = |all: &BTreeMap<_, String>, path| all.get(path).cloned().unwrap_or("absent".into());
    let paths = found.keys().chain(now.keys().filter(|path| !found.contains_key(*path)));
    let changed = paths.filter(|path| found.get(*path) != now.get(*path));
    changed.map(|it| format!("{it} was {}, and is {}", value(found, it), value(&now, it))).collect()
}

pub fn run(options: &Options) -> Result<()> {
    let page = Draft::new(&options.html)?;
    ensure!(
        Client::connect(&system_socket()).is_err(),
        "an agent is running, and the two would compete for the same settings; stop it first"
    );
    let diagnosis = Diagnosis::of(&options.sysroot);
    let survey = Inventory::of(&options.sysroot).context("cannot choose cores for the trial")?;
    let plan = Plan::new(options, &diagnosis, &survey);
    plan.describe(options, &diagnosis).iter().for_each(|line| eprintln!("{line}"));
    let has_work = !plan.experiments.is_empty();
    ensure!(!has_work || options.yes || ask()?, "nothing was changed; --yes answers for you");

    interruption::catch()?;
    let restore = || if has_work { restore(&options.state_dir) } else { Ok(Vec::new()) };
    restore()?;
    let found = inventory::settings(&options.sysroot);
    let runs: usize = plan.experiments.iter().map(|it| it.cases.len()).sum();
    let bar = super::progress(runs as u64 * u64::from(options.rounds), "runs");
    let mut outcomes = Vec::new();
    for experiment in plan.experiments.iter().take_while(|_| interruption::status().is_none()) {
        bar.set_message(experiment.name.clone());
        let runs = running::in_turns(options, experiment, &bar);
        outcomes.push(Outcome::new(experiment, runs));
    }
    bar.finish_and_clear();
    let mut left = restore()?;
    left.extend(differences(&options.sysroot, &found));

    let report = Report::new(options, diagnosis, outcomes, plan.skipped, left);
    page.keep_text(&report.page())?;
    output::either(options.json, &report, || report.text())?;
    eprintln!("The report is in {}.", options.html.display());
    ensure!(interruption::status().is_none(), "it was interrupted");
    report.verdict()
}
