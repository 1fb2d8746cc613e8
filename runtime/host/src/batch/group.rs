//! One cgroup of a job, in one tree.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::attributes;
use crate::cgroup::{CgroupError, refused, subtree};
use crate::sysfs::{read_value, write_value};
use crate::thread::{Tid, ids_in};

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Group {
    /// Where the tree is mounted.
    pub tree: PathBuf,
    /// The tree's name in `/proc/PID/cgroup`: a v1 controller, or "" for the v2 tree.
    pub controller: String,
    /// The group's folder, which starts with `tree`.
    pub path: PathBuf,
}

impl Group {
    pub(super) fn is_v2(&self) -> bool {
        self.controller.is_empty()
    }

    /// The kernel numbers the groups of a tree in the order in which they are made.
    pub(super) fn inode(&self) -> Option<u64> {
        self.path.metadata().ok().map(|metadata| metadata.ino())
    }

    pub(super) fn read(&self, file: &str) -> Option<String> {
        read_value(self.path.join(file))
    }

    pub(super) fn write(&self, file: &str, value: &str) -> Result<(), CgroupError> {
        let path = self.path.join(file);
        write_value(&path, value).map_err(refused("write", &path))
    }

    /// The processes here and in every group below.
    pub(super) fn processes(&self) -> Vec<Tid> {
        subtree(&self.path).flat_map(|group| ids_in(group.join("cgroup.procs"))).collect()
    }

    /// Removes the group and those below it. Returns false while one holds a process.
    pub(super) fn remove(&self) -> bool {
        for group in Vec::from_iter(subtree(&self.path)).iter().rev() {
            let _ = fs::remove_dir(group);
        }
        !self.path.exists()
    }

    pub(super) fn is_frozen(&self) -> bool {
        self.read("cgroup.freeze").as_deref() == Some("1")
    }

    /// Freezes or thaws a v2 group. The flag goes first, so the guard never thaws a paused group.
    pub(super) fn set_paused(&self, is_paused: bool) -> Result<(), CgroupError> {
        attributes::set_paused(&self.path, is_paused)?;
        self.write("cgroup.freeze", if is_paused { "1" } else { "0" })
    }

    /// Whether the kernel has killed a process here, or below, for want of memory.
    pub(super) fn has_memory_kills(&self) -> bool {
        let has_kills = |file: &Path| counter(file, "oom_kill").is_some_and(|kills| kills > 0);
        match self.controller.as_str() {
            "" => has_kills(&self.path.join("memory.events")),
            "memory" => subtree(&self.path).any(|at| has_kills(&at.join("memory.oom_control"))),
            _ => false,
        }
    }

    pub(super) fn peak_memory_bytes(&self) -> Option<u64> {
        let file = if self.is_v2() { "memory.peak" } else { "memory.max_usage_in_bytes" };
        self.read(file)?.parse().ok()
    }

    pub(super) fn cpu_us(&self) -> Option<u64> {
        counter(&self.path.join("cpu.stat"), "usage_usec")
    }

    /// Writing `0` to the returned file moves the writer into the group.
    pub(super) fn entrance(&self) -> io::Result<fs::File> {
        fs::File::options().write(true).open(self.path.join("cgroup.procs"))
    }
}

/// One value of a file whose lines are `KEY NUMBER`.
fn counter(file: &Path, key: &str) -> Option<u64> {
    let value = |line: &str| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok();
    read_value(file)?.lines().find_map(value)
}

/// A group that the job's own processes made and moved to, such as a container's.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Adopted {
    pub group: Group,
    /// Tells the group from a later one with the same path.
    inode: u64,
    /// Its CPU weight, if the job made it idle. Clearing `cpu.idle` resets the weight.
    weight: Option<String>,
}

impl Adopted {
    pub fn new(group: Group) -> Option<Self> {
        let can_idle = group.read("cpu.idle").as_deref() != Some("1");
        let weight = group.read(weight_file(&group)).filter(|_| can_idle);
        Some(Self { inode: group.inode()?, group, weight })
    }

    pub fn exists(&self) -> bool {
        self.group.inode() == Some(self.inode)
    }

    /// Makes the group idle, or gives it the least weight on a kernel that has no `cpu.idle`.
    pub fn make_idle(&self) {
        if self.weight.is_some() && self.group.write("cpu.idle", "1").is_err() {
            let least = if self.group.is_v2() { "1" } else { "2" };
            let _ = self.group.write(weight_file(&self.group), least);
        }
    }

    /// Gives the group back as it was found.
    pub fn release(&self) {
        if let Some(weight) = &self.weight {
            let _ = self.group.write("cpu.idle", "0");
            let _ = self.group.write(weight_file(&self.group), weight);
        }
        if attributes::is_paused(&self.group.path) {
            let _ = self.group.set_paused(false);
        }
    }
}

fn weight_file(group: &Group) -> &'static str {
    if group.is_v2() { "cpu.weight" } else { "cpu.shares" }
}
