//! Keeps the workloads' threads up to date, by inspecting the workloads that may have changed.

use std::collections::{BTreeMap, BTreeSet};

use manx_host::births::Births;
use manx_host::cgroup::Trees;
use manx_host::clock::monotonic_ns;
use manx_host::cpuset::Cpusets;
use manx_host::process;
use manx_host::thread::{self, Thread, Tid};

use super::Workload;
use super::census::{Census, Locator};
use super::meter::EmulatorMasks;
use super::schedule::{self, Need, Turn};
use crate::harvest::change::Change;
use crate::harvest::record::Mask;

/// With more new ids than this, or more live threads among them, every workload counts as changed.
const MAX_NEW_IDS: usize = 8192;
const MAX_LOCATED: usize = 128;
/// The files that are read to inspect a workload with no threads.
const FILES_INSPECTED: usize = 28;

/// What is known of one workload from its last inspection.
#[derive(Debug, Default)]
pub(crate) struct Inspection {
    pub turn: Turn,
    /// It was inspected in the present round.
    pub is_fresh: bool,
    /// Every thread in it, even those that belong to a narrower workload.
    pub(super) listed: BTreeSet<Tid>,
    /// The list has every thread that began before this time.
    pub listed_ns: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Inspector {
    births: Births,
    pub(super) census: Census,
    rounds: usize,
    last_round_ns: u64,
    /// It grows whenever a workload or a thread comes or goes.
    pub revision: u64,
}

fn cost(workload: &Workload) -> usize {
    let threads = workload.inspection.listed.len();
    // A group lists its threads in one file. A process has a file of children for each thread.
    let listing = if workload.source().path().is_some() { 0 } else { threads };
    // Each vCPU may have a cpuset of its own.
    let cpusets = 2 * workload.tracker.vcpus();
    FILES_INSPECTED + listing + cpusets + threads / 4 + 2 * workload.meter.sample_size()
}

impl Inspector {
    /// Call this when workloads have come, gone or changed places. `gone` may have held threads of
    /// those that remain.
    pub fn renumber(&mut self, workloads: &mut [Workload], gone: &[Workload]) {
        self.census = Census::of(workloads);
        self.revision += 1;
        let released = gone.iter().flat_map(|workload| &workload.inspection.listed);
        for index in released.flat_map(|&tid| self.census.containing(tid)) {
            workloads[index].inspection.turn.ask(Need::Now);
        }
    }

    /// Inspects the workloads that are due. `undo` must act at once on threads that have left one,
    /// since they may be about to join another. Returns false if a workload has ceased to exist.
    pub fn round(
        &mut self,
        workloads: &mut [Workload],
        trees: &Trees,
        cpusets: &Cpusets,
        is_watched: bool,
        undo: impl FnMut(&str, Vec<Change>),
    ) -> bool {
        let (began_ns, locator) = (monotonic_ns(), Locator::default());
        self.rounds += 1;
        self.notice_births(workloads, &locator);
        self.read_totals(workloads, is_watched);
        for workload in &mut *workloads {
            workload.inspection.turn.waited += 1;
            workload.inspection.turn.cost = cost(workload);
            if workload.inspection.turn.need == Need::InTurn {
                workload.inspection.listed_ns = self.last_round_ns;
            }
            if workload.meter.is_sweeping() {
                workload.inspection.turn.ask(Need::Soon);
            }
        }
        self.last_round_ns = began_ns;

        let turns = Vec::from_iter(workloads.iter().map(|workload| workload.inspection.turn));
        let due = schedule::due(&turns, self.rounds, is_watched);
        let inspected = self.list(due, workloads, &locator);
        self.census.adopt_settings(workloads);
        self.read_threads(&inspected, workloads, trees, cpusets, undo);
        let mut empty = inspected.iter().filter(|&&it| workloads[it].inspection.listed.is_empty());
        empty.all(|&index| workloads[index].source().exists())
    }

    fn notice_births(&mut self, workloads: &mut [Workload], locator: &Locator) {
        let recent = self.births.recent();
        for (tid, index) in recent.iter().flat_map(|ids| self.census.within(ids)) {
            workloads[index].tracker.doubtful.insert(tid);
            workloads[index].inspection.turn.ask(Need::Soon);
        }
        let ids = recent.into_iter().flatten();
        let is_unknown = |&tid: &Tid| self.census.containing(tid).next().is_none();
        let unknown = ids.clone().take(MAX_NEW_IDS).filter(is_unknown);
        let alive = Vec::from_iter(unknown.filter(|&tid| thread::exists(tid)).take(MAX_LOCATED));
        let changed = if alive.len() == MAX_LOCATED || { ids }.nth(MAX_NEW_IDS).is_some() {
            Vec::from_iter(0..workloads.len())
        } else {
            alive.into_iter().flat_map(|tid| locator.locate(tid, &self.census, workloads)).collect()
        };
        changed.into_iter().for_each(|index| workloads[index].inspection.turn.ask(Need::Soon));
    }

    fn read_totals(&self, workloads: &mut [Workload], is_watched: bool) {
        let cost = workloads.iter().map(|workload| workload.meter.cost_of_total()).sum();
        let lap = schedule::lap(cost, schedule::METERING_BUDGET, is_watched);
        let in_turn = workloads.iter_mut().skip(self.rounds % lap).step_by(lap);
        in_turn.for_each(|workload| workload.meter.read_total());
    }

    /// Lists the threads of the workloads in `due`. A thread that has joined or left one may belong
    /// to another, so every workload that had it or may have it is listed too. Returns them all.
    fn list(
        &mut self,
        mut due: Vec<usize>,
        workloads: &mut [Workload],
        locator: &Locator,
    ) -> BTreeSet<usize> {
        let mut inspected = BTreeSet::from_iter(due.iter().copied());
        while let Some(index) = due.pop() {
            let listed = workloads[index].tracker.record.members();
            for &tid in listed.symmetric_difference(&workloads[index].inspection.listed) {
                let mut others = Vec::from_iter(self.census.containing(tid));
                if inspected.len() < workloads.len() && thread::exists(tid) {
                    others.extend(locator.locate(tid, &self.census, workloads));
                }
                due.extend(others.into_iter().filter(|&other| inspected.insert(other)));
                self.census.toggle(tid, index);
                self.revision += 1;
            }
            let turn = Turn { need: Need::InTurn, ..Turn::default() };
            workloads[index].inspection =
                Inspection { turn, is_fresh: true, listed, listed_ns: self.last_round_ns };
        }
        inspected
    }

    fn read_threads(
        &self,
        inspected: &BTreeSet<usize>,
        workloads: &mut [Workload],
        trees: &Trees,
        cpusets: &Cpusets,
        mut undo: impl FnMut(&str, Vec<Change>),
    ) {
        let own_threads = process::threads_of(nix::unistd::Pid::this().as_raw());
        let mut readings = Vec::new();
        let mut has_undone = false;
        for &index in inspected {
            let is_server = workloads[index].is_server();
            let is_owned = |tid: &Tid| {
                (is_server || !own_threads.contains(tid))
                    && self.census.owner(*tid, workloads) == Some(index)
            };
            let listed = &workloads[index].inspection.listed;
            let owned = Vec::from_iter(listed.iter().copied().filter(is_owned));
            let is_displaced = owned.is_empty() && !listed.is_empty() && !is_server;
            // Otherwise its cgroup would count the time of narrower workloads, or the agent's.
            let is_whole = owned.len() == listed.len();

            let workload = &mut workloads[index];
            workload.is_displaced = is_displaced;
            if is_displaced {
                (workload.cores, workload.emulator_cores) = Default::default();
            }
            let sample = workload.meter.next_sample();
            workload.tracker.doubtful.extend(&sample);
            let threads = by_id(owned.into_iter().filter_map(|tid| workload.tracker.read(tid)));
            let changes = workload.tracker.release_all_but(&threads, cpusets);
            has_undone |= !changes.is_empty();
            undo(workload.name(), changes);
            readings.push((index, threads, sample, is_whole));
        }
        for (index, mut threads, sample, is_whole) in readings {
            if has_undone {
                threads = by_id(threads.values().filter_map(Thread::with_present_settings));
            }
            let first = threads.values().next();
            let first = first.filter(|_| workloads[index].tracker.threads.is_empty());
            let inherited = first.and_then(|it| self.starters_mask(it, index, workloads, cpusets));
            let Workload { tracker, meter, emulator_cores, placement, .. } = &mut workloads[index];
            tracker.is_unsaved |= inherited.is_some_and(|mask| tracker.record.note_mask(mask));
            tracker.follow(threads, cpusets);
            let pins = placement.confined_to.emulator_pins;
            meter.read_sample(tracker, &sample, EmulatorMasks { owned: *emulator_cores, pins });
            // A group that seems empty may be running processes that no inspection sees.
            let member = tracker.threads.keys().next().copied();
            if !is_whole {
                meter.set_group(None);
            } else if member.is_some() || !meter.has_group() {
                meter.set_group(tracker.record.source.own_v2_group(trees, member));
            }
        }
    }

    /// The agent's mask that a workload's first thread has inherited from another workload, as when
    /// a Primary runs `manx batch`. The thread would otherwise seem pinned to that Primary's cores.
    fn starters_mask(
        &self,
        first: &Thread,
        index: usize,
        workloads: &[Workload],
        cpusets: &Cpusets,
    ) -> Option<Mask> {
        let parent = |&pid: &Tid| thread::parent_of(pid).filter(|&parent| parent > 1);
        let ancestors = std::iter::successors(parent(&first.tid), parent);
        let mut owners = ancestors.filter_map(|pid| self.census.owner(pid, workloads));
        let starter = &workloads[owners.find(|&owner| owner != index)?].tracker.record;
        let original = starter.original_of(first.cores, cpusets.online)?;
        (!workloads[index].is_server()).then_some(Mask { given: first.cores, original })
    }
}

fn by_id(threads: impl Iterator<Item = Thread>) -> BTreeMap<Tid, Thread> {
    threads.map(|thread| (thread.tid, thread)).collect()
}
