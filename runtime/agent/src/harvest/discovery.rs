//! Finds the work that a rule names, and its threads.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use manx_host::cgroup::{self, Trees};
use manx_host::sysfs::{folders_in, name_of};
use manx_host::thread::{self, Thread, Tid};
use manx_host::{batch, process};
use manx_protocol::config::{Rule, Selector};
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

/// How deep in nested slices a unit is looked for.
const MAX_DEPTH: usize = 8;
/// A domain's group may hold a few helpers besides QEMU, whose threads all have its arguments.
const MAX_THREADS_ASKED: usize = 8;

/// Identifies one instance of a workload. A restarted unit or a reused pid is a different source.
#[derive(Clone, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Process {
        pid: Tid,
        start_ticks: u64,
    },
    /// `path` is inside the tree that is mounted at `tree`.
    Group {
        tree: PathBuf,
        path: PathBuf,
        inode: u64,
    },
}

#[derive(Clone, Debug)]
pub struct Found {
    pub name: String,
    pub source: Source,
}

impl Source {
    pub fn process(pid: Tid) -> Option<Self> {
        let pid = thread::process_of(pid)?;
        Thread::read(pid).map(|thread| Self::Process { pid, start_ticks: thread.start_ticks })
    }

    fn group(tree: &Path, folder: &Path) -> Option<Self> {
        let path = folder.strip_prefix(tree).ok()?;
        // The journal is JSON, which cannot hold other names.
        path.to_str()?;
        Some(Self::Group {
            tree: tree.into(),
            path: path.into(),
            inode: folder.metadata().ok()?.ino(),
        })
    }

    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Process { .. } => None,
            Self::Group { path, .. } => Some(path),
        }
    }

    /// The name of any cgroup that the agent makes for it.
    pub fn own_group_name(&self) -> String {
        match self {
            Self::Process { pid, .. } => format!("manx-harvest-{pid}"),
            Self::Group { inode, .. } => format!("manx-harvest-group-{inode}"),
        }
    }

    /// The v2 group that it has to itself, going by `member`, which is any one of its threads. That
    /// group has the source's path or name, or was made for it by the agent.
    pub fn own_v2_group(&self, trees: &Trees, member: Option<Tid>) -> Option<PathBuf> {
        let tree = trees.v2()?;
        let Some(member) = member else { return Some(tree.join(self.path()?)) };
        let membership = thread::membership(member);
        let above = Path::new(cgroup::path_in(&membership, "")?).ancestors();
        let own_name = self.own_group_name();
        let names = [self.path().map(name_of), Some(&own_name)];
        let named = || above.clone().find(|group| names.contains(&Some(name_of(group))));
        let own = above.clone().find(|&group| Some(group) == self.path()).or_else(named);
        own.map(|group| tree.join(group))
    }

    pub fn exists(&self) -> bool {
        let now = match self {
            Self::Process { pid, .. } => Self::process(*pid),
            Self::Group { tree, path, .. } => Self::group(tree, &tree.join(path)),
        };
        now.as_ref() == Some(self)
    }

    /// Whether `other` descends from this process, or has ended and so cannot be traced. The pid
    /// zero stands for a process outside this pid namespace.
    pub fn may_have_started(&self, other: Tid) -> bool {
        let Self::Process { pid, .. } = self else { return false };
        let mut ancestor = other;
        while ancestor != 0 {
            match thread::parent_of(ancestor) {
                Some(parent) if parent != *pid => ancestor = parent,
                _ => return true,
            }
        }
        false
    }

    /// The source's threads. A process includes its descendants, and those of any `known` threads,
    /// which may have been orphaned.
    pub fn threads(&self, known: impl Iterator<Item = (Tid, u64)>) -> Vec<Tid> {
        match self {
            Self::Group { tree, path, .. } if self.exists() => {
                cgroup::threads_below(&tree.join(path))
            }
            Self::Group { .. } => Vec::new(),
            Self::Process { pid, start_ticks } => {
                threads_under([(*pid, *start_ticks)].into_iter().chain(known))
            }
        }
    }
}

/// Every thread of the roots' processes and of their descendants. A root is a thread's id and start
/// time, and is skipped if its id has been reused.
pub fn threads_under(roots: impl Iterator<Item = (Tid, u64)>) -> Vec<Tid> {
    let mut members = BTreeSet::new();
    for (root, start_ticks) in roots {
        let is_same = || Thread::read(root).is_some_and(|thread| thread.start_ticks == start_ticks);
        if !members.contains(&root) && is_same() {
            members.extend(process::tree(root).flat_map(|process| process.threads));
        }
    }
    members.into_iter().collect()
}

/// One scan of the cgroup trees. However many rules use it, systemd's slices are walked once.
pub struct CgroupScan<'a> {
    trees: &'a Trees,
    units: OnceCell<Vec<Named<'a>>>,
    domains: OnceCell<Vec<Named<'a>>>,
}

#[derive(Clone)]
struct Named<'a> {
    name: String,
    tree: &'a Path,
    folder: PathBuf,
}

impl<'a> CgroupScan<'a> {
    pub fn new(trees: &'a Trees) -> Self {
        Self { trees, units: OnceCell::new(), domains: OnceCell::new() }
    }

    /// The groups that a rule names. A rule with a pid names none.
    pub fn find_groups(&self, rule: &Rule) -> Vec<Found> {
        let among = |all: &[Named<'a>], text: &str| {
            let pattern = WildMatch::new(text);
            all.iter().filter(|one| pattern.matches(&one.name)).cloned().collect()
        };
        let (text, matches): (_, Vec<_>) = match &rule.selector {
            Selector::Cgroup(text) => (text, self.groups(text)),
            Selector::Unit(text) => (text, among(self.units(), text)),
            Selector::Domain(text) => (text, among(self.domains(), text)),
            Selector::Pid(_) => return Vec::new(),
        };
        let mut found: Vec<Found> = Vec::new();
        let mut paths = BTreeSet::new();
        for Named { name: own_name, tree, folder } in matches {
            let name = match &rule.name {
                Some(name) if text.contains(['*', '?']) => format!("{name}/{own_name}"),
                Some(name) => name.clone(),
                None => own_name,
            };
            let Some(source) = Source::group(tree, &folder) else { continue };
            // On cgroup v1, one workload has a group in several trees.
            if paths.insert(source.path().map(Path::to_owned)) {
                found.push(Found { name, source });
            }
        }
        found
    }

    fn groups(&self, pattern: &str) -> Vec<Named<'a>> {
        let of_tree = |tree| {
            expand(tree, pattern).into_iter().filter_map(move |folder| {
                Some(Named { name: folder.strip_prefix(tree).ok()?.to_str()?.into(), tree, folder })
            })
        };
        self.trees.searched().flat_map(of_tree).collect()
    }

    fn units(&self) -> &[Named<'a>] {
        let of_tree = |tree| {
            let named =
                move |folder: PathBuf| Named { name: name_of(&folder).into(), tree, folder };
            units(tree, MAX_DEPTH).into_iter().map(named)
        };
        self.units.get_or_init(|| self.trees.searched().flat_map(of_tree).collect())
    }

    fn domains(&self) -> &[Named<'a>] {
        let rename =
            |unit: &Named<'a>| Some(Named { name: domain_in(&unit.folder)?, ..unit.clone() });
        self.domains.get_or_init(|| self.units().iter().filter_map(rename).collect())
    }
}

/// The groups of running `manx batch` jobs, and the groups that those have adopted.
pub fn find_batch_jobs(trees: &Trees) -> Vec<Found> {
    let workloads = trees.cpu.iter().flat_map(batch::Job::all).flat_map(|job| job.workloads());
    let found = |(name, group): (String, batch::Group)| {
        Some(Found { name, source: Source::group(&group.tree, &group.path)? })
    };
    workloads.filter_map(found).collect()
}

fn expand(tree: &Path, pattern: &str) -> Vec<PathBuf> {
    pattern.split('/').fold(vec![tree.to_owned()], |parents, part| {
        let part_pattern = WildMatch::new(part);
        let children = parents.iter().flat_map(|parent| match part.contains(['*', '?']) {
            true => folders_in(parent),
            false => vec![parent.join(part)],
        });
        children.filter(|child| child.is_dir() && part_pattern.matches(name_of(child))).collect()
    })
}

/// Whatever is in systemd's slices and libvirt's partitions.
fn units(parent: &Path, depth: usize) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for folder in folders_in(parent) {
        let name = name_of(&folder);
        let holds_units =
            name.ends_with(".slice") || name.ends_with(".partition") || name == "machine";
        if holds_units && depth > 0 {
            found.extend(units(&folder, depth - 1));
        }
        found.push(folder);
    }
    found
}

/// The name of the libvirt domain that has this group.
///
/// The group's name drops some characters and is cut short, so QEMU's command line is asked first.
fn domain_in(folder: &Path) -> Option<String> {
    let group = name_of(folder).replace("\\x2d", "-");
    let with_systemd = group.strip_prefix("machine-").and_then(|rest| rest.strip_suffix(".scope"));
    let machine = with_systemd.or(group.strip_suffix(".libvirt-qemu"))?;
    let (id, short_name) = machine.strip_prefix("qemu-")?.split_once('-')?;
    id.parse::<u32>().ok()?;
    let mut members = cgroup::threads_below(folder).into_iter().take(MAX_THREADS_ASKED);
    let full_name = members.find_map(|tid| guest_name(&thread::arguments(tid)));
    Some(full_name.unwrap_or_else(|| short_name.to_owned()))
}

/// From `-name guest=NAME,debug-threads=on`, where a comma in the name is doubled.
fn guest_name(arguments: &[String]) -> Option<String> {
    let value = arguments.windows(2).find(|pair| pair[0] == "-name")?[1].strip_prefix("guest=")?;
    Some(value.replace(",,", "\0").split(',').next()?.replace('\0', ","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_command_lines_give_a_name_or_none() {
        manx_mutate::text(&["qemu -name guest=a,,b,debug-threads=on -m 16"], |text| {
            guest_name(&Vec::from_iter(text.split(' ').map(String::from))).is_some()
        });
    }
}
