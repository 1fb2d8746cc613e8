//! Which workloads contain each thread, and which of them it belongs to.
//!
//! Workloads are named by their indexes in the table.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::path::Path;

use manx_host::sysfs::name_of;
use manx_host::thread::{self, Tid};

use super::{Kind, Workload};
use crate::harvest::discovery::Source;

/// Each thread with each workload that had it when that workload was last inspected.
#[derive(Debug, Default)]
pub(super) struct Census(BTreeSet<(Tid, usize)>);

impl Census {
    pub fn of(workloads: &[Workload]) -> Self {
        let each = workloads.iter().enumerate();
        Self(
            each.flat_map(|(at, it)| it.inspection.listed.iter().map(move |&tid| (tid, at)))
                .collect(),
        )
    }

    pub fn within(
        &self,
        ids: &RangeInclusive<Tid>,
    ) -> impl Iterator<Item = (Tid, usize)> + use<'_> {
        self.0.range((*ids.start(), 0)..=(*ids.end(), usize::MAX)).copied()
    }

    pub fn containing(&self, tid: Tid) -> impl Iterator<Item = usize> {
        self.within(&(tid..=tid)).map(|(_, index)| index)
    }

    /// Records that a thread has joined a workload if it was not there, and otherwise that it left.
    pub fn toggle(&mut self, tid: Tid, index: usize) {
        if !self.0.insert((tid, index)) {
            self.0.remove(&(tid, index));
        }
    }

    /// A thread that two workloads contain belongs to the one that names it most closely.
    pub fn owner(&self, tid: Tid, workloads: &[Workload]) -> Option<usize> {
        let mut containing = self.containing(tid);
        let (first, second) = (containing.next(), containing.next());
        if second.is_none() {
            return first;
        }
        // A descendant that has moved into a group that a rule names belongs to that group's
        // workload.
        let has_left = |index: usize| {
            let Source::Process { pid, .. } = *workloads[index].source() else { return false };
            self.containing(tid).any(|other| {
                workloads[other].source().path().is_some() && !self.0.contains(&(pid, other))
            })
        };
        let candidates = self.containing(tid).filter(|&index| !has_left(index));
        candidates.min_by_key(|&index| workloads[index].precedence())
    }

    /// Gives each function server the settings of the closest Primary rule that contains it.
    pub fn adopt_settings(&self, workloads: &mut [Workload]) {
        workloads.iter_mut().for_each(|workload| workload.has_server = false);
        for index in 0..workloads.len() {
            let server = &workloads[index];
            let (Kind::Server(_), &Source::Process { pid, .. }) = (&server.kind, server.source())
            else {
                continue;
            };
            let mut outer = Vec::from_iter(self.containing(pid).filter(|&other| {
                matches!(workloads[other].kind, Kind::Primary(_))
                    && workloads[other].precedence() >= server.precedence()
            }));
            outer.sort_by_key(|&other| workloads[other].precedence());
            workloads[index].adopted_settings = outer.first().map(|&it| workloads[it].settings());
            outer.into_iter().for_each(|other| workloads[other].has_server = true);
        }
    }
}

/// Finds the workloads that a thread may be in now, without listing any of them.
#[derive(Debug, Default)]
pub(super) struct Locator {
    /// By their paths in any cgroup tree.
    groups: OnceCell<HashMap<Box<Path>, Vec<usize>>>,
    has_processes: OnceCell<bool>,
}

impl Locator {
    pub fn locate(&self, tid: Tid, census: &Census, workloads: &[Workload]) -> Vec<usize> {
        let groups = self.groups.get_or_init(|| by_path(workloads));
        let membership = thread::membership(tid);
        let paths = membership.lines().filter_map(|line| line.splitn(3, ':').nth(2));
        let paths = BTreeSet::from_iter(paths.map(|path| path.trim_start_matches('/')));
        let above = paths.into_iter().flat_map(|path| Path::new(path).ancestors());
        let mut found = Vec::from_iter(above.filter_map(|it| groups.get(it)).flatten().copied());

        let is_process = |workload: &Workload| workload.source().path().is_none();
        if *self.has_processes.get_or_init(|| workloads.iter().any(is_process)) {
            let holding = |pid| census.containing(pid).filter(|&it| is_process(&workloads[it]));
            let parent = |&pid: &Tid| thread::parent_of(pid).filter(|&parent| parent > 1);
            let mut ancestors = std::iter::successors(thread::process_of(tid), parent);
            let known = ancestors.find(|&pid| holding(pid).next().is_some());
            found.extend(known.into_iter().flat_map(holding));
        }
        found
    }
}

fn by_path(workloads: &[Workload]) -> HashMap<Box<Path>, Vec<usize>> {
    let mut groups = HashMap::<_, Vec<_>>::new();
    for (index, workload) in workloads.iter().enumerate() {
        // An orphan cannot be traced to the process that started it, but is in its idle group.
        let idle_cgroup = workload.tracker.record.idle_cgroup.as_ref();
        let path = workload.source().path().or(idle_cgroup.map(|it| Path::new(name_of(&it.group))));
        if let Some(path) = path {
            groups.entry(path.into()).or_default().push(index);
        }
    }
    groups
}
