//! Keeps the work that no rule names on the housekeeping cores.
//!
//! Only a thread that may run anywhere is confined, so every one of them gets the same mask. That
//! mask then identifies the threads to release, including those that inherited it, and the journal
//! does not change as processes come and go.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use manx_host::clock::thread_cpu_time;
use manx_host::cpuset::{Cpusets, within};
use manx_host::process;
use manx_host::thread::{self, Thread, Tid};
use manx_types::{CoreSet, Topology};
use serde::{Deserialize, Serialize};

use crate::harvest::change::Change;
use crate::harvest::record::Mask;
use crate::journal::{Journal, JournalError, Restored, Section};
use crate::workloads::{Kind, Workload};

/// What the log and a dry run call this work.
pub(crate) const NAME: &str = "unlisted work";
/// The pause after a look at every thread is this many times its cost, up to the longest.
const COST_RATIO: u32 = 200;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// Threads may fork while they are released, so that repeats until it finds nothing to do.
const RELEASE_PASSES: usize = 5;

/// What the journal keeps.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Confinement {
    /// The folder that lists the processes.
    processes: PathBuf,
    mask: Mask,
    /// The threads that already looked as if they had the mask, with their start times.
    pinned: BTreeSet<(Tid, u64)>,
}

#[derive(Debug, Default)]
pub(crate) struct Unlisted {
    /// Only the last is in force, and only if `is_on`. The others could not be undone.
    confinements: Vec<Confinement>,
    is_on: bool,
    next_look: Option<Instant>,
}

/// The user threads whose masks are of interest, besides the agent's own. Init is left out too, so
/// that a service which sizes itself by its mask starts with every core.
fn threads_with(processes: &Path, is_wanted: impl Fn(Tid, CoreSet) -> bool) -> Vec<Thread> {
    let entries = fs::read_dir(processes).into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<Tid>().ok());
    let own = nix::unistd::Pid::this().as_raw();
    let tids = pids.filter(|&pid| pid > 1 && pid != own).flat_map(process::threads_of);
    tids.filter(|&tid| thread::affinity(tid).is_ok_and(|cores| is_wanted(tid, cores)))
        .filter_map(Thread::read)
        .collect()
}

/// Whether a thread has this mask. The kernel shows only the part of it that is online.
fn shows(cores: CoreSet, mask: CoreSet, online: CoreSet) -> bool {
    cores & online == mask & online
}

/// Whether a thread may have this mask, as far as its cpuset lets that be seen. A container that a
/// confined daemon has started has the mask, whatever cores the container is given.
fn may_have(tid: Tid, cores: CoreSet, mask: CoreSet, cpusets: &Cpusets) -> bool {
    shows(cores, mask, cpusets.online)
        || !cores.covers(cpusets.online) && cores == within(mask, cpusets.cores_for(tid))
}

fn listed_threads(workloads: &[Workload]) -> BTreeSet<Tid> {
    workloads.iter().flat_map(|workload| workload.tracker.threads.keys().copied()).collect()
}

impl Confinement {
    pub fn new(
        sysroot: &Path,
        cores: CoreSet,
        topology: &Topology,
        workloads: &[Workload],
    ) -> Self {
        let processes = sysroot.join("proc");
        // A listed thread's present mask may be the agent's.
        let originals = workloads.iter().flat_map(|workload| &workload.tracker.record.threads);
        let originals = BTreeMap::from_iter(originals.map(|(&tid, it)| (tid, it.cores)));
        let cpusets = Cpusets::of_this_machine();
        let pinned = threads_with(&processes, |tid, now| {
            may_have(tid, originals.get(&tid).copied().unwrap_or(now), cores, &cpusets)
        });
        let original = CoreSet::ALL - topology.isolated;
        Self {
            processes,
            mask: Mask { given: cores, original },
            pinned: pinned.iter().map(|thread| (thread.tid, thread.start_ticks)).collect(),
        }
    }

    pub fn confine(&self, workloads: &[Workload], online: CoreSet) -> Vec<Change> {
        let (listed, Mask { given, original }) = (listed_threads(workloads), self.mask);
        let is_free = |tid, cores: CoreSet| {
            cores.covers(original & online)
                && !shows(cores, given, online)
                && !listed.contains(&tid)
        };
        let threads = threads_with(&self.processes, is_free).into_iter();
        let confine = |thread: Thread| Change::Affinity { tid: thread.tid, cores: given };
        threads.filter(|_| given.intersects(online)).map(confine).collect()
    }

    /// The change that gives a thread back its cores, if it is confined.
    fn release(&self, thread: &Thread, cpusets: &Cpusets) -> Option<Change> {
        let (tid, Mask { given, original }) = (thread.tid, self.mask);
        let is_confined = may_have(tid, thread.cores, given, cpusets)
            && !self.pinned.contains(&(tid, thread.start_ticks));
        is_confined.then(|| {
            // A cpuset that was made of isolated cores keeps them.
            let cpuset = cpusets.cores_for(tid);
            let cores = if cpuset == cpusets.online { original } else { CoreSet::ALL };
            Change::Affinity { tid, cores }
        })
    }

    /// Releases all but the `listed` threads. True if nothing is left to undo.
    fn undo(&self, listed: &BTreeSet<Tid>, restored: &mut Restored) -> bool {
        let cpusets = Cpusets::of_this_machine();
        let (mut seen, failures) = (listed.clone(), restored.failures.len());
        for _ in 0..RELEASE_PASSES {
            let is_new = |tid, cores| {
                !seen.contains(&tid) && may_have(tid, cores, self.mask.given, &cpusets)
            };
            let threads = threads_with(&self.processes, is_new);
            if threads.is_empty() {
                break;
            }
            seen.extend(threads.iter().map(|thread| thread.tid));
            for change in threads.iter().filter_map(|thread| self.release(thread, &cpusets)) {
                match change.apply() {
                    Ok(()) => restored.changes.push(format!("{NAME}: {change}")),
                    Err(error) => {
                        restored.failures.push(format!("{NAME}: cannot {change}: {error}"))
                    }
                }
            }
        }
        restored.failures.len() == failures
    }
}

impl Unlisted {
    /// Undoes what an earlier agent left.
    pub fn restore(journal: &Journal, restored: &mut Restored) -> Result<Self, JournalError> {
        let mut left = Self { confinements: journal.load(Section::Unlisted)?, ..Self::default() };
        left.stop(&[], journal, restored).map(|()| left)
    }

    fn in_force(&self) -> Option<&Confinement> {
        self.confinements.last().filter(|_| self.is_on)
    }

    /// Releases every thread that is in none of `workloads`.
    pub fn stop(
        &mut self,
        workloads: &[Workload],
        journal: &Journal,
        restored: &mut Restored,
    ) -> Result<(), JournalError> {
        let listed = listed_threads(workloads);
        self.is_on = false;
        self.confinements.retain(|confinement| !confinement.undo(&listed, restored));
        journal.save(Section::Unlisted, &self.confinements)
    }

    /// Tells the workloads that the mask is the agent's, before they read their threads. A Primary
    /// that a confined shell has started would otherwise seem pinned to the housekeeping cores.
    pub fn explain_mask(&self, workloads: &mut [Workload]) {
        let Some(Confinement { mask, .. }) = self.in_force() else { return };
        for workload in workloads.iter_mut().filter(|workload| !workload.is_server()) {
            let record = &mut workload.tracker.record;
            let is_known = record.masks.iter().any(|known| known.given == mask.given)
                || record.threads.values().any(|original| original.cores == mask.given);
            workload.tracker.is_unsaved |= !is_known && record.note_mask(*mask);
        }
    }

    /// The changes that keep unlisted work on `cores`, which are journalled already. With `None`,
    /// it releases that work.
    pub fn round(
        &mut self,
        cores: Option<CoreSet>,
        (sysroot, topology): (&Path, &Topology),
        workloads: &[Workload],
        journal: &Journal,
    ) -> Result<Vec<Change>, JournalError> {
        if cores != self.in_force().map(|confinement| confinement.mask.given) {
            let mut restored = Restored::default();
            let stopped = self.stop(workloads, journal, &mut restored);
            restored.log_failures();
            stopped?;
            let mut all = self.confinements.clone();
            all.extend(cores.map(|cores| Confinement::new(sysroot, cores, topology, workloads)));
            journal.save(Section::Unlisted, &all)?;
            *self = Self { confinements: all, is_on: cores.is_some(), next_look: None };
        }
        let Some(confinement) = self.in_force() else { return Ok(Vec::new()) };

        // A function server places its own threads, within the mask that it finds itself with.
        let is_caught = |workload: &&Workload| {
            let Kind::Server(registration) = &workload.kind else { return false };
            shows(registration.allowed, confinement.mask.given, topology.online)
        };
        let caught = workloads.iter().filter(is_caught).flat_map(|it| it.tracker.threads.values());
        let cpusets = LazyCell::new(Cpusets::of_this_machine);
        let mut changes = Vec::from_iter(caught.filter_map(|it| confinement.release(it, &cpusets)));
        if self.next_look.is_none_or(|due| due <= Instant::now()) {
            let used_before = thread_cpu_time();
            changes.extend(confinement.confine(workloads, topology.online));
            let pause = ((thread_cpu_time() - used_before) * COST_RATIO).min(LONGEST_PAUSE);
            self.next_look = Some(Instant::now() + pause);
        }
        Ok(changes)
    }
}
