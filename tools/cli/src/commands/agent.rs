//! `manx agent` and `manx restore`

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use faas_config::Config;
use manx_agent::daemon::{self, Agent, AgentError, Loader};
use manx_agent::journal::{self, Journal, Restored};
use manx_agent::rack::RackLink;
use manx_agent::{Profiler, recovery, sweep, webhook};
use manx_host::systemd;
use manx_model::cpu::profiling::size_by_traits;
use manx_protocol::client::{Client, system_socket};
use manx_protocol::config::AgentConfig;
use manx_protocol::messages::Request;
use nix::sys::signal::{SigSet, Signal};

use super::tables;
use crate::client::{Trust, output};
use crate::logging;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A TOML file that names the Primary and Harvest work
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// With --dry-run, print JSON
    #[arg(long, requires = "dry_run")]
    json: bool,
    /// Where to keep the journal
    #[arg(long, value_name = "DIR", default_value = journal::SYSTEM_FOLDER)]
    state_dir: PathBuf,
    /// Where to listen [default: $MANX_AGENT_SOCKET or /run/manx/agent.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Let this group use the socket, unless the file names one
    #[arg(long, value_name = "GROUP")]
    socket_group: Option<String>,
    /// Take the cores and cgroups from DIR/sys
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = super::folder)]
    sysroot: PathBuf,
    #[command(flatten)]
    log: logging::Flags,
}

#[derive(Debug, clap::Args)]
pub struct RestoreOptions {
    /// The folder with the journal; for an embedded agent, the server's data folder
    #[arg(long, alias = "data-dir", value_name = "DIR", default_value = journal::SYSTEM_FOLDER)]
    state_dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn settings(whole: &Config, socket_group: Option<String>) -> AgentConfig {
    let mut config = whole.of_agent();
    config.agent.socket_group = config.agent.socket_group.or(socket_group);
    config
}

pub fn loader(file: Option<PathBuf>, socket_group: Option<String>) -> Loader {
    Box::new(move || {
        let config =
            file.as_deref().map(Config::read).transpose().map_err(|error| error.to_string())?;
        Ok(settings(&config.unwrap_or_default(), socket_group.clone()))
    })
}

/// Where there are no counters, its tiles are sized in the model.
pub fn start(options: daemon::Options) -> Result<Agent, AgentError> {
    let profiler: Profiler = |traits, geometry, slowdown| {
        size_by_traits(traits, geometry, slowdown).map_err(|error| error.to_string())
    };
    Agent::start(options, profiler)
}

/// Starts the webhook and joins the rack, where they are configured. Keep the result for as long as
/// the agent runs.
pub fn start_links(config: &Config, agent: &Path) -> anyhow::Result<Option<RackLink>> {
    let server = &config.server.node_name;
    if let Some(address) = config.scale_out.webhook.clone() {
        webhook::start(address, Trust::default().config()?, server, agent.into())?;
    }
    Ok(config.rack.as_ref().map(|rack| RackLink::start(rack, server, agent.into())).transpose()?)
}

pub fn run(options: Options) -> anyhow::Result<()> {
    let whole = options.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    let config = settings(&whole, options.socket_group.clone());
    let reload = loader(options.config, options.socket_group);
    whole.rack.iter().try_for_each(|rack| rack.check()).map_err(anyhow::Error::msg)?;
    if options.dry_run {
        let dry_run = daemon::dry_run(config, &options.sysroot, &options.state_dir)?;
        return output::either(options.json, &dry_run, || tables::dry_run(&dry_run));
    }

    options.log.start(whole.log);
    // Blocked before any thread starts, so that all of them inherit it.
    let signals: SigSet =
        [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM].into_iter().collect();
    signals.thread_block()?;
    let socket = options.socket.unwrap_or_else(system_socket);
    let (sysroot, state_dir) = (options.sysroot, options.state_dir);
    let agent = start(daemon::Options {
        config,
        reload,
        sysroot,
        state_dir,
        socket: socket.clone(),
        is_embedded: false,
    })?;
    let link = start_links(&whole, &socket);
    if link.is_ok() {
        tracing::info!("the agent is listening on {}", socket.display());
        systemd::say_ready();
        if let Some(interval) = systemd::heartbeat_interval() {
            std::thread::spawn(move || beat(&socket, interval));
        }
        while signals.wait() == Ok(Signal::SIGHUP) {
            agent.reload();
        }
        systemd::say_stopping();
    }
    // Its boosts end before the rack hears that it has left.
    agent.stop()?;
    link?;
    tracing::info!("stopped, with every setting put back");
    Ok(())
}

/// Feeds systemd's watchdog for as long as the agent answers.
fn beat(socket: &Path, interval: Duration) {
    loop {
        if Client::connect(socket).and_then(|mut agent| agent.ask(Request::Status)).is_ok() {
            systemd::say_alive();
        }
        std::thread::sleep(interval);
    }
}

pub fn restore(options: &RestoreOptions) -> anyhow::Result<()> {
    let folder = &options.state_dir;
    // The default folder is missing until an agent has run. Any other is probably mistyped.
    let is_known = folder.is_dir() || folder == Path::new(journal::SYSTEM_FOLDER);
    anyhow::ensure!(is_known, "{} is not a folder", folder.display());
    let has_journal =
        Journal::exists_in(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let mut restored =
        if has_journal { recovery::restore(&Journal::open(folder)?)? } else { Restored::default() };
    sweep::restore(folder, &mut restored)?;
    output::either(options.json, &restored, || match restored.changes.is_empty() {
        true => vec!["Nothing was changed.".into()],
        false => restored.changes.clone(),
    })?;
    if !restored.failures.is_empty() {
        bail!("these stay in the journal:\n{}", restored.failures.join("\n"));
    }
    Ok(())
}
