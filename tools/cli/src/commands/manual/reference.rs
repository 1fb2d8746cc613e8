//! The reference pages that are generated from the code, so that they cannot fall behind it.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use clap::{Arg, Command};
use faas_config::Config;
use schemars::generate::SchemaSettings;
use serde::Deserialize;
use serde_json::Value;

const NOTICE: &str = "<!-- `make docs` generates this page from doc comments. Edit those. -->";

const COMMANDS: &str = "# Commands

Every command also has `--help` and a man page. [Another page](client.md) has the rules that
several commands share.
";

const CONFIGURATION: &str = "# Configuration

`manx serve` and `manx agent` read one TOML file, which `--config` names. Flags override the file,
and relative paths start from the working directory. Every section is optional.
[The manual](../operate.md#change-the-configuration) says how to check and reload the file.

The agent uses `log`, `server.node_name`, `agent`, `lending`, `guard`, `cache`, `power`, `boost`,
`rack`, `scale_out`, `primary` and `harvest`.
";

/// What the reference needs from the JSON Schema of a key, a table or an array of tables.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Setting {
    description: String,
    default: Option<Value>,
    properties: BTreeMap<String, Setting>,
    required: Vec<String>,
    items: Option<Box<Setting>>,
}

impl Setting {
    /// The table that holds its keys, unless it is a plain value.
    fn table(&self) -> Option<&Self> {
        Some(self.items.as_deref().unwrap_or(self)).filter(|table| !table.properties.is_empty())
    }
}

pub(super) fn write(command: Command, folder: &Path) -> io::Result<()> {
    fs::write(folder.join("command.md"), commands(command))?;
    fs::write(folder.join("configuration.md"), configuration()?)
}

fn configuration() -> serde_json::Result<String> {
    let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    let schema = settings.into_generator().into_root_schema_for::<Config>();
    let file = serde_json::from_value(schema.to_value())?;
    Ok(format!("{NOTICE}\n\n{CONFIGURATION}{}", sections(&file, "")))
}

/// A section for each table inside `parent`, at any depth.
fn sections(parent: &Setting, prefix: &str) -> String {
    let mut text = String::new();
    for (name, setting) in &parent.properties {
        let Some(table) = setting.table() else { continue };
        let name = format!("{prefix}{name}");
        let header = if setting.items.is_some() { format!("[{name}]") } else { name.clone() };
        text += &format!("\n## `[{header}]`\n\n{}\n\n", setting.description);
        text += "| Key | Default | Meaning |\n|---|---|---|\n";
        for (key, setting) in table.properties.iter().filter(|(_, it)| it.table().is_none()) {
            let default = match &setting.default {
                Some(value) => format!("`{value}`"),
                None if table.required.contains(key) => "Required".into(),
                None => "Not set".into(),
            };
            text += &row(&[&format!("`{key}`"), &default, &setting.description]);
        }
        text += &sections(table, &format!("{name}."));
    }
    text
}

fn commands(mut manx: Command) -> String {
    manx.build();
    let mut page = format!("{NOTICE}\n\n{COMMANDS}");
    // Flags under a heading, such as "Connection", are common to many commands. They appear once.
    let mut groups = BTreeMap::new();
    for command in subcommands(&manx) {
        page += &format!("\n## manx {}\n\n{}.", command.get_name(), about(command));
        let mut own_groups = BTreeMap::<_, String>::new();
        for argument in arguments(command) {
            if let Some(heading) = argument.get_help_heading() {
                *own_groups.entry(heading.to_lowercase()).or_default() += &argument_row(argument);
            }
        }
        for group in own_groups.keys() {
            page += &format!(" It takes [the {group} flags](#flags-for-{group}).");
        }
        groups.append(&mut own_groups);
        page += &format!("\n\n| Usage | Meaning |\n|---|---|\n{}", command_rows(command, ""));
    }
    for (group, rows) in groups {
        page += &format!("\n## Flags for {group}\n\n| Flag | Meaning |\n|---|---|\n{rows}");
    }
    page
}

/// The command's own arguments, and then each subcommand followed by its arguments.
fn command_rows(command: &Command, parents: &str) -> String {
    let is_listed_elsewhere = |argument: &Arg| {
        // A subcommand inherits the global flags, and its own row names its operands.
        let is_bare_operand = argument.is_positional() && argument.get_help().is_none();
        let is_in_parent = !parents.is_empty() && (argument.is_global_set() || is_bare_operand);
        is_in_parent || argument.get_help_heading().is_some()
    };
    let own = arguments(command).filter(|argument| !is_listed_elsewhere(argument));
    let mut rows: String = own.map(argument_row).collect();
    for subcommand in subcommands(command) {
        let name = format!("{parents}{} ", subcommand.get_name());
        let operands: Vec<_> = subcommand.get_positionals().map(Arg::to_string).collect();
        let usage = format!("{name}{}", operands.join(" "));
        rows += &row(&[&format!("**`{}`**", usage.trim_end()), &about(subcommand)]);
        rows += &command_rows(subcommand, &name);
    }
    rows
}

fn argument_row(argument: &Arg) -> String {
    let short = argument.get_short().map(|letter| format!("-{letter}, ")).unwrap_or_default();
    let mut meaning = argument.get_help().map(ToString::to_string).unwrap_or_default();
    let mut note = |label, values: Vec<String>| {
        if !values.is_empty() {
            meaning += &format!(" [{label}: {}]", values.join(", "));
        }
    };
    if argument.get_action().takes_values() {
        let choices = argument.get_possible_values();
        note("one of", choices.iter().map(|it| it.get_name().to_owned()).collect());
        let defaults = argument.get_default_values();
        note("default", defaults.iter().map(|it| it.to_string_lossy().into()).collect());
    }
    note(
        "env",
        argument.get_env().iter().map(|it| format!("`{}`", it.to_string_lossy())).collect(),
    );
    row(&[&format!("`{short}{argument}`"), meaning.trim_start()])
}

fn subcommands(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|it| !it.is_hide_set() && it.get_name() != "help")
}

fn arguments(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|it| !it.is_hide_set() && it.get_id() != "help")
}

fn about(command: &Command) -> String {
    command.get_about().map(ToString::to_string).unwrap_or_default()
}

fn row(cells: &[&str]) -> String {
    let cells: Vec<_> = cells.iter().map(|it| it.replace('|', "\\|").replace('\n', " ")).collect();
    format!("| {} |\n", cells.join(" | "))
}
