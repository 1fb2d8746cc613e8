//! What processes have open, and how much they read and write.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::disks::DeviceNumber;
use crate::sysfs::{field, read_value};
use crate::thread::Tid;

/// Only this many descriptors are looked at. Low numbers come first, which is where a service with
/// thousands of connections has its files.
const MAX_DESCRIPTORS: usize = 512;

#[derive(Debug, Default)]
pub struct OpenFiles {
    /// The devices of the files, and of the working directories.
    pub devices: BTreeSet<DeviceNumber>,
    /// The sockets' inodes.
    pub sockets: BTreeSet<u64>,
    /// Each regular file's link in /proc, and its device.
    pub files: Vec<(PathBuf, DeviceNumber)>,
    /// Whether a file or a disk is open with `O_DIRECT`.
    pub has_direct_io: bool,
}

impl OpenFiles {
    pub fn of(pids: &[Tid]) -> Self {
        let share = (MAX_DESCRIPTORS / pids.len().max(1)).max(16);
        let links = pids.iter().flat_map(|pid| {
            let entries = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
            entries.take(share).map(|entry| entry.path()).chain([format!("/proc/{pid}/cwd").into()])
        });
        let mut open = Self::default();
        for link in links.take(MAX_DESCRIPTORS) {
            let Some(status) = cached_status(&link) else { continue };
            let device = DeviceNumber(status.stx_dev_major, status.stx_dev_minor);
            match u32::from(status.stx_mode) & libc::S_IFMT {
                libc::S_IFSOCK => drop(open.sockets.insert(status.stx_ino)),
                libc::S_IFDIR => drop(open.devices.insert(device)),
                libc::S_IFBLK => {
                    open.has_direct_io |= is_direct(&link);
                    open.devices.insert(DeviceNumber(status.stx_rdev_major, status.stx_rdev_minor));
                }
                libc::S_IFREG => {
                    open.has_direct_io |= is_direct(&link);
                    open.devices.insert(device);
                    open.files.push((link, device));
                }
                _ => {}
            }
        }
        open
    }
}

/// `link` is /proc/PID/fd/N. The descriptor's flags are in /proc/PID/fdinfo/N, in octal.
fn is_direct(link: &Path) -> bool {
    let flags = || {
        let text = read_value(link.ancestors().nth(2)?.join("fdinfo").join(link.file_name()?))?;
        let octal = text.lines().find_map(|line| line.strip_prefix("flags:"))?;
        i32::from_str_radix(octal.trim(), 8).ok()
    };
    flags().is_some_and(|flags| flags & libc::O_DIRECT != 0)
}

/// A plain stat of a file on a network file system would wait for its server.
fn cached_status(path: &Path) -> Option<libc::statx> {
    let path = CString::new(path.as_os_str().as_bytes()).ok()?;
    let (flags, wanted) = (libc::AT_STATX_DONT_SYNC, libc::STATX_TYPE | libc::STATX_INO);
    // SAFETY: the struct has only integers, and both pointers are live for the call.
    unsafe {
        let mut status = std::mem::zeroed();
        let result = libc::statx(libc::AT_FDCWD, path.as_ptr(), flags, wanted, &raw mut status);
        (result == 0).then_some(status)
    }
}

/// Starts writing a file's dirty pages to its disk, and does not wait.
pub fn start_writeback(link: &Path) {
    // The descriptor may have been reused for a pipe, and opening that must not block.
    let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(link);
    if let Ok(file) = opened {
        // SAFETY: the descriptor is open, and the call takes no pointer.
        unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
    }
}

/// The bytes that processes, and the children that they have waited for, have read from storage
/// and have written or dirtied.
pub fn storage_bytes(pids: &[Tid]) -> [u64; 2] {
    let texts = Vec::from_iter(pids.iter().filter_map(|pid| read_value(format!("/proc/{pid}/io"))));
    ["read_bytes:", "write_bytes:"].map(|key| texts.iter().filter_map(|it| field(it, key)).sum())
}
