//! The resctrl file system. A plain folder with the same files can stand in for it.

mod resources;
mod schemata;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use manx_types::CoreSet;
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};

pub use self::resources::{Bandwidth, BandwidthUnit, Cache, Resources};
pub use self::schemata::Schemata;
use crate::sysfs::{folders_in, name_of, read_cores, read_number, read_value};
use crate::thread::{self, Tid};

pub const MOUNT: &str = "sys/fs/resctrl";
const NOT_GROUPS: [&str; 3] = ["info", "mon_data", "mon_groups"];
const WRITTEN_FILES: [&str; 3] = ["schemata", "tasks", "cpus_list"];

/// The whole tree, locked against every program that follows the kernel's convention.
#[derive(Debug)]
pub struct Resctrl {
    top: PathBuf,
    _lock: Flock<File>,
}

/// A control group, which may have gone.
#[derive(Clone, Debug, PartialEq)]
pub struct Group(pub PathBuf);

impl Resctrl {
    /// The error is `WouldBlock` if another program kept the lock for all of `timeout`.
    pub fn lock(top: &Path, timeout: Duration) -> io::Result<Self> {
        let (mut folder, began) = (File::open(top)?, Instant::now());
        loop {
            match Flock::lock(folder, FlockArg::LockExclusiveNonblock) {
                Ok(lock) => return Ok(Self { top: top.to_owned(), _lock: lock }),
                Err((file, Errno::EAGAIN)) if began.elapsed() < timeout => folder = file,
                Err((_, Errno::EAGAIN)) => {
                    let problem = format!("another program has locked {}", top.display());
                    return Err(io::Error::new(io::ErrorKind::WouldBlock, problem));
                }
                Err((_, errno)) => return Err(errno.into()),
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    pub fn resources(&self) -> io::Result<Resources> {
        Resources::read(&self.top)
    }

    pub fn root(&self) -> Group {
        Group(self.top.clone())
    }

    /// Every control group except the root.
    pub fn groups(&self) -> Vec<Group> {
        let folders = folders_in(&self.top).into_iter();
        folders.filter(|folder| !NOT_GROUPS.contains(&name_of(folder))).map(Group).collect()
    }

    /// Adds the kernel's reason from `last_cmd_status`, which the next command would overwrite.
    fn explain(&self, error: io::Error) -> io::Error {
        match read_value(self.top.join("info/last_cmd_status")) {
            Some(reason) if reason != "ok" && error.kind() != io::ErrorKind::PermissionDenied => {
                io::Error::new(error.kind(), reason.replace('\n', "; "))
            }
            _ => error,
        }
    }

    pub fn create(&self, group: &Group) -> io::Result<()> {
        fs::create_dir(&group.0).map_err(|error| self.explain(error))
    }

    /// Removes a group. The kernel moves its threads and cores to the root group.
    pub fn remove(&self, group: &Group) -> io::Result<()> {
        fs::remove_dir(&group.0).or_else(|error| {
            if error.kind() != io::ErrorKind::DirectoryNotEmpty {
                return Err(error);
            }
            WRITTEN_FILES.iter().for_each(|file| _ = fs::remove_file(group.0.join(file)));
            fs::remove_dir(&group.0)
        })
    }

    fn write(&self, path: PathBuf, lines: &[String]) -> io::Result<()> {
        let mut file = File::create(path)?;
        let write = |line: &String| file.write_all(format!("{line}\n").as_bytes());
        lines.iter().try_for_each(write).map_err(|error| self.explain(error))
    }

    /// Writes the masks and reads them back. It is an error if the kernel stored anything else.
    pub fn set_schemata(&self, group: &Group, schemata: &Schemata) -> io::Result<()> {
        self.write(group.0.join("schemata"), &schemata.lines())?;
        schemata.difference(&group.schemata()?).map_or(Ok(()), |it| Err(io::Error::other(it)))
    }

    pub fn set_cores(&self, group: &Group, cores: CoreSet) -> io::Result<()> {
        self.write(group.0.join("cpus_list"), &[cores.to_string()])
    }

    /// Moves a thread into a group. A thread that has ended is not an error.
    pub fn admit(&self, group: &Group, tid: Tid) -> io::Result<()> {
        let mut tasks = File::options().append(true).create(true).open(group.0.join("tasks"))?;
        match tasks.write_all(format!("{tid}\n").as_bytes()) {
            Err(error) if error.raw_os_error() != Some(libc::ESRCH) => Err(self.explain(error)),
            _ => Ok(()),
        }
    }
}

impl Group {
    pub fn name(&self) -> &str {
        name_of(&self.0)
    }

    /// The inode tells a group from a later one of the same name.
    pub fn inode(&self) -> Option<u64> {
        Some(self.0.metadata().ok()?.ino())
    }

    pub fn schemata(&self) -> io::Result<Schemata> {
        Schemata::read(&self.0)
    }

    pub fn threads(&self) -> BTreeSet<Tid> {
        thread::ids_in(self.0.join("tasks")).into_iter().collect()
    }

    pub fn cores(&self) -> CoreSet {
        read_cores(self.0.join("cpus_list")).unwrap_or_default()
    }

    pub fn monitoring_groups(&self) -> Vec<Group> {
        folders_in(&self.0.join("mon_groups")).into_iter().map(Group).collect()
    }

    pub fn is_unused(&self) -> bool {
        self.threads().is_empty()
            && self.cores().is_empty()
            && self.monitoring_groups().is_empty()
            && read_value(self.0.join("mode")).is_none_or(|mode| mode == "shareable")
    }

    /// A counter in each L3, by the name of its folder. `None` where the kernel has no number, as on
    /// AMD in an L3 that has no hardware counter assigned to the group.
    pub fn counters(&self, name: &str) -> BTreeMap<String, Option<u64>> {
        let domains = folders_in(&self.0.join("mon_data"));
        let l3s = domains.iter().filter(|domain| name_of(domain).starts_with("mon_L3"));
        l3s.map(|l3| (name_of(l3).to_owned(), read_number(l3.join(name)))).collect()
    }
}
