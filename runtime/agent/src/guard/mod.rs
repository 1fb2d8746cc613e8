//! Runs the guard of manx-policy against the machine.
//!
//! ```text
//! a round ─ encloses Harvest work in cgroups, and posts the roster ─┐
//!    ▲                                                            board
//!    └─ replans when a Primary's step on the ladder of cores changes ┤
//!       watcher: reads pressure; caps disks and the network; freezes ┤
//!       memory keeper: limits, reclaims and kills                    ┘
//! ```
//!
//! The watcher and the memory keeper each have a thread and a clock of their own. A round may wait
//! for a flooded disk, and reclaiming memory may take seconds, and neither may delay the watcher.

mod board;
mod brakes;
mod enclosure;
mod history;
mod job;
mod memory;
mod memory_limit;
mod mounts;
mod overrides;
mod sensors;
pub(crate) mod undo;
mod watcher;
mod writeback;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use manx_host::disks::Disk;
use manx_host::thread;
use manx_protocol::config;

pub(crate) use self::board::Board;
use self::board::{JobEntry, PrimaryEntry, Roster};
use self::enclosure::{Controllers, Enclosure};
pub use self::history::{History, read_history};
use self::mounts::{Membership, Mounts};
use self::undo::Undo;
use crate::harvest::change::Change;
use crate::harvest::discovery::Source;
use crate::journal::{Journal, JournalError, Restored, Section};
use crate::workloads::Workload;

/// The watcher reads this many of a workload's threads, however many it has.
const SAMPLED_THREADS: usize = 8;
/// How often the disks, and the cgroups that Primaries are in, are looked up again.
const LOOKUP_LIFE: Duration = Duration::from_secs(5);

/// The part of the guard that belongs to the agent's rounds.
#[derive(Debug)]
pub(crate) struct GuardController {
    pub board: Arc<Board>,
    sysroot: PathBuf,
    enclosures: BTreeMap<Source, Enclosure>,
    controllers: Controllers,
    /// What could not be undone, kept for `manx restore`.
    pub leftovers: Vec<Undo>,
    /// What the journal has now.
    saved: Vec<Undo>,
    lookups: Lookups,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Debug, Default)]
struct Lookups {
    made_at: Option<Instant>,
    disks: Vec<Disk>,
    memberships: BTreeMap<Source, Membership>,
}

impl GuardController {
    pub fn new(sysroot: &Path) -> Self {
        Self {
            board: Arc::default(),
            sysroot: sysroot.into(),
            enclosures: BTreeMap::new(),
            controllers: Controllers::default(),
            leftovers: Vec::new(),
            saved: Vec::new(),
            lookups: Lookups::default(),
            threads: Vec::new(),
        }
    }

    /// Starts the guard's threads. `replan` is called when a Primary's cores need planning again.
    pub fn start(&mut self, history: &History, replan: impl Fn() + Send + 'static) -> io::Result<()> {
        let watcher = watcher::Watcher::new(&self.sysroot, Arc::clone(&self.board), history.clone());
        let keeper = memory::Keeper::new(&self.sysroot, Arc::clone(&self.board), history.clone());
        let named = |name: &str| std::thread::Builder::new().name(name.into());
        self.threads.push(named("agent-guard").spawn(move || watcher.run(&replan))?);
        self.threads.push(named("agent-memory").spawn(move || keeper.run())?);
        Ok(())
    }

    /// Encloses the Harvest work, and tells the guard's threads who is on the machine. It journals
    /// each change before it gives it to `apply`. Returns notes for the operator.
    pub fn round(
        &mut self,
        settings: &config::Guard,
        workloads: &[Workload],
        journal: &Journal,
        mut apply: impl FnMut(&str, &[Change]),
    ) -> Result<Vec<String>, JournalError> {
        let mounts = Mounts::find(&self.sysroot);
        let primaries = Vec::from_iter(workloads.iter().filter(|it| it.is_primary()));
        let is_on = settings.enabled && !primaries.is_empty();
        let harvests = Vec::from_iter(workloads.iter().filter(|it| is_on && it.is_harvest()));
        self.lookups.refresh(&self.sysroot, &mounts, &primaries);
        self.release_all_but(&harvests);

        // Freezing or limiting a group that holds a Primary, or the agent, would be fatal.
        let own = mounts.membership(nix::unistd::Pid::this().as_raw());
        let memberships = self.lookups.memberships.values().chain([&own]);
        let protected = Vec::from_iter(memberships.flat_map(Membership::groups));
        // The second pass works inside the groups that the first has made.
        for _ in 0..2 {
            let mut plans = Vec::new();
            for workload in &harvests {
                let enclosure = self.enclosures.entry(workload.source().clone()).or_default();
                let changes = enclosure.plan(workload, &mounts, &protected, &mut self.controllers);
                plans.push((workload.name(), changes));
            }
            self.save(journal)?;
            plans.iter().for_each(|(name, changes)| apply(name, changes));
            if plans.iter().all(|(_, changes)| changes.is_empty()) {
                break;
            }
        }

        let mut roster = Roster { settings: settings.clone(), disks: self.lookups.disks.clone(), ..Roster::default() };
        let mut notes = Vec::new();
        for workload in harvests {
            let Some(enclosure) = self.enclosures.get_mut(workload.source()) else { continue };
            notes.extend(enclosure.note().map(|note| format!("{}: {note}", workload.name())));
            roster.jobs.push(JobEntry {
                name: workload.name().into(),
                parts: enclosure.jobs(workload, &mounts),
                cores_used: workload.meter.cores_used(),
                threads: workload.meter.busiest(SAMPLED_THREADS),
            });
        }
        // A function server that has the machine to itself needs no watching.
        let is_needed = |it: &&Workload| !it.is_server() || workloads.len() > 1 || it.limits.latency_target.is_some();
        roster.primaries.extend(primaries.into_iter().filter(is_needed).map(|workload| PrimaryEntry {
            name: workload.name().into(),
            limits: workload.limits,
            threads: workload.meter.busiest(SAMPLED_THREADS),
            own_group: mounts.own_unified_group(workload.source()),
            memory_group: self.lookups.memberships.get(workload.source()).and_then(|it| it.memory.clone()),
        }));
        self.board.post(roster);
        Ok(notes)
    }

    fn release_all_but(&mut self, harvests: &[&Workload]) {
        let mut kept = BTreeMap::new();
        kept.extend(harvests.iter().filter_map(|it| self.enclosures.remove_entry(it.source())));
        let mut restored = Restored::default();
        for enclosure in std::mem::replace(&mut self.enclosures, kept).into_values() {
            self.leftovers.extend(undo::all(enclosure.release(), &mut restored));
        }
        restored.log_failures();
    }

    fn save(&mut self, journal: &Journal) -> Result<(), JournalError> {
        let mut undos = self.leftovers.clone();
        undos.extend(self.controllers.undos());
        undos.extend(self.enclosures.values().flat_map(Enclosure::undos));
        if undos != self.saved {
            journal.save(Section::Guard, &undos)?;
            self.saved = undos;
        }
        Ok(())
    }

    /// Ends the threads, and lifts every restraint.
    pub fn stop(self, journal: &Journal, restored: &mut Restored) -> Result<(), JournalError> {
        self.board.close();
        self.threads.into_iter().for_each(|thread| drop(thread.join()));
        let mut undos = self.leftovers;
        undos.extend(self.controllers.undos());
        undos.extend(self.enclosures.into_values().flat_map(Enclosure::release));
        journal.save(Section::Guard, &undo::all(undos, restored))
    }
}

impl Lookups {
    fn refresh(&mut self, sysroot: &Path, mounts: &Mounts, primaries: &[&Workload]) {
        let mut known = std::mem::take(&mut self.memberships);
        if self.made_at.is_none_or(|then| then.elapsed() >= LOOKUP_LIFE) {
            self.made_at = Some(Instant::now());
            self.disks = Disk::all(sysroot);
            known.clear();
        }
        for primary in primaries {
            let read = || primary.tracker.threads.keys().next().map(|&tid: &thread::Tid| mounts.membership(tid));
            let membership = known.remove(primary.source()).or_else(read);
            self.memberships.extend(membership.map(|it| (primary.source().clone(), it)));
        }
    }
}
