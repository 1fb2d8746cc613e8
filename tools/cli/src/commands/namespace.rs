//! `manx namespace`

use anyhow::{Context, Result};
use ureq::http::Method;

use super::key::Created;
use crate::client::{Target, escape, output};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// List the namespaces that this key can see
    List {
        /// Print the server's JSON
        #[arg(long)]
        json: bool,
    },
    /// Create a namespace and print its key (needs the first namespace's key)
    Create { name: String },
}

pub fn run(command: Command, target: &Target) -> Result<()> {
    let client = target.connect()?;
    match command {
        Command::List { json } => {
            let reply =
                client.get("/manx/v1/namespaces").or_else(|_| client.get("/api/v1/namespaces"))?;
            if json {
                output::json(&reply.body)
            } else {
                reply.parse::<Vec<String>>()?.iter().try_for_each(output::line)
            }
        }
        Command::Create { name } => {
            let path = format!("/manx/v1/namespaces/{}", escape(&name));
            let reply = client.send(Method::PUT, &path, "")?.checked();
            let reply = reply.with_context(|| format!("cannot create namespace {name}"))?;
            output::line(reply.parse::<Created>()?.key)
        }
    }
}
