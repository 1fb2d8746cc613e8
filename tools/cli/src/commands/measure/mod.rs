//! `manx measure`

mod perf;
mod pqos;
mod report;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use manx_agent::journal;
use manx_agent::sweep::Sweep;
use manx_policy::tiles::sizing;
use manx_types::caches::CacheLevel;

use self::perf::Perf;
use self::pqos::Pqos;
pub(super) use self::report::Run;
use self::report::{Point, Report, Swept};
use super::draft::Draft;
use super::subject::Subject;
use crate::client::output;
use crate::interruption;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Cache {
    L2,
    L3,
}

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Run it again in 1, 2, 4, … ways of a cache
    #[arg(long)]
    sweep: bool,
    /// Sweep over these numbers of ways
    #[arg(long, value_name = "N,…", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..=32))]
    ways: Vec<u32>,
    /// Sweep over this cache [default: the L3, or else the L2]
    #[arg(long, ignore_case = true)]
    cache: Option<Cache>,
    /// Make each run this often, and keep the one of median time
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    repeat: u8,
    /// Also write the report, with a plot of the sweep, as one page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Where a sweep keeps its journal
    #[arg(long, value_name = "DIR", default_value = journal::SYSTEM_FOLDER)]
    state_dir: PathBuf,
    /// Take resctrl from DIR/sys
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = super::folder)]
    sysroot: PathBuf,
    /// The command and its arguments. Its output goes to standard error
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// A figure, or why there is none.
type Figure = Result<f64, String>;

/// Lets it run, under perf and pqos.
pub(super) fn watch(subject: Subject, sysroot: &Path) -> anyhow::Result<Run> {
    let folder = tempfile::tempdir()?;
    let file = |name| Path::join(folder.path(), name);
    let pqos = Pqos::attach(subject.pid(), sysroot, file("pqos.csv"));
    let perf = Perf::attach(subject.pid(), file("perf.csv"));
    let (status, elapsed) = subject.finish()?;
    Ok(Run::new(status, elapsed, pqos::figures(pqos), &perf::counts(perf)))
}

fn run_once(options: &Options, tile: &mut Option<(&mut Sweep, u32)>) -> anyhow::Result<Run> {
    let subject = Subject::start(&options.command)?;
    let Some((sweep, ways)) = tile else { return watch(subject, &options.sysroot) };
    sweep.confine(subject.pid(), *ways).with_context(|| format!("cannot give it {ways} ways"))?;
    let run = watch(subject, &options.sysroot)?;
    sweep.check()?;
    Ok(run)
}

/// The run of median time, or else the first run that fails.
fn median_run(options: &Options, mut tile: Option<(&mut Sweep, u32)>) -> anyhow::Result<Run> {
    let mut runs = Vec::new();
    for _ in 0..options.repeat {
        let run = run_once(options, &mut tile)?;
        if run.exit_status != 0 {
            return Ok(run);
        }
        runs.push(run);
    }
    runs.sort_by(|one, other| one.seconds.total_cmp(&other.seconds));
    Ok(runs.swap_remove(runs.len() / 2))
}

/// CAT evicts nothing, so the fewest ways come first.
fn way_counts(asked: &[u32], sweep: &Sweep) -> anyhow::Result<Vec<u32>> {
    let [least, most] = sweep.limits;
    let mut counts = asked.to_vec();
    if let Some(ways) = counts.iter().find(|ways| !(least..=most).contains(ways)) {
        bail!("the {:?} can give {least} to {most} ways, and not {ways}", sweep.level());
    }
    counts.extend(sizing::steps(most).filter(|&ways| asked.is_empty() && ways >= least));
    counts.push(most);
    counts.sort_unstable();
    counts.dedup();
    Ok(counts)
}

fn sweep_over(options: &Options, mut sweep: Sweep, counts: &[u32]) -> anyhow::Result<Swept> {
    let mut points = Vec::new();
    for (done, &ways) in counts.iter().enumerate() {
        if std::io::stderr().is_terminal() {
            eprintln!("manx measure: {ways} ways ({} of {})", done + 1, counts.len());
        }
        let run = median_run(options, Some((&mut sweep, ways)))?;
        ensure!(run.exit_status == 0, "in {ways} ways it ended with status {}", run.exit_status);
        points.push(Point { ways, run });
    }
    Ok(Swept::new(sweep.level(), points))
}

pub fn run(options: &Options) -> anyhow::Result<ExitCode> {
    interruption::catch()?;
    let page = options.html.as_deref().map(Draft::new).transpose()?;
    let level = options.cache.map(|cache| CacheLevel::BOTH[cache as usize]);
    let is_sweeping = options.sweep || level.is_some() || !options.ways.is_empty();
    let started = is_sweeping.then(|| Sweep::start(&options.sysroot, &options.state_dir, level));
    let planned = match started {
        Some(Ok(sweep)) => Some(Ok((way_counts(&options.ways, &sweep)?, sweep))),
        Some(Err(error)) => Some(Err(anyhow::Error::from(error))),
        None => None,
    };
    let whole = median_run(options, None)?;
    let swept = planned.map(|planned| {
        let (counts, sweep) = planned?;
        ensure!(whole.exit_status == 0, "the command failed");
        sweep_over(options, sweep, &counts)
    });
    let report = Report::new(&options.command, whole, swept);
    output::either(options.json, &report, || report.text())?;
    page.map(|it| it.keep_text(&report.page())).transpose()?;
    Ok(interruption::status().unwrap_or(report.exit_status()).into())
}
