//! The reference pages that are generated from the code, so that they cannot fall behind it.

use std::collections::{BTreeMap, BTreeSet};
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
several commands share. A flag that follows the words \"Shared flags\" is described once, in
[the table at the end](#shared-flags).
";

/// A flag that has one meaning in this many commands is described once.
const LEAST_SHARED_USES: usize = 3;

const CONFIGURATION: &str = "# Configuration

`manx serve` and `manx agent` read the TOML file that `--config` names, and then
[the `conf.d` folder](../operate.md#split-the-configuration) beside it. Flags override the files,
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

/// A command at any depth, with the arguments that it does not inherit.
struct Entry<'a> {
    /// The words that follow the top-level command's name, each with a space after it.
    words: String,
    command: &'a Command,
    arguments: Vec<&'a Arg>,
}

/// The row of each shared flag, by its long name.
type SharedFlags<'a> = BTreeMap<&'a str, String>;

impl Entry<'_> {
    /// A sentence about the command, and the rows that describe the arguments of its own.
    fn describe(&self, shared: &SharedFlags<'_>) -> (String, String) {
        let (mut groups, mut names, mut rows) = (BTreeSet::new(), Vec::new(), String::new());
        for argument in &self.arguments {
            let (name, row) = (argument.get_long().unwrap_or_default(), argument_row(argument));
            // A subcommand's usage already names its operands.
            let is_in_usage = argument.is_positional() && !self.words.is_empty();
            if let Some(heading) = argument.get_help_heading() {
                groups.insert(heading.to_lowercase());
            } else if shared.get(name) == Some(&row) {
                names.push(format!("`--{name}`"));
            } else if !is_in_usage || argument.get_help().is_some() {
                rows += &row;
            }
        }
        let mut summary = format!("{}.", self.command.get_about().cloned().unwrap_or_default());
        for group in groups {
            summary += &format!(" It takes [the {group} flags](#flags-for-{group}).");
        }
        if !names.is_empty() {
            summary += &format!(" Shared flags: {}.", names.join(", "));
        }
        (summary, rows)
    }
}

fn commands(mut manx: Command) -> String {
    manx.build();
    let sections = Vec::from_iter(subcommands(&manx).map(|it| entries(it, &manx, String::new())));
    let all_arguments = || sections.iter().flatten().flat_map(|it| it.arguments.iter().copied());
    let shared = shared_flags(all_arguments());
    let mut page = format!("{NOTICE}\n\n{COMMANDS}");
    page.extend(sections.iter().map(|entries| section(entries, &shared)));
    // Flags under a heading, such as "Connection", always come together.
    let mut groups = BTreeMap::<_, BTreeSet<_>>::new();
    for argument in all_arguments() {
        if let Some(heading) = argument.get_help_heading() {
            let title = format!("Flags for {}", heading.to_lowercase());
            groups.entry(title).or_default().insert(argument_row(argument));
        }
    }
    let groups = groups.into_iter().map(|(title, rows)| (title, String::from_iter(rows)));
    for (title, rows) in groups.chain([("Shared flags".into(), shared.into_values().collect())]) {
        page += &format!("\n## {title}\n\n| Flag | Meaning |\n|---|---|\n{rows}");
    }
    page
}

/// The command, and then its subcommands.
fn entries<'a>(command: &'a Command, parent: &Command, words: String) -> Vec<Entry<'a>> {
    let is_inherited = |own: &Arg| own.is_global_set() && arguments(parent).any(|it| it == own);
    let arguments = arguments(command).filter(|it| !is_inherited(it)).collect();
    let mut all = vec![Entry { words: words.clone(), command, arguments }];
    for subcommand in subcommands(command) {
        all.extend(entries(subcommand, command, format!("{words}{} ", subcommand.get_name())));
    }
    all
}

/// If a name has several meanings, only the commonest is shared.
fn shared_flags<'a>(arguments: impl Iterator<Item = &'a Arg>) -> SharedFlags<'a> {
    let mut uses = BTreeMap::<_, usize>::new();
    for argument in arguments.filter(|it| it.get_help_heading().is_none()) {
        if let Some(name) = argument.get_long() {
            *uses.entry((name, argument_row(argument))).or_default() += 1;
        }
    }
    let mut common = Vec::from_iter(uses.into_iter().filter(|it| it.1 >= LEAST_SHARED_USES));
    common.sort_by_key(|&(_, count)| count);
    common.into_iter().map(|(flag, _)| flag).collect()
}

fn section(entries: &[Entry<'_>], shared: &SharedFlags<'_>) -> String {
    let (summary, mut table) = entries[0].describe(shared);
    let mut rows_above = String::new();
    for entry in &entries[1..] {
        let operands = Vec::from_iter(entry.command.get_positionals().map(Arg::to_string));
        let usage = format!("**`{}`**", (entry.words.clone() + &operands.join(" ")).trim_end());
        let (summary, rows) = entry.describe(shared);
        if !rows.is_empty() && rows == rows_above {
            table += &row(&[&usage, &format!("{summary} It also takes the arguments just above.")]);
        } else {
            table += &(row(&[&usage, &summary]) + &rows);
        }
        rows_above = rows;
    }
    let header = if table.is_empty() { "" } else { "\n| Usage | Meaning |\n|---|---|\n" };
    format!("\n## manx {}\n\n{summary}\n{header}{table}", entries[0].command.get_name())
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
        let mut choices = argument.get_possible_values();
        choices.retain(|_| !argument.is_hide_possible_values_set());
        note("one of", choices.iter().map(|it| it.get_name().to_owned()).collect());
        let defaults = argument.get_default_values();
        note("default", defaults.iter().map(|it| it.to_string_lossy().into()).collect());
    }
    let variable = argument.get_env().map(|it| format!("`{}`", it.to_string_lossy()));
    note("env", Vec::from_iter(variable));
    row(&[&format!("`{short}{argument}`"), meaning.trim_start()])
}

fn subcommands(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|it| !it.is_hide_set() && it.get_name() != "help")
}

fn arguments(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|it| !it.is_hide_set() && it.get_id() != "help")
}

fn row(cells: &[&str]) -> String {
    let cells: Vec<_> = cells.iter().map(|it| it.replace('|', "\\|").replace('\n', " ")).collect();
    format!("| {} |\n", cells.join(" | "))
}
