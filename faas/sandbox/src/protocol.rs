//! The control socket between the server and a function process: one JSON message a packet.
//!
//! A process says `hello` and then waits for orders, so the server can confine it before it holds
//! any user code. Nothing it reports afterwards is trusted beyond its own action.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::task::{Context, Poll, ready};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::Signal;
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType,
    UnixCredentials, sockopt,
};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::imports::Imports;
use super::layout::{Layout, Paths};

const MAX_PACKET_BYTES: usize = 65_536;

/// How to start a runtime from nothing. It finds its control socket on standard input.
#[derive(Clone, Debug, Serialize)]
pub(super) struct CommandLine {
    pub(super) argv: Vec<PathBuf>,
    pub(super) env: BTreeMap<String, String>,
    pub(super) folder: PathBuf,
}

#[derive(Debug, Serialize)]
#[serde(tag = "order", rename_all = "lowercase")]
pub(super) enum Order<'a> {
    /// With the child's control socket, standard output and standard error.
    Fork {
        in_new_namespace: bool,
    },
    /// For the root: go on as a new process in namespaces, which says `hello` again.
    Enclose(Enclosure<'a>),
    Probe,
    /// Become a base.
    Preload(Preloading<'a>),
    /// Become a keeper. The descriptors are the `cgroup.procs` files that it is to join.
    Prepare {
        has_namespaces: bool,
    },
    /// For a keeper: mount the action's code and its writable folders.
    Mount(CellFiles<'a>),
    /// For a keeper: make a view, and send it down this socket. It sends no report.
    View,
    /// For a keeper: its last child will have no views, so let go of that child's files. It sends
    /// no report.
    Release,
    /// Enter the view that comes down this socket.
    Enter {
        is_fresh: bool,
    },
    Confine(Confinement<'a>),
    /// Become another program, which says `hello` again.
    Exec(&'a CommandLine),
    /// With a file that holds a [`LoadRequest`], which may be too large for a packet.
    Load,
    /// With the ring's memory, its bell, and read ends of standard output and standard error. A
    /// concurrent handler also gets the socket for its detached calls.
    Serve {
        number: u32,
        is_single_use: bool,
    },
}

/// The ids that a process takes. `None` leaves it with the server's.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct User {
    pub(super) user: Option<u32>,
    pub(super) group: Option<u32>,
}

#[derive(Debug, Serialize)]
pub(super) struct Enclosure<'a> {
    pub(super) layout: &'a Layout,
    pub(super) needs_user_namespace: bool,
    pub(super) runtime: &'a Path,
    pub(super) code: &'a Path,
    pub(super) mount_point: &'a Path,
    pub(super) cgroup_prefixes: Vec<PathBuf>,
}

#[derive(Debug, Serialize)]
pub(super) struct Preloading<'a> {
    pub(super) imports: &'a Imports,
    pub(super) env: BTreeMap<String, String>,
    pub(super) user: Option<u32>,
}

#[derive(Debug, Serialize)]
pub(super) struct CellFiles<'a> {
    pub(super) code: &'a Path,
    pub(super) size_bytes: usize,
    #[serde(flatten)]
    pub(super) user: User,
    pub(super) uses_overlay: bool,
    pub(super) beneath: Vec<PathBuf>,
    pub(super) links: BTreeMap<PathBuf, PathBuf>,
    pub(super) private: &'a BTreeSet<PathBuf>,
}

#[derive(Debug, Serialize)]
pub(super) struct Confinement<'a> {
    #[serde(flatten)]
    pub(super) user: User,
    pub(super) has_namespaces: bool,
    pub(super) keeps_chroot: bool,
    pub(super) max_processes: Option<usize>,
    pub(super) landlock: Option<Paths>,
    pub(super) filter: Option<&'a str>,
}

#[derive(Debug, Serialize)]
pub(super) struct LoadRequest<'a> {
    pub(super) folder: PathBuf,
    pub(super) main: &'a str,
    pub(super) env: BTreeMap<String, String>,
    pub(super) is_native: bool,
    pub(super) sdk: PathBuf,
    pub(super) has_views: bool,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "report", rename_all = "lowercase")]
pub(super) enum Report {
    Hello,
    Done,
    Probed {
        landlock_version: u32,
    },
    /// `obstacle` says why the process must not be forked. A base lists its `modules`.
    Loaded {
        obstacle: Option<String>,
        #[serde(default)]
        modules: BTreeSet<String>,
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

impl Exit {
    pub(super) fn may_be_by_the_kernel(self) -> bool {
        self.0.is_none_or(|status| {
            libc::WIFSIGNALED(status) && libc::WTERMSIG(status) == libc::SIGKILL
        })
    }
}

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

pub(super) fn socket_pair() -> nix::Result<(OwnedFd, OwnedFd)> {
    socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)
}

#[derive(Debug)]
pub(super) struct Control(AsyncFd<OwnedFd>);

impl Control {
    /// Returns the server's end and the process's.
    pub(super) fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = socket_pair()?;
        fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        socket::setsockopt(&ours, sockopt::PassCred, &true)?;
        let ours = faas_io::readiness::watch(ours, Interest::READABLE | Interest::WRITABLE)?;
        Ok((Self(ours), theirs))
    }

    pub(super) async fn send(&self, order: Order<'_>, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let packet = serde_json::to_vec(&order)?;
        let fds: Vec<_> = fds.iter().map(AsRawFd::as_raw_fd).collect();
        let send = |socket: &OwnedFd| {
            let (data, rights) = ([IoSlice::new(&packet)], [ControlMessage::ScmRights(&fds)]);
            let flags = MsgFlags::MSG_NOSIGNAL;
            Ok(socket::sendmsg::<()>(socket.as_raw_fd(), &data, &rights, flags, None)?)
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
            if let Ok(received) = guard.try_io(|socket| receive(socket.as_raw_fd())) {
                return Poll::Ready(received.ok());
            }
        }
    }

    pub(super) async fn report(&self) -> Option<(Report, Pid)> {
        std::future::poll_fn(|context| self.poll_report(context)).await
    }
}

fn receive(socket: RawFd) -> io::Result<(Report, Pid)> {
    let mut packet = [0; MAX_PACKET_BYTES];
    // With room for credentials alone, the kernel discards any descriptors that were attached.
    let mut attached = nix::cmsg_space!(UnixCredentials);
    let mut parts = [IoSliceMut::new(&mut packet)];
    let message =
        socket::recvmsg::<()>(socket, &mut parts, Some(&mut attached), MsgFlags::empty())?;
    let Some(ControlMessageOwned::ScmCredentials(sender)) = message.cmsgs()?.next() else {
        return Err(io::ErrorKind::UnexpectedEof.into());
    };
    let length = message.bytes;
    Ok((serde_json::from_slice(&packet[..length])?, Pid::from_raw(sender.pid())))
}
