//! `manx action`

use anyhow::{Context, Result, bail};
use manx_faas::entity::name::OWN_NAMESPACE;
use serde::Deserialize;
use ureq::http::Method;

use super::Paging;
use super::action_input::{Definition, Parameters};
use crate::client::{Client, Target, escape, output};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Create an action
    Create {
        name: String,
        #[command(flatten)]
        definition: Definition,
    },
    /// Change an action, or create it if there is none
    Update {
        name: String,
        #[command(flatten)]
        definition: Definition,
    },
    /// Invoke an action
    Invoke(Invocation),
    /// Show an action
    Get {
        name: String,
        /// Print only its code; a zip is printed in base64
        #[arg(long, conflicts_with = "json")]
        code: bool,
        /// Print only JSON
        #[arg(long)]
        json: bool,
    },
    /// Delete an action
    Delete { name: String },
    /// List actions, most recently changed first
    List(Paging),
}

#[derive(Debug, clap::Args)]
pub struct Invocation {
    name: String,
    /// Wait, and print the activation record
    #[arg(long, short)]
    blocking: bool,
    /// Wait, and print only the result
    #[arg(long, short)]
    result: bool,
    /// Print only JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    parameters: Parameters,
}

#[derive(Deserialize)]
struct Action {
    namespace: String,
    name: String,
    version: String,
    exec: Exec,
}

#[derive(Deserialize)]
struct Exec {
    #[serde(default)]
    kind: String,
    code: Option<String>,
}

pub fn run(command: Command, target: &Target) -> Result<()> {
    let client = target.connect()?;
    match command {
        Command::Create { name, definition } => put(&client, &name, &definition, false),
        Command::Update { name, definition } => put(&client, &name, &definition, true),
        Command::Invoke(invocation) => invoke(&client, &invocation),
        Command::Get { name, code, json } => {
            let reply = client.get(&format!("{}?code={code}", path(&name)));
            let reply = reply.with_context(|| format!("cannot get action {name}"))?;
            if code {
                let code = reply.parse::<Action>()?.exec.code.context("a sequence has no code")?;
                return output::line(code.strip_suffix('\n').unwrap_or(&code));
            }
            if !json {
                output::line(format_args!("ok: got action {name}"))?;
            }
            output::json(&reply.body)
        }
        Command::Delete { name } => {
            let reply = client.send(Method::DELETE, &path(&name), "")?;
            reply.checked().with_context(|| format!("cannot delete action {name}"))?;
            output::line(format_args!("ok: deleted action {name}"))
        }
        Command::List(paging) => list(&client, &paging),
    }
}

/// Takes `name` or `/namespace/name`.
fn path(name: &str) -> String {
    let qualified = name.strip_prefix('/').and_then(|rest| rest.split_once('/'));
    let (namespace, name) = qualified.unwrap_or((OWN_NAMESPACE, name));
    let segments: Vec<_> = name.split('/').map(escape).collect();
    format!("/api/v1/namespaces/{}/actions/{}", escape(namespace), segments.join("/"))
}

fn put(client: &Client, name: &str, definition: &Definition, overwrite: bool) -> Result<()> {
    let verb = if overwrite { "update" } else { "create" };
    let reply = client.send(
        Method::PUT,
        &format!("{}?overwrite={overwrite}", path(name)),
        &definition.body()?,
    )?;
    reply.checked().with_context(|| format!("cannot {verb} action {name}"))?;
    output::line(format_args!("ok: {verb}d action {name}"))
}

fn invoke(client: &Client, invocation: &Invocation) -> Result<()> {
    let Invocation { name, result, json, .. } = invocation;
    let waits = invocation.blocking || *result;
    let path = format!("{}?blocking={waits}&result={result}", path(name));
    let reply = client.send(Method::POST, &path, &invocation.parameters.payload()?)?;
    let Some(id) = &reply.activation_id else {
        return reply.checked().map(drop).with_context(|| format!("cannot invoke action {name}"));
    };
    if waits && reply.status == 202 {
        bail!("{name} has not finished yet; get its result with `manx activation result {id}`");
    }
    let has_failed = reply.status >= 300;
    if !(has_failed || *result || *json) {
        output::line(format_args!("ok: invoked {name} with id {id}"))?;
    }
    if waits || *json {
        output::json(&reply.body)?;
    }
    if has_failed {
        bail!("{name} failed; see `manx activation logs {id}`");
    }
    Ok(())
}

fn list(client: &Client, paging: &Paging) -> Result<()> {
    let reply = client.get(&format!("/api/v1/namespaces/_/actions?{}", paging.query()))?;
    if paging.json {
        return output::json(&reply.body);
    }
    output::line("actions")?;
    reply.parse::<Vec<Action>>()?.iter().try_for_each(|action| {
        let name = format!("/{}/{}", action.namespace, action.name);
        output::line(format_args!("{name:<56} {:<8} {}", action.version, action.exec.kind))
    })
}
