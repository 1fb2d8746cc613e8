//! `manx why`

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, Zoned};
use manx_agent::{journal, read_history};
use manx_protocol::messages::guard::Episode;
use manx_protocol::messages::{Reply, Request};

use super::status::Address;
use crate::client::output;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    address: Address,
    /// Only this Primary's episodes
    primary: Option<String>,
    /// Only those since this time: an age such as 10m or 2d, 14:30, or 2027-01-02T14:30
    #[arg(long, value_name = "TIME", value_parser = past_time, allow_hyphen_values = true)]
    since: Option<Timestamp>,
    /// Read the history in this folder, and ask no agent
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn past_time(text: &str) -> Result<Timestamp, String> {
    let now = Zoned::now();
    let local = |time: DateTime| time.to_zoned(now.time_zone().clone());
    // A time of day that is still to come means yesterday's.
    let latest = |time: Time| match now.date().to_datetime(time) {
        today if today <= now.datetime() => local(today),
        today => local(today.yesterday()?),
    };
    let zoned = match () {
        // On its own, a number would be read as an hour of the day.
        () if text.parse::<f64>().is_ok() => None,
        () if text.len() <= "00:00:00".len() && text.contains(':') => {
            format!("{:0>5}", text).parse().and_then(latest).ok()
        }
        () => {
            let age = text.parse().and_then(|age: Span| now.checked_sub(age.abs()));
            let exact = |_| text.parse().map(|time: Timestamp| time.to_zoned(TimeZone::UTC));
            age.or_else(exact).or_else(|_| text.parse().and_then(local)).ok()
        }
    };
    zoned.map(|it| it.timestamp()).ok_or_else(|| {
        "give an age such as 10m or 2d, a time such as 14:30, or a date such as 2027-01-02".into()
    })
}

/// With no agent running, the history is read from where one would have kept it.
fn fetch(options: &Options) -> anyhow::Result<Vec<Episode>> {
    let read = |folder: &Path| match read_history(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some).with_context(|| format!("cannot read the history in {folder:?}")),
    };
    if let Some(folder) = &options.state_dir {
        anyhow::ensure!(folder.is_dir(), "{} is not a folder", folder.display());
        return Ok(read(folder)?.unwrap_or_default());
    }
    match options.address.connect() {
        Ok(mut agent) => match agent.ask(Request::Why)? {
            Reply::Episodes(episodes) => Ok(episodes),
            other => bail!("the agent answered {other:?}"),
        },
        Err(error) if options.address.names_a_socket() => Err(error),
        Err(error) => {
            let folders = [options.address.data_dir(), journal::SYSTEM_FOLDER.into()];
            let stored = folders.iter().find_map(|it| read(it).transpose());
            stored.unwrap_or_else(|| bail!("{error}, or give --state-dir to read its history"))
        }
    }
}

fn time(unix_ms: u64) -> Timestamp {
    unix_ms.try_into().ok().and_then(|it| Timestamp::from_millisecond(it).ok()).unwrap_or_default()
}

fn describe(episode: &Episode) -> String {
    let start = time(episode.start).to_zoned(TimeZone::system()).strftime("%F %T");
    let length = match episode.end.map(|end| end.saturating_sub(episode.start)) {
        None => ", still going on".into(),
        Some(..100) => String::new(),
        Some(ms) => format!(", for {:.1} s", ms as f64 / 1000.0),
    };
    format!("{start}{length}: {}, {episode}", episode.primary)
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let mut episodes = fetch(options)?;
    let mut names = Vec::from_iter(episodes.iter().map(|it| it.primary.clone()));
    names.sort();
    names.dedup();
    episodes.retain(|episode| {
        let is_recent = |since| episode.end.is_none_or(|end| time(end) >= since);
        options.primary.iter().all(|name| *name == episode.primary)
            && options.since.is_none_or(is_recent)
    });
    output::either(options.json, &episodes, || match &options.primary {
        _ if !episodes.is_empty() => episodes.iter().map(describe).collect(),
        Some(name) if !names.is_empty() && !names.contains(name) => {
            vec![format!("No episode names {name:?}. There are some of {}.", names.join(", "))]
        }
        _ => vec!["No interference is on record for that time.".into()],
    })
}
