//! The agent's part of the configuration file. docs/reference/configuration.md describes every key.

pub mod boost;
pub mod rack;
mod rules;

use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use manx_policy::lending::Capabilities;
use manx_types::lending::{IdleThreshold, Isolation};
use manx_types::{CoreSet, Percent, Watts};
use schemars::JsonSchema;
use serde::Deserialize;

pub use self::rules::{Harvest, Primary, PrimarySettings, Qos, Rule, Selector};

#[derive(Clone, Debug, Default)]
pub struct AgentConfig {
    pub agent: Agent,
    pub lending: Lending,
    pub guard: Guard,
    pub cache: Cache,
    pub power: Power,
    pub boost: boost::Settings,
    pub primary: Vec<Primary>,
    pub harvest: Vec<Harvest>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    /// Cores that are left to the rest of the system, as `"0-3,8"` or `[0, 1, 2, 3, 8]`.
    #[schemars(with = "String")]
    pub housekeeping_cpus: CoreSet,
    /// Whether to keep [work that no rule names](agent.md#unlisted-work) on `housekeeping_cpus`.
    pub confine_unlisted: bool,
    /// Whether to keep [interrupts and unbound kernel work](agent.md#interrupts-and-kernel-work) off
    /// Primaries' cores. If not set, only the agent whose journal is in `/var/lib/manx` does.
    pub steer_interrupts: Option<bool>,
    /// A group that may use the agent's socket, for servers and for reports of latency.
    pub socket_group: Option<String>,
    /// An address where the agent serves Prometheus metrics at `/metrics`, as `"127.0.0.1:9464"`.
    /// It asks for no key.
    pub metrics_listen: Option<SocketAddr>,
    /// Where containers' names and labels are read: Docker's `data-root` and Podman's `graphroot`.
    pub container_roots: Vec<PathBuf>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Lending {
    /// Whether to use `manx_lend` if it is loaded.
    pub module: bool,
    /// Whether, without the module, a real-time thread on each lent core makes the scheduler pick
    /// again whenever it has picked Harvest work.
    pub reschedule: bool,
    /// Whether `manx batch` jobs are Harvest work. If not set, they are, unless the agent is
    /// embedded in a server.
    pub adopt_batch_jobs: Option<bool>,
    /// Cores that are Harvest's own. If not set, it gets one if one can be spared.
    pub harvest_cores: Option<usize>,
    /// How many of each Primary's cores are never lent.
    pub buffer_cores: usize,
    /// How long a core must be idle before it is lent, up to 1000000.
    pub idle_threshold_us: IdleThreshold,
    /// Whether to keep Harvest work off the SMT siblings of a running Primary. If not set, it is
    /// kept off wherever the module or core scheduling can enforce that.
    pub exclusive_siblings: Option<bool>,
    /// Whether to flush the L1 data cache whenever a core changes hands.
    pub flush_l1d: bool,
    /// Whether to issue a branch-predictor barrier (IBPB) whenever a core changes hands.
    pub branch_barrier: bool,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Guard {
    /// Whether to restrain Harvest work that harms a Primary, and to limit its memory.
    pub enabled: bool,
    /// The highest mean wait for a core that a Primary should have.
    pub max_delay_us: NonZeroU32,
    /// How long a Primary must be calm before each restraint is eased by a step.
    pub relax_seconds: NonZeroU32,
    /// The part of memory that Harvest work leaves free, for Primaries to grow into.
    pub memory_headroom_percent: Percent,
    /// The MiB a second that Harvest work keeps on a disk, unless a Primary's wait is four times
    /// its limit.
    pub min_disk_mib: NonZeroU32,
    /// Whether to watch Primaries' cycles an instruction, where the CPU has counters.
    pub counters: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Cache {
    /// Whether to confine Harvest work to a region of the caches.
    pub regions: bool,
    /// The region's share of the L2's ways.
    pub harvest_l2_percent: Percent,
    /// The region's share of the L3's ways.
    pub harvest_l3_percent: Percent,
    /// The region's limit on memory bandwidth.
    pub harvest_bandwidth_percent: Percent,
    /// The region's limit on memory bandwidth in each L3, in MB/s. It replaces the percentage on
    /// AMD, and if resctrl is mounted with `mba_MBps`.
    pub harvest_bandwidth_mbps: Option<NonZeroU32>,
    /// Whether to size each function's tile, and give it those ways.
    pub tiles: bool,
    /// How much a smaller tile may slow a function.
    pub slowdown_percent: Percent,
    /// Whether to use `manx_tile` if it is loaded. If not set, the system's agent uses it, and an
    /// embedded agent follows `tiles`.
    pub module: Option<bool>,
    /// Whether `manx_tile` sets the L2's mask at each context switch.
    pub switch_l2: bool,
    /// How many of resctrl's classes to take. If not set, all that are free.
    pub max_classes: Option<NonZeroUsize>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Power {
    /// Whether servers may set their cores' frequencies for calls that have `slo-ms`.
    pub frequency: bool,
    /// The lowest frequency to use; 0 is the lowest allowed. A CPU saves nothing more below the
    /// point where its voltage stops falling.
    pub min_mhz: u32,
    /// The time to allow for a change to take effect. intel_pstate in passive mode with HWP needs
    /// 5000.
    pub switch_us: u32,
    /// The long-term power limit to set on each package.
    pub limit_watts: Option<NonZeroU32>,
    /// For the power model: what a busy physical core draws at the top frequency.
    pub core_watts: Watts,
}

impl Default for Agent {
    fn default() -> Self {
        Self {
            housekeeping_cpus: CoreSet::default(),
            confine_unlisted: false,
            steer_interrupts: None,
            socket_group: None,
            metrics_listen: None,
            container_roots: vec!["/var/lib/docker".into(), "/var/lib/containers/storage".into()],
        }
    }
}

impl Agent {
    /// The cores that unlisted work is confined to, if it is.
    pub fn unlisted_cores(&self) -> Option<CoreSet> {
        self.confine_unlisted.then_some(self.housekeeping_cpus)
    }
}

impl Default for Lending {
    fn default() -> Self {
        Self {
            module: true,
            reschedule: true,
            adopt_batch_jobs: None,
            harvest_cores: None,
            buffer_cores: 0,
            idle_threshold_us: IdleThreshold(0),
            exclusive_siblings: None,
            flush_l1d: false,
            branch_barrier: false,
        }
    }
}

impl Lending {
    pub fn isolation(&self, capabilities: Capabilities) -> Isolation {
        let Self { exclusive_siblings, flush_l1d, branch_barrier, .. } = *self;
        let exclusive_siblings = exclusive_siblings.unwrap_or(capabilities.can_part_siblings());
        Isolation { exclusive_siblings, flush_l1d, branch_barrier }
    }
}

impl Default for Guard {
    fn default() -> Self {
        Self {
            enabled: true,
            max_delay_us: const { NonZeroU32::new(100).unwrap() },
            relax_seconds: const { NonZeroU32::new(2).unwrap() },
            memory_headroom_percent: Percent(5),
            min_disk_mib: const { NonZeroU32::new(24).unwrap() },
            counters: true,
        }
    }
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            regions: false,
            harvest_l2_percent: Percent(50),
            harvest_l3_percent: Percent(25),
            harvest_bandwidth_percent: Percent(50),
            harvest_bandwidth_mbps: None,
            tiles: false,
            slowdown_percent: Percent(10),
            module: None,
            switch_l2: false,
            max_classes: None,
        }
    }
}

impl Cache {
    pub fn is_on(&self) -> bool {
        self.regions || self.tiles || self.module == Some(true)
    }
}

impl Default for Power {
    fn default() -> Self {
        Self {
            frequency: false,
            min_mhz: 0,
            switch_us: 1000,
            limit_watts: None,
            core_watts: Watts(8.0),
        }
    }
}

impl Power {
    pub fn is_on(&self) -> bool {
        self.frequency || self.limit_watts.is_some()
    }
}

impl AgentConfig {
    /// Each rule, with its settings if it names a Primary.
    pub fn rules(&self) -> impl Iterator<Item = (&Rule, Option<PrimarySettings>)> {
        let primaries = self.primary.iter().map(|primary| (&primary.rule, Some(primary.settings)));
        primaries.chain(self.harvest.iter().map(|harvest| (&harvest.0, None)))
    }

    /// Finds what no single key shows: conflicts between tables.
    pub fn check(&self) -> Result<(), String> {
        if self.cache.switch_l2 && (!self.cache.tiles || self.cache.module == Some(false)) {
            return Err("`cache.switch_l2` needs `cache.tiles` and `cache.module`".into());
        }
        if self.agent.unlisted_cores().is_some_and(|cores| cores.is_empty()) {
            return Err("`agent.confine_unlisted` needs `agent.housekeeping_cpus`".into());
        }
        self.boost.check()?;
        if let Some(root) = self.agent.container_roots.iter().find(|root| root.is_relative()) {
            return Err(format!("`container_roots` names {root:?}, which is not an absolute path"));
        }
        let rules: Vec<_> = self.rules().map(|(rule, _)| rule).collect();
        for (position, rule) in rules.iter().enumerate() {
            let is_twin =
                |other: &&Rule| other.selector == rule.selector || other.label() == rule.label();
            if let Some(twin) = rules[..position].iter().copied().find(is_twin) {
                let (first, second) = (twin.label(), rule.label());
                return Err(format!(
                    "{first:?} and {second:?} have the same name or the same work"
                ));
            }
        }

        let mut given: Vec<(String, CoreSet)> = Vec::new();
        for (owner, cores) in self.listed_cores() {
            if let Some((other, theirs)) = given.iter().find(|(_, theirs)| theirs.intersects(cores))
            {
                return Err(format!("{other} and {owner} both name core {}", cores & *theirs));
            }
            given.push((owner, cores));
        }
        Ok(())
    }

    /// Each list of cores, with its owner.
    fn listed_cores(&self) -> impl Iterator<Item = (String, CoreSet)> {
        let lists = self.primary.iter().filter_map(|primary| {
            primary.settings.cpus.map(|cpus| (format!("Primary {:?}", primary.rule.label()), cpus))
        });
        [("`housekeeping_cpus`".to_owned(), self.agent.housekeeping_cpus)].into_iter().chain(lists)
    }

    /// The cores that it asks for and this machine lacks. The agent can run without them, as it
    /// must when a core goes offline.
    pub fn missing_cores(&self, online: CoreSet) -> Vec<String> {
        let mut problems = Vec::new();
        let mut left = online;
        for (owner, cores) in self.listed_cores() {
            left -= cores;
            if !online.covers(cores) {
                let missing = cores - online;
                problems
                    .push(format!("{owner} names core {missing}, but only {online} are online"));
            }
        }
        if self.agent.housekeeping_cpus.covers(online) {
            problems.push("`housekeeping_cpus` leaves no core for any work".into());
        }
        let counts =
            self.primary.iter().filter_map(|primary| primary.settings.cores.map(usize::from));
        let asked = counts.chain(self.lending.harvest_cores).fold(0, usize::saturating_add);
        if asked > left.len() {
            problems.push(format!(
                "`cores` and `harvest_cores` add up to {asked}, but only {} of this machine's {} \
                 are not already listed",
                left.len(),
                online.len()
            ));
        }
        problems
    }
}

/// Rewords serde's error for an operator. For an unknown key it suggests the nearest valid one,
/// from the list that serde quotes in backticks.
pub fn explain(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let unknown = quoted.next().filter(|_| message.starts_with("unknown field"));
    let valid = Vec::from_iter(quoted);
    let nearest =
        unknown.and_then(|key| valid.iter().min_by_key(|valid| strsim::levenshtein(key, valid)));
    match unknown.zip(nearest) {
        // It is more likely in the wrong table than misspelt.
        Some((key, nearest))
            if strsim::levenshtein(key, nearest) * 2 > key.len().max(nearest.len()) =>
        {
            format!("unknown key `{key}`; this table has `{}`", valid.join("`, `"))
        }
        Some((key, nearest)) => format!("unknown key `{key}`; did you mean `{nearest}`?"),
        None => ["usize", "u64", "u32", "i32"]
            .into_iter()
            .fold(message.to_owned(), |text, integer| text.replace(integer, "whole number"))
            .replace("u16", "whole number up to 65535")
            .replace("expected f64", "expected a number"),
    }
}
