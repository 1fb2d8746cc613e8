//! `manx boost`

pub(super) mod show;

use anyhow::Result;
use manx_policy::boost::calendar::Schedule;
use manx_policy::boost::request::{Across, BoostRequest, Metric, default_hold_seconds};
use manx_protocol::messages::boost::{self, BoostStatus, default_lease_seconds};
use serde::Deserialize;
use serde::de::IntoDeserializer;
use serde::de::value::Error;

use super::status::Address;
use crate::client::output;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    address: Address,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Ask for a boost: at once, while a metric is high, or by a schedule
    Ask(AskOptions),
    /// Withdraw a request
    Release { name: String },
    /// Tell the agent a workload's latency_us or queue
    Report {
        workload: String,
        #[arg(value_parser = metric)]
        metric: Metric,
        value: f64,
    },
    /// Tell the agent what the whole server draws, which then counts for 10 seconds
    Power { watts: f64 },
    /// Say that the rack is close to its limit
    Warning,
    /// Say that the rack has been capped
    Capping,
}

#[derive(Debug, clap::Args)]
struct AskOptions {
    /// A Primary's name, as `manx status` shows it; it may have * and ? in it
    workload: String,
    /// Asking again under one name replaces the request [default: the workload's]
    #[arg(long)]
    name: Option<String>,
    /// The request lapses after this long, unless it is made again
    #[arg(long, default_value_t = default_lease_seconds())]
    seconds: f64,
    /// latency_us, queue or utilisation
    #[arg(long, value_parser = metric, requires_all = ["start", "stop"])]
    metric: Option<Metric>,
    /// Boost once the metric reaches this
    #[arg(long, requires = "metric")]
    start: Option<f64>,
    /// Stop once it is back down to this
    #[arg(long, requires = "metric")]
    stop: Option<f64>,
    /// How long it must stay down
    #[arg(long, value_name = "SECONDS", default_value_t = default_hold_seconds())]
    hold_seconds: f64,
    /// For a function server, the action whose metric it is
    #[arg(long, requires = "metric")]
    action: Option<String>,
    /// Go by the mean of every matching instance in the rack
    #[arg(long, requires = "metric")]
    deployment: bool,
    /// Such as "mon-fri 09:00-10:00", in local time
    #[arg(long)]
    schedule: Option<Schedule>,
}

fn metric(name: &str) -> Result<Metric, Error> {
    Metric::deserialize(name.replace('-', "_").into_deserializer())
}

impl TryFrom<Command> for boost::Command {
    type Error = anyhow::Error;

    fn try_from(command: Command) -> Result<Self> {
        let numbers = match &command {
            Command::Ask(it) => vec![Some(it.seconds), Some(it.hold_seconds), it.start, it.stop],
            Command::Report { value, .. } | Command::Power { watts: value } => vec![Some(*value)],
            _ => Vec::new(),
        };
        if let Some(number) = numbers.into_iter().flatten().find(|it| !it.is_finite()) {
            anyhow::bail!("{number} is not a finite number");
        }
        Ok(match command {
            Command::Ask(it) => Self::Ask {
                seconds: it.seconds,
                ask: BoostRequest {
                    name: it.name,
                    workload: it.workload,
                    action: it.action,
                    metric: it.metric,
                    start: it.start,
                    stop: it.stop,
                    hold_seconds: it.hold_seconds,
                    across: if it.deployment { Across::Deployment } else { Across::Instance },
                    schedule: it.schedule,
                },
            },
            Command::Release { name } => Self::Release { name },
            Command::Report { workload, metric, value } => Self::Report { workload, metric, value },
            Command::Power { watts } => Self::Power { watts },
            Command::Warning => Self::Warning {},
            Command::Capping => Self::Capping {},
        })
    }
}

fn verdicts(ask: &BoostRequest, status: &BoostStatus) -> Vec<String> {
    let grants = status.grants.iter().filter(|it| ask.matches(&it.workload));
    let refusals = status.refusals.iter().filter(|it| it.ended_seconds_ago.is_none());
    let refusals = refusals.filter(|it| ask.matches(&it.workload));
    let mut lines = Vec::from_iter(
        grants.map(|it| format!("{} runs at {} on core {}.", it.workload, it.khz, it.cores)),
    );
    lines.extend(refusals.map(|it| format!("{} is refused for now: {}.", it.workload, it.why)));
    lines.extend(lines.is_empty().then(|| format!("{} waits for {}.", ask.label(), ask.trigger())));
    lines
}

pub fn run(Options { address, json, command }: Options) -> Result<()> {
    let command = command.map_or(Ok(boost::Command::Status {}), TryInto::try_into)?;
    let status = address.connect()?.boost(command.clone())?;
    output::either(json, &status, || match &command {
        boost::Command::Status {} => show::lines(&status),
        boost::Command::Ask { ask, .. } => verdicts(ask, &status),
        _ => Vec::new(),
    })
}
