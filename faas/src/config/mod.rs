//! The configuration file. docs/configuration.md describes every key.

pub mod cluster;
pub mod redis_url;
pub mod storage;
pub mod warming;
pub mod workflows;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use manx_host::limit_group::usable_memory_bytes;
use manx_protocol::config::{self as runtime, AgentConfig, explain};
use serde::Deserialize;

use crate::data_dir::{CLUSTER_FILE, ENTITIES_FILE};
use crate::entity::action::MIB;

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:3233";
/// Where the systemd unit keeps its data.
const SYSTEM_DATA_DIR: &str = "/var/lib/manx-server";
/// The allowance of threads for each handler. A Node.js handler uses about half of it.
const TASKS_PER_HANDLER: usize = 16;
/// The most that pids.max takes.
const MAX_TASKS: usize = 1 << 22;
/// Folders that the sandbox makes itself, and so cannot take from the host.
const RESERVED: [&str; 3] = ["/proc", "/manx", "/action"];

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {path}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("{path}, line {line}: {problem}")]
    Invalid { path: PathBuf, line: usize, problem: String },
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub server: Server,
    pub log: Log,
    pub functions: Functions,
    pub sandbox: Sandbox,
    pub dispatch: Dispatch,
    pub limits: Limits,
    pub records: Records,
    pub storage: storage::Settings,
    pub workflows: workflows::Settings,
    pub warming: warming::Settings,
    pub cluster: cluster::Settings,
    pub agent: runtime::Agent,
    pub lending: runtime::Lending,
    pub guard: runtime::Guard,
    pub cache: runtime::Cache,
    pub power: runtime::Power,
    pub boost: manx_protocol::config::boost::Settings,
    pub rack: Option<runtime::rack::Settings>,
    pub scale_out: runtime::rack::ScaleOut,
    pub primary: Vec<runtime::Primary>,
    pub harvest: Vec<runtime::Harvest>,
    /// The file that this was read from. It may hold passwords, so the sandbox hides it.
    #[serde(skip)]
    pub file: Option<PathBuf>,
    /// The file's contents, which show the keys that it sets.
    #[serde(skip)]
    pub written: toml::Table,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    pub listen: SocketAddr,
    pub data_dir: PathBuf,
    pub node_name: String,
    pub threads: Option<NonZeroUsize>,
    pub drain_seconds: u32,
    pub stall_seconds: NonZeroU32,
    pub idle_seconds: NonZeroU32,
    pub tls_certificate: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub compress_bytes: usize,
    pub flow: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub format: LogFormat,
    pub level: LogLevel,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Functions {
    pub python: PathBuf,
    pub node: PathBuf,
    pub env: BTreeMap<String, String>,
    pub memory_budget_mib: Option<NonZeroUsize>,
    pub keep_alive_seconds: u32,
    pub spare_handler_seconds: u32,
    pub max_handlers: NonZeroUsize,
    pub max_handlers_per_action: NonZeroUsize,
    pub max_shared_imports: usize,
    pub memo_mib: usize,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sandbox {
    pub enabled: bool,
    pub allow_unsandboxed: bool,
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
    pub max_processes: NonZeroU32,
    pub first_user: NonZeroU32,
    pub users: NonZeroU32,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Dispatch {
    pub cores: Option<NonZeroUsize>,
    pub reserve_cores: Option<usize>,
    pub pin_handlers: bool,
    pub warm_cores: bool,
    pub spin_us: u16,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub invocations_per_minute: Option<NonZeroU32>,
    pub fires_per_minute: Option<NonZeroU32>,
    pub concurrent_invocations: Option<NonZeroUsize>,
    pub max_in_flight: NonZeroUsize,
    pub max_in_flight_per_action: NonZeroUsize,
    pub max_in_flight_mib: NonZeroUsize,
    pub max_queue_seconds: NonZeroU32,
    pub max_action_memory_mib: NonZeroU32,
    pub max_actions: NonZeroUsize,
    pub max_call_depth: u16,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Records {
    pub batch_ms: u16,
    pub max_count: NonZeroU64,
    pub max_mib: NonZeroU32,
    pub max_age_hours: NonZeroU32,
}

/// `$XDG_DATA_HOME/manx`, which is usually `~/.local/share/manx`.
pub fn default_data_dir() -> PathBuf {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let home = || variable("HOME").map(|home| home.join(".local/share"));
    variable("XDG_DATA_HOME").or_else(home).unwrap_or_else(|| "/var/lib".into()).join("manx")
}

/// Where commands look for a server: the default folder, unless that has no data and the systemd
/// service's folder exists.
pub fn find_data_dir() -> PathBuf {
    let (own, system) = (default_data_dir(), Path::new(SYSTEM_DATA_DIR));
    let is_used = [ENTITIES_FILE, CLUSTER_FILE].iter().any(|name| own.join(name).exists());
    if !is_used && system.exists() { system.into() } else { own }
}

macro_rules! nonzero {
    ($value:expr) => {
        const { std::num::NonZero::new($value).unwrap() }
    };
}

impl Default for Server {
    fn default() -> Self {
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        Self {
            listen: DEFAULT_ADDRESS.parse().expect("a valid address"),
            data_dir: default_data_dir(),
            node_name: host.trim().to_owned(),
            threads: None,
            drain_seconds: 30,
            stall_seconds: nonzero!(30),
            idle_seconds: nonzero!(300),
            tls_certificate: None,
            tls_key: None,
            compress_bytes: 8192,
            flow: Vec::new(),
        }
    }
}

impl Default for Functions {
    fn default() -> Self {
        Self {
            python: "python3".into(),
            node: "node".into(),
            env: BTreeMap::new(),
            memory_budget_mib: None,
            keep_alive_seconds: 600,
            spare_handler_seconds: 5,
            max_handlers: nonzero!(2048),
            max_handlers_per_action: nonzero!(512),
            max_shared_imports: 8,
            memo_mib: 64,
        }
    }
}

impl Functions {
    pub(crate) fn memory_budget_bytes(&self) -> usize {
        let configured = self.memory_budget_mib.map(|mib| mib.get().saturating_mul(MIB));
        configured.unwrap_or_else(|| usable_memory_bytes() / 2)
    }
}

impl Default for Sandbox {
    fn default() -> Self {
        Self {
            enabled: true,
            allow_unsandboxed: false,
            readable: Vec::new(),
            writable: Vec::new(),
            hidden: Vec::new(),
            max_processes: nonzero!(512),
            // Above the ids that systemd and the shadow tools hand out.
            first_user: nonzero!(0x7000_0000),
            users: nonzero!(1 << 27),
        }
    }
}

impl Sandbox {
    /// The most processes and threads for a cell with this many handlers.
    pub(crate) fn tasks_for(&self, handlers: usize) -> usize {
        (self.max_processes.get() as usize + TASKS_PER_HANDLER * handlers).min(MAX_TASKS)
    }

    pub fn check(&self) -> Result<(), String> {
        if self.first_user.checked_add(self.users.get()).is_none() {
            return Err(
                "`sandbox.first_user` and `sandbox.users` add up to more than a user id".into()
            );
        }
        for (key, paths) in
            [("readable", &self.readable), ("writable", &self.writable), ("hidden", &self.hidden)]
        {
            for path in paths {
                let problem = match path.canonicalize() {
                    _ if path.is_relative() => "is not an absolute path".into(),
                    Ok(real)
                        if real.parent().is_none()
                            || RESERVED.iter().any(|own| real.starts_with(own))
                            || real == Path::new("/dev") =>
                    {
                        "the sandbox makes for itself".into()
                    }
                    Ok(_) => continue,
                    Err(error) => format!("cannot be found: {error}"),
                };
                return Err(format!("`sandbox.{key}` names {}, which {problem}", path.display()));
            }
        }
        Ok(())
    }
}

impl Default for Dispatch {
    fn default() -> Self {
        Self {
            cores: None,
            reserve_cores: None,
            pin_handlers: false,
            warm_cores: true,
            spin_us: 100,
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            invocations_per_minute: None,
            fires_per_minute: None,
            concurrent_invocations: None,
            max_in_flight: nonzero!(50_000),
            max_in_flight_per_action: nonzero!(10_000),
            max_in_flight_mib: nonzero!(512),
            max_queue_seconds: nonzero!(3600),
            max_action_memory_mib: nonzero!(4096),
            max_actions: nonzero!(100_000),
            max_call_depth: 256,
        }
    }
}

impl Default for Records {
    fn default() -> Self {
        Self {
            batch_ms: 100,
            max_count: nonzero!(1_000_000),
            max_mib: nonzero!(1024),
            max_age_hours: nonzero!(7 * 24),
        }
    }
}

impl Config {
    pub fn of_agent(&self) -> AgentConfig {
        let Self { agent, lending, guard, cache, power, mut boost, primary, harvest, .. } =
            self.clone();
        boost.rack = self.rack.as_ref().map(runtime::rack::Settings::limits);
        AgentConfig { agent, lending, guard, cache, power, boost, primary, harvest }
    }

    /// Each value in the file, by a name like `server.listen`.
    fn settings(&self) -> BTreeMap<String, &toml::Value> {
        let mut settings = BTreeMap::new();
        for (section, value) in &self.written {
            match value.as_table() {
                Some(table) => settings
                    .extend(table.iter().map(|(key, value)| (format!("{section}.{key}"), value))),
                None => drop(settings.insert(section.clone(), value)),
            }
        }
        settings
    }

    /// Whether the file gives this key a value.
    pub fn sets(&self, key: &str) -> bool {
        self.settings().contains_key(key)
    }

    pub(crate) fn changed_keys(&self, earlier: &Self) -> Vec<String> {
        let (new, old) = (self.settings(), earlier.settings());
        let keys = BTreeSet::from_iter(new.keys().chain(old.keys()));
        keys.into_iter().filter(|&key| new.get(key) != old.get(key)).cloned().collect()
    }

    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        let text = fs::read_to_string(path)
            .map_err(|cause| ConfigError::Read { path: path.to_owned(), cause })?;
        let file = Some(path.to_owned());
        let written = text.parse().unwrap_or_default();
        toml::from_str(&text).map(|config| Self { file, written, ..config }).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let line = before.matches('\n').count() + 1;
            ConfigError::Invalid { path: path.to_owned(), line, problem: explain(error.message()) }
        })
    }
}
