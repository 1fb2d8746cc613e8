//! Brings the processes that a function starts into its transaction, and notes the threads and
//! event loops that could outlive its call.
//!
//! Processes inherit the handler's filter, so the supervisor sees their system calls too.

use std::fs::{self, File};
use std::io::IoSliceMut;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::Arc;

use faas_sandbox::{open_pidfd, take_descriptor};
use libc::c_long;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use socket2::{Domain, SockRef};

use super::classifier::{Classifier, int};

/// Whether the import left a thread or an event loop. True if /proc cannot be read.
pub(super) fn is_concurrent(pid: Pid) -> bool {
    let list = |folder| fs::read_dir(format!("/proc/{pid}/{folder}")).map(Iterator::flatten);
    let is_epoll = |fd: fs::DirEntry| {
        fs::read_link(fd.path()).is_ok_and(|it| it.as_os_str() == "anon_inode:[eventpoll]")
    };
    list("task").map_or(true, |threads| threads.count() > 1)
        || list("fd").map_or(true, |mut all| all.any(is_epoll))
}

/// Whether the call makes a thread or an event loop. Neither can be noticed outside the process.
pub(super) fn starts_concurrency(call: &libc::seccomp_notif) -> bool {
    match c_long::from(call.data.nr) {
        libc::SYS_clone => int(call.data.args[0]) & libc::CLONE_THREAD != 0,
        number => matches!(number, libc::SYS_epoll_create | libc::SYS_epoll_create1),
    }
}

/// A copy of a thread's descriptor, and its inode, if it is a socket.
fn socket_of(thread: Pid, fd: i32) -> Option<(File, u64)> {
    let found = fs::metadata(format!("/proc/{thread}/fd/{fd}")).ok();
    let inode = found.filter(|it| it.file_type().is_socket())?.ino();
    let status = fs::read_to_string(format!("/proc/{thread}/status")).ok()?;
    let process =
        status.lines().find_map(|line| line.strip_prefix("Tgid:"))?.trim().parse().ok()?;
    Some((take_descriptor(&open_pidfd(Pid::from_raw(process)).ok()?, fd).ok()?.into(), inode))
}

/// Reads a `sockaddr_in`, or a `sockaddr_in6` with a mapped address, from a thread's memory.
fn destination(thread: Pid, address: u64, length: u64) -> Option<SocketAddr> {
    let mut bytes = [0; 24];
    let len = usize::try_from(length).ok()?.min(bytes.len());
    let remote = [RemoteIoVec { base: address.try_into().ok()?, len }];
    process_vm_readv(thread, &mut [IoSliceMut::new(&mut bytes)], &remote).ok()?;
    let [low, high, port_high, port_low, a, b, c, d, v6 @ ..] = bytes;
    let ip = match i32::from(u16::from_le_bytes([low, high])) {
        libc::AF_INET => Ipv4Addr::new(a, b, c, d),
        libc::AF_INET6 => Ipv6Addr::from(v6).to_ipv4_mapped()?,
        _ => return None,
    };
    Some((ip, u16::from_be_bytes([port_high, port_low])).into())
}

/// Returns the address that the other end will see, or None if the socket is bound already.
fn bind(socket: &File, ip: Ipv4Addr) -> Option<SocketAddr> {
    let socket = SockRef::from(socket);
    let is_v6 = socket.domain().ok()? == Domain::IPV6;
    let own: SocketAddr = if is_v6 { (ip.to_ipv6_mapped(), 0).into() } else { (ip, 0).into() };
    socket.bind(&own.into()).ok()?;
    Some((ip, socket.local_addr().ok()?.as_socket()?.port()).into())
}

impl Classifier {
    /// Ties the connections of child processes to the handler's transaction. Must be called for
    /// each system call before that goes on.
    pub(super) fn follow_children(&mut self, call: &libc::seccomp_notif) -> Option<()> {
        self.stage.transaction()?;
        let (number, [fd, address, length, ..]) = (c_long::from(call.data.nr), call.data.args);
        let thread = Pid::from_raw(call.pid.try_into().ok()?);
        match number {
            libc::SYS_clone | libc::SYS_fork | libc::SYS_vfork => self.stage.note_fork(),
            libc::SYS_connect if !self.is_own_thread(call.pid) => {
                self.mark(socket_of(thread, int(fd))?, destination(thread, address, length)?)?;
            }
            // The connection may have been inherited.
            libc::SYS_write | libc::SYS_writev | libc::SYS_sendto | libc::SYS_sendmsg
                if !self.is_own_thread(call.pid) =>
            {
                let (socket, inode) = socket_of(thread, int(fd))?;
                self.is_storage(inode, &socket);
            }
            _ => {}
        }
        Some(())
    }

    /// Marks a child's connection as the handler's before it is made. Its first write would be too
    /// late: the filter allows writes to the eventfd's descriptor number, which a child may reuse.
    fn mark(&mut self, (socket, inode): (File, u64), destination: SocketAddr) -> Option<()> {
        if destination == self.context.connections.storage_address {
            let from = bind(&socket, Ipv4Addr::LOCALHOST)?;
            self.note_storage_socket(inode);
            self.context.connections.register(from, socket.into(), Arc::clone(&self.stage));
        } else if Some(destination) == self.api_address {
            bind(&socket, self.number.address())?;
        }
        Some(())
    }
}
