//! `manx replay`

mod driving;
mod simulating;
mod stand_ins;
mod summary;

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use manx_model::arrivals::Trace;

use super::draft::Draft;
use super::positive;
use crate::client::Target;

/// A plot has at most this many points along it.
const POINTS: u32 = 120;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A folder or file of the Azure Functions trace of 2019 or 2021, or a list of arrival times
    trace: PathBuf,
    /// Run the pool policies on a virtual clock, with no server
    #[arg(long)]
    simulate: bool,
    /// Replay this many times faster
    #[arg(long, default_value_t = 1.0, value_parser = positive, conflicts_with = "simulate")]
    speed: f64,
    /// Send every call to this action, and deploy no stand-ins
    #[arg(long, value_name = "NAME", conflicts_with = "simulate")]
    action: Option<String>,
    /// Each stand-in holds this share of its function's memory
    #[arg(long, value_name = "SHARE", value_parser = positive, conflicts_with_all = ["simulate", "action"])]
    memory_scale: Option<f64>,
    /// Use only the first N minutes
    #[arg(long, value_name = "N")]
    minutes: Option<NonZeroU32>,
    /// Use only the N busiest functions
    #[arg(long, value_name = "N")]
    functions: Option<NonZeroUsize>,
    /// Simulate with this file's keep-alive, memory budget and `[warming]`
    #[arg(long, value_name = "FILE", requires = "simulate")]
    config: Option<PathBuf>,
    /// Give the simulated forecast its neural predictor, which needs `make extras`
    #[arg(long, requires = "simulate")]
    network: bool,
    /// The interpreter for that
    #[arg(long, value_name = "PATH", requires = "network")]
    python: Option<PathBuf>,
    /// Write a report with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

pub fn run(options: &Options) -> Result<()> {
    let page = options.html.as_deref().map(Draft::new).transpose()?;
    let mut trace = Trace::read(&options.trace)?;
    trace.keep_minutes(options.minutes.map_or(u32::MAX, NonZeroU32::get));
    options.functions.into_iter().for_each(|count| trace.keep_busiest(count.get()));
    ensure!(!trace.functions.is_empty(), "that part of the trace has no invocations");
    // The order of a file's rows is to change nothing.
    trace.functions.sort_by(|one, other| (&one.app, &one.name).cmp(&(&other.app, &other.name)));
    if options.simulate {
        simulating::run(options, &trace, page)
    } else {
        driving::run(options, &trace, page)
    }
}
