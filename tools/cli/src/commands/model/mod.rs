//! `manx model`

mod capture;
mod cluster;
mod record;
mod run;

use anyhow::{Result, bail};
use manx_model::scenario::{DEFAULTS, PRESETS};

use super::draft::Draft;
use crate::client::output;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Simulate a scenario file or a preset
    Run(run::Options),
    /// List the papers' ratios beside the model's
    Reproduce(run::ReproduceOptions),
    /// Compare a node's choice of frequencies with full speed, schedutil and per-request scaling
    Energy(run::EnergyOptions),
    /// Compare the granting of boosts in racks with four other policies
    Boost(run::Common),
    /// Compare a cluster's placement with running each call where it arrives
    Cluster(cluster::Options),
    /// Print a preset, or with `defaults` every key; with no name, list them
    Show { preset: Option<String> },
    /// Record a program's accesses and branches, through valgrind
    Record(record::Options),
    /// Run a recorded program on one simulated core, and count its misses
    Misses(run::MissesOptions),
    /// Size each service's cache tile from simulated profiles
    Tiles(run::TilesOptions),
    /// Write a scenario from what a running node has served
    Capture(capture::Options),
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Run(options) => run::scenario(&options),
        Command::Reproduce(options) => run::reproduce(&options),
        Command::Energy(options) => run::energy(&options),
        Command::Boost(options) => run::boost(&options),
        Command::Cluster(options) => cluster::run(&options),
        Command::Show { preset } => show(preset.as_deref()),
        Command::Record(options) => record::run(&options),
        Command::Misses(options) => run::misses(&options),
        Command::Tiles(options) => run::tiles(&options),
        Command::Capture(options) => capture::run(&options),
    }
}

fn show(name: Option<&str>) -> Result<()> {
    let mut all = [("defaults", DEFAULTS)]
        .into_iter()
        .chain(PRESETS)
        .chain([("energy", manx_model::energy::PRESET)]);
    let Some(name) = name else {
        return all.try_for_each(|(name, text)| {
            let remarks = text.lines().map_while(|line| line.strip_prefix("# "));
            let remarks = Vec::from_iter(remarks).join(" ");
            let sentence = remarks.split(". ").next().unwrap_or_default().trim_end_matches('.');
            output::line(format_args!("{name:<13}{sentence}"))
        });
    };
    let Some((_, text)) = all.find(|(known, _)| *known == name) else {
        bail!("there is no preset {name}; `manx model show` lists them");
    };
    output::line(text.trim_end())
}
