//! Puts a Harvest workload in the cgroups through which the guard measures and restrains it.
//!
//! Groups that the workload already has to itself are used as they are. Any other is made inside
//! the group that the work is in, so that the work stays under its owner's limits.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use manx_host::cgroup::processes_below;
use manx_host::disks;
use manx_host::memory::MemoryGroup;
use manx_host::sysfs::{folders_in, name_of, read_value};
use manx_host::thread::{self, Tid};

use super::job::{Job, JobGroups};
use super::mounts::Mounts;
use super::undo::{self, KILL_FIRST, Undo};
use crate::harvest::change::Change;
use crate::harvest::record::IdleCgroup;
use crate::journal::Restored;
use crate::workloads::Workload;

#[derive(Debug, Default)]
pub(super) struct Enclosure {
    /// The workload's group in the v2 tree.
    top: Option<PathBuf>,
    /// Set if the agent made that group.
    made: Option<IdleCgroup>,
    /// By their groups in the v2 tree.
    parts: BTreeMap<PathBuf, Part>,
    /// What the last plan was made for. While these stay the same, there is nothing to do.
    threads: BTreeSet<Tid>,
    protected: Vec<PathBuf>,
    is_settled: bool,
}

/// One unit of the workload, which is limited, frozen and killed as a whole.
#[derive(Debug, Default)]
struct Part {
    processes: BTreeSet<Tid>,
    /// Its group in each v1 tree, by controller.
    legacy: BTreeMap<&'static str, PathBuf>,
    made: BTreeMap<&'static str, IdleCgroup>,
    usual_oom_score: Option<i32>,
    other_oom_scores: BTreeMap<Tid, i32>,
    job: Option<Arc<Job>>,
}

/// The cgroup v2 controllers that the agent has enabled, each with the group that it did so in.
#[derive(Debug, Default)]
pub(super) struct Controllers(Vec<(PathBuf, &'static str)>);

impl Controllers {
    /// Enables the memory and io controllers in every group from `top` down to `group`.
    fn enable(&mut self, top: &Path, group: &Path) -> Vec<Change> {
        let lists = |file: PathBuf, name: &str| {
            read_value(file).is_some_and(|all| all.split(' ').any(|it| it == name))
        };
        let parents =
            Vec::from_iter(group.ancestors().skip(1).take_while(|it| it.starts_with(top)));
        let mut changes = Vec::new();
        for name in
            ["memory", "io"].into_iter().filter(|name| lists(top.join("cgroup.controllers"), name))
        {
            for parent in parents.iter().rev() {
                let path = parent.join("cgroup.subtree_control");
                if !lists(path.clone(), name) {
                    let entry = (parent.to_path_buf(), name);
                    self.0.extend((!self.0.contains(&entry)).then_some(entry));
                    changes.push(Change::Write { path, value: format!("+{name}") });
                }
            }
        }
        changes
    }

    pub fn undos(&self) -> impl Iterator<Item = Undo> {
        self.0
            .iter()
            .map(|(parent, name)| Undo::Controller { parent: parent.clone(), name: (*name).into() })
    }
}

/// The groups, in every tree, that a Primary or the agent is in.
pub(super) type Protected = BTreeSet<PathBuf>;

/// The protected groups at or below `group`.
fn protected_in<'a>(
    group: &'a Path,
    protected: &'a Protected,
) -> impl Iterator<Item = &'a PathBuf> {
    let later = protected.range::<Path, _>((Bound::Included(group), Bound::Unbounded));
    later.take_while(move |it| it.starts_with(group))
}

fn holds_any(group: &Path, protected: &Protected) -> bool {
    protected_in(group, protected).next().is_some()
}

/// The units at or below `group` that hold nothing protected. A slice is not a unit of work.
fn units(group: PathBuf, protected: &Protected) -> Vec<PathBuf> {
    let children = folders_in(&group);
    let is_slice = name_of(&group).ends_with(".slice") && !children.is_empty();
    if !is_slice && !holds_any(&group, protected) {
        return vec![group];
    }
    children.into_iter().flat_map(|child| units(child, protected)).collect()
}

/// The group, at or above `current`, that has one of those names.
fn named_above(current: &Path, names: &[&str]) -> Option<PathBuf> {
    current.ancestors().find(|group| names.contains(&name_of(group))).map(Path::to_owned)
}

/// Plans to move a process into a group of the agent's, which is made beside the first to come.
fn gather(made: &mut IdleCgroup, pid: Tid, current: &Path, changes: &mut Vec<Change>) {
    if current.starts_with(&made.group) {
        return;
    }
    let creation = Change::CreateGroup(made.group.clone());
    changes.extend((!made.group.exists() && !changes.contains(&creation)).then_some(creation));
    if made.origins.iter().all(|(known, _)| *known != pid) && made.group.parent() != Some(current) {
        made.origins.push((pid, current.into()));
    }
    changes.push(Change::Move { pid, group: made.group.clone() });
}

/// A group inside `current`. Processes whose origin is not listed go back to the first entry's.
fn new_group(current: &Path, name: &str) -> IdleCgroup {
    IdleCgroup { group: current.join(name), origins: vec![(0, current.into())] }
}

fn release_parts(parts: BTreeMap<PathBuf, Part>) {
    let mut restored = Restored::default();
    undo::all(parts.into_iter().flat_map(Part::release).collect(), &mut restored);
    restored.log_failures();
}

impl Enclosure {
    fn protected_inside(&self, protected: &Protected) -> Vec<PathBuf> {
        let groups = self.top.iter().chain(self.parts.values().flat_map(|it| it.legacy.values()));
        groups.flat_map(|it| protected_in(it, protected)).cloned().collect()
    }

    /// Whether the last plan still holds.
    pub fn is_current(&self, workload: &Workload, protected: &Protected) -> bool {
        self.is_settled
            && self.protected == self.protected_inside(protected)
            && self.threads.iter().eq(workload.tracker.threads.keys())
            && self.parts.values().flat_map(|part| &part.job).all(|job| job.groups.are_there())
    }

    pub fn plan(
        &mut self,
        workload: &Workload,
        mounts: &Mounts,
        protected: &Protected,
        controllers: &mut Controllers,
    ) -> Vec<Change> {
        let threads = &workload.tracker.threads;
        let newcomers =
            Vec::from_iter(threads.keys().copied().filter(|it| !self.threads.contains(it)));
        self.threads = threads.keys().copied().collect();
        self.protected = self.protected_inside(protected);

        let mut changes = self.plan_top(workload, &newcomers, mounts);
        self.is_settled = changes.is_empty() && self.top.is_some();
        let Some(top) = self.top.clone().filter(|_| self.is_settled) else { return changes };
        // A part starts afresh if it has lost a controller, or if a Primary has joined its groups.
        let is_sound = |(_, part): &(PathBuf, Part)| {
            part.job.iter().all(|job| job.groups.are_there())
                && !part.legacy.values().any(|group| holds_any(group, protected))
        };
        let (mut before, unsound) = std::mem::take(&mut self.parts).into_iter().partition(is_sound);
        release_parts(unsound);
        for group in units(top, protected) {
            let mut part = before.remove(&group).unwrap_or_default();
            if !mounts.is_hybrid {
                changes.extend(controllers.enable(&mounts.unified, &group));
            }
            part.plan(&group, mounts, protected, &mut changes);
            self.parts.insert(group, part);
        }
        release_parts(before);
        changes
    }

    /// For a plan that was not carried out, so that the next one starts from the beginning.
    pub fn forget_plan(&mut self) {
        self.threads.clear();
        self.parts.values_mut().for_each(|part| part.processes.clear());
    }

    fn plan_top(&mut self, workload: &Workload, newcomers: &[Tid], mounts: &Mounts) -> Vec<Change> {
        let source = workload.source();
        let own_name = source.own_group_name();
        if self.top.is_none() {
            let names = [source.path().map_or("", name_of), &own_name];
            let names = Vec::from_iter(names.into_iter().filter(|name| !name.is_empty()));
            let Some(member) = self.threads.first().map(|&tid| mounts.membership(tid)) else {
                return Vec::new();
            };
            let current = member.unified.clone().filter(|it| it.join("cgroup.procs").exists());
            let own = |current: &PathBuf| {
                mounts.own_group(source, &member).or_else(|| named_above(current, &names))
            };
            self.top = current.as_ref().and_then(own);
            // On cgroup v2 alone, work that has no group is given an idle one, which is found above.
            if let Some(current) = current.filter(|_| self.top.is_none() && mounts.is_hybrid) {
                self.top = Some(self.made.insert(new_group(&current, &own_name)).group.clone());
            }
        }
        let mut changes = Vec::new();
        if let Some(made) = &mut self.made {
            let inside = BTreeSet::from_iter(manx_host::cgroup::threads_below(&made.group));
            let outside = newcomers.iter().filter(|tid| !inside.contains(tid));
            for pid in BTreeSet::from_iter(outside.filter_map(|&tid| thread::process_of(tid))) {
                let Some(current) = mounts.membership(pid).unified else { continue };
                gather(made, pid, &current, &mut changes);
            }
        }
        changes
    }

    /// The parts, as the guard's threads see them. Call this once the plan has been carried out.
    pub fn jobs(&mut self, workload: &Workload, mounts: &Mounts) -> Vec<Arc<Job>> {
        let keeps_losses = workload.batch_group();
        let job = |(group, part): (&PathBuf, &mut Part)| {
            let new = || {
                let of = |controller| {
                    if mounts.is_hybrid { part.legacy.get(controller) } else { Some(group) }
                };
                let groups = JobGroups {
                    unified: group.clone(),
                    memory: of("memory").and_then(|folder| MemoryGroup::at(folder)),
                    disks: of("blkio").filter(|folder| disks::has_controller(folder)).cloned(),
                    keeps_losses: keeps_losses.clone(),
                };
                Arc::new(Job::new(groups))
            };
            let job = part.job.clone().unwrap_or_else(new);
            Arc::clone(part.job.insert(job))
        };
        let populated = self.parts.iter_mut().filter(|(_, part)| !part.processes.is_empty());
        populated.map(job).collect()
    }

    /// What the guard cannot do to this workload, and why.
    pub fn note(&self) -> Option<&'static str> {
        let jobs = || self.parts.values().flat_map(|part| &part.job);
        if self.top.is_some() && self.parts.is_empty() && !self.protected.is_empty() {
            Some(
                "the guard can only lend it fewer cores, because its cgroup also holds a Primary or the agent",
            )
        } else if jobs().any(|job| job.groups.memory.is_none()) {
            Some("its memory is not limited, because it is in no cgroup with the memory controller")
        } else if jobs().any(|job| job.groups.disks.is_none()) {
            Some(
                "its use of disks cannot be capped, because it is in no cgroup with io.max or blkio.throttle",
            )
        } else {
            None
        }
    }

    pub fn undos(&self) -> impl Iterator<Item = Undo> {
        let parts = self.parts.iter().flat_map(|(group, part)| part.undos(group));
        self.made.iter().cloned().map(Undo::Group).chain(parts)
    }

    /// Takes the workload away from the guard's threads, and returns what is to be undone.
    pub fn release(self) -> Vec<Undo> {
        let parts = self.parts.into_iter().flat_map(Part::release);
        self.made.into_iter().map(Undo::Group).chain(parts).collect()
    }
}

impl Part {
    fn plan(
        &mut self,
        group: &Path,
        mounts: &Mounts,
        protected: &Protected,
        changes: &mut Vec<Change>,
    ) {
        let before = std::mem::replace(&mut self.processes, processes_below(group).collect());
        self.other_oom_scores.retain(|pid, _| self.processes.contains(pid));
        for pid in Vec::from_iter(self.processes.difference(&before).copied()) {
            if let Some(score) = undo::oom_score(pid).filter(|&score| score != KILL_FIRST) {
                if score != *self.usual_oom_score.get_or_insert(score) {
                    self.other_oom_scores.insert(pid, score);
                }
                changes.push(undo::set_oom_score(pid, KILL_FIRST));
            }
            let membership = mounts.membership(pid);
            for &(controller, _) in &mounts.legacy {
                let Some(current) = membership.of_controller(controller).filter(|it| it.exists())
                else {
                    continue;
                };
                self.legacy.entry(controller).or_insert_with(|| {
                    let own = named_above(current, &[name_of(group)]);
                    own.filter(|own| !holds_any(own, protected)).unwrap_or_else(|| {
                        let inode = group.metadata().map_or(0, |it| it.ino());
                        let made = new_group(current, &format!("manx-harvest-unit-{inode}"));
                        self.made.entry(controller).or_insert(made).group.clone()
                    })
                });
                if let Some(made) = self.made.get_mut(controller) {
                    gather(made, pid, current, changes);
                }
            }
        }
    }

    fn undos(&self, group: &Path) -> Vec<Undo> {
        let scores = self.usual_oom_score.map(|usual| Undo::OomScores {
            group: group.into(),
            usual,
            others: self.other_oom_scores.clone(),
        });
        let made = self.made.values().cloned().map(Undo::Group);
        made.chain(scores).chain([Undo::Overrides(group.into())]).collect()
    }

    fn release((group, part): (PathBuf, Self)) -> Vec<Undo> {
        part.job.iter().for_each(|job| job.release());
        part.undos(&group)
    }
}
