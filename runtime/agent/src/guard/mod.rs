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
mod network;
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

use manx_host::batch;
use manx_host::disks::Disk;
use manx_policy::guard::REPORT_LIFE;
use manx_protocol::config;
use manx_protocol::messages::guard::{Episode, GuardStatus, RestraintStatus};

use self::board::{Board, JobEntry, PrimaryEntry, Roster};
use self::enclosure::{Controllers, Enclosure, Protected};
use self::history::History;
pub use self::history::read_history;
use self::memory::Keeper;
use self::mounts::{Membership, Mounts};
use self::undo::Undo;
use self::watcher::Watcher;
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
    board: Arc<Board>,
    /// A dry run has none.
    history: Option<History>,
    sysroot: PathBuf,
    enclosures: BTreeMap<Source, Enclosure>,
    controllers: Controllers,
    /// What could not be undone, kept for `manx restore`.
    leftovers: Vec<Undo>,
    /// What the journal has now.
    saved: Vec<Undo>,
    /// An enclosure has been planned or released since then.
    may_be_unsaved: bool,
    lookups: Lookups,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Debug, Default)]
struct Lookups {
    made_at: Option<Instant>,
    disks: Vec<Disk>,
    memberships: BTreeMap<Source, Membership>,
    /// Freezing or limiting a group that holds a Primary, or the agent, would be fatal.
    protected: Protected,
    /// Every enclosure must be checked, and not only those whose workloads were inspected.
    affect_all: bool,
}

/// The work that the guard may restrain. With no Primary to protect, there is none.
fn restrainable<'a>(settings: &config::Guard, workloads: &'a [Workload]) -> Vec<&'a Workload> {
    let is_on = settings.enabled && workloads.iter().any(Workload::is_primary);
    workloads.iter().filter(|workload| is_on && workload.is_harvest()).collect()
}

impl GuardController {
    pub fn new(sysroot: &Path) -> Self {
        Self {
            board: Arc::default(),
            history: None,
            sysroot: sysroot.into(),
            enclosures: BTreeMap::new(),
            controllers: Controllers::default(),
            leftovers: Vec::new(),
            saved: Vec::new(),
            may_be_unsaved: false,
            lookups: Lookups::default(),
            threads: Vec::new(),
        }
    }

    /// Starts the guard's threads. `replan` is called when a Primary's cores need planning again.
    pub fn start(
        &mut self,
        state_dir: &Path,
        leftovers: Vec<Undo>,
        replan: impl Fn() + Send + 'static,
    ) -> io::Result<()> {
        (self.saved, self.leftovers) = (leftovers.clone(), leftovers);
        let (history, writer) = History::open(state_dir)?;
        let watcher = Watcher::new(&self.sysroot, Arc::clone(&self.board), history.clone());
        let keeper = Keeper::new(&self.sysroot, Arc::clone(&self.board), history.clone());
        let named = |name: &str| std::thread::Builder::new().name(name.into());
        self.threads.push(named("agent-guard").spawn(move || watcher.run(&replan))?);
        self.threads.push(named("agent-memory").spawn(move || keeper.run())?);
        self.threads.push(writer);
        self.history = Some(history);
        Ok(())
    }

    /// Lifts the restraints on work that is no longer Harvest work, or that has ended.
    pub fn release_departed(&mut self, settings: &config::Guard, workloads: &[Workload]) {
        let staying = restrainable(settings, workloads).into_iter();
        let kept = staying.filter_map(|it| self.enclosures.remove_entry(it.source())).collect();
        let mut restored = Restored::default();
        for enclosure in std::mem::replace(&mut self.enclosures, kept).into_values() {
            self.may_be_unsaved = true;
            self.leftovers.extend(undo::all(enclosure.release(), &mut restored));
        }
        restored.log_failures();
    }

    /// The changes that would enclose each Harvest workload, by its name.
    fn plan<'a>(
        &mut self,
        settings: &config::Guard,
        workloads: &'a [Workload],
        mounts: &Mounts,
    ) -> Vec<(&'a str, Vec<Change>)> {
        let Lookups { protected, affect_all, .. } = &self.lookups;
        let harvests = restrainable(settings, workloads).into_iter();
        let mut plans = Vec::new();
        for workload in harvests.filter(|it| *affect_all || it.inspection.is_fresh) {
            let enclosure = self.enclosures.entry(workload.source().clone()).or_default();
            if !enclosure.is_current(workload, protected) {
                self.may_be_unsaved = true;
                let changes = enclosure.plan(workload, mounts, protected, &mut self.controllers);
                plans.extend((!changes.is_empty()).then_some((workload.name(), changes)));
            }
        }
        plans
    }

    pub fn dry_run(&mut self, settings: &config::Guard, workloads: &[Workload]) -> Vec<String> {
        let mounts = Mounts::find(&self.sysroot);
        self.lookups.refresh(&self.sysroot, &mounts, workloads);
        let describe = |(name, changes): (&str, Vec<Change>)| {
            Vec::from_iter(changes.iter().map(|change| format!("{name}: {change}")))
        };
        self.plan(settings, workloads, &mounts).into_iter().flat_map(describe).collect()
    }

    /// Encloses the Harvest work, and tells the guard's threads who is on the machine. It journals
    /// each change before it gives it to `apply`. Returns notes for the operator.
    pub fn round(
        &mut self,
        settings: &config::Guard,
        workloads: &[Workload],
        journal: &Journal,
        mut apply: impl FnMut(&str, &[Change]),
    ) -> Vec<String> {
        let mounts = Mounts::find(&self.sysroot);
        self.lookups.refresh(&self.sysroot, &mounts, workloads);
        // The second pass works inside the groups that the first has made.
        for _ in 0..2 {
            let plans = self.plan(settings, workloads, &mounts);
            if let Err(error) = self.save(journal) {
                self.enclosures.values_mut().for_each(Enclosure::forget_plan);
                self.lookups.affect_all = true;
                return vec![format!("the guard takes on no new work for now: {error}")];
            }
            plans.iter().for_each(|(name, changes)| apply(name, changes));
            if plans.is_empty() {
                break;
            }
        }
        self.lookups.affect_all = false;
        self.post_roster(settings, workloads, &mounts)
    }

    fn post_roster(
        &mut self,
        settings: &config::Guard,
        workloads: &[Workload],
        mounts: &Mounts,
    ) -> Vec<String> {
        let mut jobs = Vec::new();
        let mut notes = self.board.findings.lock().refusals.clone();
        let network_note = self.board.findings.lock().network_note.clone();
        for workload in restrainable(settings, workloads) {
            let Some(enclosure) = self.enclosures.get_mut(workload.source()) else { continue };
            jobs.push(JobEntry {
                name: workload.name().into(),
                source: workload.source().clone(),
                parts: enclosure.jobs(workload, mounts),
                cores_used: workload.meter.cores_used(),
                threads: workload.meter.busiest(SAMPLED_THREADS),
            });
            notes.extend(enclosure.note().map(|note| (workload.name().into(), note.into())));
        }
        // A function server that has the machine to itself needs no watching.
        let is_watched = |it: &&Workload| {
            let is_alone = it.is_server() && workloads.len() == 1;
            it.is_primary() && (!is_alone || it.limits.latency_target.is_some())
        };
        let entry = |workload: &Workload| {
            let membership = self.lookups.memberships.get(workload.source());
            PrimaryEntry {
                name: workload.name().into(),
                limits: workload.limits,
                threads: workload.meter.busiest(SAMPLED_THREADS),
                own_group: membership.and_then(|it| mounts.own_group(workload.source(), it)),
                memory_group: membership.and_then(|it| it.memory.clone()),
            }
        };
        let primaries = workloads.iter().filter(is_watched).map(entry).collect();
        let disks = self.lookups.disks.clone();
        self.board.post(Roster { settings: settings.clone(), disks, primaries, jobs });
        notes
            .into_iter()
            .map(|(name, note)| format!("{name}: {note}"))
            .chain(network_note)
            .collect()
    }

    fn save(&mut self, journal: &Journal) -> Result<(), JournalError> {
        if !self.may_be_unsaved {
            return Ok(());
        }
        let mut undos = self.leftovers.clone();
        undos.extend(self.controllers.undos());
        undos.extend(self.enclosures.values().flat_map(Enclosure::undos));
        if undos != self.saved {
            journal.save(Section::Guard, &undos)?;
            self.saved = undos;
        }
        self.may_be_unsaved = false;
        Ok(())
    }

    pub fn report(&self, primary: &str, latency: Duration) {
        self.board.report(primary, latency);
    }

    /// Each Primary's step on the ladder of cores, by name.
    pub fn core_steps(&self) -> BTreeMap<String, usize> {
        self.board.findings.lock().core_steps.clone()
    }

    pub fn episodes(&self) -> Vec<Episode> {
        self.history.as_ref().map(History::episodes).unwrap_or_default()
    }

    pub fn status(&self, primary: &Workload) -> GuardStatus {
        let name = primary.name();
        let episodes = self.history.as_ref().map(|it| it.counts(name)).unwrap_or_default();
        let findings = self.board.findings.lock();
        let report = findings.reports.get(name).filter(|(_, at)| at.elapsed() < REPORT_LIFE);
        GuardStatus {
            pressures: findings.pressures.get(name).cloned().unwrap_or_default(),
            latency_target_us: primary.settings().latency_target_us.map(u32::from),
            reported_latency_us: report
                .and_then(|(latency, _)| latency.as_micros().try_into().ok()),
            episodes,
        }
    }

    pub fn restraint(&self, job: &Workload) -> RestraintStatus {
        let is_paused = job.batch_group().is_some_and(|group| batch::is_paused(&group));
        let findings = self.board.findings.lock();
        RestraintStatus {
            is_paused,
            memory_limit: findings.memory_limits.get(job.name()).copied(),
            ..findings.restraints.get(job.name()).cloned().unwrap_or_default()
        }
    }

    /// Ends the threads, and lifts every restraint.
    pub fn stop(self, journal: &Journal, restored: &mut Restored) -> Result<(), JournalError> {
        self.board.close();
        drop(self.history);
        self.threads.into_iter().for_each(|thread| drop(thread.join()));
        let mut undos = self.leftovers;
        undos.extend(self.controllers.undos());
        undos.extend(self.enclosures.into_values().flat_map(Enclosure::release));
        journal.save(Section::Guard, &undo::all(undos, restored))
    }
}

impl Lookups {
    fn refresh(&mut self, sysroot: &Path, mounts: &Mounts, workloads: &[Workload]) {
        let mut known = std::mem::take(&mut self.memberships);
        let mut has_news = self.made_at.is_none_or(|then| then.elapsed() >= LOOKUP_LIFE);
        if has_news {
            self.made_at = Some(Instant::now());
            self.disks = Disk::all(sysroot);
            known.clear();
        }
        for primary in workloads.iter().filter(|it| it.is_primary()) {
            let read = || {
                let &tid = primary.tracker.threads.keys().next()?;
                has_news = true;
                Some((primary.source().clone(), mounts.membership(tid)))
            };
            self.memberships.extend(known.remove_entry(primary.source()).or_else(read));
        }
        if has_news || !known.is_empty() {
            let own = mounts.membership(nix::unistd::Pid::this().as_raw());
            let protected = self.memberships.values().chain([&own]).flat_map(Membership::groups);
            let before = std::mem::replace(&mut self.protected, protected.collect());
            self.affect_all |= before != self.protected;
        }
    }
}
