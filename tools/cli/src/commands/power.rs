//! `manx power`

use std::path::PathBuf;

use anyhow::{Context, Result};
use faas_dispatch::power::report::{ActionPower, PowerReport, Predictor};
use manx_protocol::messages::power::{Account, PowerStatus, ZoneStatus};
use manx_report::number;
use manx_types::Tier;
use serde::Deserialize;
use ureq::http::Method;

use super::boost;
use super::draft::Draft;
use super::status::{self, Address};
use super::tables::{NOTHING, notes, or_nothing, paragraphs, table};
use crate::client::{Target, output};

const HISTORY: &str = "/manx/v1/power/history";
const UNAVAILABLE: &str = "unavailable";

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Ask this agent, and no server
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    target: Target,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Save what the server has learnt of its functions, for another server
    Export { file: PathBuf },
    /// Take in another server's file, which may be from another kind of machine
    Import { file: PathBuf },
}

#[derive(Deserialize)]
struct Imported {
    functions: usize,
}

fn cells(name: &str, account: Account) -> Vec<String> {
    vec![name.into(), number(account.watts), number(account.joules)]
}

fn zone_row(zone: &ZoneStatus) -> Vec<String> {
    let figure = |value: Option<f64>| value.map_or(UNAVAILABLE.into(), number);
    let remark = if zone.is_in_total { "in the total" } else { "" };
    vec![
        zone.name.clone(),
        figure(zone.watts),
        figure(zone.joules),
        zone.limit_watts.map_or(NOTHING.into(), |watts| format!("{watts:.0} W")),
        zone.problem.clone().unwrap_or(remark.into()),
    ]
}

fn machine_parts(power: &PowerStatus) -> [Vec<String>; 4] {
    let source = if power.tier == Tier::Hardware {
        "measured by RAPL"
    } else {
        "modelled, for want of RAPL"
    };
    let idle =
        if power.boost.is_some() { "There are no pools." } else { "No frequency is being set." };
    let control = power.frequency.as_ref().map_or(idle.into(), |it| {
        let [least, most] = [it.levels_khz[0], it.levels_khz[it.levels_khz.len() - 1]];
        format!(
            "Cores {} may be set from {least} to {most}, on {} through {}.",
            it.cores, it.driver, it.method
        )
    });
    let pools = power.pools.iter().map(|pool| {
        let cores = [pool.cores, pool.boosted].map(|cores| or_nothing(cores.to_string()));
        [cells(&pool.khz.to_string(), pool.account), cores.into()].concat()
    });
    let workloads = power.workloads.iter().map(|it| cells(&it.name, it.account));
    let rest = [cells("(other work)", power.other), cells("(idle)", power.idle)];
    let watts = number(power.total.watts);
    [
        vec![format!("{watts} W, {source}. Every share of that is an estimate."), control],
        table(&["ZONE", "WATTS", "JOULES", "LIMIT", ""], power.zones.iter().map(zone_row)),
        table(&["POOL", "WATTS", "JOULES", "CORES", "BOOSTED"], pools),
        table(&["WORKLOAD", "WATTS", "JOULES"], workloads.chain(rest)),
    ]
}

fn action_row(action: &ActionPower) -> Vec<String> {
    let ms = |ms: f64| format!("{} ms", number(ms));
    let counted = action.met + action.missed;
    let commonest = action.frequencies.iter().max_by_key(|record| record.calls);
    let cells = [
        Some(action.name.clone()),
        action.joules_per_invocation.map(|joules| number(joules * 1e3)),
        action.slo_ms.map(ms),
        (counted > 0).then(|| format!("{} of {counted}", action.met)),
        action.best_ms.map(ms),
        commonest.map(|record| record.khz.to_string()),
        action
            .predictor
            .map(|it| if matches!(it, Predictor::Input) { "input" } else { "average" }.into()),
    ];
    cells.map(|cell| or_nothing(cell.unwrap_or_default())).into()
}

fn text(report: &PowerReport) -> Vec<String> {
    let header = ["ACTION", "mJ A CALL", "TARGET", "MET", "BEST", "MOSTLY AT", "PREDICTED BY"];
    let actions = table(&header, report.actions.iter().map(action_row));
    let unreachable = report.actions.iter().filter(|it| it.is_unreachable).map(|action| {
        let (name, best) = (&action.name, number(action.best_ms.unwrap_or_default()));
        format!("{name} runs at full speed and cannot meet its target; the best is {best} ms")
    });
    let remarks = report.machine.iter().flat_map(|power| power.notes.clone()).chain(unreachable);
    let parts = report.machine.iter().flat_map(machine_parts);
    let boosts = report.machine.iter().flat_map(|power| &power.boost).map(boost::show::lines);
    let lines = paragraphs(parts.chain(boosts).chain([actions, notes(remarks)]));
    if lines.is_empty() { vec!["No action has run or has a target.".into()] } else { lines }
}

fn of_agent(socket: Option<PathBuf>) -> Result<PowerReport> {
    let machine = status::fetch(&mut Address::at(socket).connect()?)?.power;
    Ok(PowerReport { machine, ..PowerReport::default() })
}

/// A host may run an agent and no server.
fn fetch(Options { socket, target, .. }: &Options) -> Result<PowerReport> {
    if socket.is_some() {
        return of_agent(socket.clone());
    }
    match target.connect().and_then(|server| server.send(Method::GET, "/manx/v1/power", "")) {
        Ok(reply) => reply.checked()?.parse(),
        Err(error) if target.is_remote() => Err(error),
        Err(error) => of_agent(None).map_err(|_| error),
    }
}

pub fn run(options: &Options) -> Result<()> {
    match &options.command {
        None => {
            let report = fetch(options)?;
            output::either(options.json, &report, || text(&report))
        }
        Some(Command::Export { file }) => {
            Draft::new(file)?.keep_text(&options.target.connect()?.get(HISTORY)?.body)
        }
        Some(Command::Import { file }) => {
            let text = std::fs::read_to_string(file)
                .with_context(|| format!("cannot read {}", file.display()))?;
            let reply = options.target.connect()?.send(Method::POST, HISTORY, &text)?.checked()?;
            let Imported { functions } = reply.parse()?;
            output::line(format_args!("Learnt of {functions} functions."))
        }
    }
}
