//! What the commands for actions, packages, triggers and rules have in common.

use anyhow::{Context, Result};
use faas_types::name::OWN_NAMESPACE;
use faas_types::pairs::Pair;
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
    /// With those that it inherits.
    #[serde(default)]
    pub parameters: Vec<Pair>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Exec {
    pub kind: String,
    pub code: Option<String>,
    pub main: Option<String>,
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
        let mut removed =
            if method == Method::PUT { self.parameter_keys(name) } else { Vec::new() };
        let reply = self.client.send(method, &format!("{}?{query}", self.path(name)), body)?;
        reply.checked().with_context(|| format!("cannot {verb} {} {name}", self.noun))?;
        if !removed.is_empty() {
            let kept = self.parameter_keys(name);
            removed.retain(|key| !kept.contains(key));
        }
        if !removed.is_empty() {
            let keys = output::printable(&removed.join(", "));
            eprintln!("manx: the parameters given replace all others, so {name} has lost {keys}");
        }
        output::line(format_args!("ok: {verb}d {} {name}", self.noun))
    }

    pub fn put(&self, name: &str, body: &impl Serialize, overwrite: bool) -> Result<()> {
        let (verb, body) =
            (if overwrite { "update" } else { "create" }, serde_json::to_string(body)?);
        self.change(verb, Method::PUT, name, &format!("overwrite={overwrite}"), &body)
    }

    /// `None` only if there is no such entity.
    pub fn find(&self, name: &str) -> Result<Option<Listed>> {
        self.fetch(name, false)
    }

    pub fn fetch(&self, name: &str, with_code: bool) -> Result<Option<Listed>> {
        let reply =
            self.client.send(Method::GET, &format!("{}?code={with_code}", self.path(name)), "")?;
        let found = (reply.status != 404).then(|| reply.checked()?.parse()).transpose();
        found.with_context(|| format!("cannot update {} {name}", self.noun))
    }

    fn parameter_keys(&self, name: &str) -> Vec<String> {
        let parameters = self.find(name).into_iter().flatten().flat_map(|it| it.parameters);
        parameters.map(|pair| pair.key).collect()
    }

    /// The API replaces these entities' annotations, and the command merges them, as for actions.
    pub fn merged(&self, name: &str, mut body: Put) -> Result<Put> {
        if let Some(new) = &mut body.annotations {
            let mut kept = self.find(name)?.map(|old| old.annotations).unwrap_or_default();
            kept.retain(|old| new.iter().all(|pair| pair.key != old.key));
            new.extend(kept);
        }
        Ok(body)
    }

    pub fn merge(&self, name: &str, body: Put, overwrite: bool) -> Result<()> {
        let body = if overwrite { self.merged(name, body)? } else { body };
        self.put(name, &body, overwrite)
    }

    pub fn delete(&self, name: &str, query: &str) -> Result<()> {
        self.change("delete", Method::DELETE, name, query, "")
    }

    pub fn get(&self, Get { name, json }: &Get) -> Result<()> {
        let reply = self.client.get(&self.path(name));
        let reply = reply.with_context(|| format!("cannot get {} {name}", self.noun))?;
        output::fetched(self.noun, name, &reply.body, *json)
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
