//! What the machine and its cgroups hold in memory, on cgroup v2 and v1.

use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::sysfs::{field, read_value, write_value};
use crate::thread::Tid;

/// cgroup v1 shows no limit as the largest number of whole pages.
const V1_UNLIMITED: u64 = 1 << 62;

/// In bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    pub used: u64,
    pub inactive_file: u64,
    pub active_file: u64,
    /// The part of the file pages that is dirty or being written.
    pub unwritten: u64,
    /// The part of `unwritten` that is on its way to a disk.
    pub being_written: u64,
}

/// The machine's size, and what is in it.
pub fn of_machine(sysroot: &Path) -> Option<(u64, Memory)> {
    let text = read_value(sysroot.join("proc/meminfo"))?;
    let bytes = |key| field(&text, key).map(|kib| kib << 10);
    let size = bytes("MemTotal:")?;
    let memory = Memory {
        used: size.saturating_sub(bytes("MemFree:")?),
        // Cached directory entries and inodes go as readily as idle pages do.
        inactive_file: bytes("Inactive(file):")? + bytes("SReclaimable:")?,
        active_file: bytes("Active(file):")?,
        unwritten: bytes("Dirty:")? + bytes("Writeback:")?,
        being_written: bytes("Writeback:")?,
    };
    Some((size, memory))
}

/// How many processes the kernel has killed for want of memory since it booted.
pub fn machine_kills(sysroot: &Path) -> u64 {
    read_value(sysroot.join("proc/vmstat")).and_then(|text| field(&text, "oom_kill")).unwrap_or(0)
}

/// Kills processes, the largest first, and frees their memory on the caller's time.
///
/// Left to itself, a process in the idle class would take many seconds to exit on a busy machine.
/// The kernel does not count that memory as coming back, and would kill something else for it.
pub fn kill_and_free(mut processes: Vec<Tid>) {
    let resident = |pid: &Tid| field(&read_value(format!("/proc/{pid}/status"))?, "VmRSS:");
    processes.sort_by_cached_key(|pid| std::cmp::Reverse(resident(pid)));
    let open = |pid| pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok();
    for process in processes.into_iter().filter_map(open) {
        if pidfd_send_signal(&process, Signal::KILL).is_ok() {
            // SAFETY: the call takes no pointer. It fails before Linux 5.15, and for a process that
            // has just exited, and then there is nothing else to try.
            unsafe { libc::syscall(libc::SYS_process_mrelease, process.as_raw_fd(), 0) };
        }
    }
}

/// A group that has the memory controller.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct MemoryGroup {
    pub folder: PathBuf,
    pub is_unified: bool,
}

impl MemoryGroup {
    pub fn at(folder: &Path) -> Option<Self> {
        let group = |is_unified| Self { folder: folder.into(), is_unified };
        [true, false].map(group).into_iter().find(|group| group.limit_file().exists())
    }

    fn file(&self, unified: &str, legacy: &str) -> PathBuf {
        self.folder.join(if self.is_unified { unified } else { legacy })
    }

    pub fn limit_file(&self) -> PathBuf {
        self.file("memory.max", "memory.limit_in_bytes")
    }

    /// Lowering this makes the kernel reclaim down to it, and kill nothing on the way.
    pub fn reclaim_file(&self) -> PathBuf {
        self.file("memory.high", "memory.limit_in_bytes")
    }

    pub fn limit(&self) -> Option<u64> {
        read_value(self.limit_file())?.parse().ok().filter(|&limit| limit < V1_UNLIMITED)
    }

    pub fn read(&self) -> Option<Memory> {
        let text = read_value(self.folder.join("memory.stat"))?;
        let stat = |unified, legacy| field(&text, if self.is_unified { unified } else { legacy });
        let being_written = stat("file_writeback", "total_writeback")?;
        Some(Memory {
            used: read_value(self.file("memory.current", "memory.usage_in_bytes"))?.parse().ok()?,
            inactive_file: stat("inactive_file", "total_inactive_file")?,
            active_file: stat("active_file", "total_active_file")?,
            unwritten: stat("file_dirty", "total_dirty")? + being_written,
            being_written,
        })
    }

    /// How many of its processes the kernel has killed for want of memory.
    pub fn kills(&self) -> Option<u64> {
        field(&read_value(self.file("memory.events", "memory.oom_control"))?, "oom_kill")
    }

    /// Takes up to that much of its page cache, and returns when the kernel has.
    pub fn reclaim(&self, bytes: u64) -> io::Result<()> {
        let file = self.reclaim_file();
        let Some((memory, before)) = self.read().zip(read_value(&file)) else { return Ok(()) };
        let target = memory.used.saturating_sub(bytes).min(before.parse().unwrap_or(u64::MAX));
        match write_value(&file, &target.to_string()) {
            // cgroup v1 reclaimed what it could, and left the limit as it was.
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Ok(()),
            lowered => lowered.and_then(|()| write_value(&file, &before)),
        }
    }
}
