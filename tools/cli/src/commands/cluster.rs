//! `manx cluster`

use std::io::IsTerminal;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use faas_cluster::leaving::{self, Keep};
use faas_cluster::status::{NodeStatus, Status};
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
    /// Make a stopped member's data folder a single node's
    Leave {
        /// Which actions and keys to go on with [default: cluster]
        #[arg(long, value_enum)]
        keep: Option<Kept>,
    },
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Kept {
    /// The cluster's, as they were when the node last ran
    Cluster,
    /// Those that the folder had as a single node's
    Own,
}

pub fn run(command: Command, target: &Target) -> Result<()> {
    match command {
        Command::Status { json } => {
            let status = target.connect()?.get(ROOT)?.parse()?;
            output::either(json, &status, || lines(&status))
        }
        Command::Drain { node, undo, timeout } => {
            let client = target.connect()?;
            let method = if undo { Method::DELETE } else { Method::PUT };
            let path = format!("{ROOT}/nodes/{}/draining", escape(&node));
            let reply = client.send(method, &path, "")?;
            reply.checked().with_context(|| format!("cannot reach {node}"))?;
            if undo {
                return output::line(format_args!("ok: {node} takes work again"));
            }
            await_drained(&client, &node, Instant::now() + Duration::from_secs(timeout.into()))?;
            output::line(format_args!("ok: {node} is drained, and can be stopped"))
        }
        Command::Leave { keep } => leave(&target.data_dir(), keep),
    }
}

fn leave(data_dir: &Path, kept: Option<Kept>) -> Result<()> {
    let keep = kept.map(|kept| match kept {
        Kept::Cluster => Keep::Cluster,
        Kept::Own => Keep::Own,
    });
    let folder = data_dir.display();
    let aside = leaving::leave(data_dir, keep)
        .with_context(|| format!("cannot take {folder} out of its cluster"))?;
    output::line(format_args!("ok: {folder} is a single node's; start it without --etcd"))?;
    if keep != Some(Keep::Own) {
        output::line("it has the cluster's actions and keys as they were when the node last ran")?;
        output::line("functions' data stays in the cluster's Redis, so keep --redis to use it")?;
    }
    aside.map_or(Ok(()), |aside| {
        output::line(format_args!("what it no longer uses is in {}", aside.display()))
    })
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
    let identity = [node.name.clone(), state.into(), node.address.clone(), node.release.clone()];
    [identity, figures].concat()
}

fn lines(status: &Status) -> Vec<String> {
    let Status { name, epoch, seen_from, .. } = status;
    let headline = format!("The cluster {name} at epoch {epoch}, as {seen_from} sees it.");
    let header = ["NODE", "STATE", "ADDRESS", "RELEASE", "CORES", "LOAD", "IN FLIGHT", "ACTIONS"];
    [vec![headline, String::new()], align(&header, status.nodes.iter().map(row))].concat()
}
