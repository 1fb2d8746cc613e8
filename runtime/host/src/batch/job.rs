//! A job as any process can find it, from its top-level group.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, flock};
use serde::Serialize;

use super::attributes::{self, ADOPTED, GROUPS, Losses, NAME};
use super::group::{Adopted, Group};
use super::processes;
use crate::cgroup::{CgroupError, CpuGroup, is_abandoned};
use crate::sysfs::{folders_in, name_of};

/// The launcher's process id follows.
pub const GROUP_PREFIX: &str = "manx-batch-";
/// How long the kernel is given to kill or freeze processes, which may be waiting for a disk.
pub(super) const KERNEL_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum PauseError {
    #[error("pausing needs cgroup v2, or its tree at /sys/fs/cgroup/unified, and the job has none")]
    NoFreezer,
    #[error(transparent)]
    Cgroup(#[from] CgroupError),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Running,
    /// By the user.
    Paused,
    /// By the guard.
    Frozen,
}

/// A row of `manx job list`.
#[derive(Debug, Serialize)]
pub struct JobStatus {
    pub name: String,
    pub state: JobState,
    pub processes: usize,
    pub cpu_seconds: Option<f64>,
    pub peak_memory_bytes: Option<u64>,
    pub losses: Losses,
    pub group: PathBuf,
    pub adopted: Vec<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct Job {
    /// Its own groups. The first is the top-level group in the CPU controller's tree.
    pub(super) groups: Vec<Group>,
}

impl Job {
    /// Every job that has a group, including any that is abandoned.
    pub fn all(top: &CpuGroup) -> Vec<Self> {
        let job = |path: PathBuf| {
            let recorded = attributes::get(&path, GROUPS).filter(|all: &Vec<_>| !all.is_empty());
            let only = Group { tree: top.path().into(), controller: top.controller().into(), path };
            Self { groups: recorded.unwrap_or(vec![only]) }
        };
        folders_in(top.path()).into_iter().filter(|path| is_job(path)).map(job).collect()
    }

    /// The jobs that still have a launcher or a keeper. Any other is killed and removed.
    pub fn live(top: &CpuGroup) -> Vec<Self> {
        let mut jobs = Self::all(top);
        jobs.retain(|job| {
            let Some(_lock) = job.lock_if_abandoned() else { return true };
            job.destroy();
            false
        });
        jobs
    }

    /// A launcher takes the lock, and then records its groups. Until then, its id speaks for it.
    fn lock_if_abandoned(&self) -> Option<File> {
        let has_locked = attributes::get::<Vec<Group>>(self.top(), GROUPS).is_some();
        (has_locked || is_abandoned(self.id())).then(|| try_lock(self.top()))?
    }

    pub(super) fn top(&self) -> &Path {
        &self.groups[0].path
    }

    fn id(&self) -> &str {
        name_of(self.top()).trim_start_matches(GROUP_PREFIX)
    }

    pub fn name(&self) -> String {
        attributes::get(self.top(), NAME).unwrap_or_else(|| format!("batch-{}", self.id()))
    }

    fn adopted(&self) -> Vec<Adopted> {
        let recorded: Vec<Adopted> = attributes::get(self.top(), ADOPTED).unwrap_or_default();
        recorded.into_iter().filter(Adopted::exists).collect()
    }

    fn own_and_adopted(&self) -> impl Iterator<Item = Group> {
        self.groups.iter().cloned().chain(self.adopted().into_iter().map(|adopted| adopted.group))
    }

    /// The name and the group of each Harvest workload that the agent should make of this job.
    pub fn workloads(&self) -> Vec<(String, Group)> {
        let name = self.name();
        let mut adopted: Vec<_> = self.adopted().into_iter().map(|adopted| adopted.group).collect();
        // On v1 a container has a group in several trees, and the CPU controller's stands for all.
        adopted.sort_by_key(|group| group.tree != self.groups[0].tree);
        let mut workloads = vec![(name.clone(), self.groups[0].clone())];
        // A job that this one started is a workload already.
        for group in adopted.into_iter().filter(|group| !is_job(&group.path)) {
            let name = format!("{name}/{}", name_of(&group.path));
            let is_twin = |(_, other): &(String, Group)| {
                other.path.strip_prefix(&other.tree) == group.path.strip_prefix(&group.tree)
            };
            if !workloads.iter().any(is_twin) {
                workloads.push((name, group));
            }
        }
        workloads
    }

    pub fn status(&self) -> JobStatus {
        let groups: Vec<_> = self.own_and_adopted().collect();
        let mut processes: Vec<_> = groups.iter().flat_map(Group::processes).collect();
        processes.sort_unstable();
        processes.dedup();
        let total =
            |of: fn(&Group) -> Option<u64>| groups.iter().filter_map(of).reduce(|a, b| a + b);
        JobStatus {
            name: self.name(),
            state: self.state(),
            processes: processes.len(),
            cpu_seconds: total(Group::cpu_us).map(|us| Duration::from_micros(us).as_secs_f64()),
            peak_memory_bytes: total(Group::peak_memory_bytes),
            losses: attributes::losses(self.top()),
            group: self.top().into(),
            adopted: groups.into_iter().skip(self.groups.len()).map(|group| group.path).collect(),
        }
    }

    pub(super) fn state(&self) -> JobState {
        if attributes::is_paused(self.top()) {
            JobState::Paused
        } else if self.own_and_adopted().any(|group| group.is_frozen()) {
            JobState::Frozen
        } else {
            JobState::Running
        }
    }

    /// Freezes the job until it is resumed, and waits a little for its processes to stop.
    pub fn pause(&self) -> Result<(), PauseError> {
        self.set_paused(true)?;
        let is_freezing =
            |group: Group| group.read("cgroup.events").is_some_and(|it| it.contains("frozen 0"));
        retry(KERNEL_PATIENCE, || !self.own_and_adopted().any(is_freezing));
        Ok(())
    }

    pub fn resume(&self) -> Result<(), PauseError> {
        self.set_paused(false)
    }

    fn set_paused(&self, is_paused: bool) -> Result<(), PauseError> {
        if !self.groups.iter().any(Group::is_v2) {
            return Err(PauseError::NoFreezer);
        }
        // The keeper reads this flag after it records an adoption, so no new group is missed.
        attributes::set_paused(self.top(), is_paused)?;
        for group in self.own_and_adopted().filter(Group::is_v2) {
            group.set_paused(is_paused).or_else(|error| match group.path.exists() {
                true => Err(error),
                false => Ok(()),
            })?;
        }
        Ok(())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.groups.iter().all(|group| group.processes().is_empty())
    }

    /// Sends SIGKILL, which also ends a frozen process, to everything in the job's own groups.
    pub(super) fn kill(&self) {
        for group in &self.groups {
            if group.write("cgroup.kill", "1").is_err() {
                group.processes().into_iter().for_each(processes::kill);
            }
        }
    }

    /// Ends a job that has no keeper to say which processes are its own. Other work may have joined
    /// an adopted group since, so only processes with the job's OOM score are killed there.
    pub(super) fn destroy(&self) {
        let adopted = self.adopted();
        retry(KERNEL_PATIENCE, || {
            self.kill();
            let members = adopted.iter().flat_map(|adopted| adopted.group.processes());
            let left: Vec<_> = members.filter(|&pid| processes::has_job_score(pid)).collect();
            left.iter().copied().for_each(processes::kill);
            left.is_empty() && self.is_empty()
        });
        adopted.iter().filter(|adopted| !adopted.group.remove()).for_each(Adopted::release);
        self.remove();
    }

    /// The top-level group goes last, since it records where the others are.
    pub(super) fn remove(&self) {
        let remove_all = || self.groups.iter().rev().all(Group::remove);
        // A process leaves the kernel's lists a moment before its group can be removed.
        let may_succeed = || nix::unistd::geteuid().is_root() && self.is_empty();
        retry(KERNEL_PATIENCE, || remove_all() || !may_succeed());
    }
}

fn is_job(group: &Path) -> bool {
    name_of(group).starts_with(GROUP_PREFIX)
}

/// The lock lasts until every process that has the returned file closes it.
pub(super) fn try_lock(folder: &Path) -> Option<File> {
    File::open(folder).ok().filter(|it| flock(it, FlockOperation::NonBlockingLockExclusive).is_ok())
}

/// Repeats `attempt` until it returns true, or for at most `patience`.
pub(super) fn retry(patience: Duration, mut attempt: impl FnMut() -> bool) {
    let deadline = Instant::now() + patience;
    while !attempt() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
}
