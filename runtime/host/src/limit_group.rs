//! Cgroups that limit the memory and the processes of what a program starts.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use nix::unistd::Pid;

use crate::cgroup::{CgroupError, is_abandoned, path_in, refused};
use crate::sysfs::{folders_in, name_of, read_value, write_value};
use crate::thread;

const MOUNTS: &str = "/sys/fs/cgroup";
/// The owner's process id and a number follow.
const PREFIX: &str = "manx-cell-";
/// Where the owner moves to, because on cgroup v2 a group with processes cannot limit children.
const LEAF: &str = "manx-server";

#[derive(Debug, thiserror::Error)]
pub enum LimitError {
    #[error("no cgroup that this process may divide has the memory and pids controllers")]
    NoPlace,
    #[error(transparent)]
    Cgroup(#[from] CgroupError),
}

/// Where this process makes its groups.
#[derive(Debug)]
pub struct LimitTree {
    /// One folder on cgroup v2. On v1, memory's and then that of pids.
    parents: Vec<PathBuf>,
    has_moved_to_leaf: bool,
    last_number: AtomicU64,
}

#[derive(Debug)]
pub struct LimitGroup {
    folders: Vec<PathBuf>,
}

fn write(folder: &Path, file: &str, value: impl ToString) -> Result<(), CgroupError> {
    let path = folder.join(file);
    write_value(&path, &value.to_string()).map_err(refused("write", &path))
}

fn lists_both(file: &Path) -> bool {
    let listed = read_value(file).unwrap_or_default();
    ["memory", "pids"].iter().all(|wanted| listed.split(' ').any(|name| name == *wanted))
}

/// This process's group in the tree of a v1 controller, or with "" in the v2 tree.
fn own_group(controller: &str) -> Option<PathBuf> {
    let mount = Path::new(MOUNTS).join(controller);
    let group = mount.join(path_in(&thread::membership(Pid::this().as_raw()), controller)?);
    // A container may have its own group mounted as the top.
    [group, mount].into_iter().find(|folder| folder.join("cgroup.procs").exists())
}

/// The least memory limit on this process.
pub fn own_memory_limit() -> Option<usize> {
    let least = |(controller, file): (&str, &str)| {
        let limit = |folder: &Path| read_value(folder.join(file))?.parse().ok();
        own_group(controller)?.ancestors().filter_map(limit).min()
    };
    [("", "memory.max"), ("memory", "memory.limit_in_bytes")].into_iter().filter_map(least).min()
}

/// The machine's memory, or this process's limit if that is lower.
pub fn usable_memory_bytes() -> usize {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let total = meminfo.lines().find_map(|line| line.strip_prefix("MemTotal:"));
    let total_kib = total.and_then(|rest| rest.split_whitespace().next()?.parse::<usize>().ok());
    (total_kib.unwrap_or(0) * 1024).min(own_memory_limit().unwrap_or(usize::MAX))
}

impl LimitTree {
    /// Finds a place for the groups, and checks that it works. Call this before starting any
    /// process.
    pub fn claim() -> Result<Self, LimitError> {
        let tree = match (own_group("memory"), own_group("pids"), own_group("")) {
            (Some(memory), Some(pids), _) => Self::new(vec![memory, pids], false),
            (_, _, Some(own)) => Self::claim_unified(&own)?,
            _ => return Err(LimitError::NoPlace),
        };
        tree.remove_all();
        let trial = tree.create()?;
        let entered = trial.procs_files();
        trial.remove();
        Ok(entered.map(|_| tree)?)
    }

    /// Removes the empty groups of this process, and of others that have ended.
    pub fn remove_all(&self) {
        for folder in self.parents.iter().flat_map(|parent| folders_in(parent)) {
            let owner = name_of(&folder).strip_prefix(PREFIX).and_then(|rest| rest.split_once('-'));
            if owner.is_some_and(|(pid, _)| is_abandoned(pid)) {
                let _ = fs::remove_dir(folder);
            }
        }
    }

    fn new(parents: Vec<PathBuf>, has_moved_to_leaf: bool) -> Self {
        Self { parents, has_moved_to_leaf, last_number: AtomicU64::new(0) }
    }

    /// On cgroup v2, a service that is alone in its group makes subgroups there. A command in a
    /// shell's group uses the nearest ancestor that has the controllers enabled, unless that would
    /// escape a limit.
    fn claim_unified(own: &Path) -> Result<Self, LimitError> {
        let is_alone = thread::ids_in(own.join("cgroup.procs")) == [Pid::this().as_raw()];
        let leaf = own.join(LEAF);
        if is_alone && lists_both(&own.join("cgroup.controllers")) && fs::create_dir(&leaf).is_ok()
        {
            let tree = Self::new(vec![own.to_owned()], true);
            write(&leaf, "cgroup.procs", 0)?;
            write(own, "cgroup.subtree_control", "+memory +pids")?;
            return Ok(tree);
        }
        for folder in own.ancestors().take_while(|folder| folder.starts_with(MOUNTS)) {
            if lists_both(&folder.join("cgroup.subtree_control")) {
                return Ok(Self::new(vec![folder.to_owned()], false));
            }
            let is_set =
                |file| read_value(folder.join(file)).is_some_and(|v| !v.starts_with("max"));
            if ["memory.max", "cpu.max"].into_iter().any(is_set) {
                break;
            }
        }
        Err(LimitError::NoPlace)
    }

    /// The path of each group's folders starts with one of these.
    pub fn prefixes(&self) -> Vec<PathBuf> {
        self.parents.iter().map(|parent| parent.join(format!("{PREFIX}{}-", Pid::this()))).collect()
    }

    pub fn create(&self) -> Result<LimitGroup, CgroupError> {
        let number = self.last_number.fetch_add(1, Ordering::Relaxed);
        let name = format!("{PREFIX}{}-{number}", Pid::this());
        let group = LimitGroup { folders: self.parents.iter().map(|at| at.join(&name)).collect() };
        for folder in &group.folders {
            fs::create_dir(folder)
                .map_err(refused("create", folder))
                .inspect_err(|_| _ = group.remove())?;
        }
        // Swap would only postpone the limit. A kernel without swap accounting lacks the setting.
        let no_swap = if group.is_unified() { "memory.swap.max" } else { "memory.swappiness" };
        let _ = write(&group.folders[0], no_swap, 0);
        Ok(group)
    }
}

impl Drop for LimitTree {
    fn drop(&mut self) {
        if self.has_moved_to_leaf {
            let own = &self.parents[0];
            let _ = write(own, "cgroup.subtree_control", "-memory -pids");
            let _ = write(own, "cgroup.procs", 0);
            let _ = fs::remove_dir(own.join(LEAF));
        }
    }
}

impl LimitGroup {
    fn is_unified(&self) -> bool {
        self.folders.len() == 1
    }

    /// The files through which a single-threaded process joins the group, by writing `0` to each.
    pub fn procs_files(&self) -> Result<Vec<File>, CgroupError> {
        // Moving only the calling thread spares the kernel a lock that takes milliseconds.
        let file = if self.is_unified() { "cgroup.procs" } else { "tasks" };
        let open =
            |path: PathBuf| File::options().write(true).open(&path).map_err(refused("open", &path));
        self.folders.iter().map(|folder| open(folder.join(file))).collect()
    }

    /// `tasks` counts threads too.
    pub fn limit(&self, memory_bytes: usize, tasks: usize) -> Result<(), CgroupError> {
        let file = if self.is_unified() { "memory.max" } else { "memory.limit_in_bytes" };
        write(&self.folders[self.folders.len() - 1], "pids.max", tasks)?;
        write(&self.folders[0], file, memory_bytes)
    }

    /// How many of its processes the kernel has killed for want of memory.
    pub fn memory_kills(&self) -> u64 {
        let file = if self.is_unified() { "memory.events" } else { "memory.oom_control" };
        let events = read_value(self.folders[0].join(file)).unwrap_or_default();
        events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
    }

    /// Removes the group. Returns false while it still holds a process.
    pub fn remove(&self) -> bool {
        let remain = |folder: &&PathBuf| fs::remove_dir(folder).is_err() && folder.exists();
        self.folders.iter().filter(remain).count() == 0
    }
}
