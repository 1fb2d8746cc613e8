//! Decides whether a speculative stage's system call must wait for the stage's turn.
//!
//! It must if its effect could be seen outside the handler, or if its result could depend on an
//! earlier stage that has not finished. A call that cannot be inspected waits too.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::IoSliceMut;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use faas_sandbox::output::STREAMS;
use faas_sandbox::{follow, take_descriptor};
use faas_speculation::{CurrentStage, Turn};
use libc::c_long;
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rustc_hash::FxHashSet;
use socket2::{SockRef, Type};

use super::FilterContext;
use crate::callers::HandlerNumber;

const PAGE_BYTES: usize = 4096;
const MAX_KNOWN_SOCKETS: usize = 1024;
const NULL_DEVICE: u64 = libc::makedev(1, 3);
/// Without a sandbox, the only places that no stage is expected to write.
const SYSTEM_FOLDERS: [&str; 7] =
    ["/usr", "/lib", "/lib64", "/etc", "/proc", "/sys", "/dev/urandom"];

#[derive(Debug)]
pub(super) struct Classifier {
    pub(super) context: Arc<FilterContext>,
    pub(super) stage: Arc<CurrentStage>,
    pub(super) pid: Pid,
    pub(super) pidfd: OwnedFd,
    pub(super) number: HandlerNumber,
    pub(super) api_address: Option<SocketAddr>,
    /// The inodes of the handler's standard output and error.
    pub(super) log_pipes: [u64; STREAMS],
    /// The inodes of the sockets that have been registered with storage.
    pub(super) storage_sockets: FxHashSet<u64>,
}

/// The kernel reads only this much of an `int` argument.
pub(super) fn int(argument: u64) -> i32 {
    let [a, b, c, d, ..] = argument.to_le_bytes();
    i32::from_le_bytes([a, b, c, d])
}

impl Classifier {
    /// The turn that the call must wait for, or None if it may go on now.
    pub(super) fn awaited_turn(&mut self, call: &libc::seccomp_notif) -> Option<Arc<Turn>> {
        let turn = self.stage.turn().filter(|turn| !turn.is_due());
        let (number, arguments) = (c_long::from(call.data.nr), call.data.args);
        let is_write = matches!(
            number,
            libc::SYS_write
                | libc::SYS_writev
                | libc::SYS_pwrite64
                | libc::SYS_pwritev
                | libc::SYS_sendto
                | libc::SYS_sendmsg
                | libc::SYS_ftruncate
                | libc::SYS_fsync
                | libc::SYS_shutdown
        );
        let is_harmless = match () {
            // Writes are inspected in any phase, because they reveal connections to storage.
            () if !is_write && turn.is_none() => true,
            () if !self.is_own_thread(call.pid) => false,
            () if is_write => self.may_write(int(arguments[0]), turn.is_some()),
            () => self.is_harmless(number, arguments),
        };
        turn.filter(|_| !is_harmless)
    }

    pub(super) fn is_own_thread(&self, id: u32) -> bool {
        self.pid.as_raw().unsigned_abs() == id
            || Path::new(&format!("/proc/{}/task/{id}", self.pid)).exists()
    }

    fn is_childless(&self) -> bool {
        let has_none = |thread: fs::DirEntry| {
            fs::read(thread.path().join("children")).is_ok_and(|it| it.is_empty())
        };
        fs::read_dir(format!("/proc/{}/task", self.pid))
            .is_ok_and(|mut all| all.all(|it| it.is_ok_and(has_none)))
    }

    fn may_write(&mut self, fd: i32, is_ahead: bool) -> bool {
        let Ok(file) = take_descriptor(&self.pidfd, fd).map(File::from) else { return false };
        let Ok(found) = file.metadata() else { return false };
        let kind = found.file_type();
        if kind.is_socket() && self.is_storage(found.ino(), &file) || !is_ahead {
            return true;
        }
        let target = || fs::read_link(format!("/proc/{}/fd/{fd}", self.pid)).unwrap_or_default();
        let is_named = |start: &[u8]| target().as_os_str().as_bytes().starts_with(start);
        // An event loop wakes itself through a pair of sockets or a pipe.
        let is_own_pair = || {
            getsockopt(&file, sockopt::PeerCredentials)
                .is_ok_and(|peer| peer.pid() == self.pid.as_raw())
        };
        match () {
            () if kind.is_fifo() && self.log_pipes.contains(&found.ino()) => is_named(b"pipe:"),
            () if kind.is_fifo() => is_named(b"pipe:") && self.is_childless(),
            () if kind.is_socket() => is_own_pair() && self.is_childless(),
            () if kind.is_char_device() => found.rdev() == NULL_DEVICE,
            () if is_named(b"anon_inode:[eventfd]") => true,
            () => kind.is_file() && found.nlink() == 0,
        }
    }

    /// Also registers a connection to the storage service the first time that it is seen.
    pub(super) fn is_storage(&mut self, inode: u64, socket: &File) -> bool {
        if self.storage_sockets.contains(&inode) {
            return true;
        }
        let reference = SockRef::from(socket);
        let plain = |address: std::io::Result<socket2::SockAddr>| {
            let address = address.ok()?.as_socket()?;
            Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
        };
        let is_storage = plain(reference.peer_addr())
            == Some(self.context.connections.storage_address)
            && reference.r#type().is_ok_and(|kind| kind == Type::STREAM);
        let own = is_storage.then(|| plain(reference.local_addr()).zip(socket.try_clone().ok()));
        let Some((own, copy)) = own.flatten() else { return false };
        self.note_storage_socket(inode);
        self.context.connections.register(own, copy.into(), Arc::clone(&self.stage));
        true
    }

    pub(super) fn note_storage_socket(&mut self, inode: u64) {
        if self.storage_sockets.len() == MAX_KNOWN_SOCKETS {
            self.storage_sockets.clear();
        }
        self.storage_sockets.insert(inode);
    }

    /// Reads the handler's memory into `room`, as far as it is mapped.
    fn read<'a>(&self, address: u64, room: &'a mut [u8]) -> Option<&'a [u8]> {
        let base = usize::try_from(address).ok()?;
        // The kernel never reads part of an iovec, so the range is split where the page ends.
        let first = room.len().min(PAGE_BYTES - base % PAGE_BYTES);
        let parts = [
            RemoteIoVec { base, len: first },
            RemoteIoVec { base: base.checked_add(first)?, len: room.len() - first },
        ];
        let length = process_vm_readv(self.pid, &mut [IoSliceMut::new(room)], &parts).ok()?;
        Some(&room[..length])
    }

    fn is_harmless(&self, number: c_long, [first, second, third, _, fifth, _]: [u64; 6]) -> bool {
        match number {
            libc::SYS_connect => {
                self.connects_to(second) == Some(self.context.connections.storage_address)
            }
            libc::SYS_open => self.may_open(libc::AT_FDCWD, first, int(second)),
            libc::SYS_openat => self.may_open(int(first), second, int(third)),
            libc::SYS_stat | libc::SYS_lstat | libc::SYS_access | libc::SYS_readlink => {
                self.may_open(libc::AT_FDCWD, first, 0)
            }
            libc::SYS_newfstatat
            | libc::SYS_statx
            | libc::SYS_faccessat
            | libc::SYS_faccessat2
            | libc::SYS_readlinkat => self.may_open(int(first), second, 0),
            libc::SYS_mmap => {
                let file = take_descriptor(&self.pidfd, int(fifth)).map(File::from);
                let access = |file: &File| {
                    nix::fcntl::fcntl(file, nix::fcntl::F_GETFL).map(|it| it & libc::O_ACCMODE)
                };
                file.is_ok_and(|file| {
                    access(&file) == Ok(libc::O_RDONLY)
                        || file.metadata().is_ok_and(|it| it.nlink() == 0)
                })
            }
            _ => false,
        }
    }

    fn connects_to(&self, address: u64) -> Option<SocketAddr> {
        let [low, high, port_high, port_low, a, b, c, d] = *self.read(address, &mut [0; 8])? else {
            return None;
        };
        (i32::from(u16::from_le_bytes([low, high])) == libc::AF_INET)
            .then(|| (Ipv4Addr::new(a, b, c, d), u16::from_be_bytes([port_high, port_low])).into())
    }

    fn path_at(&self, folder: i32, address: u64) -> Option<PathBuf> {
        let mut room = [0; PAGE_BYTES];
        let text = self.read(address, &mut room)?;
        let given = Path::new(OsStr::from_bytes(&text[..memchr::memchr(0, text)?]));
        let start = match folder {
            _ if given.is_absolute() => PathBuf::new(),
            libc::AT_FDCWD => fs::read_link(format!("/proc/{}/cwd", self.pid)).ok()?,
            _ => fs::read_link(format!("/proc/{}/fd/{folder}", self.pid)).ok()?,
        };
        let root = PathBuf::from(format!("/proc/{}/root", self.pid));
        follow(&root, &start.join(given), &mut BTreeMap::new())
    }

    fn may_open(&self, folder: i32, address: u64, flags: i32) -> bool {
        let Some(path) = self.path_at(folder, address) else { return false };
        if flags & libc::O_TMPFILE == libc::O_TMPFILE || path == Path::new("/dev/null") {
            return true;
        }
        flags & (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) == 0
            && match &self.context.shared_folders {
                Some(shared) => !shared.iter().any(|folder| path.starts_with(folder)),
                None => SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder)),
            }
    }
}
