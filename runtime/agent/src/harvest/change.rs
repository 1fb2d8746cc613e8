//! One change to the machine. Planning is kept apart from doing, for the journal and `--dry-run`.

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use manx_host::sysfs::write_value;
use manx_host::thread::{self, Class, Tid};
use manx_types::CoreSet;

use super::record::Weight;

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Change {
    Write {
        path: PathBuf,
        value: String,
    },
    CreateGroup(PathBuf),
    RemoveGroup(PathBuf),
    /// Makes a group idle. How depends on its files, which a new group has only once it is made.
    Idle(PathBuf),
    Move {
        pid: Tid,
        group: PathBuf,
    },
    Affinity {
        tid: Tid,
        cores: CoreSet,
    },
    Class {
        tid: Tid,
        class: Class,
    },
    /// With no peer, the cookie is a new one.
    Cookie {
        tid: Tid,
        peer: Option<Tid>,
    },
    ClearCookie(Tid),
}

impl Change {
    /// A thread or a group that has gone meanwhile needs no change, and is not an error.
    pub fn apply(&self) -> io::Result<()> {
        let done = match self {
            Self::Write { path, value } => write_value(path, value),
            Self::CreateGroup(path) => fs::create_dir(path),
            Self::RemoveGroup(path) => fs::remove_dir(path),
            Self::Idle(group) => Self::write_to_idle(group).apply(),
            Self::Move { pid, group } => write_value(&group.join("cgroup.procs"), &pid.to_string()),
            // A cpuset may have given this mask already. Setting it again would make the kernel
            // keep it.
            Self::Affinity { tid, cores }
                if thread::affinity(*tid).is_ok_and(|now| now == *cores) =>
            {
                Ok(())
            }
            Self::Affinity { tid, cores } => thread::set_affinity(*tid, *cores),
            Self::Class { tid, class } => thread::set_class(*tid, *class),
            Self::Cookie { tid, peer } => thread::set_cookie(*tid, *peer),
            Self::ClearCookie(tid) => thread::clear_cookie(*tid),
        };
        done.or_else(|error| match (self, error.raw_os_error()) {
            (_, Some(libc::ESRCH | libc::ENODEV)) | (Self::CreateGroup(_), Some(libc::EEXIST)) => {
                Ok(())
            }
            (Self::Write { path, .. } | Self::RemoveGroup(path), Some(libc::ENOENT))
                if matches!(self, Self::RemoveGroup(_))
                    || path.parent().is_some_and(|group| !group.exists()) =>
            {
                Ok(())
            }
            _ => Err(error),
        })
    }

    /// Before Linux 5.15 there is no `cpu.idle`, and the least weight stands in for it.
    fn write_to_idle(group: &Path) -> Self {
        let path = group.join("cpu.idle");
        match Weight::read(group).filter(|_| !path.exists()) {
            Some(weight) => weight.least().write(group),
            None => Self::Write { path, value: "1".into() },
        }
    }

    /// Before Linux 6.2, a thread loses its affinity when its cpuset changes.
    pub fn resets_masks(&self) -> bool {
        match self {
            Self::Write { path, .. } => path.ends_with("cpuset.cpus"),
            other => matches!(other, Self::Move { .. }),
        }
    }

    /// A key that is equal for changes which the kernel would refuse for the same reason.
    pub fn kind(&self) -> String {
        match self {
            Self::Write { path, .. } | Self::CreateGroup(path) | Self::RemoveGroup(path) => {
                path.display().to_string()
            }
            Self::Idle(group) => Self::write_to_idle(group).kind(),
            Self::Move { .. } => "move".into(),
            Self::Affinity { .. } => "affinity".into(),
            Self::Class { .. } => "class".into(),
            Self::Cookie { .. } | Self::ClearCookie(_) => "cookie".into(),
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Write { path, value } => write!(out, "write {value:?} to {}", path.display()),
            Self::CreateGroup(path) => write!(out, "create {}", path.display()),
            Self::RemoveGroup(path) => write!(out, "remove {}", path.display()),
            Self::Idle(group) => Self::write_to_idle(group).fmt(out),
            Self::Move { pid, group } => write!(out, "move process {pid} to {}", group.display()),
            Self::Affinity { tid, cores: CoreSet::ALL } => {
                write!(out, "let thread {tid} use every core")
            }
            Self::Affinity { tid, cores } => write!(out, "confine thread {tid} to cores {cores}"),
            Self::Class { tid, class: Class::IDLE } => {
                write!(
                    out,
                    "put thread {tid} in SCHED_IDLE, with nice value {}",
                    Class::HARVEST_NICE
                )
            }
            Self::Class { tid, class } => {
                write!(out, "give thread {tid} scheduling policy {}", class.policy)?;
                class.nice.map_or(Ok(()), |nice| write!(out, " and nice value {nice}"))
            }
            Self::Cookie { tid, .. } => write!(out, "give thread {tid} a core-scheduling cookie"),
            Self::ClearCookie(tid) => write!(out, "clear thread {tid}'s core-scheduling cookie"),
        }
    }
}
