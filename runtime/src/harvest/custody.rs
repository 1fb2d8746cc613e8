//! Follows one workload's threads, and plans the changes that put them where they belong.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::change::Change;
use super::discovery::Source;
use super::record::{Mask, Record, Setting, Shelter};
use crate::CoreSet;
use crate::allocation::Reach;
use crate::hardware::cgroup::{self, CpuGroup, Trees};
use crate::hardware::thread::{self, Class, Thread, Tid};
use crate::hardware::topology::Topology;
use crate::hardware::{folders_in, read_value};

const SHELTER_PREFIX: &str = "manx-harvest-";

#[derive(Debug)]
pub struct Custody {
    pub record: Record,
    pub threads: BTreeMap<Tid, Thread>,
    /// Whether the journal lacks something that undoing would need.
    pub is_unsaved: bool,
    /// Each thread's mask as the agent last left it.
    settled: BTreeMap<Tid, CoreSet>,
    /// Masks that someone else seems to have set. The module narrows one for an instant as it
    /// moves a thread, so a mask must be seen twice to be believed.
    suspected: BTreeMap<Tid, CoreSet>,
    cpuset_written: Option<CoreSet>,
}

impl Custody {
    pub fn new(name: String, source: Source) -> Self {
        let (threads, settled, suspected) = Default::default();
        Self {
            record: Record::new(name, source),
            threads,
            is_unsaved: false,
            settled,
            suspected,
            cpuset_written: None,
        }
    }

    /// Forgets the threads that have left, and returns what to undo for those that are alive.
    pub fn release_all_but(
        &mut self,
        threads: &BTreeMap<Tid, Thread>,
        online: CoreSet,
    ) -> Vec<Change> {
        let mut undone = Vec::new();
        for (tid, known) in self.record.threads.clone() {
            let is_same = |thread: &Thread| thread.start_ticks == known.start_ticks;
            if threads.get(&tid).is_some_and(is_same) {
                continue;
            }
            if let Some(departed) = Thread::read(tid).filter(is_same) {
                undone.extend(self.record.undo_thread(&departed, online));
                let is_leader = thread::process_of(tid) == Some(tid);
                let shelter = self.record.shelter.as_ref().filter(|shelter| {
                    is_leader && cgroup::threads_below(&shelter.group).contains(&tid)
                });
                undone.extend(shelter.map(|shelter| shelter.send_home(tid)));
            }
            self.record.threads.remove(&tid);
            self.settled.remove(&tid);
        }
        undone
    }

    /// Takes the present members, and notices any that their owner has pinned anew.
    pub fn follow(&mut self, threads: BTreeMap<Tid, Thread>, online: CoreSet) {
        let suspected = std::mem::take(&mut self.suspected);
        for (&tid, thread) in &threads {
            let mut original = self.record.original(thread, online);
            let is_ours = self.record.original_of(thread.cores, online).is_some();
            let settled = *self.settled.entry(tid).or_insert(thread.cores);
            if !is_ours
                && thread.cores != settled & online
                && thread.cores != original.cores & online
            {
                if suspected.get(&tid) == Some(&thread.cores) {
                    original.cores = thread.cores;
                } else {
                    self.suspected.insert(tid, thread.cores);
                }
            }
            let before = self.record.threads.insert(tid, original);
            let is_inherited =
                is_ours && self.record.usual_class.is_none_or(|usual| usual == original.class);
            self.is_unsaved |= before.map_or(!is_inherited, |before| before != original);
        }
        self.threads = threads;
    }

    /// A virtual machine is judged by its vCPUs alone.
    pub fn workers(&self) -> impl Iterator<Item = &Thread> {
        let is_vm = self.vcpus() > 0;
        self.threads.values().filter(move |thread| thread.is_vcpu || !is_vm)
    }

    pub fn vcpus(&self) -> usize {
        self.threads.values().filter(|thread| thread.is_vcpu).count()
    }

    fn original_cores(&self, thread: &Thread) -> CoreSet {
        self.record.threads.get(&thread.tid).map_or(thread.cores, |original| original.cores)
    }

    pub fn reach(&self, topology: &Topology) -> Reach {
        let masks = || self.workers().map(|thread| self.original_cores(thread) & topology.online);
        let allowed = masks().collect::<CoreSet>().or(topology.online - topology.isolated);
        let nodes = self.workers().next().and_then(|thread| thread::memory_nodes(thread.tid));
        Reach {
            allowed,
            pinned: masks().filter(|&mask| mask != allowed).collect(),
            local: topology.cores_of_nodes(nodes.unwrap_or_default()),
            recent: self.workers().map(|thread| thread.last_core).collect(),
        }
    }

    /// Keeps the workload on `cores`. A thread that its owner pinned stays within its pinning.
    pub fn confine(
        &mut self,
        cores: CoreSet,
        reach: &Reach,
        cpuset: Option<PathBuf>,
        online: CoreSet,
    ) -> Vec<Change> {
        let wanted = |thread: &Thread| {
            let original = self.original_cores(thread);
            let is_unpinned = original.covers(reach.allowed);
            Mask {
                given: if is_unpinned { cores } else { (original & cores).or(original) },
                original,
            }
        };
        let masks: Vec<_> = self
            .threads
            .values()
            .map(|thread| (thread.tid, thread.cores, wanted(thread)))
            .collect();
        let all = cores | masks.iter().map(|(.., mask)| mask.given).collect();
        let mut changes: Vec<_> = cpuset
            .and_then(|group| self.set_cpuset(&group, all & online, online))
            .into_iter()
            .collect();

        let is_reset = changes.iter().any(|change| change.cpuset().is_some());
        for (tid, now, mask) in masks {
            if mask.given != mask.original {
                self.is_unsaved |= self.record.note_mask(mask);
            }
            let is_due =
                is_reset || now != mask.given & online && !self.suspected.contains_key(&tid);
            if is_due && mask.given.meets(online) {
                changes.push(Change::Affinity { tid, cores: mask.given });
            }
        }
        changes
    }

    fn set_cpuset(&mut self, group: &Path, cores: CoreSet, online: CoreSet) -> Option<Change> {
        let path = group.join("cpuset.cpus");
        let text = read_value(&path)?;
        let now: CoreSet = text.parse().ok()?;
        let is_ours = self.cpuset_written.is_some_and(|written| written & online == now & online);
        match self.record.setting(&path) {
            Some(setting) if !is_ours && setting.original != text => {
                setting.original = text;
                self.is_unsaved = true;
                // Its owner has changed it. Their wish shows in the threads' masks next time.
                return None;
            }
            Some(_) if !self.suspected.is_empty() && !is_ours => return None,
            _ if now & online == cores => return None,
            Some(_) => {}
            None => self.remember(path.clone(), text),
        }
        Some(Change::Write { path, value: cores.to_string() })
    }

    fn remember(&mut self, path: PathBuf, original: String) {
        if self.record.setting(&path).is_none() {
            self.record.settings.push(Setting { path, original });
            self.is_unsaved = true;
        }
    }

    /// The group to confine it by, if writing one is safe. Otherwise masks alone do it.
    pub fn cpuset(&self, trees: &Trees) -> Option<PathBuf> {
        let group = trees.cpuset.as_ref()?.join(self.record.source.path()?);
        // On cgroup v1 a parent cannot have fewer cores than its children.
        let is_possible = trees.is_unified || folders_in(&group).is_empty();
        // An empty list cannot be written back while the group has members.
        let is_set = read_value(group.join("cpuset.cpus")).is_some_and(|list| !list.is_empty());
        (is_possible && is_set).then_some(group)
    }

    /// The cpuset that the threads are in, as a path in its tree.
    pub fn cpuset_of_threads(&self) -> Option<PathBuf> {
        let path = read_value(format!("/proc/{}/cpuset", self.threads.keys().next()?))?;
        Some(path.trim_start_matches('/').into())
    }

    /// Notes what a change has left behind.
    pub fn applied(&mut self, change: &Change) {
        if let Change::Affinity { tid, cores } = change {
            self.settled.insert(*tid, thread::affinity(*tid).unwrap_or(*cores));
        }
        self.cpuset_written = change.cpuset().or(self.cpuset_written);
    }

    /// Puts the threads in the idle class, and in a group that is idle too.
    pub fn make_idle(&mut self, trees: &Trees) -> Vec<Change> {
        let mut changes = match (&trees.cpu, self.own_cpu_group(trees)) {
            (_, Some(group)) => self.idle_group(&group),
            // On cgroup v2, leaving a unit's group would hide the work from systemd and libvirt.
            (Some(_), None) if trees.is_unified && self.record.source.path().is_some() => {
                Vec::new()
            }
            (Some(top), None) => self.shelter(top),
            (None, None) => Vec::new(),
        };
        let to_idle = self
            .threads
            .values()
            .filter(|thread| thread.class != Class::IDLE && thread.class.can_be_restored());
        for thread in to_idle {
            self.is_unsaved |= self.record.usual_class.is_none();
            // Few threads are real-time, and those are usually made so after their birth.
            self.record.usual_class.get_or_insert(if thread.class.priority == 0 {
                thread.class
            } else {
                Class::default()
            });
            changes.push(Change::Class { tid: thread.tid, class: Class::IDLE });
        }
        changes
    }

    fn own_cpu_group(&self, trees: &Trees) -> Option<PathBuf> {
        let group = trees.cpu.as_ref()?.path().join(self.record.source.path()?);
        ["cpu.weight", "cpu.shares"].iter().any(|file| group.join(file).exists()).then_some(group)
    }

    fn idle_group(&mut self, group: &Path) -> Vec<Change> {
        let path = group.join("cpu.idle");
        if read_value(&path).as_deref() != Some("0") {
            return Vec::new();
        }
        // Clearing cpu.idle resets the weight, so that is put back after it.
        for file in ["cpu.idle", "cpu.weight", "cpu.shares"].map(|name| group.join(name)) {
            if let Some(value) = read_value(&file) {
                self.remember(file, value);
            }
        }
        vec![Change::Write { path, value: "1".into() }]
    }

    fn shelter(&mut self, top: &CpuGroup) -> Vec<Change> {
        let id = match self.record.source {
            Source::Process { pid, .. } => pid.to_string(),
            Source::Group { inode, .. } => format!("group-{inode}"),
        };
        let group = top.path().join(format!("{SHELTER_PREFIX}{id}"));
        let inside: BTreeSet<_> = cgroup::threads_below(&group).into_iter().collect();
        let outside = self.threads.keys().filter(|tid| !inside.contains(tid));
        let outside: BTreeSet<_> = outside.filter_map(|&tid| thread::process_of(tid)).collect();
        if outside.is_empty() {
            return Vec::new();
        }

        let shelter = self
            .record
            .shelter
            .get_or_insert_with(|| Shelter { group: group.clone(), homes: Vec::new() });
        let first = shelter.homes.first().map(|home| home.0);
        shelter.homes.retain(|(pid, _)| Some(*pid) == first || self.threads.contains_key(pid));
        let mut changes = Vec::new();
        if read_value(group.join("cpu.idle")).as_deref() != Some("1") {
            changes.push(Change::CreateGroup(group.clone()));
            changes.push(Change::Write { path: group.join("cpu.idle"), value: "1".into() });
        }
        for pid in outside {
            let home = top.named_in(&thread::membership(pid)).filter(|home| home.path() != group);
            if let Some(home) = home.filter(|_| shelter.homes.iter().all(|known| known.0 != pid)) {
                shelter.homes.push((pid, home.path().to_owned()));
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
        // Cookies that its owner made would be cleared with ours, and serve as well.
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
        let has_weight = |group: &&Path| {
            ["cpu.weight", "cpu.shares"].iter().any(|file| group.join(file).exists())
        };
        let weighted =
            group.path().ancestors().take_while(|&group| group != top.path()).find(has_weight);
        Some(weighted.unwrap_or(top.path()).to_owned())
    }

    /// The group within which this work, once it is idle, yields to everything. The kernel shares a
    /// core between sibling groups first, so to anything outside it yields nothing.
    pub fn yields_within(&self, trees: &Trees, has_autogroups: bool) -> Option<PathBuf> {
        let top = trees.cpu.as_ref()?.path();
        let own = self.own_cpu_group(trees);
        if own.is_none() && !(trees.is_unified && self.record.source.path().is_some()) {
            return Some(top.to_owned());
        }
        let group = own.clone().or_else(|| self.scheduling_group(trees))?;
        let is_idle = |group: &Path| match read_value(group.join("cpu.idle")) {
            Some(value) => value == "1" || Some(group) == own.as_deref(),
            None => false,
        };
        let highest = group
            .ancestors()
            .take_while(|&group| group != top)
            .filter(|group| is_idle(group))
            .last();
        match highest {
            Some(idle) => idle.parent().map(Path::to_owned),
            // At the top, each session is a group of its own.
            None => Some(group).filter(|group| group != top || !has_autogroups),
        }
    }
}
