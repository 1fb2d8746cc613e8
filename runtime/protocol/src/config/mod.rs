//! The agent's part of the configuration file. docs/configuration.md describes every key.

pub mod boost;
pub mod rack;

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Component, Path};

use manx_types::lending::{IdleThreshold, Isolation};
use manx_types::{CoreSet, Percent, Watts};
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

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    pub housekeeping_cpus: CoreSet,
    pub socket_group: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Lending {
    pub module: bool,
    pub adopt_batch_jobs: Option<bool>,
    pub harvest_cores: Option<usize>,
    pub buffer_cores: usize,
    pub idle_threshold_us: IdleThreshold,
    pub exclusive_siblings: bool,
    pub flush_l1d: bool,
    pub branch_barrier: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Guard {
    pub enabled: bool,
    pub max_delay_us: NonZeroU32,
    pub relax_seconds: NonZeroU32,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cache {
    pub regions: bool,
    pub harvest_l2_percent: Percent,
    pub harvest_l3_percent: Percent,
    pub harvest_bandwidth_percent: Percent,
    pub harvest_bandwidth_mbps: Option<NonZeroU32>,
    pub tiles: bool,
    pub slowdown_percent: Percent,
    pub module: Option<bool>,
    pub switch_l2: bool,
    pub max_classes: Option<NonZeroUsize>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Power {
    pub frequency: bool,
    pub min_mhz: u32,
    pub switch_us: u32,
    pub limit_watts: Option<NonZeroU32>,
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

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "PrimaryTable")]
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

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "HarvestTable")]
pub struct Harvest(pub Rule);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HarvestTable {
    name: Option<String>,
    cgroup: Option<String>,
    unit: Option<String>,
    domain: Option<String>,
    pid: Option<i32>,
}

/// Serde cannot both flatten a table and refuse its unknown keys, so the selectors are repeated.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PrimaryTable {
    name: Option<String>,
    cgroup: Option<String>,
    unit: Option<String>,
    domain: Option<String>,
    pid: Option<i32>,
    cores: Option<NonZeroUsize>,
    cpus: Option<CoreSet>,
    buffer_cores: Option<usize>,
    idle_threshold_us: Option<IdleThreshold>,
    max_delay_us: Option<NonZeroU32>,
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
