//! Follows one workload's threads, and plans the changes that put them where they belong.

mod confining;
mod idling;

use std::collections::{BTreeMap, BTreeSet};

use manx_host::cgroup;
use manx_host::thread::{self, Class, Thread, Tid};
use manx_types::CoreSet;

use super::change::Change;
use super::discovery::Source;
use super::record::UndoRecord;

#[derive(Debug)]
pub struct ThreadTracker {
    pub record: UndoRecord,
    pub threads: BTreeMap<Tid, Thread>,
    /// Whether the journal lacks something that undoing would need.
    pub is_unsaved: bool,
    /// Threads that this round has seen for the first time.
    newcomers: BTreeSet<Tid>,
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
        let (threads, newcomers, expected) = Default::default();
        Self {
            record: UndoRecord::new(name, source),
            threads,
            is_unsaved: false,
            newcomers,
            expected,
        }
    }

    /// Forgets the threads that have left, and returns what to undo for those that are alive.
    pub fn release_all_but(
        &mut self,
        threads: &BTreeMap<Tid, Thread>,
        online: CoreSet,
    ) -> Vec<Change> {
        let (mut moves, mut undone) = (Vec::new(), Vec::new());
        for (tid, known) in self.record.threads.clone() {
            let is_same = |thread: &Thread| thread.start_ticks == known.start_ticks;
            if threads.get(&tid).is_some_and(is_same) {
                continue;
            }
            if let Some(departed) = Thread::read(tid).filter(is_same) {
                let idle_cgroup =
                    self.record.idle_cgroup.as_ref().filter(|idle_cgroup| {
                        cgroup::threads_below(&idle_cgroup.group).contains(&tid)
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

    /// Records the mask that a thread really has after a change.
    pub fn applied(&mut self, change: &Change) {
        let Change::Affinity { tid, cores } = change else { return };
        if let Some(expected) = self.expected.get_mut(tid) {
            let got = thread::affinity(*tid).unwrap_or(*cores);
            *expected = Expected { replaced: Some(expected.got), got, ..Expected::of(*cores) };
        }
    }
}
