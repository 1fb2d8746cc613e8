//! `manx key`

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::Deserialize;
use ureq::http::Method;

use crate::client::{Client, Target, escape, output};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// List a namespace's keys, without their secrets
    List {
        #[command(flatten)]
        owner: Owner,
        /// Print the server's JSON
        #[arg(long)]
        json: bool,
    },
    /// Add a key and print it, once
    Create(Owner),
    /// Replace a key, and print the new one
    Rotate {
        /// The part of the key before its colon [default: the key in use]
        id: Option<String>,
        #[command(flatten)]
        owner: Owner,
        /// Go on accepting the old key for this long
        #[arg(long, value_name = "SECONDS", default_value_t = 0)]
        grace: u32,
    },
    /// Stop accepting a key
    Revoke {
        /// The part of the key before its colon
        id: String,
        #[command(flatten)]
        owner: Owner,
    },
}

#[derive(Debug, clap::Args)]
pub struct Owner {
    /// Whose keys; another namespace's need the first namespace's key
    #[arg(long, short, default_value = "_")]
    namespace: String,
}

#[derive(Deserialize)]
struct Listed {
    id: String,
    created: Option<i64>,
    expires: Option<i64>,
    for_functions: bool,
}

#[derive(Deserialize)]
pub(super) struct Created {
    pub(super) key: String,
}

impl Owner {
    fn path(&self) -> String {
        format!("/manx/v1/namespaces/{}/keys", escape(&self.namespace))
    }

    /// A whole key may have been given, and its secret must not go into a URL.
    fn path_of(&self, id: &str) -> String {
        format!("{}/{}", self.path(), escape(id.split(':').next().unwrap_or(id)))
    }
}

fn date(epoch_ms: Option<i64>) -> Option<String> {
    Some(format!("{:.0}", Timestamp::from_millisecond(epoch_ms?).ok()?))
}

fn print_new(client: &Client, path: &str) -> Result<()> {
    output::line(client.send(Method::POST, path, "")?.checked()?.parse::<Created>()?.key)
}

pub fn run(command: Command, target: &Target) -> Result<()> {
    let client = target.connect()?;
    match command {
        Command::List { owner, json: true } => output::json(&client.get(&owner.path())?.body),
        Command::List { owner, .. } => {
            output::line(format_args!("{:<38}{:<22}{:<22}use", "id", "created", "expires"))?;
            client.get(&owner.path())?.parse::<Vec<Listed>>()?.iter().try_for_each(|key| {
                let created = date(key.created).unwrap_or_else(|| "unknown".into());
                let expires = date(key.expires).unwrap_or_else(|| "never".into());
                let purpose = if key.for_functions { "also given to functions" } else { "clients" };
                output::line(format_args!("{:<38}{created:<22}{expires:<22}{purpose}", key.id))
            })
        }
        Command::Create(owner) => print_new(&client, &owner.path()).context("cannot create a key"),
        Command::Rotate { id, owner, grace } => {
            let own = || (owner.namespace == "_").then(|| client.key_id().to_owned());
            let id =
                id.or_else(own).context("name the key to rotate; `manx key list` shows them")?;
            print_new(&client, &format!("{}/rotate?grace={grace}", owner.path_of(&id)))
                .context("cannot rotate the key")
        }
        Command::Revoke { id, owner } => {
            let reply = client.send(Method::DELETE, &owner.path_of(&id), "")?;
            reply.checked().context("cannot revoke the key")?;
            output::line("ok: revoked the key")
        }
    }
}
