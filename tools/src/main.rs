//! The `manx` command.

mod client;
mod commands;

use std::io;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::client::Target;
use crate::commands::{action, activation, batch, namespace, serve};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Serverless functions and batch work on the same servers.
#[derive(Debug, Parser)]
#[command(name = "manx", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run the function server
    Serve(serve::Options),
    /// Run a command on the cycles that nothing else wants
    Batch(batch::Options),
    /// Create, invoke and inspect actions
    Action(Remote<action::Command>),
    /// Read the records of invocations
    Activation(Remote<activation::Command>),
    /// List and create namespaces
    Namespace(Remote<namespace::Command>),
}

/// A command that talks to a running server.
#[derive(Debug, clap::Args)]
struct Remote<C: Subcommand> {
    #[command(flatten)]
    target: Target,
    #[command(subcommand)]
    command: C,
}

fn main() -> ExitCode {
    let ended = match Cli::parse().command {
        Command::Batch(options) => return batch::run(options),
        Command::Serve(options) => serve::run(options),
        Command::Action(remote) => action::run(remote.command, &remote.target),
        Command::Activation(remote) => activation::run(remote.command, &remote.target),
        Command::Namespace(remote) => namespace::run(remote.command, &remote.target),
    };
    let Err(error) = ended else { return ExitCode::SUCCESS };
    // A reader such as `head` closing the pipe is not worth a message.
    if error
        .downcast_ref::<io::Error>()
        .is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe)
    {
        eprintln!("error: {error:#}");
    }
    ExitCode::FAILURE
}
