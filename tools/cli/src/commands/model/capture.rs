//! `manx model capture`

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use manx_model::cpu::probes;
use manx_model::scenario::Plan;
use serde::Deserialize;

use crate::client::{Client, Target, output};

/// The busiest are kept.
const MAX_SERVICES: usize = 256;
/// Less blocking than this share of the running time is noise.
const LEAST_BLOCKING: f64 = 0.01;
const PROBE: &str = "[service.probe]\ninstructions = 2e6";

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Watch the node for this long
    #[arg(long, default_value_t = 10.0, value_parser = seconds)]
    seconds: f64,
    #[command(flatten)]
    target: Target,
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=86_400.0).contains(seconds));
    seconds.ok_or("it must be from 0.1 to 86400")
}

#[derive(Deserialize)]
struct Profiles {
    cores: usize,
    actions: BTreeMap<String, Profile>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Profile {
    calls: f64,
    running_seconds: f64,
    running_squares: f64,
    blocked_seconds: f64,
}

impl Profile {
    fn since(self, earlier: Self) -> Self {
        Self {
            calls: self.calls - earlier.calls,
            running_seconds: self.running_seconds - earlier.running_seconds,
            running_squares: self.running_squares - earlier.running_squares,
            blocked_seconds: self.blocked_seconds - earlier.blocked_seconds,
        }
    }

    fn describe(&self, seconds: f64, instructions_per_us: f64) -> String {
        let (running, blocked) =
            (self.running_seconds / self.calls, self.blocked_seconds / self.calls);
        let spread =
            (self.running_squares / self.calls / running.powi(2) - 1.0).clamp(0.0, 100.0).sqrt();
        let mut keys = format!(
            "share = {:.4}  # calls a second\ninstructions = {:.0}  # {:.1} µs\nspread = {spread:.2}",
            self.calls / seconds,
            running * 1e6 * instructions_per_us,
            running * 1e6,
        );
        if blocked > running * LEAST_BLOCKING {
            keys += &format!("\npath = \"CPU-WAIT-CPU\"\nwait_us = {:.1}", blocked * 1e6);
        }
        keys
    }
}

fn profiles(client: &Client) -> Result<Profiles> {
    client.get("/manx/v1/profiles").context("cannot read the node's profiles")?.parse()
}

pub fn run(options: &Options) -> Result<()> {
    let client = options.target.connect()?;
    let (before, started) = (profiles(&client)?.actions, Instant::now());
    std::thread::sleep(Duration::from_secs_f64(options.seconds));
    let (Profiles { cores, actions }, seconds) =
        (profiles(&client)?, started.elapsed().as_secs_f64());
    let change = |(name, now): (String, Profile)| {
        (now.since(before.get(&name).copied().unwrap_or_default()), name)
    };
    let mut called = Vec::from_iter(actions.into_iter().map(change));
    called.retain(|(it, _)| it.calls > 0.0 && it.running_seconds > 0.0);
    called.sort_by(|one, other| other.0.running_seconds.total_cmp(&one.0.running_seconds));
    called.truncate(MAX_SERVICES);
    if called.is_empty() {
        bail!("no action ran in those {seconds:.1} s; capture while the node is under load");
    }
    let speed = probes::instructions_per_us(&Plan::parse(PROBE, "the probe")?.cases()?[0].scenario);
    let rate = called.iter().map(|(profile, _)| profile.calls).sum::<f64>() / seconds;
    output::line(format_args!(
        "# Rates and times are from {seconds:.1} s of a running node. Footprints were not measured, so they are\n\
         # the defaults. `manx model show defaults` lists every key.\n\
         version = 1\n\n[load]\nrate = {rate:.4}\n\n[machine]\ncores = {cores}"
    ))?;
    let mut taken = BTreeSet::new();
    for (profile, action) in called {
        let mut name = action.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
        while !taken.insert(name.clone()) {
            name.push('_');
        }
        output::line(format_args!("\n[service.{name}]\n{}", profile.describe(seconds, speed)))?;
    }
    output::line(
        "\n[variant.today]\n\n[variant.tiles]\nscheduler.placement = \"state-aware\"\ntiles.mode = \"chunks\"",
    )?;
    output::line(
        "\n[variant.harvesting]\nharvest = { lend = \"blocking\", regions = true, flush = \"hardware\" }\n\
         scheduler = { hardware = true, hardware_queue = true, hardware_switch = true }",
    )
}
