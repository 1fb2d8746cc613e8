//! Follows one workload's threads, and plans the changes that put them where they belong.

mod affinity;
mod confining;
mod idling;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use manx_host::cgroup;
use manx_host::cpuset::Cpusets;
use manx_host::thread::{self, Thread, Tid};

use self::affinity::{Affinity, Reader};
pub use self::confining::Layout;
use super::change::Change;
use super::discovery::Source;
use super::record::{Original, UndoRecord};

#[derive(Debug)]
pub struct ThreadTracker {
    pub record: UndoRecord,
    pub threads: BTreeMap<Tid, Thread>,
    /// Whether the journal lacks something that undoing would need.
    pub is_unsaved: bool,
    /// Threads that this round has seen for the first time.
    newcomers: BTreeSet<Tid>,
    /// Ids that the kernel may have given to new threads since they were read.
    pub doubtful: BTreeSet<Tid>,
    vcpus: usize,
    affinities: BTreeMap<Tid, Affinity>,
}

impl ThreadTracker {
    pub fn new(name: String, source: Source) -> Self {
        Self {
            record: UndoRecord::new(name, source),
            threads: BTreeMap::new(),
            is_unsaved: false,
            newcomers: BTreeSet::new(),
            doubtful: BTreeSet::new(),
            vcpus: 0,
            affinities: BTreeMap::new(),
        }
    }

    /// Reads a thread. Of one that is known, it reads only the settings.
    pub fn read(&self, tid: Tid) -> Option<Thread> {
        let known = self.threads.get(&tid).filter(|_| !self.doubtful.contains(&tid));
        known.map_or_else(|| Thread::read(tid), Thread::with_present_settings)
    }

    /// Reads the known threads' settings again, so that a change does not overwrite their owner's.
    /// Returns what [`Self::follow`] does.
    pub fn reread(&mut self, cpusets: &Cpusets) -> bool {
        let read = |known: &Thread| {
            let thread = self.read(known.tid).filter(|it| it.start_ticks == known.start_ticks)?;
            Some((thread.tid, thread))
        };
        self.follow(self.threads.values().filter_map(read).collect(), cpusets)
    }

    /// Forgets the threads that have left, and returns what to undo for those that are alive.
    pub fn release_all_but(
        &mut self,
        threads: &BTreeMap<Tid, Thread>,
        cpusets: &Cpusets,
    ) -> Vec<Change> {
        let (mut moves, mut undone) = (Vec::new(), Vec::new());
        let has_left = |(tid, known): &(&Tid, &Original)| {
            threads.get(tid).is_none_or(|thread| thread.start_ticks != known.start_ticks)
        };
        let left = self.record.threads.iter().filter(has_left);
        let idle_threads = OnceCell::<BTreeSet<Tid>>::new();
        for (tid, start_ticks) in Vec::from_iter(left.map(|(&tid, it)| (tid, it.start_ticks))) {
            if let Some(departed) = Thread::read(tid).filter(|it| it.start_ticks == start_ticks) {
                let idle_cgroup = self.record.idle_cgroup.as_ref().filter(|idle_cgroup| {
                    let list = || cgroup::threads_below(&idle_cgroup.group).into_iter().collect();
                    idle_threads.get_or_init(list).contains(&tid)
                });
                let is_leader = thread::process_of(tid) == Some(tid);
                moves.extend(
                    idle_cgroup.filter(|_| is_leader).map(|idle_cgroup| idle_cgroup.move_back(tid)),
                );
                undone.extend(self.record.undo_thread(&departed, cpusets, idle_cgroup.is_some()));
            }
            self.record.threads.remove(&tid);
            self.affinities.remove(&tid);
        }
        [moves, undone].concat()
    }

    /// Takes the workload's present threads, and records what their owner has set since the last
    /// round. True if that has changed the cores which a known thread is allowed.
    pub fn follow(&mut self, threads: BTreeMap<Tid, Thread>, cpusets: &Cpusets) -> bool {
        self.newcomers.clear();
        self.doubtful.clear();
        let mut reader = Reader::new(cpusets);
        let mut has_changed = false;
        for (&tid, thread) in &threads {
            let mut original = self.record.original(thread, cpusets.online);
            if let Some(affinity) = self.affinities.get_mut(&tid) {
                let allowed_before = affinity.allowed;
                if reader.update(affinity, thread, &self.record) {
                    original.cores = affinity.request;
                }
                has_changed |= affinity.allowed != allowed_before;
            } else {
                let (affinity, cores) = reader.first(thread, &self.record);
                self.affinities.insert(tid, affinity);
                original.cores = cores;
            }
            if self.record.usual_class.is_some() {
                original.class = thread.class.restored_to(original.class);
            }
            match self.record.threads.insert(tid, original) {
                Some(before) => self.is_unsaved |= before != original,
                None => {
                    self.newcomers.insert(tid);
                    self.is_unsaved |=
                        self.record.usual_class.is_some_and(|usual| usual != original.class);
                }
            }
        }
        self.vcpus = threads.values().filter(|thread| thread.is_vcpu).count();
        self.threads = threads;
        has_changed
    }

    /// A virtual machine's vCPUs, or all the threads of other work.
    pub fn workers(&self) -> impl Iterator<Item = &Thread> {
        self.threads.values().filter(|thread| self.is_worker(thread))
    }

    pub fn is_worker(&self, thread: &Thread) -> bool {
        thread.is_vcpu || self.vcpus == 0
    }

    pub fn vcpus(&self) -> usize {
        self.vcpus
    }

    /// Records the mask that a thread really has after a change.
    pub fn applied(&mut self, change: &Change) {
        let Change::Affinity { tid, cores } = change else { return };
        if let Some(affinity) = self.affinities.get_mut(tid) {
            affinity.note_change(*cores, thread::affinity(*tid).unwrap_or(*cores));
        }
    }
}
