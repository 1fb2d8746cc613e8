//! `manx flow show`.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::Result;
use manx_flow::{Flow, Trace};
use manx_types::Tier;
use serde::{Deserialize, Serialize};

use super::{Choice, Opening};
use crate::commands::tables::{NOTHING, align, or_nothing};

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    opening: Opening,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Deserialize)]
pub(super) struct Report {
    pub(super) workers: u32,
    pub(super) max_bytes: u64,
    hand_off_ns: u64,
    engines: BTreeMap<String, Engine>,
    pub(super) devices: BTreeMap<String, Device>,
}

#[derive(Deserialize)]
struct Engine {
    inline_bytes: usize,
}

#[derive(Deserialize)]
pub(super) struct Device {
    pub(super) tier: Option<String>,
    reason: String,
    /// By stage. None if it is used only when it is asked for.
    pub(super) from_bytes: BTreeMap<String, Option<usize>>,
    pub(super) done: u64,
}

impl Report {
    pub(super) fn of(flow: &Flow) -> Result<Self> {
        Ok(serde_json::from_str(&flow.report())?)
    }
}

/// The stages that devices have finished.
pub(crate) fn offloaded(flow: &Flow) -> Result<u64> {
    Ok(Report::of(flow)?.devices.values().map(|device| device.done).sum())
}

/// Each back end that opens, with its tier and a stage that shows it off.
pub(crate) fn devices() -> Result<Vec<(String, Tier, String)>> {
    let describe = |(name, device): (String, Device)| {
        let tier = if device.tier? == "hardware" { Tier::Hardware } else { Tier::Software };
        let stage =
            ["deflate", "copy"].into_iter().find(|it| device.from_bytes.contains_key(*it))?;
        Some((name, tier, stage.into()))
    };
    let flow = Flow::open(&[""; 0])?;
    Ok(Report::of(&flow)?.devices.into_iter().filter_map(describe).collect())
}

#[derive(Serialize)]
struct Listing<'a> {
    name: &'a str,
    takes_message: bool,
    steps: Vec<&'a str>,
}

fn steps(trace: Trace<'_>) -> Vec<String> {
    let mut depth = 1;
    let indented = trace.steps().map(|step| {
        let word = step.split(' ').next().unwrap_or_default();
        depth -= usize::from(["else", "end"].contains(&word));
        let line = format!("{}{step}", "  ".repeat(depth));
        depth += usize::from(["if", "else", "fork"].contains(&word));
        line
    });
    [format!("trace {}", trace.name())].into_iter().chain(indented).collect()
}

fn overview(flow: &Flow) -> Result<Vec<String>> {
    let report = Report::of(flow)?;
    let row = |(name, device): (&String, &Device)| {
        let stage = |(stage, from): (&String, &Option<usize>)| match from {
            Some(bytes) => format!("{stage} from {bytes} B"),
            None => format!("{stage} on request"),
        };
        let stages = device.from_bytes.iter().map(stage).collect::<Vec<_>>().join(", ");
        let tier = device.tier.clone().unwrap_or(NOTHING.into());
        vec![name.clone(), tier, or_nothing(stages), device.reason.clone()]
    };
    let cpu =
        ["software", "software", "all", "ISA-L, OpenSSL, libzstd and simdjson"].map(String::from);
    let rows = [cpu.into()].into_iter().chain(report.devices.iter().map(row));
    let mut lines = align(&["BACK END", "TIER", "STAGES", "WHY"], rows);
    let inline = report.engines.iter().map(|(name, it)| format!("{name} {} B", it.inline_bytes));
    lines.extend([
        String::new(),
        format!(
            "A hand-off takes {:.1} µs, so work runs on the spot below: {}.",
            report.hand_off_ns as f64 / 1000.0,
            inline.collect::<Vec<_>>().join(", ")
        ),
        format!("Built-in traces: {}.", flow.names().collect::<Vec<_>>().join(", ")),
    ]);
    Ok(lines)
}

pub(super) fn run(options: &Options) -> Result<()> {
    let flow = options.opening.open(&[])?;
    let lines = match (options.choice.find(&flow)?, options.json) {
        (None, true) => vec![flow.report()],
        (None, false) => overview(&flow)?,
        (Some(trace), true) => vec![serde_json::to_string(&Listing {
            name: trace.name(),
            takes_message: trace.takes_message(),
            steps: trace.steps().collect(),
        })?],
        (Some(trace), false) => steps(trace),
    };
    Ok(writeln!(io::stdout(), "{}", lines.join("\n"))?)
}
