//! One unit of Harvest work, as the guard's threads share it.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use manx_host::batch::{self, Losses};
use manx_host::cgroup::processes_below;
use manx_host::disks;
use manx_host::memory::{self, MemoryGroup};
use manx_host::sysfs::write_value;
use manx_host::thread::Tid;
use parking_lot::{Mutex, MutexGuard};

use super::brakes::Brakes;
use super::memory_limit::MemoryLimit;

#[derive(Debug)]
pub(super) struct JobGroups {
    pub unified: PathBuf,
    pub memory: Option<MemoryGroup>,
    pub disks: Option<PathBuf>,
    /// For a `manx batch` job, the group from which it reads what the guard has cost it.
    pub keeps_losses: Option<PathBuf>,
}

#[derive(Debug)]
pub(super) struct Job {
    pub groups: JobGroups,
    is_released: AtomicBool,
    brakes: Mutex<Brakes>,
    memory: Mutex<MemoryLimit>,
    losses: Mutex<Losses>,
}

impl JobGroups {
    /// False once a controller has been disabled, as systemd does to those that it does not need.
    pub fn are_there(&self) -> bool {
        self.memory.as_ref().is_none_or(|group| group.limit_file().exists())
            && self.disks.as_deref().is_none_or(disks::has_controller)
    }
}

impl Job {
    pub fn new(groups: JobGroups) -> Self {
        Self {
            brakes: Brakes::new(&groups.unified).into(),
            memory: MemoryLimit::new(&groups.unified).into(),
            groups,
            is_released: AtomicBool::new(false),
            losses: Mutex::default(),
        }
    }

    fn unless_released<'a, T>(&self, part: &'a Mutex<T>) -> Option<MutexGuard<'a, T>> {
        Some(part.lock()).filter(|_| !self.is_released.load(Ordering::Relaxed))
    }

    pub fn brakes(&self) -> Option<MutexGuard<'_, Brakes>> {
        self.unless_released(&self.brakes)
    }

    pub fn memory(&self) -> Option<MutexGuard<'_, MemoryLimit>> {
        self.unless_released(&self.memory)
    }

    /// Once this returns, the guard's threads change nothing more.
    pub fn release(&self) {
        self.is_released.store(true, Ordering::Relaxed);
        drop(self.brakes.lock());
        let mut limit = self.memory.lock();
        // The group may have gone.
        self.groups.memory.iter().for_each(|group| drop(limit.follow_owner(group)));
    }

    pub fn processes(&self) -> impl Iterator<Item = Tid> {
        processes_below(&self.groups.unified)
    }

    pub fn note_losses(&self, change: impl FnOnce(&mut Losses)) {
        let mut losses = self.losses.lock();
        change(&mut losses);
        // The job may have just ended.
        self.groups.keeps_losses.iter().for_each(|it| drop(batch::record_losses(it, &losses)));
    }

    pub fn kill(&self) {
        memory::kill_and_free(self.processes().collect());
        // This catches what was forked meanwhile. Linux has cgroup.kill from 5.14.
        if write_value(&self.groups.unified.join("cgroup.kill"), "1").is_err() {
            memory::kill_and_free(self.processes().collect());
        }
    }
}
