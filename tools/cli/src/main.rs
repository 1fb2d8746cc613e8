//! The `manx` command.

mod client;
mod commands;
mod interruption;
mod logging;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::client::Target;
use crate::commands::{
    action, activation, agent, alloc, backup, batch, boost, cluster, config, doctor, flow, job,
    key, manual, measure, model, namespace, package, power, proxy, replay, rule, serve, status,
    tiles, top, trial, trigger, tune, warming, why, workflow,
};

#[cfg(not(feature = "system-malloc"))]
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
    /// Run one function in a container, for OpenWhisk or Knative
    Proxy(proxy::Options),
    /// Run the node agent alone, for virtual machines and services
    Agent(agent::Options),
    /// Say which tier each mechanism gets on this machine, and why
    Doctor(doctor::Options),
    /// Measure each mechanism that this machine offers, off and on, and write a report
    Trial(trial::Options),
    #[command(hide = true)]
    TrialLoad(trial::loads::Options),
    /// Show the agent's workloads and their cores
    Status(status::Options),
    /// Watch who has each core
    Top(top::Options),
    /// Show when Primaries suffered, which job was to blame, and what the guard did
    Why(why::Options),
    /// Have the agent read its configuration again
    Reload(status::Address),
    /// Tell the agent a Primary's latency
    Report(status::ReportOptions),
    /// Undo what an agent that crashed had changed
    Restore(agent::RestoreOptions),
    /// Run a command on the cycles that nothing else wants
    Batch(batch::Options),
    /// List, pause and resume the jobs of `manx batch`
    #[command(subcommand)]
    Job(job::Command),
    /// Show functions' cache tiles and resctrl's classes
    Tiles(tiles::Options),
    /// Show watts, frequency pools, joules per invocation, and targets met
    Power(power::Options),
    /// Show and ask for frequencies above the sustained one
    Boost(boost::Options),
    /// Measure a command's IPC, misses, cache occupancy and bandwidth
    Measure(measure::Options),
    /// Drive a server from a trace of arrivals, or simulate its pool policies on one
    Replay(replay::Options),
    /// Find the cheapest cores, memory and concurrency that meet a workflow's target
    Tune(tune::Options),
    /// Show which functions are kept loaded, and why
    Warming(warming::Options),
    /// Run a command on TCMalloc, compare allocators on it, or profile its allocations
    #[command(subcommand)]
    Alloc(alloc::Command),
    /// Run traces of compression, encryption, serialization and networking
    #[command(subcommand)]
    Flow(flow::Command),
    /// Create, invoke and inspect actions
    Action(Remote<action::Command>),
    /// Deploy workflows, and show their tables and timelines
    Workflow(Remote<workflow::Command>),
    /// Group actions, share them, and bind parameters to them
    Package(Remote<package::Command>),
    /// Create and fire triggers
    Trigger(Remote<trigger::Command>),
    /// Tie triggers to actions
    Rule(Remote<rule::Command>),
    /// Read the records of invocations
    Activation(Remote<activation::Command>),
    /// Show a cluster's nodes, drain them, or take one out
    Cluster(Remote<cluster::Command>),
    /// List and create namespaces
    Namespace(Remote<namespace::Command>),
    /// Create, rotate and revoke keys
    Key(Remote<key::Command>),
    /// Simulate hardware that cannot be bought
    #[command(subcommand)]
    Model(model::Command),
    /// Check a configuration file
    #[command(subcommand)]
    Config(config::Command),
    /// Copy a server's data to an archive, or back
    Backup(backup::Options),
    /// Print a shell's completion script
    Completions(manual::CompletionOptions),
    /// Write the man pages
    Manual(manual::Options),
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
        Command::Measure(options) => match measure::run(&options) {
            Ok(status) => return status,
            Err(error) => Err(error),
        },
        Command::Alloc(alloc::Command::Run(options)) => return alloc::execute(&options),
        Command::Alloc(command) => alloc::run(command),
        Command::Job(command) => job::run(command),
        Command::Tiles(options) => tiles::run(&options),
        Command::Power(options) => power::run(&options),
        Command::Boost(options) => boost::run(options),
        Command::Replay(options) => replay::run(&options),
        Command::Tune(options) => tune::run(&options),
        Command::Warming(options) => warming::run(&options),
        Command::Flow(command) => flow::run(command),
        Command::Serve(options) => serve::run(options),
        Command::Proxy(options) => proxy::run(options),
        Command::Agent(options) => agent::run(options),
        Command::Doctor(options) => doctor::run(&options),
        Command::Trial(options) => trial::run(&options),
        Command::TrialLoad(options) => trial::loads::run(&options),
        Command::Status(options) => status::run(&options),
        Command::Top(options) => top::run(&options),
        Command::Why(options) => why::run(&options),
        Command::Reload(address) => status::reload(&address),
        Command::Report(options) => status::report(options),
        Command::Restore(options) => agent::restore(&options),
        Command::Action(remote) => action::run(remote.command, &remote.target),
        Command::Workflow(remote) => workflow::run(remote.command, &remote.target),
        Command::Activation(remote) => activation::run(remote.command, &remote.target),
        Command::Cluster(remote) => cluster::run(remote.command, &remote.target),
        Command::Namespace(remote) => namespace::run(remote.command, &remote.target),
        Command::Package(remote) => package::run(remote.command, &remote.target),
        Command::Trigger(remote) => trigger::run(remote.command, &remote.target),
        Command::Rule(remote) => rule::run(remote.command, &remote.target),
        Command::Key(remote) => key::run(remote.command, &remote.target),
        Command::Model(command) => model::run(command),
        Command::Config(command) => config::run(command),
        Command::Backup(options) => backup::run(options),
        Command::Completions(options) => manual::completions(Cli::command(), &options),
        Command::Manual(options) => manual::pages(Cli::command(), &options),
    };
    let Err(error) = ended else { return ExitCode::SUCCESS };
    // A reader such as `head` closing the pipe is not worth a message.
    if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) {
        logging::report_fatal(&error);
    }
    ExitCode::FAILURE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_flags_of_a_command_clash() {
        Cli::command().debug_assert();
    }
}
