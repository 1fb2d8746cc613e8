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
    /// Signals go through this, so none can reach a stranger that was given the same id.
    pidfd: OwnedFd,
    pub(super) control: Control,
}

impl Process {
    /// Waits for the process at the other end of `control` to introduce itself.
    pub(super) async fn greet(control: Control) -> io::Result<Self> {
        let pid = hello(&control).await?;
        // SAFETY: pidfd_open takes two integers.
        let opened = unsafe { libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0) };
        let fd = RawFd::try_from(opened)
            .ok()
            .filter(|&fd| fd >= 0)
            .ok_or_else(io::Error::last_os_error)?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self { pid, pidfd: unsafe { OwnedFd::from_raw_fd(fd) }, control })
    }

    pub(super) async fn fork(&self) -> io::Result<(Self, Output)> {
        let (control, socket) = Control::pair()?;
        let (output, [stdout, stderr]) = Output::pipes()?;
        self.control.send(Order::Fork, &[socket.as_fd(), stdout.as_fd(), stderr.as_fd()]).await?;
        drop((socket, stdout, stderr));
        Ok((Self::greet(control).await?, output))
    }

    /// Turns a process that holds an action into a handler.
    pub async fn serve(
        &self,
        memory: BorrowedFd<'_>,
        bell: BorrowedFd<'_>,
        output: &Output,
    ) -> io::Result<()> {
        let [stdout, stderr] = output.fds();
        self.control.send(Order::Serve, &[memory, bell, stdout, stderr]).await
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
        // SAFETY: the descriptor is open, and a null siginfo is allowed.
        unsafe {
            libc::syscall(
                libc::SYS_pidfd_send_signal,
                self.pidfd.as_raw_fd(),
                signal as i32,
                no_info,
                0,
            )
        };
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
    }
}

pub(super) async fn hello(control: &Control) -> io::Result<Pid> {
    match tokio::time::timeout(HELLO_TIMEOUT, control.report()).await? {
        Some((Report::Hello, pid)) => Ok(pid),
        Some((Report::Failed { error }, _)) => Err(io::Error::other(error)),
        Some((Report::Exited { status }, _)) => {
            Err(io::Error::other(Exit(Some(status)).to_string()))
        }
        _ => Err(io::Error::other("it ended before it was ready")),
    }
}
