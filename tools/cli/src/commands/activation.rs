//! `manx activation`

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use faas_types::activation::{ActivationId, Status};
use faas_types::pairs::Pairs;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::Paging;
use crate::client::{Client, Reply, Target, escape, output};

const ACTIVATIONS: &str = "/api/v1/namespaces/_/activations";
const TAIL: &str = "/manx/v1/activations";
const POLL_PAGE: usize = 200;
const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// List activations, newest first
    List {
        /// Only this action's
        action: Option<String>,
        #[command(flatten)]
        paging: Paging,
        /// Only those started at or after this time, in milliseconds since 1970
        #[arg(long, value_name = "MS")]
        since: Option<u64>,
        /// Only those started at or before this time
        #[arg(long, value_name = "MS")]
        upto: Option<u64>,
        /// Print whole records, as JSON
        #[arg(long, short)]
        full: bool,
    },
    /// Show a whole record
    Get {
        #[command(flatten)]
        which: Which,
        /// Print only JSON
        #[arg(long)]
        json: bool,
    },
    /// Show an activation's log
    Logs {
        #[command(flatten)]
        which: Which,
        /// Leave out time stamps and stream names
        #[arg(long, short = 'r', conflicts_with = "json")]
        strip: bool,
        /// Print the server's JSON
        #[arg(long)]
        json: bool,
    },
    /// Show an activation's result
    Result(Which),
    /// Print the logs of activations as they end
    Poll {
        /// Only this action's
        action: Option<String>,
        /// Stop after this many seconds
        #[arg(long, short, value_name = "SECONDS")]
        exit: Option<u32>,
    },
}

#[derive(Debug, clap::Args)]
#[group(required = true, multiple = false)]
pub struct Which {
    /// The activation's id
    id: Option<String>,
    /// The newest activation
    #[arg(long, short)]
    last: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Summary {
    activation_id: String,
    name: String,
    version: String,
    start: i64,
    duration: u64,
    status_code: usize,
    annotations: Pairs,
    #[serde(default)]
    logs: Vec<String>,
}

impl Summary {
    /// With its package, which only the annotation `path` has.
    fn entity(&self) -> String {
        let path = self.annotations.get::<String>("path");
        let in_namespace = path.as_ref().and_then(|path| path.split_once('/'));
        in_namespace.map_or(&*self.name, |(_, name)| name).to_owned()
    }
}

#[derive(Deserialize)]
struct Logs {
    logs: Vec<String>,
}

#[derive(Deserialize)]
struct Response {
    result: Box<RawValue>,
}

pub fn run(command: Command, target: &Target) -> Result<()> {
    let client = target.connect()?;
    match command {
        Command::List { action, paging, since, upto, full } => {
            let bound = |time: Option<u64>| time.map(|time| time.to_string()).unwrap_or_default();
            let (since, upto) = (bound(since), bound(upto));
            let query = format!("{}&docs={full}&since={since}&upto={upto}", paging.query());
            let reply = list(&client, action.as_deref(), &query)?;
            if paging.json || full {
                output::json(&reply.body)
            } else {
                print_table(&reply.parse::<Vec<_>>()?)
            }
        }
        Command::Get { which, json } => {
            let id = which.resolve(&client)?;
            output::fetched("activation", &id, &fetch(&client, &id, "")?.body, json)
        }
        Command::Logs { which, strip, json } => {
            let reply = fetch(&client, &which.resolve(&client)?, "/logs")?;
            if json {
                output::json(&reply.body)
            } else {
                print_logs(&reply.parse::<Logs>()?.logs, strip)
            }
        }
        Command::Result(which) => {
            let reply = fetch(&client, &which.resolve(&client)?, "/result")?;
            output::json(reply.parse::<Response>()?.result.get())
        }
        Command::Poll { action, exit } => poll(&client, &action.unwrap_or_default(), exit),
    }
}

impl Which {
    fn resolve(self, client: &Client) -> Result<String> {
        if let Some(id) = self.id {
            return Ok(id);
        }
        let newest = list(client, None, "limit=1")?.parse::<Vec<Summary>>()?.pop();
        Ok(newest.context("there are no activations yet")?.activation_id)
    }
}

fn list(client: &Client, action: Option<&str>, query: &str) -> Result<Reply> {
    client.get(&format!("{ACTIVATIONS}?{query}&name={}", escape(action.unwrap_or_default())))
}

fn fetch(client: &Client, id: &str, part: &str) -> Result<Reply> {
    client
        .get(&format!("{ACTIVATIONS}/{}{part}", escape(id)))
        .with_context(|| format!("cannot get activation {id}"))
}

fn print_table(summaries: &[Summary]) -> Result<()> {
    let row = |[time, id, start, duration, status, entity]: [&str; 6]| {
        output::line(format_args!(
            "{time:<19} {id:<32} {start:<5} {duration:>9} {status:<22} {entity}"
        ))
    };
    row(["Datetime", "Activation ID", "Start", "Duration", "Status", "Entity"])?;
    for summary in summaries {
        let started = Timestamp::from_millisecond(summary.start)?.to_zoned(TimeZone::system());
        row([
            &started.strftime("%F %T").to_string(),
            &summary.activation_id,
            if summary.annotations.raw("initTime").is_some() { "cold" } else { "warm" },
            &format!("{}ms", summary.duration),
            Status::ALL.get(summary.status_code).map_or("unknown", |status| status.text()),
            &format!("{}:{}", summary.entity(), summary.version),
        ])?;
    }
    Ok(())
}

fn print_logs(logs: &[String], strip: bool) -> Result<()> {
    logs.iter().try_for_each(|line| {
        let text = line.split_once(": ").filter(|_| strip).map_or(line.as_str(), |(_, text)| text);
        output::line(output::printable(text))
    })
}

/// The last record that has come from each node, by the node's number.
#[derive(Default)]
struct Cursor(BTreeMap<u32, String>);

impl Cursor {
    /// Gets the records after these, or with `latest` each node's last, and moves past them.
    fn advance(&mut self, client: &Client, action: &str, latest: bool) -> Result<Vec<Summary>> {
        let after = Vec::from_iter(self.0.values().map(String::as_str)).join(",");
        let query =
            format!("limit={POLL_PAGE}&latest={latest}&after={after}&name={}", escape(action));
        let page: Vec<Summary> = client.get(&format!("{TAIL}?{query}"))?.parse()?;
        for Summary { activation_id, .. } in &page {
            let id: ActivationId = activation_id.parse().map_err(anyhow::Error::msg)?;
            self.0.insert(id.node, activation_id.clone());
        }
        Ok(page)
    }
}

fn poll(client: &Client, action: &str, exit: Option<u32>) -> Result<()> {
    let end = exit.map(|seconds| Instant::now() + Duration::from_secs(seconds.into()));
    let mut cursor = Cursor::default();
    cursor.advance(client, action, true)?;
    output::line("Polling for activation logs")?;
    loop {
        let is_last = end.is_some_and(|end| Instant::now() >= end);
        let page = cursor.advance(client, action, false)?;
        for record in &page {
            let (name, id) = (record.entity(), &record.activation_id);
            output::line(format_args!("\nActivation: '{name}' ({id})"))?;
            print_logs(&record.logs, false)?;
        }
        if is_last {
            return Ok(());
        }
        if page.len() < POLL_PAGE {
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}
