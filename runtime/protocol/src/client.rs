//! A client's end of the agent's socket.

use std::env;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSliceMut, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::socket::{self, ControlMessageOwned, MsgFlags};
use serde::Serialize;

use crate::messages::boost::{BoostStatus, Command};
use crate::messages::{Envelope, Reply, Request, VERSION};

const SYSTEM_SOCKET: &str = "/run/manx/agent.sock";

/// An embedded agent's socket, in its server's data folder.
pub const SOCKET_FILE: &str = "agent.sock";
/// How long either end waits for the other.
pub const TIMEOUT: Duration = Duration::from_secs(20);

pub fn system_socket() -> PathBuf {
    env::var_os("MANX_AGENT_SOCKET")
        .filter(|path| !path.is_empty())
        .unwrap_or(SYSTEM_SOCKET.into())
        .into()
}

/// A socket's address holds only 107 bytes, so this reaches its folder through /proc/self/fd.
pub fn with_short_path<T>(
    path: &Path,
    action: impl FnOnce(PathBuf) -> io::Result<T>,
) -> io::Result<T> {
    let parent = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    let folder = File::options().read(true).custom_flags(libc::O_PATH).open(parent)?;
    let name = path.file_name().ok_or(io::ErrorKind::InvalidInput)?;
    action(Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name))
}

pub fn write_line(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

#[derive(Debug)]
pub struct Client(BufReader<UnixStream>);

impl Client {
    pub fn connect(path: &Path) -> io::Result<Self> {
        let stream = with_short_path(path, UnixStream::connect)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self(BufReader::new(stream)))
    }

    /// A [`Reply::Error`] is returned as an error.
    pub fn ask(&mut self, request: Request) -> io::Result<Reply> {
        write_line(self.0.get_ref(), &Envelope { version: VERSION, request })?;
        self.read_reply()
    }

    pub fn boost(&mut self, command: Command) -> io::Result<Box<BoostStatus>> {
        match self.ask(Request::Boost(command))? {
            Reply::Boost(status) => Ok(status),
            other => Err(io::Error::other(format!("the agent answered {other:?}"))),
        }
    }

    /// Makes a request whose reply carries a file descriptor. The descriptor is attached to one
    /// space that comes before the reply's line.
    pub(crate) fn ask_for_file(&mut self, request: Request) -> io::Result<File> {
        write_line(self.0.get_ref(), &Envelope { version: VERSION, request })?;
        let (mut first, mut space) = ([0], nix::cmsg_space!(RawFd));
        let (stream, mut slices) = (self.0.get_ref().as_raw_fd(), [IoSliceMut::new(&mut first)]);
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message = socket::recvmsg::<()>(stream, &mut slices, Some(&mut space), flags)?;
        let file = message.cmsgs()?.find_map(|control| match control {
            ControlMessageOwned::ScmRights(rights) => {
                // SAFETY: the kernel has just made this descriptor, and nothing else has it.
                Some(unsafe { File::from_raw_fd(*rights.first()?) })
            }
            _ => None,
        });
        self.0.read_line(&mut String::new())?;
        file.ok_or_else(|| io::Error::other("the agent sent no descriptor"))
    }

    fn read_reply(&mut self) -> io::Result<Reply> {
        let mut line = String::new();
        match self.0.read_line(&mut line) {
            Ok(0) => return Err(io::Error::other("the agent has stopped")),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                return Err(io::Error::other("the agent does not answer"));
            }
            read => read?,
        };
        match serde_json::from_str(&line)? {
            Reply::Error(problem) => Err(io::Error::other(problem)),
            reply => Ok(reply),
        }
    }
}
