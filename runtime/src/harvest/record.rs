//! What the journal keeps of one workload: enough to undo the agent's changes to it.
//!
//! Threads inherit those changes, and may be born after the last write of the journal. So besides
//! the threads that it knows, a record says what any value that it gave out stands for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::change::Change;
use super::discovery::Source;
use crate::CoreSet;
use crate::hardware::thread::{self, Class, Thread, Tid};
use crate::hardware::{cgroup, read_value};

const MAX_MASKS: usize = 256;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Record {
    pub name: String,
    pub source: Source,
    pub threads: BTreeMap<Tid, Original>,
    /// Newest last.
    pub masks: Vec<Mask>,
    /// If threads were made idle: the class of those that have inherited that.
    pub usual_class: Option<Class>,
    pub has_cookie: bool,
    /// In the order in which they are put back.
    pub settings: Vec<Setting>,
    pub shelter: Option<Shelter>,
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
pub struct Setting {
    pub path: PathBuf,
    pub original: String,
}

/// An idle group that the agent made, for Harvest work that has no group of its own.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Shelter {
    pub group: PathBuf,
    /// Where each process came from. Those born inside go with the first.
    pub homes: Vec<(Tid, PathBuf)>,
}

impl Record {
    pub fn new(name: String, source: Source) -> Self {
        let (threads, masks, settings) = Default::default();
        Self {
            name,
            source,
            threads,
            masks,
            usual_class: None,
            has_cookie: false,
            settings,
            shelter: None,
        }
    }

    pub fn has_changed_anything(&self) -> bool {
        !self.masks.is_empty()
            || self.usual_class.is_some()
            || !self.settings.is_empty()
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
        let is_new = !self.masks.contains(&mask);
        if is_new {
            self.masks.drain(..self.masks.len().saturating_sub(MAX_MASKS - 1));
            self.masks.push(mask);
        }
        is_new
    }

    pub fn setting(&mut self, path: &Path) -> Option<&mut Setting> {
        self.settings.iter_mut().find(|setting| setting.path == path)
    }

    /// Whatever the thread's owner has set since is left as it is.
    pub fn undo_thread(&self, thread: &Thread, online: CoreSet) -> Vec<Change> {
        let (tid, original) = (thread.tid, self.original(thread, online));
        let mut changes = Vec::new();
        if self.original_of(thread.cores, online).is_some() {
            let cores = if original.cores.covers(online) { CoreSet::ALL } else { original.cores };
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

        let settings = self.settings.iter().filter(|_| self.source.exists());
        for Setting { path, original } in settings {
            if read_value(path).is_some_and(|value| value != *original) {
                changes.push(Change::Write { path: path.clone(), value: original.clone() });
            }
        }
        let resets_masks = changes.iter().any(|change| change.cpuset().is_some());
        changes.extend(self.shelter.iter().flat_map(Shelter::undo));
        for thread in threads.values().filter(|thread| !is_foreign(thread.tid)) {
            let is_pinned = self.original_of(thread.cores, online).is_none();
            if resets_masks && is_pinned {
                changes.push(Change::Affinity { tid: thread.tid, cores: thread.cores });
            }
            changes.extend(self.undo_thread(thread, online));
        }
        changes
    }
}

impl Shelter {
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
