//! The control socket between the server and a function process: one JSON message a packet.
//!
//! A process says `hello` and then waits for orders, so the server can confine it before it holds
//! any user code. Nothing it reports afterwards is trusted beyond its own action.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::task::{Context, Poll, ready};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::Signal;
use nix::sys::socket::{self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags};
use nix::sys::socket::{SockFlag, SockType, UnixCredentials, sockopt};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const MAX_PACKET_BYTES: usize = 65_536;

/// How to start a runtime from nothing. It finds its control socket on standard input.
#[derive(Clone, Debug, Serialize)]
pub(super) struct CommandLine {
    pub(super) argv: Vec<String>,
    pub(super) env: BTreeMap<String, String>,
    pub(super) folder: PathBuf,
}

#[derive(Debug, Serialize)]
#[serde(tag = "order", rename_all = "lowercase")]
pub(super) enum Order<'a> {
    /// With the child's control socket, standard output and standard error.
    Fork,
    /// Become another program, which says `hello` again.
    Exec(&'a CommandLine),
    /// With a file that holds a [`LoadRequest`], which may be too large for a packet.
    Load,
    /// With the ring's memory, its bell, and read ends of standard output and standard error.
    Serve,
}

#[derive(Debug, Serialize)]
pub(super) struct LoadRequest<'a> {
    pub(super) folder: &'a std::path::Path,
    pub(super) main: &'a str,
    pub(super) env: &'a BTreeMap<String, String>,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "report", rename_all = "lowercase")]
pub(super) enum Report {
    Hello,
    /// `obstacle` says why the process must not be forked.
    Loaded {
        obstacle: Option<String>,
    },
    Failed {
        error: String,
    },
    /// Sent by the parent, which keeps a copy of the socket for this.
    Exited {
        status: i32,
    },
}

/// How a process ended: its wait status, unless its parent died too.
#[derive(Clone, Copy, Debug)]
pub struct Exit(pub(super) Option<i32>);

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            None => write!(formatter, "it was killed along with its parent process"),
            Some(status) if libc::WIFSIGNALED(status) => {
                let name = Signal::try_from(libc::WTERMSIG(status)).map(Signal::as_str);
                write!(formatter, "it was killed by {}", name.unwrap_or("a signal"))
            }
            Some(status) => {
                write!(formatter, "it exited with status {}", libc::WEXITSTATUS(status))
            }
        }
    }
}

#[derive(Debug)]
pub(super) struct Control(AsyncFd<OwnedFd>);

impl Control {
    /// Returns the server's end and the process's.
    pub(super) fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = socket::socketpair(
            AddressFamily::Unix,
            SockType::SeqPacket,
            None,
            SockFlag::SOCK_CLOEXEC,
        )?;
        fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        socket::setsockopt(&ours, sockopt::PassCred, &true)?;
        Ok((Self(crate::readiness::watch(ours, Interest::READABLE | Interest::WRITABLE)?), theirs))
    }

    pub(super) async fn send(&self, order: Order<'_>, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let packet = serde_json::to_vec(&order)?;
        let fds: Vec<_> = fds.iter().map(AsRawFd::as_raw_fd).collect();
        let send = |socket: &OwnedFd| {
            let (data, rights) = ([IoSlice::new(&packet)], [ControlMessage::ScmRights(&fds)]);
            Ok(socket::sendmsg::<()>(
                socket.as_raw_fd(),
                &data,
                &rights,
                MsgFlags::MSG_NOSIGNAL,
                None,
            )?)
        };
        self.0.async_io(Interest::WRITABLE, send).await.map(drop)
    }

    /// Tells the process that no more orders will come.
    pub(super) fn close(&self) {
        let _ = socket::shutdown(self.0.as_raw_fd(), socket::Shutdown::Both);
    }

    /// The next report and the kernel's word for who sent it. `None` once the other end is closed
    /// or has broken the protocol.
    pub(super) fn poll_report(&self, context: &mut Context<'_>) -> Poll<Option<(Report, Pid)>> {
        loop {
            let Ok(mut guard) = ready!(self.0.poll_read_ready(context)) else {
                return Poll::Ready(None);
            };
            if let Ok(received) = guard.try_io(|socket| receive(socket.get_ref())) {
                return Poll::Ready(received.ok());
            }
        }
    }

    pub(super) async fn report(&self) -> Option<(Report, Pid)> {
        std::future::poll_fn(|context| self.poll_report(context)).await
    }
}

fn receive(socket: &OwnedFd) -> io::Result<(Report, Pid)> {
    let mut packet = vec![0; MAX_PACKET_BYTES];
    // With room for credentials alone, the kernel discards any descriptors that were attached.
    let mut attached = nix::cmsg_space!(UnixCredentials);
    let mut parts = [IoSliceMut::new(&mut packet)];
    let message = socket::recvmsg::<()>(
        socket.as_raw_fd(),
        &mut parts,
        Some(&mut attached),
        MsgFlags::empty(),
    )?;
    let Some(ControlMessageOwned::ScmCredentials(sender)) = message.cmsgs()?.next() else {
        return Err(io::ErrorKind::UnexpectedEof.into());
    };
    let length = message.bytes;
    Ok((serde_json::from_slice(&packet[..length])?, Pid::from_raw(sender.pid())))
}
