//! `manx tiles train`

use std::io::Seek;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, bail, ensure};
use manx_policy::tiles::forest::Forest;
use manx_protocol::messages::cache::Sample;
use manx_protocol::messages::{Reply, Request};
use serde::{Deserialize, Serialize};

use crate::client::output;
use crate::commands::status::Address;

const SCRIPT: &str = include_str!("../../../../manx_tools/forest.py");
const LEAST_SAMPLES: usize = 8;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    address: Address,
    /// An interpreter that has scikit-learn
    #[arg(long, value_name = "PATH", default_value = "python3")]
    python: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Deserialize)]
struct Fitted {
    forest: Forest,
    within_one_step: f64,
}

#[derive(Serialize)]
struct Report {
    functions: usize,
    trees: usize,
    /// The share of functions that trees which never saw them size within a factor of two.
    within_one_step: f64,
}

fn fit(options: &Options, samples: &[Sample]) -> anyhow::Result<Fitted> {
    let mut input = tempfile::tempfile()?;
    serde_json::to_writer(std::io::BufWriter::new(&mut input), samples)?;
    input.rewind()?;
    // The working folder is on Python's path, and is no place to import from.
    let folder = tempfile::tempdir()?;
    let has_folder = options.python.components().count() > 1;
    let python =
        if has_folder { std::path::absolute(&options.python)? } else { options.python.clone() };
    let done =
        Command::new(&python).args(["-c", SCRIPT]).current_dir(&folder).stdin(input).output();
    let done = done.with_context(|| format!("cannot run {}", python.display()))?;
    let errors = String::from_utf8_lossy(&done.stderr);
    let last_error = errors.lines().last().unwrap_or("failed");
    ensure!(done.status.success(), "{}: {last_error}", python.display());
    serde_json::from_slice(&done.stdout)
        .with_context(|| format!("{} gave no forest", python.display()))
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let Reply::Samples(samples) = options.address.connect()?.ask(Request::Samples)? else {
        bail!("the agent sent no profiles");
    };
    let functions = samples.len();
    ensure!(
        functions >= LEAST_SAMPLES,
        "a forest needs {LEAST_SAMPLES} profiled functions, and the agent has {functions}"
    );
    let Fitted { forest, within_one_step } = fit(options, &samples)?;
    let report = Report { functions, trees: forest.trees.len(), within_one_step };
    options.address.connect()?.ask(Request::Forest(forest))?;
    output::either(options.json, &report, || {
        vec![format!(
            "The agent now sizes new functions with {} trees, fitted to {functions} functions. \
             Left out in turn, {:.0}% of those were sized within one step.",
            report.trees,
            100.0 * within_one_step
        )]
    })
}
