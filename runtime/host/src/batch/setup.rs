//! Makes a job's groups.
//!
//! The kernel shares a core between groups first and between a group's tasks second. SCHED_IDLE
//! therefore yields only inside its own cgroup or session, and an idle group only to its siblings.
//! So the job's group in the CPU controller's tree is at the top. In the other trees of a hybrid
//! machine it is under the caller's group, whose limits then still hold.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use nix::unistd::Pid;

use super::attributes::{self, GROUPS, NAME};
use super::group::Group;
use super::job::{GROUP_PREFIX, Job, KERNEL_PATIENCE, retry, try_lock};
use super::{BatchError, JobName, limits};
use crate::cgroup::{CgroupError, CpuGroup, path_in, refused};
use crate::sysfs::name_of;
use crate::thread;

/// The folder and the controller of each tree in which the job's group is nested.
const NESTED: [(&str, &str); 3] = [("memory", "memory"), ("blkio", "blkio"), ("unified", "")];
/// No process id is this high.
const PID_LIMIT: i64 = 1 << 22;

/// Why a job is less harmless than it should be.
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
    #[error("{0}. The job stays in the caller's group in that tree, and is not restrained there")]
    NoNestedGroup(CgroupError),
    #[error("{0}. Without CAP_SYS_ADMIN, the job has its default name and cannot be paused")]
    NoAttributes(CgroupError),
}

/// A job whose groups this process has made.
#[derive(Debug)]
pub(super) struct OwnedJob {
    pub job: Job,
    /// Tells others that the job is live. The launcher and the keeper share it.
    _lock: Option<File>,
}

/// Returns `None` if the job can have no group. `limitations` then says why.
pub(super) fn create(
    sysroot: &Path,
    name: Option<&JobName>,
    limitations: &mut Vec<Limitation>,
) -> Result<Option<OwnedJob>, BatchError> {
    let created = match CpuGroup::top(sysroot) {
        Ok(top) => {
            // Launchers take turns, so that two cannot claim one name. Any user can hold this
            // lock, so the wait for it is bounded.
            let mut turn = None;
            retry(KERNEL_PATIENCE, || {
                turn = try_lock(top.path());
                turn.is_some()
            });
            let others = Job::live(&top);
            if let Some(name) = name.filter(|name| others.iter().any(|job| job.name() == name.0)) {
                return Err(BatchError::NameTaken(name.0.clone()));
            }
            create_groups(&top, name, limitations)
        }
        Err(error) => Err(error),
    };
    Ok(created.map_err(|error| *limitations = vec![Limitation::NoGroup(error)]).ok())
}

fn create_groups(
    top: &CpuGroup,
    name: Option<&JobName>,
    limitations: &mut Vec<Limitation>,
) -> Result<OwnedJob, CgroupError> {
    // An earlier launcher with this id may have left processes that are still running.
    let mut id = i64::from(Pid::this().as_raw());
    while top.path().join(format!("{GROUP_PREFIX}{id}")).exists() {
        id += PID_LIMIT;
    }
    let idle = top.child(&format!("{GROUP_PREFIX}{id}"));
    idle.create()?;
    let lock = try_lock(idle.path());
    let first = Group {
        tree: top.path().into(),
        controller: top.controller().into(),
        path: idle.path().into(),
    };
    limitations.extend(set_up_top(top, &idle, &first).inspect_err(|_| _ = first.remove())?);

    // The nested groups are recorded before they are made, so that a crash cannot lose one.
    let nested = nested_groups(&first);
    let mut job = Job { groups: [vec![first], nested.clone()].concat() };
    let recorded = attributes::set(idle.path(), GROUPS, &job.groups)
        .and_then(|()| name.map_or(Ok(()), |name| attributes::set(idle.path(), NAME, &name.0)))
        .map_err(refused("set an attribute of", idle.path()));
    limitations.extend(recorded.err().map(Limitation::NoAttributes));
    for group in nested {
        if let Err(error) = create_nested(&group) {
            group.remove();
            job.groups.retain(|other| *other != group);
            let _ = attributes::set(idle.path(), GROUPS, &job.groups);
            limitations.push(Limitation::NoNestedGroup(error));
        }
    }
    Ok(OwnedJob { job, _lock: lock })
}

fn set_up_top(
    top: &CpuGroup,
    idle: &CpuGroup,
    group: &Group,
) -> Result<Option<Limitation>, CgroupError> {
    group.entrance().map_err(refused("enter", &group.path))?;
    if let Some(home) = own_group(&group.tree, &group.controller) {
        limits::copy(&home, group)?;
    }
    // Only v2 has this. On v1 the keeper kills the rest of the job.
    let _ = group.write("memory.oom.group", "1");
    match idle.set_idle() {
        Ok(()) => Ok((!top.is_top_of_machine()).then_some(Limitation::InsideContainer)),
        Err(error) => idle.set_least_weight().map(|()| Some(Limitation::NoIdleSetting(error))),
    }
}

fn nested_groups(first: &Group) -> Vec<Group> {
    let nested = |(folder, controller): (&str, &str)| {
        let tree = first.tree.with_file_name(folder);
        let path = own_group(&tree, controller)?.join(name_of(&first.path));
        Some(Group { tree, controller: controller.into(), path })
    };
    NESTED.into_iter().filter(|_| !first.is_v2()).filter_map(nested).collect()
}

fn create_nested(group: &Group) -> Result<(), CgroupError> {
    fs::create_dir(&group.path).map_err(refused("create", &group.path))?;
    // Of the limits in these trees, only v1's throttles are not inherited.
    let home = group.path.parent().filter(|_| group.controller == "blkio");
    home.map_or(Ok(()), |home| limits::copy(home, group))
}

/// This process's group in a tree, if the tree is mounted.
fn own_group(tree: &Path, controller: &str) -> Option<PathBuf> {
    let group = tree.join(path_in(&thread::membership(Pid::this().as_raw()), controller)?);
    // A container may have its own group mounted as the top.
    [group, tree.into()].into_iter().find(|folder| folder.join("cgroup.procs").exists())
}
