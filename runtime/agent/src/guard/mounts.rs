//! The cgroup trees that the guard works in.

use std::path::{Path, PathBuf};

use manx_host::cgroup::path_in;
use manx_host::thread::{self, Tid};

use crate::harvest::discovery::Source;

/// On a hybrid machine, memory and disks have trees of their own. The v2 tree has no controller
/// there, but it still measures pressure, freezes, kills and filters packets.
#[derive(Debug)]
pub(super) struct Mounts {
    pub unified: PathBuf,
    pub is_hybrid: bool,
    /// The v1 trees that are mounted, by controller.
    pub legacy: Vec<(&'static str, PathBuf)>,
}

/// The groups that one process is in.
#[derive(Clone, Debug)]
pub(super) struct Membership {
    pub unified: Option<PathBuf>,
    pub memory: Option<PathBuf>,
    pub blkio: Option<PathBuf>,
}

impl Mounts {
    pub fn find(sysroot: &Path) -> Self {
        let top = sysroot.join("sys/fs/cgroup");
        if top.join("cgroup.subtree_control").exists() {
            return Self { unified: top, is_hybrid: false, legacy: Vec::new() };
        }
        let trees = ["memory", "blkio"].map(|controller| (controller, top.join(controller)));
        let legacy = trees.into_iter().filter(|(_, tree)| tree.join("tasks").exists()).collect();
        Self { unified: top.join("unified"), is_hybrid: true, legacy }
    }

    pub fn membership(&self, tid: Tid) -> Membership {
        let text = thread::membership(tid);
        let unified = path_in(&text, "").map(|path| self.unified.join(path));
        let of = |wanted| match self.legacy.iter().find(|(controller, _)| *controller == wanted) {
            Some((_, tree)) => path_in(&text, wanted).map(|path| tree.join(path)),
            None => unified.clone().filter(|_| !self.is_hybrid),
        };
        Membership { memory: of("memory"), blkio: of("blkio"), unified }
    }

    /// The v2 group that has the workload's path, if that holds `member`, one of its threads.
    pub fn own_group(&self, source: &Source, member: &Membership) -> Option<PathBuf> {
        let group = self.unified.join(source.path()?);
        member.unified.as_ref()?.starts_with(&group).then_some(group)
    }
}

impl Membership {
    pub fn of_controller(&self, controller: &str) -> Option<&Path> {
        if controller == "memory" { self.memory.as_deref() } else { self.blkio.as_deref() }
    }

    pub fn groups(&self) -> impl Iterator<Item = PathBuf> {
        [&self.unified, &self.memory, &self.blkio].into_iter().flatten().cloned()
    }
}
