//! `manx warming`

use anyhow::Result;
use faas_dispatch::warming::planner::Forecast;
use serde::Deserialize;

use super::tables::{self, NOTHING};
use crate::client::{Target, output};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Print the server's JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(Deserialize)]
struct Report {
    policy: String,
    stages: String,
    window_seconds: u32,
    network_error: Option<String>,
    functions: Vec<Function>,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    trigger: String,
    handlers: u32,
    mib: f64,
    predictor: Option<String>,
    outlook: Option<Forecast>,
}

fn row(Function { name, trigger, handlers, mib, predictor, outlook }: Function) -> Vec<String> {
    let chance = outlook
        .map(|it| format!("{:.1}% ± {:.1}", 100.0 * it.chance.mean, 100.0 * it.chance.spread));
    let [chance, predictor] = [chance, predictor].map(|it| it.unwrap_or(NOTHING.into()));
    vec![name, trigger, handlers.to_string(), format!("{mib:.0}"), chance, predictor]
}

pub fn run(options: &Options) -> Result<()> {
    let reply = options.target.connect()?.get("/manx/v1/warming")?;
    if options.json {
        return output::json(&reply.body);
    }
    let Report { policy, stages, window_seconds, network_error, functions } = reply.parse()?;
    let mut lines =
        vec![format!("Policy: {policy}. Window: {window_seconds} s. Stages: {stages}.")];
    lines.extend(network_error.map(|why| format!("The neural predictor has stopped: {why}")));
    let header = ["FUNCTION", "TRIGGER", "HANDLERS", "MiB", "CHANCE OF A CALL", "PREDICTOR"];
    lines.extend(tables::table(&header, functions.into_iter().map(row)));
    lines.iter().try_for_each(|line| output::line(output::printable(line)))
}
