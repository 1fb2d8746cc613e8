//! `manx serve`

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;

use faas_config::Config;
use faas_config::data_dir::DataDir;
use faas_server::node::{self, Dependencies, MachineInfo, NodeError, TENANT_NAME};
use manx_agent::daemon::{self, Agent, AgentError};
use manx_agent::journal::{Journal, JournalError};
use manx_agent::recovery;
use manx_protocol::client::{Client, SOCKET_FILE, system_socket};
use manx_protocol::cores::AgentAllocator;

use super::agent::{loader, start};
use super::secret_url;
use crate::logging;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Where to listen; port 0 picks a free one [default: 127.0.0.1:3233]
    #[arg(long, value_name = "ADDR", value_parser = resolve)]
    listen: Option<SocketAddr>,
    /// Where to keep actions, records and the key [default: ~/.local/share/manx]
    #[arg(long, env = "MANX_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
    /// The Redis that keeps functions' data, as redis://… or unix://… [default: a private one]
    #[arg(long, env = "MANX_REDIS", hide_env_values = true, value_name = "URL")]
    redis: Option<String>,
    /// Join the cluster that this etcd holds; separate several of its members with commas
    #[arg(long, env = "MANX_ETCD", hide_env_values = true, value_name = "URL")]
    etcd: Option<String>,
    /// Where to listen for other nodes [default: a free port at --listen's address]
    #[arg(long, value_name = "ADDR", value_parser = resolve)]
    peer_listen: Option<SocketAddr>,
    /// Where other nodes reach that port, if not at its own address
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// Start a new cluster with the data folder's namespaces, entities and functions' data
    #[arg(long)]
    import: bool,
    /// Listen beyond loopback even if functions cannot be sandboxed
    #[arg(long)]
    allow_unsandboxed: bool,
    /// Identifies this node in a cluster and in activation ids [default: the host's name]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// Have the embedded agent take the cores and cgroups from DIR/sys
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = super::folder)]
    sysroot: PathBuf,
    /// Serve HTTPS with this PEM certificate, followed by its chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    #[command(flatten)]
    log: logging::Flags,
}

pub(super) fn resolve(address: &str) -> Result<SocketAddr, String> {
    let problem = |cause: &dyn ToString| format!("{}; write HOST:PORT", cause.to_string());
    let found = address.to_socket_addrs().map_err(|error| problem(&error))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| problem(&"no such host"))
}

// The flags that `manx proxy` has too.
#[derive(Debug, clap::Args)]
pub(super) struct Settings {
    /// A TOML file of settings, which flags override
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The interpreter that runs functions [default: python3]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

impl Settings {
    pub(super) fn read(&self, redis: Option<&str>) -> anyhow::Result<Config> {
        let mut config = self.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
        config.functions.python = self.python.clone().unwrap_or(config.functions.python);
        config.storage.redis = secret_url(redis)?.or(config.storage.redis);
        Ok(config)
    }
}

impl Options {
    /// The file's settings, with the flags applied.
    fn configuration(&self) -> anyhow::Result<Config> {
        let mut config = self.settings.read(self.redis.as_deref())?;
        let server = &mut config.server;
        server.listen = self.listen.unwrap_or(server.listen);
        server.data_dir = self.data_dir.as_ref().unwrap_or(&server.data_dir).clone();
        server.node_name = self.node_name.as_ref().unwrap_or(&server.node_name).clone();
        server.tls_certificate = self.tls_cert.clone().or(server.tls_certificate.take());
        server.tls_key = self.tls_key.clone().or(server.tls_key.take());
        let cluster = &mut config.cluster;
        cluster.etcd = secret_url(self.etcd.as_deref())?.or(cluster.etcd.take());
        cluster.listen = self.peer_listen.or(cluster.listen);
        cluster.advertise = self.advertise.clone().or(cluster.advertise.take());
        cluster.imports = self.import;
        anyhow::ensure!(!self.import || cluster.etcd.is_some(), "--import needs --etcd");
        config.sandbox.allow_unsandboxed |= self.allow_unsandboxed;
        config.sandbox.check().map_err(anyhow::Error::msg)?;
        Ok(config)
    }
}

pub fn run(options: Options) -> anyhow::Result<()> {
    let config = options.configuration()?;
    options.log.start(config.log);

    let data_dir = DataDir::open(&config.server.data_dir)?;
    let (file, sysroot) = (options.settings.config.clone(), options.sysroot.clone());
    let (agent, sockets) = find_agent(&config, file, sysroot.clone(), &data_dir)?;
    let reread = &|| {
        let config = options.configuration().map_err(|error| error.to_string())?;
        agent.iter().for_each(Agent::reload);
        Ok(config)
    };
    let machine = MachineInfo::new(sockets.clone(), sysroot);
    let link =
        agent.as_ref().map(|_| super::agent::start_links(&config, &data_dir.file(SOCKET_FILE)));
    if let Some(Err(error)) = link {
        agent.map(Agent::stop).transpose()?;
        return Err(error);
    }
    let served = AgentAllocator::start(sockets, TENANT_NAME.into(), config.dispatch.cores)
        .map_err(NodeError::from)
        .and_then(|tenant| {
            let allocator = Arc::new(tenant);
            node::serve(config, &data_dir, Dependencies { allocator, machine, reread })
        });
    let stopped = agent.map_or(Ok(()), Agent::stop);
    served?;
    Ok(stopped?)
}

/// Embeds an agent unless the system's is running. Returns it, and the sockets to ask for cores.
fn find_agent(
    config: &Config,
    file: Option<PathBuf>,
    sysroot: PathBuf,
    data_dir: &DataDir,
) -> anyhow::Result<(Option<Agent>, Vec<PathBuf>)> {
    let has_rules = !config.primary.is_empty()
        || !config.harvest.is_empty()
        || config.cache.is_on()
        || config.power.is_on()
        || config.boost.is_on();
    let (system, own, state_dir) = (system_socket(), data_dir.file(SOCKET_FILE), data_dir.file(""));
    if Client::connect(&system).is_ok() {
        tracing::info!("taking cores from the agent at {}", system.display());
        if has_rules {
            tracing::warn!(
                "that agent's configuration decides which work is Primary or Harvest, how the \
                 caches are shared, and whether frequencies are set"
            );
        }
        if Journal::exists_in(&state_dir)? {
            match Journal::open(&state_dir) {
                // The system's agent may keep its own journal in this folder.
                Err(JournalError::InUse(_)) => {}
                opened => drop(recovery::restore(&opened?)?),
            }
        }
        return Ok((None, vec![system]));
    }
    let (config, reload, socket) = (config.of_agent(), loader(file, None), own.clone());
    match start(daemon::Options { config, reload, sysroot, state_dir, socket, is_embedded: true }) {
        Ok(agent) if has_rules => Ok((Some(agent), vec![own])),
        // An agent that manages nothing else gives way to a system agent that starts later.
        Ok(agent) => Ok((Some(agent), vec![system, own])),
        // Some file systems cannot hold a socket.
        Err(error @ AgentError::Listen { .. }) if !has_rules => {
            tracing::warn!("{error}; going on without an agent");
            Ok((None, vec![system]))
        }
        Err(error) => Err(error.into()),
    }
}
