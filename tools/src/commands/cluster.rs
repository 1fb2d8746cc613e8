//! `manx cluster`

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use manx_faas::cluster::status::{NodeStatus, Status};
use ureq::http::Method;

use super::tables::{NOTHING, align};
use crate::client::{Client, Target, escape, output};

const ROOT: &str = "/manx/v1/cluster";
/// Long enough for every node to hear that one is draining.
const POLL: Duration = Duration::from_millis(300);

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// List the nodes and their loads
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Send a node no more work, and wait until it can be stopped
    Drain {
        node: String,
        /// Have it take work again
        #[arg(long)]
        undo: bool,
        /// How long to wait
        #[arg(long, value_name = "SECONDS", default_value_t = 300)]
        timeout: u32,
    },
}

pub fn run(command: Command, target: &Target) -> Result<()> {
    let client = target.connect()?;
    match command {
        Command::Status { json } => {
            let status = client.get(ROOT)?.parse()?;
            output::either(json, &status, || lines(&status))
        }
        Command::Drain { node, undo, timeout } => {
            let (method, path) = (
                if undo { Method::DELETE } else { Method::PUT },
                format!("{ROOT}/nodes/{}/draining", escape(&node)),
            );
            client
                .send(method, &path, "")?
                .checked()
                .with_context(|| format!("cannot reach {node}"))?;
            if undo {
                return output::line(format_args!("ok: {node} takes work again"));
            }
            await_drained(&client, &node, Instant::now() + Duration::from_secs(timeout.into()))?;
            output::line(format_args!("ok: {node} is drained, and can be stopped"))
        }
    }
}

/// What stands in the way of stopping it.
fn obstacle(status: &Status, name: &str) -> Option<String> {
    status.nodes.iter().find_map(|node| match &node.report {
        None => Some(format!("{} does not answer", node.name)),
        Some(report) if node.name == name => (report.in_flight > 0)
            .then(|| format!("{} invocations are in flight", report.in_flight)),
        Some(report) => (report.missing_code > 0)
            .then(|| format!("{} has yet to copy {} actions", node.name, report.missing_code)),
    })
}

fn await_drained(client: &Client, name: &str, give_up: Instant) -> Result<()> {
    let mut last = None;
    loop {
        std::thread::sleep(POLL);
        let Some(obstacle) = obstacle(&client.get(ROOT)?.parse()?, name) else { return Ok(()) };
        if Instant::now() >= give_up {
            bail!("{name} is still draining: {obstacle}");
        }
        if last.replace(obstacle.clone()).as_ref() != Some(&obstacle)
            && std::io::stderr().is_terminal()
        {
            eprintln!("waiting: {}", output::printable(&obstacle));
        }
    }
}

fn row(node: &NodeStatus) -> Vec<String> {
    let state = match &node.report {
        None => "silent",
        Some(report) if !report.has_lease => "no lease",
        Some(report) if report.is_draining => "draining",
        Some(_) => "ready",
    };
    let figures = node.report.as_ref().map_or([NOTHING; 4].map(String::from), |it| {
        [
            it.cores.to_string(),
            format!("{:.1}", it.load),
            it.in_flight.to_string(),
            it.loaded_actions.to_string(),
        ]
    });
    [node.name.clone(), state.into(), node.address.clone(), node.release.clone()]
        .into_iter()
        .chain(figures)
        .collect()
}

fn lines(status: &Status) -> Vec<String> {
    let headline = format!(
        "The cluster {} at epoch {}, as {} sees it.",
        status.name, status.epoch, status.seen_from
    );
    let header = ["NODE", "STATE", "ADDRESS", "RELEASE", "CORES", "LOAD", "IN FLIGHT", "ACTIONS"];
    [vec![headline, String::new()], align(&header, status.nodes.iter().map(row))].concat()
}
