//! What the commands for actions, packages, triggers and rules have in common.

use anyhow::{Context, Result};
use manx_faas::entity::name::OWN_NAMESPACE;
use manx_faas::entity::pairs::Pair;
use serde::{Deserialize, Serialize};
use ureq::http::Method;

use super::Paging;
use super::action_input::{Annotations, Parameters};
use crate::client::{Client, escape, output};

/// The entities of one kind on a server.
pub struct Collection {
    pub client: Client,
    pub noun: &'static str,
}

#[derive(Debug, clap::Args)]
pub struct Get {
    name: String,
    /// Print only JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, clap::Args)]
pub struct Settings {
    #[command(flatten)]
    parameters: Parameters,
    #[command(flatten)]
    annotations: Annotations,
}

/// An update leaves what is `None` as it is.
#[derive(Default, Serialize)]
pub struct Put {
    pub parameters: Option<Vec<Pair>>,
    pub annotations: Option<Vec<Pair>>,
    pub version: Option<&'static str>,
    pub publish: Option<bool>,
    pub binding: Option<Binding>,
    pub trigger: Option<String>,
    pub action: Option<String>,
}

#[derive(Serialize)]
pub struct Binding {
    pub namespace: String,
    pub name: String,
}

#[derive(Deserialize)]
pub struct Listed {
    namespace: String,
    name: String,
    version: String,
    #[serde(default)]
    pub publish: bool,
    #[serde(default)]
    pub status: String,
    #[serde(default)]
    pub exec: Exec,
    #[serde(default)]
    annotations: Vec<Pair>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Exec {
    pub kind: String,
    pub code: Option<String>,
}

impl Settings {
    pub fn put(&self) -> Result<Put> {
        let annotations = Some(self.annotations.pairs()?).filter(|pairs| !pairs.is_empty());
        Ok(Put { parameters: self.parameters.pairs()?, annotations, ..Put::default() })
    }
}

/// Takes `name` or `/namespace/name`, and returns the namespace and the rest.
pub fn split(name: &str) -> (&str, &str) {
    name.strip_prefix('/').and_then(|rest| rest.split_once('/')).unwrap_or((OWN_NAMESPACE, name))
}

/// For a path.
pub fn escape_name(name: &str) -> String {
    Vec::from_iter(name.split('/').map(escape)).join("/")
}

impl Collection {
    pub fn path(&self, name: &str) -> String {
        let (namespace, name) = split(name);
        format!("/api/v1/namespaces/{}/{}s/{}", escape(namespace), self.noun, escape_name(name))
    }

    /// `verb` is for the messages, and ends in `e`.
    pub fn change(
        &self,
        verb: &str,
        method: Method,
        name: &str,
        query: &str,
        body: &str,
    ) -> Result<()> {
        let reply = self.client.send(method, &format!("{}?{query}", self.path(name)), body)?;
        reply.checked().with_context(|| format!("cannot {verb} {} {name}", self.noun))?;
        output::line(format_args!("ok: {verb}d {} {name}", self.noun))
    }

    pub fn put(&self, name: &str, body: &impl Serialize, overwrite: bool) -> Result<()> {
        let (verb, body) =
            (if overwrite { "update" } else { "create" }, serde_json::to_string(body)?);
        self.change(verb, Method::PUT, name, &format!("overwrite={overwrite}"), &body)
    }

    /// The API replaces these entities' annotations, and the command merges them, as for actions.
    pub fn merged(&self, name: &str, mut body: Put) -> Result<Put> {
        let reply = self.client.send(Method::GET, &self.path(name), "")?;
        if let (200, Some(new)) = (reply.status, &mut body.annotations) {
            let mut kept = reply.parse::<Listed>()?.annotations;
            kept.retain(|old| new.iter().all(|pair| pair.key != old.key));
            new.extend(kept);
        }
        Ok(body)
    }

    pub fn merge(&self, name: &str, body: Put, overwrite: bool) -> Result<()> {
        self.put(name, &self.merged(name, body)?, overwrite)
    }

    pub fn delete(&self, name: &str, query: &str) -> Result<()> {
        self.change("delete", Method::DELETE, name, query, "")
    }

    pub fn get(&self, Get { name, json }: &Get) -> Result<()> {
        let reply = self.client.get(&self.path(name));
        let reply = reply.with_context(|| format!("cannot get {} {name}", self.noun))?;
        if !json {
            output::line(format_args!("ok: got {} {name}", self.noun))?;
        }
        output::json(&reply.body)
    }

    /// `folder` ends in a slash, or is empty.
    pub fn list(&self, folder: &str, paging: &Paging, remark: fn(&Listed) -> &str) -> Result<()> {
        let reply = self.client.get(&format!("{}?{}", self.path(folder), paging.query()))?;
        if paging.json {
            return output::json(&reply.body);
        }
        output::line(format_args!("{}s", self.noun))?;
        reply.parse::<Vec<Listed>>()?.iter().try_for_each(|entity| {
            let name = format!("/{}/{}", entity.namespace, entity.name);
            output::line(format!("{name:<56} {:<8} {}", entity.version, remark(entity)).trim_end())
        })
    }
}
