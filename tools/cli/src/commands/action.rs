//! `manx action`

use anyhow::{Context, Result, bail, ensure};
use faas_types::name::OWN_NAMESPACE;
use faas_types::package::NO_PACKAGE;
use ureq::http::Method;

use super::Paging;
use super::action_input::{Definition, Parameters};
use super::entity::{Collection, Listed, split};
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
        /// Print only its address as a web action
        #[arg(long, conflicts_with_all = ["code", "json"])]
        url: bool,
        /// Print only JSON
        #[arg(long)]
        json: bool,
    },
    /// Delete an action
    Delete { name: String },
    /// List actions, most recently changed first
    List {
        /// Only this package's
        package: Option<String>,
        #[command(flatten)]
        paging: Paging,
    },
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

pub fn run(command: Command, target: &Target) -> Result<()> {
    let actions = Collection { client: target.connect()?, noun: "action" };
    match command {
        Command::Create { name, definition } => actions.put(&name, &definition.body(None)?, false),
        Command::Update { name, definition } => {
            let old = actions.fetch(&name, definition.needs_old_code())?;
            actions.put(&name, &definition.body(old.as_ref())?, true)
        }
        Command::Invoke(invocation) => invoke(&actions, &invocation),
        Command::Get { name, code, url, json } => {
            let reply = actions.client.get(&format!("{}?code={code}", actions.path(&name)));
            let reply = reply.with_context(|| format!("cannot get action {name}"))?;
            if code {
                let code = reply.parse::<Listed>()?.exec.code.context("a sequence has no code")?;
                return output::line(code.strip_suffix('\n').unwrap_or(&code));
            }
            if url {
                return output::line(web_url(&actions.client, &name)?);
            }
            output::fetched("action", &name, &reply.body, json)
        }
        Command::Delete { name } => actions.delete(&name, ""),
        Command::List { package, paging } => {
            let folder = package.map(|name| format!("{}/", name.trim_end_matches('/')));
            actions.list(&folder.unwrap_or_default(), &paging, |action| &action.exec.kind)
        }
    }
}

#[derive(serde::Deserialize)]
struct Description {
    tls_port: Option<u16>,
}

fn web_url(client: &Client, name: &str) -> Result<String> {
    let (named, rest) = split(name);
    let own = client.get("/api/v1/namespaces")?.parse::<Vec<String>>()?.concat();
    let (package, action) = rest.split_once('/').unwrap_or((NO_PACKAGE, rest));
    let parts = [if named == OWN_NAMESPACE { &own } else { named }, package, action];
    // The data folder names the plain port, which is not for visitors.
    let tls_port = client.get("/api/v1")?.parse::<Description>()?.tls_port;
    let plain_host = client.url.strip_prefix("http://").and_then(|rest| rest.rsplit_once(':'));
    let secure = plain_host.zip(tls_port).map(|((host, _), port)| format!("https://{host}:{port}"));
    let (site, path) = (secure.as_ref().unwrap_or(&client.url), parts.map(escape).join("/"));
    let extension = if action.contains('.') { ".http" } else { "" };
    Ok(format!("{site}/api/v1/web/{path}{extension}"))
}

fn invoke(actions: &Collection, invocation: &Invocation) -> Result<()> {
    let Invocation { name, result, json, .. } = invocation;
    let waits = invocation.blocking || *result;
    let path = format!("{}?blocking={waits}&result={result}", actions.path(name));
    let reply = actions.client.send(Method::POST, &path, &invocation.parameters.payload()?)?;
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
    ensure!(!has_failed, "{name} failed; see `manx activation logs {id}`");
    Ok(())
}
