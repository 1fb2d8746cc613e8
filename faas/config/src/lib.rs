//! The configuration file and the data folder. docs/reference/configuration.md describes every key.

pub mod cluster;
pub mod data_dir;
mod files;
pub mod redis_url;
pub mod storage;
pub mod warming;
pub mod workflows;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::{env, fs};

use faas_types::action::MIB;
use manx_host::limit_group::usable_memory_bytes;
use manx_protocol::config::{self as runtime, AgentConfig};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data_dir::{CLUSTER_FILE, ENTITIES_FILE};
pub use crate::files::ConfigError;

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:3233";
/// Where the systemd unit keeps its data.
const SYSTEM_DATA_DIR: &str = "/var/lib/manx-server";
/// The allowance of threads for each handler. A Node.js handler uses about half of it.
const TASKS_PER_HANDLER: usize = 16;
/// The most that pids.max takes.
const MAX_TASKS: usize = 1 << 22;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The function server's addresses, threads and connections.
    pub server: Server,
    /// The log of the server and of the agent.
    pub log: Log,
    /// The processes that run functions.
    pub functions: Functions,
    /// What functions can see; see [the sandbox](sandbox.md). Paths must be absolute.
    pub sandbox: Sandbox,
    /// How calls share the server's cores.
    pub dispatch: Dispatch,
    /// Limits on load. An invocation that would pass one gets 429.
    pub limits: Limits,
    /// How many activations are kept. The oldest are removed first.
    pub records: Records,
    /// Functions' data; see [storage](../storage.md).
    pub storage: storage::Settings,
    /// See [workflows](workflows.md).
    pub workflows: workflows::Settings,
    /// See [keeping functions warm](warming.md). Percentages may be from 0 to 1000.
    pub warming: warming::Settings,
    /// See [running a cluster](../cluster.md).
    pub cluster: cluster::Settings,
    /// The agent itself. A core is a logical CPU.
    pub agent: runtime::Agent,
    /// How Primaries' idle cores are lent; see [the agent](agent.md).
    pub lending: runtime::Lending,
    /// [The guard](guard.md), which protects Primaries' latency.
    pub guard: runtime::Guard,
    /// See [cache regions and tiles](cache.md).
    pub cache: runtime::Cache,
    /// See [frequency pools and energy](power.md).
    pub power: runtime::Power,
    /// See [boosts](boost.md).
    pub boost: runtime::boost::Settings,
    /// See [a rack](boost.md#a-rack). Give every server of a rack the same values.
    pub rack: Option<runtime::rack::Settings>,
    /// Where the agent sends [signals to scale out](boost.md#scaling-out).
    pub scale_out: runtime::rack::ScaleOut,
    /// Latency-critical work. Give exactly one of `domain`, `unit`, `container`, `label`, `qos`,
    /// `cgroup` and `pid`, which [find the work](agent.md#finding-the-work).
    pub primary: Vec<runtime::Primary>,
    /// Batch work. Give exactly one of the keys that find the work, as for a Primary.
    pub harvest: Vec<runtime::Harvest>,
    /// The files and the folder that this came from. They may hold passwords, so the sandbox hides
    /// them.
    #[serde(skip)]
    pub paths: Vec<PathBuf>,
    /// The files' contents, which show the keys that they set.
    #[serde(skip)]
    pub written: toml::Table,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    /// The IP address and port of the API. Port 0 picks a free one.
    pub listen: SocketAddr,
    /// Where the server keeps its data. If not set, it is `~/.local/share/manx`.
    #[schemars(extend("default" = null))]
    pub data_dir: PathBuf,
    /// This node's name in a cluster or a rack. If not set, it is the host's name.
    #[schemars(extend("default" = null))]
    pub node_name: String,
    /// Shards, each a thread for HTTP and dispatch, up to 64. If not set, one for every 8 cores.
    pub threads: Option<NonZeroUsize>,
    /// How long invocations that have started may go on after SIGTERM.
    pub drain_seconds: u32,
    /// How long a client may take over a request's head, or pause in a body or a response.
    pub stall_seconds: NonZeroU32,
    /// How long a connection stays open between requests.
    pub idle_seconds: NonZeroU32,
    /// A PEM file with the certificate and its chain. It turns on HTTPS.
    pub tls_certificate: Option<PathBuf>,
    /// A PEM file with the private key of `tls_certificate`.
    pub tls_key: Option<PathBuf>,
    /// The size from which responses are compressed. 0 turns compression off.
    pub compress_bytes: usize,
    /// libmanxflow's settings for compression, such as `["threads=2"]`, except `max_bytes`.
    pub flow: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    /// `text`, or `json` for one object a line, with `timestamp`, `level`, `message` and the
    /// event's fields.
    pub format: LogFormat,
    /// `error` logs failures. `warn` adds whatever is weaker than was asked for. `info` adds
    /// starts, stops and changes. `debug` adds single connections and requests.
    pub level: LogLevel,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Functions {
    /// The interpreter for Python actions.
    pub python: PathBuf,
    /// The interpreter for Node.js actions.
    pub node: PathBuf,
    /// Environment variables for every function.
    pub env: BTreeMap<String, String>,
    /// Above this, idle function processes are unloaded. If not set, it is half of the machine's or
    /// the cgroup's memory.
    pub memory_budget_mib: Option<NonZeroUsize>,
    /// How long an action stays loaded after its last call, unless `warming.policy` decides.
    pub keep_alive_seconds: u32,
    /// How long an action's extra handlers stay after a burst.
    pub spare_handler_seconds: u32,
    /// The most handlers on the node.
    pub max_handlers: NonZeroUsize,
    /// The most handlers of one action, and so the most calls that it has in progress.
    pub max_handlers_per_action: NonZeroUsize,
    /// The most interpreters that hold shared imports. 0 turns them off.
    pub max_shared_imports: usize,
    /// The room for remembered results of pure functions.
    pub memo_mib: usize,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Sandbox {
    /// Whether functions are confined. If they are not, only the first namespace is served.
    pub enabled: bool,
    /// Whether the server may listen beyond loopback with an incomplete sandbox.
    pub allow_unsandboxed: bool,
    /// More of the host's files and folders that functions may read.
    pub readable: Vec<PathBuf>,
    /// The host's files and folders that functions may read and write.
    pub writable: Vec<PathBuf>,
    /// Paths to hide inside the folders that are shown.
    pub hidden: Vec<PathBuf>,
    /// The most processes and threads of one action, besides 16 for each handler.
    pub max_processes: NonZeroU32,
    /// The first of the user ids that actions run as. Nothing else may use those ids.
    pub first_user: NonZeroU32,
    /// How many user ids actions may have, counting from `first_user`.
    pub users: NonZeroU32,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Dispatch {
    /// How many cores functions get. If not set, all that the agent gives to no other work.
    pub cores: Option<NonZeroUsize>,
    /// Cores that no action owns, kept for spikes. If not set, an eighth, rounded up.
    pub reserve_cores: Option<usize>,
    /// Whether a running handler stays on one core, with its threads and subprocesses.
    pub pin_handlers: bool,
    /// Whether a call prefers a core whose cache still holds its function's state.
    pub warm_cores: bool,
    /// How long a handler with a stream of brief calls polls for the next. 0 turns polling off.
    pub spin_us: u16,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The most invocations that each namespace may make in a minute.
    pub invocations_per_minute: Option<NonZeroU32>,
    /// The most triggers that each namespace may fire in a minute.
    pub fires_per_minute: Option<NonZeroU32>,
    /// The most invocations that each namespace may have at once.
    pub concurrent_invocations: Option<NonZeroUsize>,
    /// The most invocations on the node that have been admitted and have not ended.
    pub max_in_flight: NonZeroUsize,
    /// The most invocations in flight of one action.
    pub max_in_flight_per_action: NonZeroUsize,
    /// The most memory for the payloads of invocations in flight.
    pub max_in_flight_mib: NonZeroUsize,
    /// An invocation or a workflow's step fails if it has not started this long after admission.
    pub max_queue_seconds: NonZeroU32,
    /// The highest memory limit that an action may ask for.
    pub max_action_memory_mib: NonZeroU32,
    /// The most actions on the node. The same limit applies to packages, to triggers and to rules.
    pub max_actions: NonZeroUsize,
    /// How deeply functions' calls to other functions may nest.
    pub max_call_depth: u16,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Records {
    /// How long a record may wait to be written.
    pub batch_ms: u16,
    /// The most records to keep.
    pub max_count: NonZeroU64,
    /// The most disk space for records.
    pub max_mib: NonZeroU32,
    /// How long to keep a record.
    pub max_age_hours: NonZeroU32,
}

/// `$XDG_DATA_HOME/manx`, which is usually `~/.local/share/manx`.
fn default_data_dir() -> PathBuf {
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
    pub fn memory_budget_bytes(&self) -> usize {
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
    pub fn tasks_for(&self, handlers: usize) -> usize {
        (self.max_processes.get() as usize + TASKS_PER_HANDLER * handlers).min(MAX_TASKS)
    }

    pub fn check(&self) -> Result<(), String> {
        if self.first_user.checked_add(self.users.get()).is_none() {
            return Err(
                "`sandbox.first_user` and `sandbox.users` add up to more than a user id".into()
            );
        }
        let lists =
            [("readable", &self.readable), ("writable", &self.writable), ("hidden", &self.hidden)];
        for (key, paths) in lists {
            for path in paths {
                let problem = match path.canonicalize() {
                    _ if path.is_relative() => "is not an absolute path".into(),
                    Ok(real) if is_reserved(&real) => "the sandbox makes for itself".into(),
                    Ok(_) => continue,
                    Err(error) => format!("cannot be found: {error}"),
                };
                return Err(format!("`sandbox.{key}` names {}, which {problem}", path.display()));
            }
        }
        Ok(())
    }
}

/// Whether the sandbox makes this folder itself, and so cannot take it from the host.
fn is_reserved(path: &Path) -> bool {
    ["/", "/dev"].map(Path::new).contains(&path)
        || ["/proc", "/manx", "/action"].iter().any(|own| path.starts_with(own))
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

    pub fn changed_keys(&self, earlier: &Self) -> Vec<String> {
        let (new, old) = (self.settings(), earlier.settings());
        let keys = BTreeSet::from_iter(new.keys().chain(old.keys()));
        keys.into_iter().filter(|&key| new.get(key) != old.get(key)).cloned().collect()
    }

    /// Reads the file, and then those in the `conf.d` folder beside it.
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        let files::Loaded { settings, written, paths } = files::load(path)?;
        Ok(Self { paths, written, ..settings })
    }
}
