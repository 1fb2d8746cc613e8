//! Makes a Harvest workload yield its cores, and works out which Primaries it then yields to.
//!
//! The kernel shares a core between sibling groups first, and between a group's tasks second.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use manx_host::cgroup::{self, CpuGroup, Trees};
use manx_host::kubepods;
use manx_host::sysfs::{folders_in, read_value};
use manx_host::thread::{self, Class};

use super::ThreadTracker;
use crate::harvest::change::Change;
use crate::harvest::record::{IdleCgroup, Idled, Weight};

/// The largest groups at or below `group` that hold no Primary.
fn without_primaries(group: PathBuf, holds_primary: &dyn Fn(&Path) -> bool) -> Vec<PathBuf> {
    if !holds_primary(&group) {
        return vec![group];
    }
    folders_in(&group).into_iter().flat_map(|it| without_primaries(it, holds_primary)).collect()
}

/// Whether a group is as `Change::Idle` leaves it.
fn is_idle(group: &Path) -> bool {
    match read_value(group.join("cpu.idle")) {
        Some(value) => value == "1",
        None => Weight::read(group).is_some_and(|weight| weight == weight.least()),
    }
}

impl ThreadTracker {
    fn own_cpu_group(&self, trees: &Trees) -> Option<PathBuf> {
        let group = trees.cpu.as_ref()?.path().join(self.record.source.path()?);
        Weight::read(&group).map(|_| group)
    }

    /// Whether the work must move to an idle group of the agent's. On cgroup v2 a unit is never
    /// moved, since that would hide it from systemd and libvirt.
    fn needs_idle_cgroup(&self, trees: &Trees) -> bool {
        let can_move = !trees.is_unified || self.record.source.path().is_none();
        can_move && trees.cpu.is_some() && self.own_cpu_group(trees).is_none()
    }

    /// Puts the threads in the idle class, and in idle groups. A group in which a Primary competes
    /// for a core must not become idle with them.
    pub fn make_idle(
        &mut self,
        trees: &Trees,
        holds_primary: &dyn Fn(&Path) -> bool,
    ) -> Vec<Change> {
        let mut changes = Vec::new();
        let to_idle = self
            .threads
            .values()
            .filter(|thread| thread.class != Class::IDLE && thread.class.can_be_restored());
        for thread in to_idle {
            self.is_unsaved |= self.record.usual_class.is_none();
            // Real-time classes are rare and seldom inherited, so one is not taken as the usual
            // class.
            let ordinary = Class { nice: thread.class.nice, ..Class::default() };
            let usual = if thread.class.priority == 0 { thread.class } else { ordinary };
            self.record.usual_class.get_or_insert(usual);
            changes.push(Change::Class { tid: thread.tid, class: Class::IDLE });
        }
        // The class goes first, since a kernel may refuse to move a real-time thread to a new group.
        changes.extend(match (&trees.cpu, self.own_cpu_group(trees)) {
            (Some(top), _) if self.needs_idle_cgroup(trees) => self.idle_cgroup(top),
            (_, Some(group)) => self.idle_groups(&without_primaries(group, holds_primary)),
            _ => Vec::new(),
        });
        changes
    }

    fn idle_groups(&mut self, groups: &[PathBuf]) -> Vec<Change> {
        let before = self.record.idled.clone();
        let mut changes = Vec::new();
        // A group is forgotten only once it has been seen to be put back.
        self.record.idled.retain(|idled| {
            let undone = if groups.contains(&idled.group) { None } else { Some(idled.undo()) };
            changes.extend(undone.iter().flatten().cloned());
            undone.is_none_or(|undone| !undone.is_empty())
        });
        for group in groups.iter().filter(|group| !is_idle(group)) {
            let Some(weight) = Weight::read(group) else { continue };
            match self.record.idled.iter_mut().find(|idled| idled.group == *group) {
                // Clearing cpu.idle resets the weight, so a default weight is not the owner's
                // choice.
                Some(_) if weight.is_default() && group.join("cpu.idle").exists() => {}
                Some(idled) => idled.weight = weight,
                None => self.record.idled.push(Idled { group: group.clone(), weight }),
            }
            changes.push(Change::Idle(group.clone()));
        }
        self.is_unsaved |= self.record.idled != before;
        changes
    }

    fn idle_cgroup(&mut self, top: &CpuGroup) -> Vec<Change> {
        let group = top.path().join(self.record.source.own_group_name());
        let inside: BTreeSet<_> = cgroup::threads_below(&group).into_iter().collect();
        let outside = self.threads.keys().filter(|tid| !inside.contains(tid));
        let outside: BTreeSet<_> = outside.filter_map(|&tid| thread::process_of(tid)).collect();
        if outside.is_empty() {
            return Vec::new();
        }

        let idle_cgroup = self
            .record
            .idle_cgroup
            .get_or_insert_with(|| IdleCgroup { group: group.clone(), origins: Vec::new() });
        let first = idle_cgroup.origins.first().map(|origin| origin.0);
        idle_cgroup
            .origins
            .retain(|(pid, _)| Some(*pid) == first || self.threads.contains_key(pid));
        let mut changes = Vec::new();
        if !is_idle(&group) {
            changes.push(Change::CreateGroup(group.clone()));
            changes.push(Change::Idle(group.clone()));
        }
        let recorded = BTreeSet::from_iter(idle_cgroup.origins.iter().map(|origin| origin.0));
        for pid in outside {
            let origin =
                top.named_in(&thread::membership(pid)).filter(|origin| origin.path() != group);
            if let Some(origin) = origin.filter(|_| !recorded.contains(&pid)) {
                idle_cgroup.origins.push((pid, origin.path().to_owned()));
                self.is_unsaved = true;
            }
            changes.push(Change::Move { pid, group: group.clone() });
        }
        changes
    }

    /// Gives the threads one cookie, so that they share a physical core with nobody else.
    pub fn separate_siblings(&mut self) -> Vec<Change> {
        let cookies = self.threads.keys().filter_map(|&tid| Some((tid, thread::cookie(tid).ok()?)));
        let (with, without): (Vec<_>, Vec<_>) = cookies.partition(|&(_, cookie)| cookie != 0);
        // If its owner has set cookies, they isolate it already, and undoing ours would clear them.
        if without.is_empty() || !with.is_empty() && !self.record.has_cookie {
            return Vec::new();
        }
        self.is_unsaved |= !std::mem::replace(&mut self.record.has_cookie, true);
        let first = with.first().unwrap_or(&without[0]).0;
        without
            .iter()
            .map(|&(tid, _)| Change::Cookie { tid, peer: (tid != first).then_some(first) })
            .collect()
    }

    /// The group in which the threads compete for a core, as a path in the CPU controller's tree.
    pub fn scheduling_group(&self, trees: &Trees) -> Option<PathBuf> {
        let top = trees.cpu.as_ref()?;
        let group = top.named_in(&thread::membership(self.workers().next()?.tid))?;
        let weighted = group
            .path()
            .ancestors()
            .take_while(|&group| group != top.path())
            .find(|group| Weight::read(group).is_some());
        Some(weighted.unwrap_or(top.path()).to_owned())
    }

    /// The groups that hold this work and, after `make_idle`, still do not yield to their siblings.
    /// An empty path stands for the whole machine, and means that the work yields to nothing.
    pub fn unyielding_groups(&self, trees: &Trees, has_autogroups: bool) -> Vec<PathBuf> {
        // In the root group, autogroups put each session in a group of its own.
        let in_root = || Vec::from_iter(has_autogroups.then(PathBuf::new));
        let Some(top) = &trees.cpu else { return in_root() };
        if self.needs_idle_cgroup(trees) {
            return Vec::new();
        }
        let Some(ours) = self.own_cpu_group(trees).or_else(|| self.scheduling_group(trees)) else {
            return Vec::new();
        };
        if ours == top.path() {
            return in_root();
        }
        let is_planned = |group: &Path| self.record.idled.iter().any(|idled| idled.group == group);
        let groups = ours.ancestors().take_while(|&group| group != top.path());
        // The kubelet's BestEffort group has the least weight. It is not made idle, since the kernel
        // would then refuse the weight that the kubelet keeps writing to it.
        let yields = |group: &Path| {
            kubepods::is_best_effort_class(group) || is_planned(group) || is_idle(group)
        };
        groups.filter(|group| !yields(group)).map(Path::to_owned).collect()
    }
}
