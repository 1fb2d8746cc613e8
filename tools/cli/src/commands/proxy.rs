//! `manx proxy`

use std::ffi::OsString;
use std::io::IsTerminal;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use faas_config::{Config, LogLevel};
use faas_server::proxy::{self, Definition, Role};
use faas_types::annotations;
use manx_host::limit_group::own_memory_limit;
use manx_protocol::cores::AffinityAllocator;
use nix::sys::prctl::set_dumpable;

use super::action_input::{Annotations, is_binary, read_code};
use crate::logging;

const DEFAULT_PORT: u16 = 8080;
const MAX_MEMORY_MIB: u32 = 1 << 20;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Where to listen: HOST:PORT, or an IP address alone for $PORT or 8080 [default: 127.0.0.1]
    #[arg(long, env = "MANX_LISTEN", value_name = "ADDR")]
    listen: Option<String>,
    /// Serve this file, zip or folder as a Knative service, and not what /init brings
    #[arg(long, env = "MANX_FUNCTION", value_name = "CODE")]
    function: Option<PathBuf>,
    /// The function to call [default: main, or manx_main in a library]
    #[arg(long, env = "MANX_MAIN", requires = "function")]
    main: Option<String>,
    /// The runtime, such as nodejs:default [default: what the code looks like, or python:default]
    #[arg(long, env = "MANX_KIND")]
    kind: Option<String>,
    #[command(flatten)]
    annotations: Annotations,
    #[command(flatten)]
    settings: super::serve::Settings,
    /// Give the function the storage service, in front of this Redis
    #[arg(long, env = "MANX_REDIS", hide_env_values = true, value_name = "URL")]
    redis: Option<String>,
    /// The namespace whose functions get the database in that URL [default: guest]
    #[arg(long, env = "MANX_FIRST_NAMESPACE", value_name = "NAME")]
    first_namespace: Option<String>,
    #[command(flatten)]
    log: logging::Flags,
}

fn address(listen: Option<&str>) -> Result<SocketAddr> {
    let host = match listen.map(|text| (text, text.parse::<IpAddr>())) {
        None => Ipv4Addr::LOCALHOST.into(),
        Some((_, Ok(host))) => host,
        Some((text, Err(_))) => {
            return super::serve::resolve(text).map_err(|why| anyhow::anyhow!("--listen: {why}"));
        }
    };
    let port = std::env::var("PORT").ok().filter(|port| !port.is_empty());
    let port =
        port.map(|port| port.parse().with_context(|| format!("PORT is {port:?}, not a port")));
    Ok(SocketAddr::new(host, port.transpose()?.unwrap_or(DEFAULT_PORT)))
}

/// The container is the sandbox, and its environment and its memory are the function's.
fn fit_to_container(config: &mut Config) {
    if !config.sets("sandbox.enabled") {
        config.sandbox.enabled = false;
    }
    if !config.sets("functions.keep_alive_seconds") {
        config.functions.keep_alive_seconds = u32::MAX;
    }
    if !config.sets("limits.max_action_memory_mib") {
        let limit_mib = own_memory_limit().and_then(|bytes| u32::try_from(bytes >> 20).ok());
        let limit_mib = limit_mib.unwrap_or(MAX_MEMORY_MIB).min(MAX_MEMORY_MIB);
        config.limits.max_action_memory_mib = NonZeroU32::new(limit_mib).unwrap_or(NonZeroU32::MIN);
    }
    // With one action there is nobody to share with.
    config.functions.max_shared_imports = 0;
    for (name, value) in std::env::vars_os() {
        match (name.into_string(), value.into_string()) {
            (Ok(name), Ok(value)) if !name.starts_with("MANX_") => {
                config.functions.env.entry(name).or_insert(value);
            }
            _ => {}
        }
    }
}

/// The function runs as this user, and could read Redis's password from `/proc`. Any process may
/// read a command line, so this starts again with the URL in its environment, which it then closes.
fn hide_redis_url(url: &str) -> Result<()> {
    let arguments = Vec::from_iter(std::env::args_os());
    let is_flag = |word: &OsString| word == "--redis" || word.as_bytes().starts_with(b"--redis=");
    let Some(start) = arguments.iter().position(is_flag) else {
        return set_dumpable(false).context("cannot hide Redis's URL from the function");
    };
    let end = start + if arguments[start] == "--redis" { 2 } else { 1 };
    let mut again = Command::new(std::env::current_exe()?);
    again.arg0(&arguments[0]).args(&arguments[1..start]).args(arguments.iter().skip(end));
    Err(again.env("MANX_REDIS", url).exec()).context("cannot start again without --redis")
}

pub fn run(options: Options) -> Result<()> {
    options.redis.as_deref().map(hide_redis_url).transpose()?;
    let mut config = options.settings.read(options.redis.as_deref())?;
    if options.listen.is_some() || !config.sets("server.listen") {
        config.server.listen = address(options.listen.as_deref())?;
    }
    fit_to_container(&mut config);
    let annotations = options.annotations.pairs()?.into();
    annotations::check_for_proxy(&annotations)?;
    let role = match options.function {
        None => Role::OpenWhisk { kind: options.kind, annotations },
        Some(path) => {
            let (name, code) = (path.display().to_string(), read_code(&path)?);
            let (kind, main, env) = (options.kind, options.main, Default::default());
            let is_binary = is_binary(&name, &code);
            let code = code.into();
            Role::Knative(Definition { name, kind, code, is_binary, main, env, annotations })
        }
    };
    // OpenWhisk would put this program's own lines in the action's log.
    let is_watched = std::io::stderr().is_terminal() || config.server.listen.port() == 0;
    if matches!(role, Role::OpenWhisk { .. }) && !is_watched && !config.sets("log.level") {
        config.log.level = LogLevel::Warn;
    }
    options.log.start(config.log);
    let scratch = tempfile::Builder::new().prefix("manx-proxy-").tempdir();
    let scratch = scratch.context("cannot make a temporary folder; set TMPDIR")?;
    config.server.data_dir = scratch.path().to_owned();
    Ok(proxy::serve(config, role, options.first_namespace, Arc::new(AffinityAllocator))?)
}
