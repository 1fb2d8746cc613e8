//! Finds the work that a `container`, `label` or `qos` rule names.
//!
//! The cgroup trees say which containers and pods are running. A container's name and labels are
//! then read from its engine's files, once, so no engine needs to be running or to answer.

mod bolt;
mod engines;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use manx_host::cgroup::Trees;
use manx_host::kubepods;
use manx_host::sysfs::{folders_in, name_of};
use manx_protocol::config::{AgentConfig, PrimarySettings, Qos, Rule, Selector};
use wildmatch::WildMatch;

use self::engines::{Description, Engines};
use crate::harvest::discovery::{Found, Source};

const MAX_DEPTH: usize = 8;
const ID_DIGITS: usize = 64;
/// As much of an id as `docker ps` shows.
const SHORT_ID_DIGITS: usize = 12;
/// The waits before the engines' files are read again for a container that they lacked.
const FIRST_WAIT: Duration = Duration::from_millis(200);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(crate) struct Containers {
    sysroot: PathBuf,
    /// The running containers, by id.
    containers: BTreeMap<String, Container>,
    /// The kubelet's top group, with its tree.
    kubepods: Option<(PathBuf, PathBuf)>,
    /// By UID. A pod is here once the kubelet's logs have been searched for its name.
    pod_names: BTreeMap<String, Option<String>>,
}

#[derive(Debug)]
struct Container {
    source: Source,
    description: Option<Description>,
    /// When the description is next read, and the wait after that if it cannot be.
    next_read: Option<(Instant, Duration)>,
}

/// Docker's groups are `ID` or `docker-ID.scope`. Podman's are `libpod-ID`, with or without
/// `.scope`, or `libpod-payload-ID` inside a service.
fn container_id(group: &Path) -> Option<&str> {
    let name = name_of(group);
    let name = name.strip_suffix(".scope").unwrap_or(name);
    let (prefix, id) = name.split_at_checked(name.len().checked_sub(ID_DIGITS)?)?;
    let is_known = ["", "docker-", "libpod-", "libpod-payload-"].contains(&prefix);
    (is_known && id.bytes().all(|digit| digit.is_ascii_hexdigit())).then_some(id)
}

/// A folder has a link for each folder inside it, which is much quicker to read than its listing.
fn is_leaf(group: &Path) -> bool {
    group.metadata().is_ok_and(|metadata| metadata.nlink() == 2)
}

/// Collects the groups of containers, and the kubelet's top group.
fn walk(parent: &Path, depth: usize, found: &mut Vec<PathBuf>) {
    for group in folders_in(parent) {
        if container_id(&group).is_some() || kubepods::is_top(&group) {
            found.push(group);
        // A user may give any name to the groups under their own service manager.
        } else if depth > 0 && !name_of(&group).starts_with("user@") && !is_leaf(&group) {
            walk(&group, depth - 1, found);
        }
    }
}

fn names_containers(rule: &Rule) -> bool {
    matches!(rule.selector, Selector::Container(_) | Selector::Label { .. })
}

impl Containers {
    /// Call this for each new configuration. Names are read again, since they may have changed.
    pub fn reset(&mut self, sysroot: &Path) {
        self.sysroot = sysroot.into();
        let now = Some((Instant::now(), FIRST_WAIT));
        self.containers.values_mut().for_each(|container| container.next_read = now);
    }

    /// Lists what is running. It reads nothing unless a rule needs it.
    pub fn refresh(&mut self, config: &AgentConfig, trees: &Trees) {
        let rules = || config.rules().map(|(rule, _)| rule);
        let wants_containers = rules().any(names_containers);
        let wants_pods = rules().any(|rule| matches!(rule.selector, Selector::Qos(_)));
        let mut before = std::mem::take(&mut self.containers);
        self.kubepods = None;
        for tree in trees.searched().filter(|_| wants_containers || wants_pods) {
            let mut groups = Vec::new();
            walk(tree, MAX_DEPTH, &mut groups);
            for group in groups {
                let Some(id) = container_id(&group) else {
                    self.kubepods.get_or_insert((tree.into(), group));
                    continue;
                };
                // On cgroup v1, a container has a group in several trees.
                if wants_containers && !self.containers.contains_key(id) {
                    let Some(source) = Source::group(tree, &group) else { continue };
                    let known = before.remove(id).filter(|known| known.source == source);
                    let next_read = Some((Instant::now(), FIRST_WAIT));
                    let new = Container { source, description: None, next_read };
                    self.containers.insert(id.into(), known.unwrap_or(new));
                }
            }
        }
        self.describe(&config.agent.container_roots);
    }

    fn describe(&mut self, roots: &[PathBuf]) {
        let (engines, now) = (Engines::new(&self.sysroot, roots), Instant::now());
        for (id, container) in &mut self.containers {
            let Some((_, wait)) = container.next_read.filter(|&(due, _)| due <= now) else {
                continue;
            };
            container.next_read = Some((now + wait, (wait * 2).min(LONGEST_WAIT)));
            if let Some(description) = engines.describe(id) {
                (container.description, container.next_read) = (Some(description), None);
            }
        }
    }

    /// The containers or pods that a rule names, as of the last [`Self::refresh`].
    pub fn find(&mut self, rule: &Rule) -> Vec<Found> {
        let matches = match &rule.selector {
            Selector::Container(name) => {
                let pattern = WildMatch::new(name);
                self.described(|it| pattern.matches(&it.name))
            }
            Selector::Label { key, value } => {
                let pattern = WildMatch::new(value);
                self.described(|it| it.label(key).is_some_and(|value| pattern.matches(value)))
            }
            Selector::Qos(class) => self.pods(*class),
            _ => Vec::new(),
        };
        // Two engines may use one name, and a pod may start while its namesake is ending.
        let mut taken = BTreeSet::new();
        let named = |(id, Found { mut name, source }): (String, Found)| {
            if !taken.insert(name.clone()) {
                name = format!("{name}-{id:.SHORT_ID_DIGITS$}");
            }
            Found { name: rule.name_for(name), source }
        };
        matches.into_iter().map(named).collect()
    }

    fn described(&self, is_wanted: impl Fn(&Description) -> bool) -> Vec<(String, Found)> {
        let found = |(id, container): (&String, &Container)| {
            let name = container.description.as_ref().filter(|it| is_wanted(it))?.name.clone();
            Some((id.clone(), Found { name, source: container.source.clone() }))
        };
        self.containers.iter().filter_map(found).collect()
    }

    fn pods(&mut self, class: Qos) -> Vec<(String, Found)> {
        let Some((tree, top)) = &self.kubepods else { return Vec::new() };
        let mut pods = kubepods::pods(top, class.group());
        // Until a pod has a container, the kubelet may still be setting its weight, which the
        // kernel refuses for an idle group.
        pods.retain(|(_, group)| !is_leaf(group));
        if pods.iter().any(|(uid, _)| !self.pod_names.contains_key(uid)) {
            let mut names = kubepods::names(&self.sysroot);
            let all = Qos::ALL.into_iter().flat_map(|class| kubepods::pods(top, class.group()));
            let started = all.filter(|(_, group)| !is_leaf(group));
            self.pod_names = started.map(|(uid, _)| (uid.clone(), names.remove(&uid))).collect();
        }
        let found = |(uid, group): (String, PathBuf)| {
            let name = self.pod_names.get(&uid).cloned().flatten();
            let name = name.unwrap_or_else(|| format!("pod-{uid}"));
            Some((uid, Found { name, source: Source::group(tree, &group)? }))
        };
        pods.into_iter().filter_map(found).collect()
    }

    /// A possible reason that a rule among `absent` matches nothing.
    pub fn note(&self, config: &AgentConfig, absent: &[String]) -> Option<String> {
        let (id, _) = self.containers.iter().find(|(_, it)| it.description.is_none())?;
        let mut rules = config.rules().map(|(rule, _)| rule);
        rules.any(|rule| names_containers(rule) && absent.contains(&rule.label())).then(|| {
            format!(
                "cannot read the name of container {id:.SHORT_ID_DIGITS$}; \
                 is its engine's folder in `agent.container_roots`?"
            )
        })
    }
}

/// A rule's settings for one of its matches. A Guaranteed pod owns the cores that it requests,
/// unless the rule says otherwise. A Burstable pod does not, since it could then never burst.
pub(crate) fn settings_for(
    found: &Found,
    rule: &Rule,
    settings: PrimarySettings,
    trees: &Trees,
) -> PrimarySettings {
    let requested = || {
        let path = found.source.path().filter(|_| rule.selector == Selector::Qos(Qos::Guaranteed));
        kubepods::requested_cores(&trees.cpu.as_ref()?.path().join(path?))
    };
    PrimarySettings { cores: settings.cores.or_else(requested), ..settings }
}
