//! `manx alloc`

mod comparing;
mod designs;
mod preload;
mod profiling;
mod program;
mod reading;
mod running;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use anyhow::Result;
use faas_types::allocator::Allocator;

use self::preload::Preload;
use super::batch::{CANNOT_EXECUTE, NOT_FOUND, OWN_FAILURE};
use crate::client::output;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Become a command that runs on TCMalloc
    Run(RunOptions),
    /// Time a command under glibc, TCMalloc, jemalloc and mimalloc
    Compare(comparing::Options),
    /// Show a command's object sizes, lifetimes and fragmentation under TCMalloc
    Profile(profiling::Options),
    /// Exercise TCMalloc for six seconds, and say which of its four designs are active
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a systemd drop-in that puts a service on TCMalloc
    DropIn(Choice),
    /// What `status` runs
    #[command(hide = true)]
    Exercise,
}

#[derive(Debug, clap::Args)]
pub struct Choice {
    /// tcmalloc, jemalloc, mimalloc or glibc
    #[arg(long, value_name = "NAME", default_value = "tcmalloc", value_parser = allocator)]
    allocator: Allocator,
}

#[derive(Debug, clap::Args)]
pub struct Words {
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Debug, clap::Args)]
pub struct RunOptions {
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    words: Words,
}

fn allocator(name: &str) -> Result<Allocator, String> {
    let found = Allocator::ALL.into_iter().find(|it| it.to_string() == name);
    found.ok_or("it must be tcmalloc, jemalloc, mimalloc or glibc".into())
}

/// Returns only if the command cannot be run.
pub fn execute(RunOptions { choice, words }: &RunOptions) -> ExitCode {
    let preload = program::check(&words.command[0]).and_then(|()| Preload::find(choice.allocator));
    let (problem, code) = match preload.map(|it| it.command(&words.command).exec()) {
        Ok(error) => {
            let code = if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE };
            (format!("cannot run {}: {error}", words.command[0].to_string_lossy()), code)
        }
        Err(error) => (format!("{error:#}"), OWN_FAILURE),
    };
    eprintln!("manx alloc: {problem}");
    code.into()
}

fn drop_in(allocator: Allocator) -> Result<()> {
    let variables = Preload::find(allocator)?.variables(|_| None);
    output::line("[Service]")?;
    variables.iter().try_for_each(|(name, value)| {
        let quoted = value.replace('\\', r"\\").replace('"', "\\\"").replace('%', "%%");
        output::line(format_args!("Environment=\"{name}={quoted}\""))
    })
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Run(_) => unreachable!("it has an exit status of its own"),
        Command::Compare(options) => comparing::run(&options),
        Command::Profile(options) => profiling::run(&options),
        Command::Status { json } => designs::status(json),
        Command::DropIn(choice) => drop_in(choice.allocator),
        Command::Exercise => designs::exercise(),
    }
}
