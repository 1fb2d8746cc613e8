//! The agent's part of the configuration file. docs/reference/configuration.md describes every key.

pub mod boost;
pub mod rack;

use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Component, Path};

use manx_types::lending::{IdleThreshold, Isolation};
use manx_types::{CoreSet, Percent, Watts};
use schemars::JsonSchema;
use serde::Deserialize;

const MAX_NAME_BYTES: usize = 256;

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

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    /// Cores that are left to the rest of the system, as `"0-3,8"` or `[0, 1, 2, 3, 8]`.
    #[schemars(with = "String")]
    pub housekeeping_cpus: CoreSet,
    /// A group that may use the agent's socket, for servers and for reports of latency.
    pub socket_group: Option<String>,
    /// An address where the agent serves Prometheus metrics at `/metrics`, as `"127.0.0.1:9464"`.
    /// It asks for no key.
    pub metrics_listen: Option<SocketAddr>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Lending {
    /// Whether to use `manx_lend` if it is loaded.
    pub module: bool,
    /// Whether `manx batch` jobs are Harvest work. If not set, they are, unless the agent is
    /// embedded in a server.
    pub adopt_batch_jobs: Option<bool>,
    /// Cores that are Harvest's own. If not set, it gets one if one can be spared.
    pub harvest_cores: Option<usize>,
    /// How many of each Primary's cores are never lent.
    pub buffer_cores: usize,
    /// How long a core must be idle before it is lent, up to 1000000.
    pub idle_threshold_us: IdleThreshold,
    /// Whether to keep Harvest work off the SMT siblings of a running Primary.
    pub exclusive_siblings: bool,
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
    /// The region's limit on memory bandwidth, if resctrl is mounted with `mba_MBps`.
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

/// How to find a workload. Names and paths may have the wildcards `*` and `?`.
#[derive(Clone, Debug, PartialEq)]
pub enum Selector {
    Cgroup(String),
    Unit(String),
    Domain(String),
    Pid(i32),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub name: Option<String>,
    pub selector: Selector,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "PrimaryTable")]
#[schemars(with = "PrimaryTable")]
pub struct Primary {
    pub rule: Rule,
    pub settings: PrimarySettings,
}

/// What a Primary asks for. Whatever it leaves out comes from `[lending]` and `[guard]`.
#[derive(Clone, Copy, Debug, Default)]
pub struct PrimarySettings {
    pub cores: Option<NonZeroUsize>,
    pub cpus: Option<CoreSet>,
    pub buffer_cores: Option<usize>,
    pub idle_threshold_us: Option<IdleThreshold>,
    pub max_delay_us: Option<NonZeroU32>,
    pub latency_target_us: Option<NonZeroU32>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "HarvestTable")]
#[schemars(with = "HarvestTable")]
pub struct Harvest(pub Rule);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct HarvestTable {
    /// The name that `manx status` shows. If not set, it comes from the key that finds the work.
    name: Option<String>,
    /// A cgroup's path.
    cgroup: Option<String>,
    /// A systemd service, scope or slice.
    unit: Option<String>,
    /// A libvirt domain.
    domain: Option<String>,
    /// A process, with its descendants.
    pid: Option<i32>,
}

/// Serde cannot both flatten a table and refuse its unknown keys, so the selectors are repeated.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct PrimaryTable {
    /// The name that `manx status` shows. If not set, it comes from the key that finds the work.
    name: Option<String>,
    /// A cgroup's path.
    cgroup: Option<String>,
    /// A systemd service, scope or slice.
    unit: Option<String>,
    /// A libvirt domain.
    domain: Option<String>,
    /// A process, with its descendants.
    pid: Option<i32>,
    /// How many cores it owns. If not set, a VM gets one for each vCPU, and other work shares the
    /// cores that are left.
    cores: Option<NonZeroUsize>,
    /// Which cores it owns, instead of `cores`.
    #[schemars(with = "Option<String>")]
    cpus: Option<CoreSet>,
    /// Overrides `lending.buffer_cores` for this Primary.
    buffer_cores: Option<usize>,
    /// Overrides `lending.idle_threshold_us` for this Primary.
    idle_threshold_us: Option<IdleThreshold>,
    /// Overrides `guard.max_delay_us` for this Primary.
    max_delay_us: Option<NonZeroU32>,
    /// The limit for the latency that it gives to `manx report`.
    latency_target_us: Option<NonZeroU32>,
}

impl Default for Lending {
    fn default() -> Self {
        Self {
            module: true,
            adopt_batch_jobs: None,
            harvest_cores: None,
            buffer_cores: 0,
            idle_threshold_us: IdleThreshold(0),
            exclusive_siblings: false,
            flush_l1d: false,
            branch_barrier: false,
        }
    }
}

impl Lending {
    pub fn isolation(&self) -> Isolation {
        let Self { exclusive_siblings, flush_l1d, branch_barrier, .. } = *self;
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

/// Accepts a path relative to the cgroup tree, or the full path on cgroup v2.
fn cgroup_selector(text: String) -> Result<Selector, String> {
    let path = text.strip_prefix("/sys/fs/cgroup").unwrap_or(&text).trim_matches('/');
    let is_plain = Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
    if path.is_empty() || !is_plain {
        return Err(format!("cgroup {text:?} must be a path below the top of the tree"));
    }
    Ok(Selector::Cgroup(path.to_owned()))
}

/// As for systemctl, a name with no type is a service.
fn unit_selector(name: String) -> Result<Selector, String> {
    if name.contains('/') || name == "-.slice" {
        return Err(format!("unit {name:?} must be a service, a scope or a slice below the root"));
    }
    let is_typed = [".service", ".scope", ".slice", "*"].iter().any(|end| name.ends_with(end));
    Ok(Selector::Unit(if is_typed { name } else { name + ".service" }))
}

impl TryFrom<HarvestTable> for Harvest {
    type Error = String;

    fn try_from(table: HarvestTable) -> Result<Self, String> {
        let HarvestTable { name, cgroup, unit, domain, pid } = table;
        for text in [&name, &cgroup, &unit, &domain].into_iter().flatten() {
            if text.is_empty() || text.len() > MAX_NAME_BYTES || text.contains(char::is_control) {
                return Err(format!("a name must be 1 to {MAX_NAME_BYTES} printable bytes"));
            }
        }
        let selector = match (cgroup, unit, domain, pid) {
            (Some(path), None, None, None) => cgroup_selector(path)?,
            (None, Some(name), None, None) => unit_selector(name)?,
            (None, None, Some(name), None) => Selector::Domain(name),
            (None, None, None, Some(pid @ 2..)) => Selector::Pid(pid),
            (None, None, None, Some(_)) => return Err("`pid` must be above 1".into()),
            _ => return Err("give exactly one of `cgroup`, `unit`, `domain` and `pid`".into()),
        };
        Ok(Self(Rule { name, selector }))
    }
}

impl TryFrom<PrimaryTable> for Primary {
    type Error = String;

    fn try_from(table: PrimaryTable) -> Result<Self, String> {
        let PrimaryTable { name, cgroup, unit, domain, pid, cores, cpus, .. } = table;
        let Harvest(rule) = HarvestTable { name, cgroup, unit, domain, pid }.try_into()?;
        if cores.is_some() && cpus.is_some() {
            return Err("give `cores`, a count, or `cpus`, a list, but not both".into());
        }
        if cpus.is_some_and(|cpus| cpus.is_empty()) {
            return Err("`cpus` must name at least one core".into());
        }
        let settings = PrimarySettings {
            cores,
            cpus,
            buffer_cores: table.buffer_cores,
            idle_threshold_us: table.idle_threshold_us,
            max_delay_us: table.max_delay_us,
            latency_target_us: table.latency_target_us,
        };
        Ok(Self { rule, settings })
    }
}

impl Rule {
    pub fn label(&self) -> String {
        self.name.clone().unwrap_or_else(|| match &self.selector {
            Selector::Cgroup(text) | Selector::Unit(text) | Selector::Domain(text) => text.clone(),
            Selector::Pid(pid) => format!("pid-{pid}"),
        })
    }
}

impl AgentConfig {
    /// Each rule, with its settings if it names a Primary.
    pub fn rules(&self) -> impl Iterator<Item = (&Rule, Option<PrimarySettings>)> {
        let primaries = self.primary.iter().map(|primary| (&primary.rule, Some(primary.settings)));
        primaries.chain(self.harvest.iter().map(|harvest| (&harvest.0, None)))
    }

    /// Finds what no single key shows: conflicts between tables, and with this machine.
    pub fn check(&self, online: CoreSet) -> Result<(), String> {
        if self.cache.switch_l2 && (!self.cache.tiles || self.cache.module == Some(false)) {
            return Err("`cache.switch_l2` needs `cache.tiles` and `cache.module`".into());
        }
        self.boost.check()?;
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

        let lists = self.primary.iter().filter_map(|primary| {
            Some((format!("Primary {:?}", primary.rule.label()), primary.settings.cpus?))
        });
        let housekeeping = ("`housekeeping_cpus`".to_owned(), self.agent.housekeeping_cpus);
        let mut given: Vec<(String, CoreSet)> = Vec::new();
        for (owner, cores) in [housekeeping].into_iter().chain(lists) {
            if !online.covers(cores) {
                return Err(format!(
                    "{owner} names core {}, but only {online} are online",
                    cores - online
                ));
            }
            if let Some((other, theirs)) = given.iter().find(|(_, theirs)| theirs.intersects(cores))
            {
                return Err(format!("{other} and {owner} both name core {}", cores & *theirs));
            }
            given.push((owner, cores));
        }
        if online == self.agent.housekeeping_cpus {
            return Err("`housekeeping_cpus` leaves no core for any work".into());
        }

        let left = online.len() - given.iter().map(|(_, cores)| cores.len()).sum::<usize>();
        let counts =
            self.primary.iter().filter_map(|primary| primary.settings.cores.map(usize::from));
        let asked = counts.chain(self.lending.harvest_cores).fold(0, usize::saturating_add);
        if asked > left {
            return Err(format!(
                "`cores` and `harvest_cores` add up to {asked}, but only {left} of this machine's \
                 {} are not already listed",
                online.len()
            ));
        }
        Ok(())
    }
}

/// Rewords serde's error for an operator. For an unknown key it suggests the nearest valid one,
/// from the list that serde quotes in backticks.
pub fn explain(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let unknown = quoted.next().filter(|_| message.starts_with("unknown field"));
    let nearest =
        unknown.and_then(|key| quoted.min_by_key(|valid| strsim::levenshtein(key, valid)));
    match unknown.zip(nearest) {
        Some((key, nearest)) => format!("unknown key `{key}`; did you mean `{nearest}`?"),
        None => ["usize", "u64", "u32", "i32"]
            .into_iter()
            .fold(message.to_owned(), |text, integer| text.replace(integer, "whole number"))
            .replace("u16", "whole number up to 65535")
            .replace("expected f64", "expected a number"),
    }
}
