//! `manx model cluster`

use std::time::Duration;

use anyhow::Result;
use clap::value_parser;
use manx_model::cluster::{Outcome, Settings, simulate};

use crate::client::output;
use crate::commands::tables::align;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// How many nodes, of 8 cores each
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u16).range(1..=4000))]
    nodes: u16,
    /// The percentage of the cores' time that calls need
    #[arg(long, default_value_t = 50, value_parser = value_parser!(u8).range(1..=95))]
    load: u8,
    /// Simulated time, of which the second half is measured
    #[arg(long, default_value_t = 60, value_parser = value_parser!(u16).range(1..=600))]
    seconds: u16,
    /// For the random numbers
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(options: &Options) -> Result<()> {
    let Options { nodes, load, seconds, seed, json } = *options;
    let length = Duration::from_secs(seconds.into());
    let settings = Settings { nodes: nodes.into(), load: f64::from(load) / 100.0, length, seed };
    let outcomes = [true, false].map(|is_placed| simulate(settings, is_placed));
    let row = |it: &Outcome| {
        vec![
            it.placement.into(),
            format!("{:.1} ms", it.mean_wait_ms),
            format!("{:.1} ms", it.p99_wait_ms),
            format!("{:.0}", it.actions_per_node),
            format!("{:.0}%", it.same_node_percent),
            format!("{:.3}", it.refusals_per_call),
        ]
    };
    let header = ["PLACEMENT", "MEAN WAIT", "P99 WAIT", "ACTIONS A NODE", "SAME NODE", "REFUSALS"];
    let title = format!(
        "Simulated: {nodes} nodes at {load}% load, and {} calls of 100 ms.",
        outcomes[0].calls
    );
    output::either(json, &outcomes, || {
        [vec![title, String::new()], align(&header, outcomes.iter().map(row))].concat()
    })
}
