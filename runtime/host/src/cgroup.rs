//! The cgroup trees, on cgroup v2 and on hybrid v1.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::sysfs::{field, folders_in, read_value, write_value};
use crate::thread::{self, Tid};

#[derive(Debug, thiserror::Error)]
pub enum CgroupError {
    #[error("no cgroup tree under {0} has the cpu controller enabled")]
    NoController(PathBuf),
    #[error("cannot {operation} {path}: {source}")]
    Refused { operation: &'static str, path: PathBuf, source: io::Error },
}

pub(super) fn refused(
    operation: &'static str,
    path: &Path,
) -> impl FnOnce(io::Error) -> CgroupError {
    let path = path.to_owned();
    move |source| CgroupError::Refused { operation, path, source }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Version {
    V1,
    V2,
}

/// Where a machine's trees are mounted.
#[derive(Clone, Debug)]
pub struct Trees {
    pub is_unified: bool,
    pub cpu: Option<CpuGroup>,
    pub cpuset: Option<PathBuf>,
    searched: Vec<PathBuf>,
}

impl Trees {
    pub fn find(sysroot: &Path) -> Self {
        let mounts = sysroot.join("sys/fs/cgroup");
        let cpu = CpuGroup::top(sysroot).ok();
        if mounts.join("cgroup.subtree_control").exists() {
            return Self {
                is_unified: true,
                cpu,
                cpuset: Some(mounts.clone()),
                searched: vec![mounts],
            };
        }
        let mounted = |name: &str| Some(mounts.join(name)).filter(|tree| tree.is_dir());
        let cpuset = mounted("cpuset");
        let searched = [
            mounted("systemd"),
            mounted("unified"),
            cpu.as_ref().map(|top| top.path.clone()),
            cpuset.clone(),
        ];
        Self { is_unified: false, cpu, cpuset, searched: searched.into_iter().flatten().collect() }
    }

    /// The trees in which a workload may be found, those that track it best first.
    pub fn searched(&self) -> impl Iterator<Item = &Path> {
        self.searched.iter().map(PathBuf::as_path)
    }

    /// The v2 tree, which a hybrid machine has too.
    pub fn v2(&self) -> Option<&Path> {
        self.searched().find(|tree| self.is_unified || tree.ends_with("unified"))
    }

    /// The kernel's counts of groups. They differ from the last ones if a group has been made, unless
    /// another was removed meanwhile.
    pub fn group_counts(&self) -> Vec<String> {
        let of_v2 = self.v2().and_then(|tree| read_value(tree.join("cgroup.stat")));
        of_v2
            .into_iter()
            .chain((!self.is_unified).then(|| read_value("/proc/cgroups")).flatten())
            .collect()
    }
}

/// A group and every group below it, each before its children.
pub fn subtree(group: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let mut unvisited = vec![group.to_owned()];
    std::iter::from_fn(move || unvisited.pop().inspect(|group| unvisited.extend(folders_in(group))))
}

/// The threads of a group and of every group below it.
pub fn threads_below(group: &Path) -> Vec<Tid> {
    let files = |group: PathBuf| ["cgroup.threads", "tasks"].map(|file| group.join(file));
    subtree(group).flat_map(files).flat_map(thread::ids_in).collect()
}

/// The processes of a group and of every group below it.
pub fn processes_below(group: &Path) -> impl Iterator<Item = Tid> + use<> {
    subtree(group).flat_map(|group| thread::ids_in(group.join("cgroup.procs")))
}

/// How long everything in a v2 group has run, including processes that have ended. It needs no
/// controller.
pub fn cpu_time(group: &Path) -> Option<Duration> {
    field(&read_value(group.join("cpu.stat"))?, "usage_usec").map(Duration::from_micros)
}

/// The group that `/proc/PID/cgroup` names for a v1 controller, or with "" for the v2 tree.
pub fn path_in<'a>(membership: &'a str, controller: &str) -> Option<&'a str> {
    membership.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|name| name == controller).then(|| path.trim_start_matches('/'))
    })
}

/// Whether a group that is named for this process id was left by an owner that has ended.
pub fn is_abandoned(owner: &str) -> bool {
    let is_gone = |pid| pid == Pid::this() || kill(pid, None) == Err(Errno::ESRCH);
    owner.parse().map(Pid::from_raw).is_ok_and(is_gone)
}

/// A group in the CPU controller's tree.
#[derive(Clone, Debug)]
pub struct CpuGroup {
    path: PathBuf,
    version: Version,
}

impl CpuGroup {
    /// The top of the tree that is mounted under `sysroot`.
    pub fn top(sysroot: &Path) -> Result<Self, CgroupError> {
        let mounts = sysroot.join("sys/fs/cgroup");
        let enabled = fs::read_to_string(mounts.join("cgroup.subtree_control")).unwrap_or_default();
        if enabled.split_whitespace().any(|controller| controller == "cpu") {
            return Ok(Self { path: mounts, version: Version::V2 });
        }
        ["cpu", "cpu,cpuacct"]
            .into_iter()
            .map(|name| Self { path: mounts.join(name), version: Version::V1 })
            .find(|group| group.path.join("cpu.shares").exists())
            .ok_or(CgroupError::NoController(mounts))
    }

    /// False inside a container, whose tree starts below the machine's.
    pub(crate) fn is_top_of_machine(&self) -> bool {
        match self.version {
            Version::V1 => self.path.join("release_agent").exists(),
            Version::V2 => !self.path.join("cgroup.type").exists(),
        }
    }

    /// This tree's name in `/proc/PID/cgroup`, as `path_in` takes it.
    pub(crate) fn controller(&self) -> &'static str {
        if self.version == Version::V1 { "cpu" } else { "" }
    }

    /// The group of this tree that `membership`, the text of `/proc/PID/cgroup`, names.
    pub fn named_in(&self, membership: &str) -> Option<Self> {
        path_in(membership, self.controller()).map(|path| self.child(path))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn child(&self, name: &str) -> Self {
        Self { path: self.path.join(name), version: self.version }
    }

    pub fn create(&self) -> Result<(), CgroupError> {
        fs::create_dir(&self.path).map_err(refused("create", &self.path))
    }

    /// The kernel refuses this while the group holds a process.
    pub fn remove(&self) -> Result<(), CgroupError> {
        fs::remove_dir(&self.path).map_err(refused("remove", &self.path))
    }

    /// Makes the group run only when its siblings do not. Needs Linux 5.15.
    pub(crate) fn set_idle(&self) -> Result<(), CgroupError> {
        self.write("cpu.idle", "1")
    }

    pub(crate) fn set_least_weight(&self) -> Result<(), CgroupError> {
        match self.version {
            Version::V1 => self.write("cpu.shares", "2"),
            Version::V2 => self.write("cpu.weight", "1"),
        }
    }

    fn write(&self, file: &str, value: &str) -> Result<(), CgroupError> {
        let path = self.path.join(file);
        write_value(&path, value).map_err(refused("write", &path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sysroot(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join("sys/fs/cgroup").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    const MEMBERSHIP: &str = "3:cpuset:/a\n2:cpu,cpuacct:/b\n0::/c/d\n";

    #[test]
    fn v2_is_used_when_its_cpu_controller_is_enabled() {
        let root = sysroot(&[("cgroup.subtree_control", "cpuset cpu io\n")]);
        let top = CpuGroup::top(root.path()).unwrap();
        assert!(top.is_top_of_machine());
        assert!(top.named_in(MEMBERSHIP).unwrap().path.ends_with("cgroup/c/d"));
    }

    #[test]
    fn cpuset_is_not_mistaken_for_cpu() {
        let root = sysroot(&[("cgroup.subtree_control", "cpuset memory\n")]);
        assert!(matches!(CpuGroup::top(root.path()), Err(CgroupError::NoController(_))));
    }

    #[test]
    fn a_containers_v1_tree_is_not_the_top_of_the_machine() {
        let root = sysroot(&[("cpu,cpuacct/cpu.shares", "1024\n")]);
        let top = CpuGroup::top(root.path()).unwrap();
        assert!(!top.is_top_of_machine());
        assert!(top.named_in(MEMBERSHIP).unwrap().path.ends_with("cpu,cpuacct/b"));
    }

    #[test]
    fn a_missing_setting_is_refused_and_not_created() {
        let root = sysroot(&[("cpu/cpu.shares", "1024\n")]);
        let error = CpuGroup::top(root.path()).unwrap().set_idle().unwrap_err();
        assert!(error.to_string().contains("cpu.idle"));
    }
}
