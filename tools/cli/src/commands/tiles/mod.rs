//! `manx tiles`

mod training;

use manx_protocol::messages::cache::{CacheStatus, ClassStatus, FunctionStatus, ModuleStatus};

use super::status::{self, Address};
use super::tables::{self, NOTHING, or_nothing, paragraphs, table};
use crate::client::output;

const UNAVAILABLE: &str = "unavailable";
const MIB: f64 = 1_048_576.0;

#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Options {
    #[command(flatten)]
    address: Address,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Fit a random forest to the profiled functions, so that new ones need no profile
    Train(training::Options),
}

/// Domains that are all alike are shown once, since a server can have a hundred L2s.
fn shortened(line: &str) -> String {
    let Some((resource, domains)) = line.split_once(':') else { return line.into() };
    let mut values = Vec::new();
    for (_, value) in domains.split(';').filter_map(|domain| domain.split_once('=')) {
        if !values.contains(&value) {
            values.push(value);
        }
    }
    format!("{resource}:{}", values.join("/"))
}

fn class_row(class: &ClassStatus) -> Vec<String> {
    let bound = if class.is_partial { "at least " } else { "" };
    let mebi = |bytes: Option<f64>, unit| {
        bytes.map_or(UNAVAILABLE.into(), |bytes| format!("{bound}{:.1} {unit}", bytes / MIB))
    };
    let mut masks = Vec::from_iter(class.schemata.iter().map(|line| shortened(line)));
    masks.dedup();
    vec![
        class.group.clone(),
        class.holder.clone(),
        class.threads.map_or(NOTHING.into(), |threads| threads.to_string()),
        mebi(class.occupancy_bytes.map(|bytes| bytes as f64), "MiB"),
        mebi(class.bytes_per_second, "MiB/s"),
        masks.join(" "),
    ]
}

pub(super) fn classes(cache: &CacheStatus) -> Vec<String> {
    let header = ["GROUP", "HOLDER", "THREADS", "IN L3", "BANDWIDTH", "MASKS"];
    table(&header, cache.classes.iter().map(class_row))
}

fn function_row(function: &FunctionStatus) -> Vec<String> {
    let cells = [
        Some(function.name.clone()),
        function.tile.map(|tile| tile.to_string()),
        function.source.map(|source| source.to_string()),
        function.group.clone(),
        function.warm_cores.map(|cores| cores.to_string()),
    ];
    cells.map(|cell| or_nothing(cell.unwrap_or_default())).into()
}

fn module_line(module: &ModuleStatus) -> String {
    let ModuleStatus { switching_cores, switches, mask_writes, is_recording } = module;
    let seen = format!("manx_tile has seen {switches} switches to a function");
    match (switching_cores.is_empty(), is_recording) {
        (true, _) => format!("{seen}, and sets no masks."),
        (_, true) => format!("{seen}, and recorded {mask_writes} masks that no CPU got."),
        _ => format!("{seen}, and written {mask_writes} masks on cores {switching_cores}."),
    }
}

fn text(cache: Option<&CacheStatus>, notes: &[String]) -> Vec<String> {
    let Some(cache) = cache else {
        return vec!["Nothing is partitioned. Set `tiles` or `regions` under [cache].".into()];
    };
    let header = ["FUNCTION", "WAYS", "SIZED BY", "GROUP", "WARM CORES"];
    let headline = format!("Caches in the {} tier.", cache.tier);
    paragraphs([
        [headline].into_iter().chain(cache.module.as_ref().map(module_line)).collect(),
        table(&header, cache.functions.iter().map(function_row)),
        classes(cache),
        tables::notes(notes),
    ])
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    if let Some(Command::Train(options)) = &options.command {
        return training::run(options);
    }
    let status = status::fetch(&mut options.address.connect()?)?;
    output::either(options.json, &status.cache, || text(status.cache.as_ref(), &status.notes))
}
