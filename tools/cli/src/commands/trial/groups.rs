//! A run's own cgroups, on cgroup v2 or hybrid v1.
//!
//! ```text
//! manx-trial-PID ─┬─ load
//!                 └─ shared ─┬─ service      `shared` has the memory limit
//!                            └─ job
//! ```

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use manx_host::cgroup::{is_abandoned, path_in, processes_below, subtree};
use manx_host::memory::MemoryGroup;
use manx_host::sysfs::{folders_in, name_of, read_value, write_value};
use manx_host::thread;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{AccessFlags, Pid, access};

const PREFIX: &str = "manx-trial-";
const SHARED: &str = "shared";
pub(super) const LOAD: &str = "load";
pub(super) const SERVICE: &str = "shared/service";
pub(super) const JOB: &str = "shared/job";
/// How long a group's processes get to end after a signal.
const PATIENCE: Duration = Duration::from_secs(10);

/// Where the groups are made.
pub(super) struct Home {
    /// Where the v2 tree is mounted.
    tree: PathBuf,
    /// A group in the v2 tree and, on a hybrid machine, one in the memory controller's.
    folders: Vec<PathBuf>,
}

/// Dropping it kills whatever is in the groups, and removes them.
pub(super) struct Groups(Home);

impl Home {
    /// On cgroup v2 this is the top, because a group with processes cannot limit its children.
    pub(super) fn find(sysroot: &Path) -> Result<Self> {
        let mounts = sysroot.join("sys/fs/cgroup");
        let home = if let Some(enabled) = read_value(mounts.join("cgroup.subtree_control")) {
            let has_memory = enabled.split(' ').any(|name| name == "memory");
            ensure!(has_memory, "the memory controller is not enabled in {}", mounts.display());
            Self { folders: vec![mounts.clone()], tree: mounts }
        } else {
            let membership = thread::membership(Pid::this().as_raw());
            let own = |(tree, controller)| {
                let folder = path_in(&membership, controller).map(|it| mounts.join(tree).join(it));
                let lack = || format!("{} has no {tree} tree", mounts.display());
                folder.filter(|it| it.is_dir()).with_context(lack)
            };
            let folders = [("unified", ""), ("memory", "memory")].into_iter().map(own);
            Self { tree: mounts.join("unified"), folders: folders.collect::<Result<_>>()? }
        };
        let may_write = home.folders.iter().all(|it| access(it, AccessFlags::W_OK).is_ok());
        ensure!(
            may_write,
            "it makes cgroups, which needs root and a writable {}",
            home.tree.display()
        );
        Ok(home)
    }

    /// Ends and removes what a trial that was killed has left.
    pub(super) fn clear(&self) {
        let is_left = |it: &PathBuf| name_of(it).strip_prefix(PREFIX).is_some_and(is_abandoned);
        self.folders
            .iter()
            .flat_map(|it| folders_in(it))
            .filter(is_left)
            .for_each(|it| remove(&it));
    }

    pub(super) fn make_groups(self) -> Result<Groups> {
        self.clear();
        let name = format!("{PREFIX}{}", Pid::this());
        let folders = self.folders.iter().map(|it| it.join(&name)).collect();
        let groups = Groups(Self { folders, ..self });
        for folder in [LOAD, SERVICE, JOB].into_iter().flat_map(|it| groups.folders(it)) {
            fs::create_dir_all(&folder)
                .with_context(|| format!("cannot create {}", folder.display()))?;
        }
        if let [top] = &groups.0.folders[..] {
            for parent in [top, &top.join(SHARED)] {
                write(&parent.join("cgroup.subtree_control"), "+memory")?;
                // Without this controller, the agent says how it lends instead.
                let _ = write(&parent.join("cgroup.subtree_control"), "+cpu");
            }
        }
        Ok(groups)
    }
}

fn write(file: &Path, value: &str) -> Result<()> {
    write_value(file, value).with_context(|| format!("cannot write {value} to {}", file.display()))
}

/// Signals a group's processes, and waits for them to end. SIGKILL also reaches any that they fork.
fn end(group: &Path, signal: Signal) {
    let deadline = Instant::now() + PATIENCE;
    let send = || processes_below(group).for_each(|pid| _ = kill(Pid::from_raw(pid), signal));
    send();
    while processes_below(group).next().is_some() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
        if signal == Signal::SIGKILL {
            send();
        }
    }
}

fn remove(group: &Path) {
    let deadline = Instant::now() + PATIENCE;
    // A process leaves the group's list a moment before the group can go.
    while group.exists() && Instant::now() < deadline {
        end(group, Signal::SIGKILL);
        Vec::from_iter(subtree(group)).iter().rev().for_each(|it| _ = fs::remove_dir(it));
        std::thread::sleep(Duration::from_millis(5));
    }
}

impl Groups {
    fn folders(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        self.0.folders.iter().map(move |top| top.join(name))
    }

    fn memory(&self, name: &str) -> Option<MemoryGroup> {
        self.folders(name).find_map(|folder| MemoryGroup::at(&folder))
    }

    pub(super) fn add(&self, name: &str, pid: impl ToString) -> Result<()> {
        self.folders(name).try_for_each(|it| write(&it.join("cgroup.procs"), &pid.to_string()))
    }

    /// The key and value that name the group in a rule of the agent's.
    pub(super) fn selector(&self, name: &str) -> String {
        let folder = self.0.folders[0].join(name);
        format!("cgroup = '{}'", folder.strip_prefix(&self.0.tree).unwrap_or(&folder).display())
    }

    /// Limits the service and the job to what they hold now and that much more, with no swap.
    pub(super) fn leave_room(&self, bytes: u64) -> Result<()> {
        for group in [SHARED, SERVICE, JOB].into_iter().filter_map(|name| self.memory(name)) {
            let file = if group.is_unified { "memory.swap.max" } else { "memory.swappiness" };
            // A kernel without swap accounting lacks the setting.
            let _ = write_value(&group.folder.join(file), "0");
        }
        let shared = self.memory(SHARED).and_then(|group| Some((group.read()?, group)));
        let (memory, group) = shared.context("cannot read the service's use of memory")?;
        write(&group.limit_file(), &(memory.used + bytes).to_string())
    }

    /// Whether the kernel has killed a process of the service for want of memory.
    pub(super) fn was_service_killed(&self) -> bool {
        self.memory(SERVICE).and_then(|group| group.kills()).is_some_and(|kills| kills > 0)
    }

    pub(super) fn terminate(&self, name: &str) {
        end(&self.0.folders[0].join(name), Signal::SIGTERM);
    }
}

impl Drop for Groups {
    fn drop(&mut self) {
        self.0.folders.iter().for_each(|top| remove(top));
    }
}
