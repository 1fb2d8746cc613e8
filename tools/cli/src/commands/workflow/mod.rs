//! `manx workflow`

mod deploy;

use anyhow::{Context, Result};
use faas_types::activation::ActivationId;
use faas_workflow::report::{Row, RunReport, SpanReport, TableReport};

use super::entity::{Collection, escape_name, split};
use super::tables::{align, paragraphs};
use crate::client::{Client, Target, escape, output};

const ROOT: &str = "/manx/v1/workflows";
const BAR_WIDTH: u64 = 40;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Create or change a workflow, and the functions in its file
    Deploy(deploy::Options),
    /// Show the table that a sequence or a composition is run from
    Show {
        name: String,
        /// Print the server's JSON
        #[arg(long)]
        json: bool,
    },
    /// Show when each stage of a run began and ended, and which were squashed
    Trace {
        /// An activation's id, or a workflow for its latest run [default: the latest of any]
        run: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(command: Command, target: &Target) -> Result<()> {
    let client = target.connect()?;
    match command {
        Command::Deploy(options) => deploy::run(&Collection { client, noun: "action" }, &options),
        Command::Show { name, json } => {
            let reply = client.get(&format!("{ROOT}/tables/{}", escape_name(split(&name).1)));
            let table = reply.with_context(|| format!("cannot show {name}"))?.parse()?;
            output::either(json, &table, || table_lines(&name, &table))
        }
        Command::Trace { run, json } => {
            let run = find_run(&client, run.as_deref())?;
            output::either(json, &run, || timeline_lines(&run))
        }
    }
}

fn find_run(client: &Client, wanted: Option<&str>) -> Result<RunReport> {
    if let Some(id) = wanted.filter(|it| it.parse::<ActivationId>().is_ok()) {
        let reply = client.get(&format!("{ROOT}/runs/{id}"));
        return reply.with_context(|| format!("cannot trace {id}"))?.parse();
    }
    let filter = wanted.map(|name| format!("&name={}", escape(split(name).1))).unwrap_or_default();
    let mut runs: Vec<_> = client.get(&format!("{ROOT}/runs?limit=1{filter}"))?.parse()?;
    let what = wanted.unwrap_or("a workflow");
    runs.pop()
        .with_context(|| format!("none of the node's latest runs is of {what}; invoke it first"))
}

fn table_lines(name: &str, table: &TableReport) -> Vec<String> {
    if let Some(reason) = &table.not_native {
        return vec![format!("{name} runs its own code, and not from a table: {reason}")];
    }
    let row = |(index, row): (usize, &Row)| {
        let percents = row.chances.iter().map(|chance| format!("{:.0}%", chance * 100.0));
        let (place, holds) = (row.place.clone().unwrap_or_default(), Vec::from_iter(percents));
        vec![index.to_string(), row.operation.clone(), place, holds.join(" ")]
    };
    let order = if table.speculates { "speculates" } else { "runs in order" };
    let crash = if table.resumes { "resumes" } else { "ends with an error" };
    let rows = align(&["", "OPERATION", "PLACE", "HOLDS"], table.rows.iter().enumerate().map(row));
    [vec![format!("{name} {order}, and {crash} after a crash."), String::new()], rows].concat()
}

fn bar(stage: &SpanReport, whole_us: u64) -> String {
    let cell = |time_us: u64| (time_us * BAR_WIDTH / whole_us).min(BAR_WIDTH - 1);
    let symbol = |at| match stage.turn_us.map(cell) {
        _ if at < cell(stage.start_us) => ' ',
        Some(turn) if at > cell(stage.end_us) && at <= turn => '.',
        _ if at > cell(stage.end_us) => ' ',
        _ if stage.fate.is_squashed() => 'x',
        Some(turn) if at < turn => '=',
        _ => '#',
    };
    (0..BAR_WIDTH).map(symbol).collect()
}

fn timeline_lines(run: &RunReport) -> Vec<String> {
    let ends = run.stages.iter().map(|stage| stage.end_us.max(stage.turn_us.unwrap_or(0)));
    let whole_us = ends.max().unwrap_or(0).max(1);
    let ms = |time_us: u64| format!("{:.1} ms", time_us as f64 / 1000.0);
    let row = |stage: &SpanReport| {
        let (start, took) = (ms(stage.start_us), ms(stage.end_us.saturating_sub(stage.start_us)));
        vec![stage.action.clone(), bar(stage, whole_us), start, took, stage.fate.name().into()]
    };
    paragraphs([
        vec![format!("{} {}: {}", run.name, run.id, ms(whole_us))],
        align(&["STAGE", "TIMELINE", "START", "TOOK", "FATE"], run.stages.iter().map(row)),
        vec!["# in its turn   = early   . waiting for its turn   x squashed".into()],
    ])
}
