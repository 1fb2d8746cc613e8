//! Tells a thread's own affinity from the limit that its cpuset puts on it.
//!
//! The kernel shows only the cores that both allow. Since Linux 6.2 it also remembers the mask that
//! was last asked for, and applies it again whenever the cpuset changes. So to write back a mask
//! that was read would pin a thread to the cores that its cpuset had at the time.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

use manx_types::{CoreSet, Topology};

use crate::cgroup::{self, Trees};
use crate::sysfs::read_cores;
use crate::thread::{self, Tid};
use crate::topology;

/// One reading of a machine's cpusets. Each group is read once, when it is first needed.
#[derive(Debug)]
pub struct Cpusets {
    pub online: CoreSet,
    isolated: CoreSet,
    tree: Option<PathBuf>,
    is_unified: bool,
    effective: RefCell<HashMap<PathBuf, CoreSet>>,
}

/// The cores of a thread that has asked for `mask`. The cpuset wins if they have none in common.
pub fn within(mask: CoreSet, cpuset: CoreSet) -> CoreSet {
    (mask & cpuset).or(cpuset)
}

impl Cpusets {
    pub fn new(trees: &Trees, topology: &Topology) -> Self {
        Self {
            online: topology.online,
            isolated: topology.isolated,
            tree: trees.cpuset.clone(),
            is_unified: trees.is_unified,
            effective: RefCell::default(),
        }
    }

    /// For threads that are restored with no agent, and so with no sysroot.
    pub fn of_this_machine() -> Self {
        let root = Path::new("/");
        let online = topology::read_online(root).unwrap_or(CoreSet::ALL);
        let isolated = read_cores("/sys/devices/system/cpu/isolated").unwrap_or_default();
        Self::new(&Trees::find(root), &Topology { online, isolated, ..Topology::default() })
    }

    /// The thread's group in the tree that has the cpusets. It is empty if there is no such tree.
    pub fn group_of(&self, tid: Tid) -> PathBuf {
        let controller = if self.is_unified { "" } else { "cpuset" };
        let find = |tree: &PathBuf| {
            Some(tree.join(cgroup::path_in(&thread::membership(tid), controller)?))
        };
        self.tree.as_ref().and_then(find).unwrap_or_default()
    }

    /// The cores that a group allows. One without the controller has those of its parent.
    pub fn cores_of(&self, group: &Path) -> CoreSet {
        if self.tree.as_ref().is_none_or(|tree| !group.starts_with(tree)) {
            return self.online;
        }
        if let Some(&known) = self.effective.borrow().get(group) {
            return known;
        }
        let file = if self.is_unified { "cpuset.cpus.effective" } else { "cpuset.effective_cpus" };
        let own = read_cores(group.join(file));
        let own = own.map(|cores| cores & self.online).filter(|cores| !cores.is_empty());
        let cores = own.or_else(|| Some(self.cores_of(group.parent()?))).unwrap_or(self.online);
        self.effective.borrow_mut().insert(group.to_owned(), cores);
        cores
    }

    pub fn cores_for(&self, tid: Tid) -> CoreSet {
        self.cores_of(&self.group_of(tid))
    }

    /// The mask to ask for, to leave a thread as it is now that it shows `seen` within `cpuset`. A
    /// thread that is pinned to the whole of its cpuset cannot be told from one that is not pinned.
    pub fn request_behind(&self, tid: Tid, seen: CoreSet, cpuset: CoreSet) -> CoreSet {
        if seen.covers(cpuset) {
            CoreSet::ALL
        } else if seen == self.online - self.isolated {
            CoreSet::ALL - self.isolated
        } else {
            seen | (thread::affinity_with_offline(tid).unwrap_or_default() - self.online)
        }
    }
}
