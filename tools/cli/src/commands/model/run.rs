//! `manx model run`, `reproduce`, `energy`, `boost`, `misses` and `tiles`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use manx_model::cpu::{probes, profiling};
use manx_model::scenario::Plan;
use manx_model::study::Workers;
use manx_model::{energy, rack, report, reproduce};

use super::Draft;
use crate::client::output;
use crate::commands::tables::headed;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A TOML file, or a preset such as hardharvest
    file: PathBuf,
    /// Run only this variant
    #[arg(long = "variant", value_name = "NAME")]
    variants: Vec<String>,
    /// Run at each of these values, as in load.rate=1000,2000
    #[arg(long = "sweep", value_name = "KEY=VALUES", value_parser = assignment)]
    sweeps: Vec<(String, String)>,
    /// Also search for the highest rate with p99 under five times the idle mean
    #[arg(long)]
    capacity: bool,
    /// Also write a report with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, clap::Args)]
pub struct ReproduceOptions {
    /// Only this system's rows
    #[arg(long, value_name = "SYSTEM", value_parser = reproduce::SYSTEMS)]
    only: Vec<String>,
    /// Add EcoFaaS's rows for this Azure Functions trace of 2019
    #[arg(long, value_name = "DIR")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, clap::Args)]
pub struct EnergyOptions {
    /// A TOML file of changes to what `manx model show energy` prints
    file: Option<PathBuf>,
    /// Also follow this Azure Functions trace of 2019: its folder, or its file of invocations
    #[arg(long, value_name = "DIR")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, clap::Args)]
pub struct MissesOptions {
    /// From `manx model record`
    trace: PathBuf,
    /// The file or preset whose first variant is the machine
    #[arg(long, value_name = "FILE", default_value = "hardharvest")]
    scenario: PathBuf,
    #[command(flatten)]
    changes: Changes,
}

#[derive(Debug, clap::Args)]
pub struct TilesOptions {
    /// A TOML file or a preset, whose first variant is used
    file: PathBuf,
    /// Also profile every tile, and compare
    #[arg(long)]
    exhaustive: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, clap::Args)]
struct Changes {
    /// Change a key, as in machine.l2.kib=1024
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = assignment)]
    sets: Vec<(String, String)>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, clap::Args)]
pub struct Common {
    #[command(flatten)]
    changes: Changes,
    /// Simulations at once [default: one for each core]
    #[arg(long, short, value_name = "N")]
    jobs: Option<NonZeroUsize>,
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE")?;
    Ok((key.trim().into(), value.into()))
}

impl Changes {
    fn plan(&self, file: &std::path::Path) -> Result<Plan> {
        let mut plan = Plan::open(file)?;
        self.sets.iter().for_each(|(key, value)| plan.set(key, value));
        Ok(plan)
    }
}

impl Common {
    /// Progress shows only on a terminal.
    fn work<T>(&self, job: impl FnOnce(Workers<'_>) -> T) -> T {
        let style = ProgressStyle::with_template("{bar:40} {pos} of {len} runs, {elapsed}");
        let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
        bar.enable_steady_tick(std::time::Duration::from_millis(500));
        let progress = &|done: usize, all: usize| {
            bar.set_length(all as u64);
            bar.set_position(done as u64);
        };
        let threads =
            self.jobs.or(std::thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN);
        let result = job(Workers { threads, progress });
        bar.finish_and_clear();
        result
    }
}

pub fn scenario(options: &Options) -> Result<()> {
    let mut plan = options.common.changes.plan(&options.file)?;
    options.sweeps.iter().for_each(|(key, values)| plan.sweep(key, values));
    if !options.variants.is_empty() {
        plan.keep_variants(&options.variants).map_err(anyhow::Error::msg)?;
    }
    let (cases, page) = (plan.cases()?, options.html.as_deref().map(Draft::new).transpose()?);
    let study = options.common.work(|workers| workers.study(&cases, |_| options.capacity));
    let title = options.file.file_name().unwrap_or_default().to_string_lossy();
    page.map(|it| it.keep_text(&report::page(&title, &study))).transpose()?;
    output::either(options.common.changes.json, &study, || report::table(&study))
}

pub fn reproduce(ReproduceOptions { only, trace, common }: &ReproduceOptions) -> Result<()> {
    let rows = common.work(|workers| {
        reproduce::reproduce_with(only, &common.changes.sets, trace.as_deref(), workers)
    })?;
    output::either(common.changes.json, &rows, || report::comparison(&rows))
}

pub fn energy(EnergyOptions { file, trace, common }: &EnergyOptions) -> Result<()> {
    let settings = energy::Settings::read(file.as_deref(), &common.changes.sets)?;
    let outcomes = common.work(|workers| energy::compare(&settings, trace.as_deref(), workers))?;
    output::either(common.changes.json, &outcomes, || energy::table(&outcomes))
}

pub fn boost(common: &Common) -> Result<()> {
    let settings = rack::Settings::read(&common.changes.sets)?;
    let outcomes = common.work(|workers| rack::compare(&settings, workers));
    output::either(common.changes.json, &outcomes, || rack::table(&outcomes))
}

pub fn misses(MissesOptions { trace, scenario, changes }: &MissesOptions) -> Result<()> {
    let misses = probes::misses(trace, &changes.plan(scenario)?.cases()?[0].scenario.settings)?;
    output::either(changes.json, &misses, || {
        let header = ["simulated", "accesses", "misses", "for 1,000 instructions"];
        let rows = misses.structures.iter().map(|(&name, counts)| {
            let rate = format!("{:.2}", 1e3 * counts.misses as f64 / misses.instructions as f64);
            vec![name.into(), counts.accesses.to_string(), counts.misses.to_string(), rate]
        });
        let (count, rate) = (misses.instructions, misses.instructions_per_cycle);
        let mut lines = manx_report::aligned(&headed(&header, rows), 1);
        lines.extend([String::new(), format!("{count} instructions, {rate:.2} a cycle")]);
        if let Some(rate) = misses.l2_belady_hit_rate {
            lines.push(format!("Belady's L2 would hit {:.1}%", 100.0 * rate));
        }
        lines
    })
}

pub fn tiles(TilesOptions { file, exhaustive, common }: &TilesOptions) -> Result<()> {
    let scenario = common.changes.plan(file)?.cases()?.swap_remove(0).scenario;
    let sized = common.work(|workers| profiling::size_services(&scenario, *exhaustive, workers));
    output::either(common.changes.json, &sized, || {
        let headings = ["simulated", "L2 ways", "L3 ways", "slowdown", "profiles", "exhaustive"];
        let headings = &headings[..5 + usize::from(*exhaustive)];
        let row = |it: &profiling::Sizing| {
            let (l2, l3) = (it.ways[0].to_string(), it.ways[1].to_string());
            let slowdown = format!("{:.1}%", 100.0 * it.slowdown);
            let best = it.exhaustive_ways.as_ref().map(|ways| format!("{}, {}", ways[0], ways[1]));
            let cells = [it.service.clone(), l2, l3, slowdown, it.profiles.to_string()];
            cells.into_iter().chain(best).collect()
        };
        manx_report::aligned(&headed(headings, sized.iter().map(row)), 1)
    })
}
