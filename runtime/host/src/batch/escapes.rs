//! Follows processes that leave a job's groups.
//!
//! A container runtime moves its container to a new group, whose limits the container should keep.
//! The job adopts such a group. A process that goes anywhere else is moved back.

use std::collections::HashSet;
use std::path::Path;

use nix::unistd::Pid;

use super::attributes::{self, ADOPTED};
use super::group::{Adopted, Group};
use super::job::Job;
use super::processes::{may_be_descendant, pid_namespace};
use crate::cgroup::{path_in, threads_below};
use crate::process::Process;
use crate::sysfs::name_of;
use crate::thread::{self, Thread, Tid};

/// The agent moves Harvest work to such groups, and would only move it there again.
const AGENTS_PREFIX: &str = "manx-harvest-";

#[derive(Debug)]
pub(super) struct EscapeWatch<'a> {
    pub job: &'a Job,
    adopted: Vec<Adopted>,
}

impl<'a> EscapeWatch<'a> {
    pub fn new(job: &'a Job) -> Self {
        Self { job, adopted: Vec::new() }
    }

    /// The job's own groups, and those that it has adopted.
    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.job.groups.iter().chain(self.adopted.iter().map(|adopted| &adopted.group))
    }

    pub fn follow(&mut self, processes: &[Process]) {
        self.release_unfit();
        for own in &self.job.groups {
            let in_tree = self.groups().filter(|group| group.tree == own.tree);
            let inside: HashSet<_> = in_tree.flat_map(|group| threads_below(&group.path)).collect();
            for process in processes {
                // A zombie is in no group, and each attempt to move one takes a global lock.
                let has_left = |tid: &Tid| !inside.contains(tid) && Thread::read(*tid).is_some();
                if let Some(tid) = process.threads.iter().copied().find(has_left) {
                    self.recapture(process.pid, tid, own);
                }
            }
        }
    }

    /// Gives back the groups that are empty, and those that other work has joined. Pausing or
    /// killing such a group would hit that work.
    fn release_unfit(&mut self) {
        let before = self.adopted.len();
        self.adopted.retain(Adopted::exists);
        self.adopted.retain(|adopted| {
            let is_fit = holds_only_the_job(&adopted.group);
            if !is_fit {
                adopted.release();
            }
            is_fit
        });
        if self.adopted.len() != before {
            self.record();
        }
    }

    fn recapture(&mut self, pid: Tid, tid: Tid, own: &Group) {
        let membership = thread::membership(tid);
        let Some(path) = path_in(&membership, &own.controller) else { return };
        let group = Group { path: own.tree.join(path), ..own.clone() };
        let is_inside = path.split('/').any(|part| part == name_of(&own.path))
            || self.adopted.iter().any(|adopted| group.path.starts_with(&adopted.group.path));
        if is_inside || path.starts_with(AGENTS_PREFIX) {
            return;
        }
        let can_adopt = |group: &Group| group.inode() > own.inode() && holds_only_the_job(group);
        // Under systemd, a container is in a subgroup of the scope that has its limits.
        let scope = group.path.ancestors().find(|at| name_of(at).ends_with(".scope"));
        let scope = scope.map(|at: &Path| Group { path: at.into(), ..own.clone() });
        match scope.into_iter().chain([group]).find(can_adopt).and_then(Adopted::new) {
            Some(adopted) => self.adopt(adopted),
            None => _ = own.write("cgroup.procs", &pid.to_string()),
        }
    }

    fn adopt(&mut self, adopted: Adopted) {
        self.adopted.push(adopted.clone());
        self.record();
        adopted.make_idle();
        let group = adopted.group;
        let is_paused = || attributes::is_paused(self.job.top());
        if group.is_v2() && is_paused() {
            let _ = group.set_paused(true);
            // The user may have resumed the job in between.
            if !is_paused() {
                let _ = group.set_paused(false);
            }
        }
    }

    fn record(&self) {
        let _ = attributes::set(self.job.top(), ADOPTED, &self.adopted);
    }

    /// Removes the job's groups. Adopted ones too if the job was killed, since their maker is dead.
    pub fn finish(&self, was_killed: bool) {
        for adopted in self.adopted.iter().filter(|adopted| adopted.exists()) {
            if !(was_killed && adopted.group.remove()) {
                adopted.release();
            }
        }
        self.job.remove();
    }
}

/// False for an empty group. A process that has entered one of the job's containers, as with
/// `podman exec`, counts as the job's.
fn holds_only_the_job(group: &Group) -> bool {
    let (ours, others): (Vec<_>, Vec<_>) =
        group.processes().into_iter().partition(|&pid| may_be_descendant(pid));
    let is_in_our_container = |pid: Tid| {
        let namespace = pid_namespace(pid);
        namespace != pid_namespace(Pid::this().as_raw())
            && (namespace.is_none() || ours.iter().any(|&our| pid_namespace(our) == namespace))
    };
    !ours.is_empty() && others.into_iter().all(is_in_our_container)
}
