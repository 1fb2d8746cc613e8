//! The reference pages that are generated from the code, so that they cannot fall behind it.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use clap::{Arg, Command};

const NOTICE: &str = "<!-- `make docs` generates this page from doc comments. Edit those. -->";

const COMMANDS: &str = "# Commands

Every command also has `--help` and a man page. [Another page](client.md) has the rules that
several commands share.
";

pub(super) fn write(command: Command, folder: &Path) -> io::Result<()> {
    fs::write(folder.join("command.md"), commands(command))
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
