//! What the journal keeps of one workload: enough to undo the agent's changes to it.
//!
//! New threads inherit the agent's changes, and may start after the journal was last written. So a
//! record has the originals of known threads, and also maps each mask that the agent set to its
//! original.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use manx_host::cgroup;
use manx_host::cpuset::{Cpusets, within};
use manx_host::sysfs::read_value;
use manx_host::thread::{self, Class, Thread, Tid};
use manx_types::CoreSet;
use serde::{Deserialize, Serialize};

use super::change::Change;
use super::discovery::Source;
use crate::journal::{Journal, JournalError, Restored, Section};

const MAX_MASKS: usize = 256;
/// Threads may fork while they are restored, so undoing repeats until it finds nothing to do.
const UNDO_PASSES: usize = 5;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct UndoRecord {
    pub name: String,
    pub source: Source,
    pub threads: BTreeMap<Tid, Original>,
    /// The masks that the agent has set, with their originals. The newest is last.
    pub masks: Vec<Mask>,
    /// Set if threads were put in SCHED_IDLE: the class to give those that inherited it.
    pub usual_class: Option<Class>,
    pub has_cookie: bool,
    pub cpuset: Option<Cpuset>,
    pub idled: Vec<Idled>,
    #[serde(rename = "shelter")]
    pub idle_cgroup: Option<IdleCgroup>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Original {
    pub start_ticks: u64,
    /// The mask that the thread showed. Once the agent has changed that, it is the mask that the
    /// owner asked for, which is every core for a thread that only a cpuset limited.
    pub cores: CoreSet,
    pub class: Class,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Mask {
    pub given: CoreSet,
    pub original: CoreSet,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Cpuset {
    pub group: PathBuf,
    pub original: CoreSet,
    /// The value before and after the last write, since a crash may come between journal and write.
    pub written: [CoreSet; 2],
}

/// A group that was made idle, or given the least weight on a kernel that has no `cpu.idle`.
/// Clearing `cpu.idle` resets the weight, so the weight is kept either way.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Idled {
    pub group: PathBuf,
    pub weight: Weight,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Weight {
    file: String,
    value: String,
}

/// An idle group that the agent made, for Harvest work that has no group of its own.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct IdleCgroup {
    pub group: PathBuf,
    /// The group that each process came from. One that started inside goes back to the first
    /// entry's.
    #[serde(rename = "homes")]
    pub origins: Vec<(Tid, PathBuf)>,
}

impl UndoRecord {
    pub fn new(name: String, source: Source) -> Self {
        let (threads, masks, idled) = Default::default();
        Self {
            name,
            source,
            threads,
            masks,
            usual_class: None,
            has_cookie: false,
            cpuset: None,
            idled,
            idle_cgroup: None,
        }
    }

    pub fn has_changed_anything(&self) -> bool {
        !self.masks.is_empty()
            || self.usual_class.is_some()
            || self.cpuset.is_some()
            || !self.idled.is_empty()
            || self.idle_cgroup.is_some()
    }

    /// The ids of the threads that are in the workload now.
    pub fn members(&self) -> BTreeSet<Tid> {
        let known = self.threads.iter().map(|(&tid, original)| (tid, original.start_ticks));
        let mut members = BTreeSet::from_iter(self.source.threads(known));
        if let (Some(idle_cgroup), Source::Process { .. }) = (&self.idle_cgroup, &self.source) {
            members.extend(cgroup::threads_below(&idle_cgroup.group));
        }
        members
    }

    /// The original of a mask that the agent gave out. The kernel shows only its `visible` part,
    /// which is online and in the thread's cpuset.
    pub fn original_of(&self, cores: CoreSet, visible: CoreSet) -> Option<CoreSet> {
        let mask = self.masks.iter().rev().find(|mask| mask.given & visible == cores & visible);
        mask.map(|mask| mask.original)
    }

    /// A thread's settings before the agent changed them, or what it would have inherited.
    pub fn original(&self, thread: &Thread, visible: CoreSet) -> Original {
        let known =
            self.threads.get(&thread.tid).filter(|known| known.start_ticks == thread.start_ticks);
        known.copied().unwrap_or_else(|| Original {
            start_ticks: thread.start_ticks,
            cores: self.original_of(thread.cores, visible).unwrap_or(thread.cores),
            class: self.usual_class.map_or(thread.class, |usual| thread.class.restored_to(usual)),
        })
    }

    /// Records a mask that the agent sets. True if the record has changed.
    pub fn note_mask(&mut self, mask: Mask) -> bool {
        let is_new = mask.given != mask.original && !self.masks.contains(&mask);
        if is_new {
            self.masks.drain(..self.masks.len().saturating_sub(MAX_MASKS - 1));
            self.masks.push(mask);
        }
        is_new
    }

    /// The changes that restore one thread. A mask that its owner has set since is kept, and is set
    /// again if `is_reset` says that an earlier change will have cleared it.
    pub fn undo_thread(&self, thread: &Thread, cpusets: &Cpusets, is_reset: bool) -> Vec<Change> {
        let (tid, online) = (thread.tid, cpusets.online);
        let cpuset = cpusets.cores_for(tid);
        let original = self.original(thread, cpuset);
        let mut changes = Vec::new();
        let is_shown = |mask: &Mask| {
            mask.original == original.cores && mask.given & cpuset == thread.cores & cpuset
        };
        // A cpuset that has no core of the agent's mask hides that mask until it is widened.
        let fills_cpuset = thread.cores.covers(cpuset);
        let is_ours =
            self.masks.iter().any(is_shown) || fills_cpuset && original.cores == CoreSet::ALL;
        let is_pinned = !fills_cpuset || original.cores & online == thread.cores;
        if is_ours || is_reset && is_pinned {
            let cores = if is_ours { original.cores } else { thread.cores };
            let cores = if cores.covers(online) { CoreSet::ALL } else { cores };
            changes.extend(cores.intersects(online).then_some(Change::Affinity { tid, cores }));
        }
        let class = thread.class.restored_to(original.class);
        if self.usual_class.is_some() && class != thread.class {
            changes.push(Change::Class { tid, class });
        }
        if self.has_cookie && thread::cookie(tid).is_ok_and(|cookie| cookie != 0) {
            changes.push(Change::ClearCookie(tid));
        }
        changes
    }

    /// The changes that put everything back. `is_foreign` picks threads that another record has.
    pub fn undo(&self, cpusets: &Cpusets, is_foreign: impl Fn(Tid) -> bool) -> Vec<Change> {
        let mut changes = Vec::new();
        let mut members = self.members();
        // A child may have left its unit before it was seen, and still be in the idle cgroup.
        members.extend(self.idle_cgroup.iter().flat_map(|it| cgroup::threads_below(&it.group)));
        let departed = self.threads.iter().filter(|(tid, _)| !members.contains(tid));
        let departed = departed.filter_map(|(&tid, original)| {
            Thread::read(tid).filter(|thread| thread.start_ticks == original.start_ticks)
        });
        // Masks are read first, because writing a cpuset changes them.
        let threads = members.iter().copied().filter_map(Thread::read).chain(departed);
        let threads = Vec::from_iter(threads.filter(|thread| !is_foreign(thread.tid)));

        if self.source.exists() {
            changes.extend(self.cpuset.iter().filter_map(|cpuset| cpuset.undo(cpusets.online)));
            changes.extend(self.idled.iter().flat_map(Idled::undo));
        }
        changes.extend(self.idle_cgroup.iter().flat_map(IdleCgroup::undo));
        let is_reset = changes.iter().any(Change::resets_masks);
        changes.extend(threads.iter().flat_map(|it| self.undo_thread(it, cpusets, is_reset)));
        changes
    }
}

impl Cpuset {
    pub fn read(group: &Path) -> Option<CoreSet> {
        read_value(group.join("cpuset.cpus"))?.parse().ok()
    }

    pub fn write(&self, cores: CoreSet) -> Change {
        Change::Write { path: self.group.join("cpuset.cpus"), value: cores.to_string() }
    }

    pub fn is_as_left(&self, now: CoreSet, online: CoreSet) -> bool {
        self.written.iter().any(|&written| written & online == now & online)
    }

    /// The cores that `group` would allow, had the agent not narrowed this cpuset.
    pub fn owners_cores(&self, group: &Path, cpusets: &Cpusets) -> CoreSet {
        let effective = cpusets.cores_of(group);
        let Some(parent) = group.parent().filter(|_| group.starts_with(&self.group)) else {
            return effective;
        };
        let listed = Self::read(group).unwrap_or_default();
        if group != self.group {
            within(listed, self.owners_cores(parent, cpusets))
        } else if self.is_as_left(listed, cpusets.online) {
            // A partition's cores are missing from its parent's.
            within(self.original, cpusets.cores_of(parent) | effective)
        } else {
            effective
        }
    }

    fn undo(&self, online: CoreSet) -> Option<Change> {
        let now = Self::read(&self.group)?;
        (now != self.original && self.is_as_left(now, online)).then(|| self.write(self.original))
    }
}

impl Idled {
    pub fn undo(&self) -> Vec<Change> {
        let path = self.group.join("cpu.idle");
        match read_value(&path).as_deref() {
            Some("1") => {
                vec![Change::Write { path, value: "0".into() }, self.weight.write(&self.group)]
            }
            None if Weight::read(&self.group) == Some(self.weight.least()) => {
                vec![self.weight.write(&self.group)]
            }
            _ => Vec::new(),
        }
    }
}

impl Weight {
    /// The file and its default, on cgroup v2 and on v1.
    const KINDS: [(&str, &str); 2] = [("cpu.weight", "100"), ("cpu.shares", "1024")];

    /// `None` for a group that the CPU controller does not see.
    pub fn read(group: &Path) -> Option<Self> {
        let read = |(file, _): (&str, _)| {
            Some(Self { file: file.into(), value: read_value(group.join(file))? })
        };
        Self::KINDS.into_iter().find_map(read)
    }

    pub fn is_default(&self) -> bool {
        Self::KINDS.contains(&(&self.file, &self.value))
    }

    /// The least value that the same file takes.
    pub fn least(&self) -> Self {
        let value = if self.file == "cpu.shares" { "2" } else { "1" };
        Self { file: self.file.clone(), value: value.into() }
    }

    pub fn write(&self, group: &Path) -> Change {
        Change::Write { path: group.join(&self.file), value: self.value.clone() }
    }
}

impl IdleCgroup {
    pub fn origin_of(&self, pid: Tid) -> Option<&Path> {
        let origin = self.origins.iter().find(|(member, _)| *member == pid);
        origin.or(self.origins.first()).map(|(_, origin)| origin.as_path())
    }

    pub fn move_back(&self, pid: Tid) -> Change {
        // systemd removes a group that has emptied. The top takes processes even on cgroup v2.
        let origin = self.origin_of(pid).filter(|origin| origin.exists());
        Change::Move {
            pid,
            group: origin.or(self.group.parent()).unwrap_or(&self.group).to_owned(),
        }
    }

    pub fn undo(&self) -> Vec<Change> {
        let members: BTreeSet<_> =
            thread::ids_in(self.group.join("cgroup.procs")).into_iter().collect();
        let removal = self.group.exists().then(|| Change::RemoveGroup(self.group.clone()));
        members.into_iter().map(|pid| self.move_back(pid)).chain(removal).collect()
    }
}

/// Restores a workload's original settings. True if nothing is left to undo.
pub(crate) fn undo(
    record: &UndoRecord,
    is_foreign: impl Fn(Tid) -> bool,
    restored: &mut Restored,
) -> bool {
    let (mut done, mut failures) = (HashSet::new(), Vec::new());
    for _ in 0..UNDO_PASSES {
        failures.clear();
        let mut changes = record.undo(&Cpusets::of_this_machine(), &is_foreign);
        changes.retain(|change| !done.contains(change));
        if changes.is_empty() {
            break;
        }
        for change in changes {
            match change.apply() {
                Ok(()) => {
                    restored.changes.push(format!("{}: {change}", record.name));
                    done.insert(change);
                }
                Err(error) => failures.push(format!("{}: cannot {change}: {error}", record.name)),
            }
        }
    }
    let is_complete = failures.is_empty();
    restored.failures.append(&mut failures);
    is_complete
}

/// Returns the records that could not be undone in full.
pub(crate) fn undo_all(records: Vec<UndoRecord>, restored: &mut Restored) -> Vec<UndoRecord> {
    let recorded: HashSet<_> = records.iter().flat_map(|record| record.threads.keys()).collect();
    let is_left = |record: &&UndoRecord| {
        let is_foreign = |tid| !record.threads.contains_key(&tid) && recorded.contains(&tid);
        !undo(record, is_foreign, restored)
    };
    records.iter().filter(is_left).cloned().collect()
}

/// Writes to the journal those records that have something to undo.
pub fn save<'a>(
    journal: &Journal,
    records: impl IntoIterator<Item = &'a UndoRecord>,
) -> Result<(), JournalError> {
    let changed = records.into_iter().filter(|record| record.has_changed_anything());
    journal.save(Section::Workloads, &Vec::from_iter(changed))
}
