//! `manx serve`

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;

use manx_faas::config::Config;
use manx_runtime::cores::AffinityAllocator;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Where to listen; port 0 picks a free one [default: 127.0.0.1:3233]
    #[arg(long, value_name = "ADDR", value_parser = resolve)]
    listen: Option<SocketAddr>,
    /// Where to keep actions, records and the key [default: ~/.local/share/manx]
    #[arg(long, env = "MANX_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// A TOML file of settings, which flags override
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The interpreter that runs functions [default: python3]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// Identifies this node in activation ids [default: the host's name]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
}

fn resolve(address: &str) -> Result<SocketAddr, String> {
    let problem = |cause: &dyn ToString| format!("{}; write HOST:PORT", cause.to_string());
    let found = address.to_socket_addrs().map_err(|error| problem(&error))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| problem(&"no such host"))
}

pub fn run(options: Options) -> anyhow::Result<()> {
    let mut config = options.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    config.server.listen = options.listen.unwrap_or(config.server.listen);
    config.server.data_dir = options.data_dir.unwrap_or(config.server.data_dir);
    config.server.node_name = options.node_name.unwrap_or(config.server.node_name);
    config.functions.python = options.python.unwrap_or(config.functions.python);
    // With the default, a closed standard error would be reported to standard error, and panic.
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    Ok(manx_faas::node::serve(config, Arc::new(AffinityAllocator))?)
}
