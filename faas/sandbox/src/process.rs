//! One function process. Dropping it kills it, and its parent then kills whatever it started.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::task::{Context, Poll};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::output::Output;
use super::protocol::{Control, Exit, Order, Report};

/// Far longer than a fork or an interpreter's start takes, even on a busy node.
const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
const DYING_TIME: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub struct Process {
    pid: Pid,
    /// Signals go through this, so that none reaches another process that reuses the pid.
    pidfd: OwnedFd,
    pub(super) control: Control,
}

impl Process {
    /// Waits for the process at the other end of `control` to introduce itself.
    pub(super) async fn greet(control: Control) -> io::Result<Self> {
        let pid = hello(&control).await?;
        let pidfd = open_pidfd(pid)?;
        Ok(Self { pid, pidfd, control })
    }

    pub(super) async fn fork(&self, in_new_namespace: bool) -> io::Result<(Self, Output)> {
        let (control, socket) = Control::pair()?;
        let (output, [stdout, stderr]) = Output::pipes()?;
        let fds = [socket.as_fd(), stdout.as_fd(), stderr.as_fd()];
        self.control.send(Order::Fork { in_new_namespace }, &fds).await?;
        drop((socket, stdout, stderr));
        Ok((Self::greet(control).await?, output))
    }

    /// Turns a process that holds an action into a handler.
    pub async fn serve(
        &self,
        [memory, bell]: [BorrowedFd<'_>; 2],
        output: &Output,
        detached: Option<OwnedFd>,
        number: u32,
        is_single_use: bool,
    ) -> io::Result<()> {
        let [stdout, stderr] = output.reopen()?;
        let mut fds = vec![memory, bell, stdout.as_fd(), stderr.as_fd()];
        fds.extend(detached.as_ref().map(OwnedFd::as_fd));
        self.control.send(Order::Serve { number, is_single_use }, &fds).await
    }

    /// Sends an order that the process carries out at once, and waits for its report.
    pub(super) async fn ask(&self, order: Order<'_>, fds: &[BorrowedFd<'_>]) -> io::Result<Report> {
        self.control.send(order, fds).await?;
        Ok(next_report(&self.control).await?.0)
    }

    pub fn pidfd(&self) -> io::Result<OwnedFd> {
        self.pidfd.try_clone()
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub fn poll_exit(&self, context: &mut Context<'_>) -> Poll<Exit> {
        self.control.poll_report(context).map(|report| match report {
            Some((Report::Exited { status }, _)) => Exit(Some(status)),
            _ => {
                // With its parent gone too, there may be nobody to kill what it started.
                let _ = killpg(self.pid, Signal::SIGKILL);
                Exit(None)
            }
        })
    }

    pub(super) fn is_alive(&self) -> bool {
        let mut exit =
            libc::pollfd { fd: self.pidfd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the pointer is to one live pollfd.
        unsafe { libc::poll(&raw mut exit, 1, 0) <= 0 }
    }

    /// A process closes its descriptors a moment before it counts as dead.
    pub(super) async fn is_dying(&self) -> bool {
        tokio::time::sleep(DYING_TIME).await;
        !self.is_alive()
    }

    /// Does nothing once the process is dead.
    pub fn signal(&self, signal: Signal) {
        let no_info = std::ptr::null::<libc::siginfo_t>();
        let pidfd = self.pidfd.as_raw_fd();
        // SAFETY: the descriptor is open, and a null siginfo is allowed.
        unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd, signal as i32, no_info, 0) };
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
    }
}

/// # Safety
/// `returned` is what a system call has just returned: a new descriptor, or a failure.
unsafe fn own(returned: libc::c_long) -> io::Result<OwnedFd> {
    let fd = RawFd::try_from(returned).ok().filter(|&fd| fd >= 0);
    let fd = fd.ok_or_else(io::Error::last_os_error)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

pub fn open_pidfd(pid: Pid) -> io::Result<OwnedFd> {
    // SAFETY: pidfd_open takes two integers, and returns a new descriptor.
    unsafe { own(libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0)) }
}

/// A copy of another process's descriptor.
pub fn take_descriptor(pidfd: &OwnedFd, number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: pidfd_getfd takes three integers, and returns a new descriptor.
    unsafe { own(libc::syscall(libc::SYS_pidfd_getfd, pidfd.as_raw_fd(), number, 0)) }
}

pub(super) async fn hello(control: &Control) -> io::Result<Pid> {
    match next_report(control).await? {
        (Report::Hello, pid) => Ok(pid),
        _ => Err(io::Error::other("it spoke out of turn")),
    }
}

async fn next_report(control: &Control) -> io::Result<(Report, Pid)> {
    match tokio::time::timeout(HELLO_TIMEOUT, control.report()).await? {
        Some((Report::Failed { error }, _)) => Err(io::Error::other(error)),
        Some((Report::Exited { status }, _)) => {
            Err(io::Error::other(Exit(Some(status)).to_string()))
        }
        Some(report) => Ok(report),
        None => Err(io::Error::other("it ended before it was ready")),
    }
}
