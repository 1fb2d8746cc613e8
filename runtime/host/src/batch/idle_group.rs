//! A top-level idle cgroup for one batch job.
//!
//! The kernel shares a core between groups first and between a group's tasks second. SCHED_IDLE
//! therefore yields only inside its own cgroup or session, and an idle group only to its siblings.

use std::fs::{self, File};
use std::path::Path;

use nix::unistd::Pid;

use crate::cgroup::{CgroupError, CpuGroup, is_abandoned};
use crate::sysfs::{folders_in, name_of};

/// The owner's process id follows, so that a later job can tell a leftover from a live group.
pub const GROUP_PREFIX: &str = "manx-batch-";

/// Why a job yields less than it should.
#[derive(Debug, thiserror::Error)]
pub enum Limitation {
    #[error(
        "{0}. The job runs as SCHED_IDLE, so it yields only to work in its own session or cgroup \
         and takes a fair share from the rest. Run it as root, with the cpu controller enabled, \
         to yield to everything"
    )]
    NoGroup(CgroupError),
    #[error(
        "{0}. The job's cgroup has the least weight instead, so waking work may wait for the end \
         of the job's time slice. Linux 5.15 and later have cpu.idle"
    )]
    NoIdleSetting(CgroupError),
    #[error(
        "only a container's part of the cgroup tree is visible, so the job yields to work in this \
         container alone. Run it on the host to yield to everything"
    )]
    InsideContainer,
}

#[derive(Debug)]
pub(super) struct IdleGroup {
    group: CpuGroup,
    /// The caller's own group, to which processes that outlive the job go back.
    home: CpuGroup,
    pub(super) entrance: File,
}

impl IdleGroup {
    pub(super) fn create(sysroot: &Path) -> Result<(Self, Option<Limitation>), CgroupError> {
        let top = CpuGroup::top(sysroot)?;
        remove_leftovers(&top);
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let home = top.named_in(&membership).unwrap_or_else(|| top.clone());
        let group = top.child(&format!("{GROUP_PREFIX}{}", Pid::this()));
        group.create()?;
        let entrance = group.entrance().inspect_err(|_| drop(group.remove()))?;
        let idle = Self { group, home, entrance };
        idle.group.copy_limits_of(&idle.home)?;
        let limitation = match idle.group.set_idle() {
            Ok(()) => (!top.is_top_of_machine()).then_some(Limitation::InsideContainer),
            Err(error) => {
                idle.group.set_least_weight()?;
                Some(Limitation::NoIdleSetting(error))
            }
        };
        Ok((idle, limitation))
    }
}

impl Drop for IdleGroup {
    fn drop(&mut self) {
        // Members may fork or exit while they are moved. What stays is the next job's leftover.
        for _ in 0..10 {
            if self.group.remove().is_ok() {
                return;
            }
            let _ = self.group.move_members_to(&self.home);
        }
    }
}

/// Removes the empty groups of jobs whose owner was killed.
fn remove_leftovers(top: &CpuGroup) {
    for group in folders_in(top.path()) {
        if name_of(&group).strip_prefix(GROUP_PREFIX).is_some_and(is_abandoned) {
            let _ = fs::remove_dir(group);
        }
    }
}
