//! What the journal keeps of one workload: enough to undo the agent's changes to it.
//!
//! Threads inherit those changes, and may be born after the last write of the journal. So besides
//! the threads that it knows, a record says what any value that it gave out stands for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use manx_host::cgroup;
use manx_host::sysfs::read_value;
use manx_host::thread::{self, Class, Thread, Tid};
use manx_types::CoreSet;
use serde::{Deserialize, Serialize};

use super::change::Change;
use super::discovery::Source;



const MAX_MASKS: usize = 256;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct UndoRecord {
    pub name: String,
    pub source: Source,
    pub threads: BTreeMap<Tid, Original>,
    /// Newest last.
    pub masks: Vec<Mask>,
    /// If threads were made idle: the class of those that have inherited that.
    pub usual_class: Option<Class>,
    pub has_cookie: bool,
    pub cpuset: Option<Cpuset>,
    pub idled: Vec<Idled>,
    pub shelter: Option<IdleCgroup>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Original {
    pub start_ticks: u64,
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
    /// Before and after the last write, since a crash may come between the journal and that.
    pub written: [CoreSet; 2],
}

/// A group that was made idle. Undoing that resets its weight, so the weight is kept too.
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
    /// Where each process came from. Those born inside go with the first.
    pub homes: Vec<(Tid, PathBuf)>,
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
            shelter: None,
        }
    }

    pub fn has_changed_anything(&self) -> bool {
        !self.masks.is_empty()
            || self.usual_class.is_some()
            || self.cpuset.is_some()
            || !self.idled.is_empty()
            || self.shelter.is_some()
    }

    pub fn members(&self) -> BTreeMap<Tid, Thread> {
        let known = self.threads.iter().map(|(&tid, original)| (tid, original.start_ticks));
        let mut members = self.source.threads(known);
        if let (Some(shelter), Source::Process { .. }) = (&self.shelter, &self.source) {
            let mut sheltered = cgroup::threads_below(&shelter.group);
            sheltered.retain(|tid| !members.contains_key(tid));
            members.extend(sheltered.into_iter().filter_map(|tid| Some((tid, Thread::read(tid)?))));
        }
        members
    }

    /// The original of a mask that the agent gave out. The kernel shows only its online part.
    pub fn original_of(&self, cores: CoreSet, online: CoreSet) -> Option<CoreSet> {
        let mask = self.masks.iter().rev().find(|mask| mask.given & online == cores & online);
        mask.map(|mask| mask.original)
    }

    /// What a thread was like before the agent, or would have been.
    pub fn original(&self, thread: &Thread, online: CoreSet) -> Original {
        let known =
            self.threads.get(&thread.tid).filter(|known| known.start_ticks == thread.start_ticks);
        known.copied().unwrap_or_else(|| Original {
            start_ticks: thread.start_ticks,
            cores: self.original_of(thread.cores, online).unwrap_or(thread.cores),
            class: self.usual_class.filter(|_| thread.class == Class::IDLE).unwrap_or(thread.class),
        })
    }

    /// True if this is news.
    pub fn note_mask(&mut self, mask: Mask) -> bool {
        let is_new = mask.given != mask.original && !self.masks.contains(&mask);
        if is_new {
            self.masks.drain(..self.masks.len().saturating_sub(MAX_MASKS - 1));
            self.masks.push(mask);
        }
        is_new
    }

    /// Whatever the thread's owner has set since is left as it is, or set again if `is_reset`.
    pub fn undo_thread(&self, thread: &Thread, online: CoreSet, is_reset: bool) -> Vec<Change> {
        let (tid, original) = (thread.tid, self.original(thread, online));
        let mut changes = Vec::new();
        let is_ours = self.original_of(thread.cores, online).is_some();
        if is_ours || is_reset {
            let cores = if is_ours { original.cores } else { thread.cores };
            let cores = if cores.covers(online) { CoreSet::ALL } else { cores };
            changes.extend(cores.meets(online).then_some(Change::Affinity { tid, cores }));
        }
        if self.usual_class.is_some()
            && thread.class == Class::IDLE
            && original.class != Class::IDLE
        {
            changes.push(Change::Class { tid, class: original.class });
        }
        if self.has_cookie && thread::cookie(tid).is_ok_and(|cookie| cookie != 0) {
            changes.push(Change::ClearCookie(tid));
        }
        changes
    }

    /// The changes that put everything back. `is_foreign` picks threads that another record has.
    pub fn undo(&self, online: CoreSet, is_foreign: impl Fn(Tid) -> bool) -> Vec<Change> {
        let mut changes = Vec::new();
        // Masks are read first, because writing a cpuset changes them.
        let mut threads = self.members();
        let departed = self.threads.iter().filter_map(|(&tid, original)| {
            Thread::read(tid).filter(|thread| thread.start_ticks == original.start_ticks)
        });
        threads.extend(departed.map(|thread| (thread.tid, thread)));

        // A child may have left its unit before it was seen, and still be in the shelter.
        let sheltered =
            self.shelter.iter().flat_map(|shelter| cgroup::threads_below(&shelter.group));
        threads.extend(sheltered.filter_map(|tid| Some((tid, Thread::read(tid)?))));

        if self.source.exists() {
            changes.extend(self.cpuset.iter().filter_map(|cpuset| cpuset.undo(online)));
            changes.extend(self.idled.iter().flat_map(Idled::undo));
        }
        changes.extend(self.shelter.iter().flat_map(IdleCgroup::undo));
        let is_reset = changes.iter().any(Change::resets_masks);
        let own = threads.values().filter(|thread| !is_foreign(thread.tid));
        changes.extend(own.flat_map(|thread| self.undo_thread(thread, online, is_reset)));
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

    fn undo(&self, online: CoreSet) -> Option<Change> {
        let now = Self::read(&self.group)?;
        (now != self.original && self.is_as_left(now, online)).then(|| self.write(self.original))
    }
}

impl Idled {
    pub fn undo(&self) -> Vec<Change> {
        let write = |file: &str, value: &str| Change::Write {
            path: self.group.join(file),
            value: value.into(),
        };
        match read_value(self.group.join("cpu.idle")).as_deref() {
            Some("1") => vec![write("cpu.idle", "0"), write(&self.weight.file, &self.weight.value)],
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
}

impl IdleCgroup {
    pub fn send_home(&self, pid: Tid) -> Change {
        let home = self.homes.iter().find(|(member, _)| *member == pid).or(self.homes.first());
        // systemd removes a group that has emptied. The top takes processes even on cgroup v2.
        let home = home.map(|(_, home)| home.as_path()).filter(|home| home.exists());
        Change::Move { pid, group: home.or(self.group.parent()).unwrap_or(&self.group).to_owned() }
    }

    fn undo(&self) -> Vec<Change> {
        let members: BTreeSet<_> =
            thread::ids_in(self.group.join("cgroup.procs")).into_iter().collect();
        let removal = self.group.exists().then(|| Change::RemoveGroup(self.group.clone()));
        members.into_iter().map(|pid| self.send_home(pid)).chain(removal).collect()
    }
}
