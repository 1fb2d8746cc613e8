//! Follows one workload's threads, and plans the changes that put them where they belong.

mod confining;
mod idling;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use manx_host::cgroup;
use manx_host::thread::{self, Class, Thread, Tid};
use manx_types::CoreSet;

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
    expected: BTreeMap<Tid, Expected>,
}

/// The masks that a thread may have without its owner having touched it.
#[derive(Clone, Copy, Debug)]
struct Expected {
    asked: CoreSet,
    /// A cpuset or an offline core may have trimmed what was asked.
    got: CoreSet,
    /// The module may put this back, if it was moving the thread as the mask changed.
    replaced: Option<CoreSet>,
    /// An unexpected mask, seen in the last round. The module narrows a mask for an instant as it
    /// moves a thread, so only one that is seen twice counts as the owner's.
    suspected: Option<CoreSet>,
}

impl Expected {
    fn of(cores: CoreSet) -> Self {
        Self { asked: cores, got: cores, replaced: None, suspected: None }
    }

    /// True once it is certain that the thread's owner has set the mask `seen`.
    fn is_overruled(&mut self, seen: CoreSet, original: CoreSet, online: CoreSet) -> bool {
        let known = [Some(self.asked), Some(self.got), Some(original), self.replaced.take()];
        let is_known = known.into_iter().flatten().any(|cores| cores & online == seen & online);
        let was_suspected = self.suspected == Some(seen);
        self.suspected = (!is_known).then_some(seen);
        if was_suspected && !is_known {
            *self = Self::of(seen);
        }
        was_suspected && !is_known
    }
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
            expected: BTreeMap::new(),
        }
    }

    /// Reads a thread. Of one that is known, it reads only the settings.
    pub fn read(&self, tid: Tid) -> Option<Thread> {
        let known = self.threads.get(&tid).filter(|_| !self.doubtful.contains(&tid));
        known.map_or_else(|| Thread::read(tid), Thread::with_present_settings)
    }

    /// Reads the known threads' settings again, so that a change does not overwrite their owner's.
    pub fn reread(&mut self, online: CoreSet) {
        let read = |known: &Thread| {
            let thread = self.read(known.tid).filter(|it| it.start_ticks == known.start_ticks)?;
            Some((thread.tid, thread))
        };
        self.follow(self.threads.values().filter_map(read).collect(), online);
    }

    /// Whether a thread has a mask that may be its owner's, which another reading will tell.
    pub fn has_suspects(&self) -> bool {
        self.expected.values().any(|expected| expected.suspected.is_some())
    }

    /// Forgets the threads that have left, and returns what to undo for those that are alive.
    pub fn release_all_but(
        &mut self,
        threads: &BTreeMap<Tid, Thread>,
        online: CoreSet,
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
                undone.extend(self.record.undo_thread(&departed, online, idle_cgroup.is_some()));
            }
            self.record.threads.remove(&tid);
            self.expected.remove(&tid);
        }
        [moves, undone].concat()
    }

    /// Takes the workload's present threads, and records what their owner has set since the last
    /// round.
    pub fn follow(&mut self, threads: BTreeMap<Tid, Thread>, online: CoreSet) {
        self.newcomers.clear();
        self.doubtful.clear();
        for (&tid, thread) in &threads {
            let mut original = self.record.original(thread, online);
            let expected = self.expected.entry(tid).or_insert(Expected::of(thread.cores));
            if expected.is_overruled(thread.cores, original.cores, online) {
                original.cores = thread.cores;
            }
            if self.record.usual_class.is_some() && thread.class != Class::IDLE {
                original.class = thread.class;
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
    }

    /// A virtual machine is judged by its vCPUs alone.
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
        if let Some(expected) = self.expected.get_mut(tid) {
            let got = thread::affinity(*tid).unwrap_or(*cores);
            *expected = Expected { replaced: Some(expected.got), got, ..Expected::of(*cores) };
        }
    }
}
