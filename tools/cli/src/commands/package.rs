//! `manx package`

use anyhow::Result;
use clap::builder::BoolishValueParser;

use super::Paging;
use super::entity::{Binding, Collection, Get, Put, Settings, split};
use crate::client::Target;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Create a package
    Create(Definition),
    /// Change a package or a binding, or create a package if there is none
    Update(Definition),
    /// Give a package another name, with parameters of its own
    Bind {
        package: String,
        name: String,
        #[command(flatten)]
        settings: Settings,
    },
    /// Show a package and its actions
    Get(Get),
    /// Delete a package or a binding
    Delete {
        name: String,
        /// Delete the package's actions too
        #[arg(long)]
        force: bool,
    },
    /// List packages, most recently changed first
    List {
        /// List this namespace's shared packages instead
        namespace: Option<String>,
        #[command(flatten)]
        paging: Paging,
    },
}

#[derive(Debug, clap::Args)]
pub struct Definition {
    name: String,
    /// Whether other namespaces may read, invoke and bind it
    #[arg(long, value_name = "yes|no", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    shared: Option<bool>,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(command: Command, target: &Target) -> Result<()> {
    let packages = Collection { client: target.connect()?, noun: "package" };
    let put = |Definition { name, shared, settings }, overwrite| {
        packages.merge(&name, Put { publish: shared, ..settings.put()? }, overwrite)
    };
    match command {
        Command::Create(definition) => put(definition, false),
        Command::Update(definition) => put(definition, true),
        Command::Bind { package, name, settings } => {
            let (namespace, target) = split(&package);
            let binding = Some(Binding { namespace: namespace.into(), name: target.into() });
            packages.put(&name, &Put { binding, ..settings.put()? }, false)
        }
        Command::Get(get) => packages.get(&get),
        Command::Delete { name, force } => packages.delete(&name, &format!("force={force}")),
        Command::List { namespace, paging } => {
            let folder = namespace.map(|name| format!("/{}/", name.trim_matches('/')));
            packages.list(&folder.unwrap_or_default(), &paging, |package| {
                if package.publish { "shared" } else { "private" }
            })
        }
    }
}
