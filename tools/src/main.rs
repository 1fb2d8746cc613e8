//! The `manx` command.

mod client;
mod commands;

use std::io;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::client::Target;
use crate::commands::{action, activation, agent, batch, doctor, namespace, serve, status, top};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Latency-critical services, serverless functions and batch work on the same servers.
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
    /// Run the node agent alone, for virtual machines and services
    Agent(agent::Options),
    /// Say which tier each mechanism gets on this machine, and why
    Doctor(doctor::Options),
    /// Show the agent's workloads and their cores
    Status(status::Options),
    /// Watch who has each core
    Top(top::Options),
    /// Have the agent read its configuration again
    Reload(status::Address),
    /// Tell the agent a Primary's latency
    Report(status::ReportOptions),
    /// Undo what an agent that crashed had changed
    Restore(agent::RestoreOptions),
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
        Command::Agent(options) => agent::run(options),
        Command::Doctor(options) => doctor::run(&options),
        Command::Status(options) => status::run(&options),
        Command::Top(options) => top::run(&options),
        Command::Reload(address) => status::reload(&address),
        Command::Report(options) => status::report(options),
        Command::Restore(options) => agent::restore(&options),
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
