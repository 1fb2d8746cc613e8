//! The `[[primary]]` and `[[harvest]]` rules, which name the work.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Component, Path};

use manx_types::CoreSet;
use manx_types::lending::IdleThreshold;
use schemars::JsonSchema;
use serde::Deserialize;

const MAX_NAME_BYTES: usize = 256;

/// How to find a workload. Names and paths may have the wildcards `*` and `?`.
#[derive(Clone, Debug, PartialEq)]
pub enum Selector {
    Cgroup(String),
    Unit(String),
    Domain(String),
    Container(String),
    Label { key: String, value: String },
    Qos(Qos),
    Pid(i32),
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq)]
pub enum Qos {
    #[serde(alias = "guaranteed")]
    Guaranteed,
    #[serde(alias = "burstable")]
    Burstable,
    #[serde(alias = "besteffort")]
    BestEffort,
}

impl Qos {
    pub const ALL: [Self; 3] = [Self::Guaranteed, Self::Burstable, Self::BestEffort];

    /// The kubelet's cgroup for the class. Guaranteed pods are directly in its top group.
    pub fn group(self) -> Option<&'static str> {
        match self {
            Self::Guaranteed => None,
            Self::Burstable => Some("burstable"),
            Self::BestEffort => Some("besteffort"),
        }
    }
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
    /// A Docker or Podman container's name.
    container: Option<String>,
    /// A label of Docker or Podman containers, as `"KEY=VALUE"`, or `"KEY"` for any value.
    label: Option<String>,
    /// The QoS class of Kubernetes pods: `Guaranteed`, `Burstable` or `BestEffort`.
    qos: Option<Qos>,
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
    /// A Docker or Podman container's name.
    container: Option<String>,
    /// A label of Docker or Podman containers, as `"KEY=VALUE"`, or `"KEY"` for any value.
    label: Option<String>,
    /// The QoS class of Kubernetes pods: `Guaranteed`, `Burstable` or `BestEffort`.
    qos: Option<Qos>,
    /// A process, with its descendants.
    pid: Option<i32>,
    /// How many cores it owns. If not set, a VM gets one for each vCPU, a Guaranteed pod gets what
    /// it requests, and other work shares the cores that are left.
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

/// `docker inspect` shows a name with a slash before it.
fn container_selector(name: String) -> Result<Selector, String> {
    let plain = name.strip_prefix('/').unwrap_or(&name);
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_.-*?".contains(letter);
    if plain.is_empty() || !plain.chars().all(is_allowed) {
        return Err(format!("container {name:?} must be a container's name, not an image's"));
    }
    Ok(Selector::Container(plain.into()))
}

fn label_selector(text: String) -> Result<Selector, String> {
    let (key, value) = text.split_once('=').unwrap_or((&text, "*"));
    if key.is_empty() || key.contains(['*', '?', ' ']) {
        return Err(format!(
            "label {text:?} must be KEY or KEY=VALUE, with wildcards only in VALUE"
        ));
    }
    Ok(Selector::Label { key: key.into(), value: value.into() })
}

fn pid_selector(pid: i32) -> Result<Selector, String> {
    if pid > 1 { Ok(Selector::Pid(pid)) } else { Err("`pid` must be above 1".into()) }
}

impl TryFrom<HarvestTable> for Harvest {
    type Error = String;

    fn try_from(table: HarvestTable) -> Result<Self, String> {
        let HarvestTable { name, cgroup, unit, domain, container, label, qos, pid } = table;
        for text in [&name, &cgroup, &unit, &domain, &container, &label].into_iter().flatten() {
            if text.is_empty() || text.len() > MAX_NAME_BYTES || text.contains(char::is_control) {
                return Err(format!("a name must be 1 to {MAX_NAME_BYTES} printable bytes"));
            }
        }
        let selectors = [
            cgroup.map(cgroup_selector),
            unit.map(unit_selector),
            domain.map(Selector::Domain).map(Ok),
            container.map(container_selector),
            label.map(label_selector),
            qos.map(Selector::Qos).map(Ok),
            pid.map(pid_selector),
        ];
        let mut given = selectors.into_iter().flatten();
        let (Some(selector), None) = (given.next().transpose()?, given.next()) else {
            let keys = "`cgroup`, `unit`, `domain`, `container`, `label`, `qos` and `pid`";
            return Err(format!("give exactly one of {keys}"));
        };
        Ok(Self(Rule { name, selector }))
    }
}

impl TryFrom<PrimaryTable> for Primary {
    type Error = String;

    fn try_from(table: PrimaryTable) -> Result<Self, String> {
        let PrimaryTable { name, cgroup, unit, domain, container, label, qos, pid, .. } = table;
        let PrimaryTable { cores, cpus, .. } = table;
        let Harvest(rule) =
            HarvestTable { name, cgroup, unit, domain, container, label, qos, pid }.try_into()?;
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
            Selector::Cgroup(text)
            | Selector::Unit(text)
            | Selector::Domain(text)
            | Selector::Container(text) => text.clone(),
            Selector::Label { key, value } => format!("{key}={value}"),
            Selector::Qos(class) => format!("{class:?}"),
            Selector::Pid(pid) => format!("pid-{pid}"),
        })
    }

    /// The name of a workload that this rule has found, and that calls itself `own_name`.
    pub fn name_for(&self, own_name: String) -> String {
        let finds_several = match &self.selector {
            Selector::Cgroup(text)
            | Selector::Unit(text)
            | Selector::Domain(text)
            | Selector::Container(text) => text.contains(['*', '?']),
            Selector::Label { .. } | Selector::Qos(_) => true,
            Selector::Pid(_) => false,
        };
        match &self.name {
            Some(name) if finds_several => format!("{name}/{own_name}"),
            Some(name) => name.clone(),
            None => own_name,
        }
    }
}
