//! `manx trigger`

use anyhow::{Context, Result};
use faas_types::pairs::Pair;
use serde::Serialize;
use ureq::http::Method;

use super::Paging;
use super::action_input::Parameters;
use super::entity::{Collection, Get, Settings};
use crate::client::{Reply, Target, output};

const ALARMS: &str = "/whisk.system/alarms";

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Create a trigger
    Create(Definition),
    /// Change a trigger, or create it if there is none
    Update(Definition),
    /// Invoke the actions of a trigger's active rules
    Fire {
        name: String,
        #[command(flatten)]
        parameters: Parameters,
    },
    /// Show a trigger and its rules
    Get(Get),
    /// Show when a periodic trigger fires, as JSON
    Schedule { name: String },
    /// Delete a trigger
    Delete { name: String },
    /// List triggers, most recently changed first
    List(Paging),
}

#[derive(Debug, clap::Args)]
pub struct Definition {
    name: String,
    #[command(flatten)]
    times: Times,
    #[command(flatten)]
    settings: Settings,
}

/// The field names are the feeds'.
#[derive(Debug, Default, clap::Args, Serialize)]
struct Times {
    /// Fire as this crontab expression says; a sixth field, in front, is the seconds
    #[arg(long, value_name = "EXPRESSION", group = "when")]
    cron: Option<String>,
    /// The time zone of --cron, such as Europe/Oslo [default: UTC]
    #[arg(long, value_name = "ZONE", requires = "cron")]
    timezone: Option<String>,
    /// Fire at this interval
    #[arg(long = "every", value_name = "MINUTES", group = "when")]
    minutes: Option<u32>,
    /// Fire once, at a time like 2030-01-31T09:00:00Z
    #[arg(long = "at", value_name = "TIME", group = "when")]
    date: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Order<'a> {
    trigger_name: &'a str,
    lifecycle_event: &'a str,
    #[serde(flatten)]
    times: &'a Times,
}

impl Times {
    fn feed(&self) -> Option<&'static str> {
        let feeds = [
            self.cron.as_ref().map(|_| "alarm"),
            self.minutes.map(|_| "interval"),
            self.date.as_ref().map(|_| "once"),
        ];
        feeds.into_iter().flatten().next()
    }
}

fn tell_feed(triggers: &Collection, feed: &str, order: &Order<'_>) -> Result<Reply> {
    let path =
        format!("/api/v1/namespaces/whisk.system/actions/alarms/{feed}?blocking=true&result=true");
    triggers.client.send(Method::POST, &path, &serde_json::to_string(order)?)?.checked()
}

/// A schedule that the feed refuses leaves the trigger as it was.
fn put(triggers: &Collection, definition: &Definition, overwrite: bool) -> Result<()> {
    let Definition { name, times, settings } = definition;
    let mut body = settings.put()?;
    let Some(feed) = times.feed() else { return triggers.merge(name, body, overwrite) };
    let (path, verb) = (triggers.path(name), if overwrite { "update" } else { "create" });
    let failed = || format!("cannot {verb} trigger {name}");
    let is_new = !overwrite || triggers.client.send(Method::GET, &path, "")?.status == 404;
    if is_new {
        triggers.client.send(Method::PUT, &path, "{}")?.checked().with_context(failed)?;
    }
    let told =
        tell_feed(triggers, feed, &Order { trigger_name: name, lifecycle_event: "UPDATE", times });
    if told.is_err() && is_new {
        triggers.client.send(Method::DELETE, &path, "")?;
    }
    told.with_context(failed)?;
    body.annotations.get_or_insert_default().push(Pair::new("feed", &format!("{ALARMS}/{feed}")));
    body.version = is_new.then_some("0.0.1");
    let body = serde_json::to_string(&triggers.merged(name, body)?)?;
    triggers.change(verb, Method::PUT, name, "overwrite=true", &body)
}

pub fn run(command: Command, target: &Target) -> Result<()> {
    let triggers = Collection { client: target.connect()?, noun: "trigger" };
    match command {
        Command::Create(definition) => put(&triggers, &definition, false),
        Command::Update(definition) => put(&triggers, &definition, true),
        Command::Fire { name, parameters } => {
            let (path, payload) = (triggers.path(&name), parameters.payload()?);
            let reply = triggers.client.send(Method::POST, &path, &payload)?.checked();
            match reply.with_context(|| format!("cannot fire trigger {name}"))?.activation_id {
                Some(id) => output::line(format_args!("ok: triggered {name} with id {id}")),
                None => output::line(format_args!("ok: {name} has no active rule")),
            }
        }
        Command::Get(get) => triggers.get(&get),
        Command::Schedule { name } => {
            let order =
                Order { trigger_name: &name, lifecycle_event: "READ", times: &Times::default() };
            let reply = tell_feed(&triggers, "alarm", &order);
            output::json(&reply.with_context(|| format!("cannot get trigger {name}"))?.body)
        }
        Command::Delete { name } => triggers.delete(&name, ""),
        Command::List(paging) => triggers.list("", &paging, |_| ""),
    }
}
