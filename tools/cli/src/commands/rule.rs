//! `manx rule`

use anyhow::Result;
use ureq::http::Method;

use super::Paging;
use super::entity::{Collection, Get, Put};
use crate::client::Target;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Have a trigger invoke an action
    Create(Definition),
    /// Change a rule, or create it if there is none
    Update(Definition),
    /// Make a rule active
    Enable { name: String },
    /// Make a rule inactive
    Disable { name: String },
    /// Show a rule
    Get(Get),
    /// Delete a rule
    Delete { name: String },
    /// List rules, most recently changed first
    List(Paging),
}

#[derive(Debug, clap::Args)]
pub struct Definition {
    name: String,
    trigger: String,
    action: String,
}

pub fn run(command: Command, target: &Target) -> Result<()> {
    let rules = Collection { client: target.connect()?, noun: "rule" };
    let put = |Definition { name, trigger, action }, overwrite| {
        let body = Put { trigger: Some(trigger), action: Some(action), ..Put::default() };
        rules.put(&name, &body, overwrite)
    };
    let set = |verb, name: &str, status| {
        rules.change(verb, Method::POST, name, "", &format!(r#"{{"status":"{status}"}}"#))
    };
    match command {
        Command::Create(definition) => put(definition, false),
        Command::Update(definition) => put(definition, true),
        Command::Enable { name } => set("enable", &name, "active"),
        Command::Disable { name } => set("disable", &name, "inactive"),
        Command::Get(get) => rules.get(&get),
        Command::Delete { name } => rules.delete(&name, ""),
        Command::List(paging) => rules.list("", &paging, |rule| &rule.status),
    }
}
