//! The agent's socket, and its clients' end of it.

use std::{env, thread};
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use manx_host::scheduling;
use manx_protocol::messages::{Envelope, Reply, Request, VERSION};
use manx_protocol::messages::boost::{BoostStatus, Command};
use nix::sys::socket::{self, ControlMessage, ControlMessageOwned, MsgFlags, getsockopt};
use nix::sys::socket::sockopt::PeerCredentials;
use nix::unistd::{Gid, chown};
use serde::Serialize;

use crate::power::SharedClocks;
use super::{Event, Peer};



const SYSTEM_SOCKET: &str = "/run/manx/agent.sock";
/// An embedded agent's socket, in its server's data folder.
pub const SOCKET_FILE: &str = "agent.sock";
const MAX_CLIENTS: usize = 64;
const MAX_REQUEST_BYTES: u64 = 2 << 20;
const PATIENCE: Duration = Duration::from_secs(20);

pub fn system_socket() -> PathBuf {
    env::var_os("MANX_AGENT_SOCKET")
        .filter(|path| !path.is_empty())
        .unwrap_or(SYSTEM_SOCKET.into())
        .into()
}

/// A socket's address holds only 107 bytes, so the folder is named by a descriptor.
fn with_short_path<T>(path: &Path, action: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let parent = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    let folder = File::options().read(true).custom_flags(libc::O_PATH).open(parent)?;
    let name = path.file_name().ok_or(io::ErrorKind::InvalidInput)?;
    action(Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name))
}

fn write_line(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

#[derive(Debug)]
pub struct Client(BufReader<UnixStream>);

impl Client {
    pub fn connect(path: &Path) -> io::Result<Self> {
        let stream = with_short_path(path, UnixStream::connect)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self(BufReader::new(stream)))
    }

    /// The agent's refusal is an error too.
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

    /// For a request whose reply carries a descriptor, which comes with a space ahead of it.
    pub(super) fn ask_for_file(&mut self, request: Request) -> io::Result<File> {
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

/// Removes the socket when dropped.
#[derive(Debug)]
pub(super) struct Listener(PathBuf);

impl Listener {
    pub(super) fn start(
        path: &Path,
        events: Sender<Event>,
        clocks: SharedClocks,
    ) -> io::Result<Self> {
        path.parent().map(fs::create_dir_all).transpose()?;
        if Client::connect(path).is_ok() {
            return Err(io::Error::other("another agent is running there"));
        }
        if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
            fs::remove_file(path)?;
        }
        let listener = with_short_path(path, UnixListener::bind)?;
        let listening = Self(path.to_owned());
        listening.admit(None)?;
        thread::Builder::new()
            .name("agent-socket".into())
            .spawn(move || accept(&listener, &events, &clocks))?;
        Ok(listening)
    }

    /// Opens the socket to its owner, and to one group.
    pub(super) fn admit(&self, group: Option<Gid>) -> io::Result<()> {
        chown(&self.0, None, group)?;
        fs::set_permissions(
            &self.0,
            Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 }),
        )
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn accept(listener: &UnixListener, events: &Sender<Event>, clocks: &SharedClocks) {
    let seats = Arc::new(());
    for (connection, stream) in listener.incoming().enumerate() {
        let Ok(stream) = stream else {
            thread::sleep(Duration::from_millis(100));
            continue;
        };
        if Arc::strong_count(&seats) > MAX_CLIENTS {
            let _ = write_line(
                &stream,
                &Reply::Error(format!("the agent has {MAX_CLIENTS} clients already")),
            );
            continue;
        }
        let Ok(credentials) = getsockopt(&stream, PeerCredentials) else { continue };
        let peer = Peer { connection, pid: credentials.pid() };
        let (seat, events, clocks) = (Arc::clone(&seats), events.clone(), clocks.clone());
        let _ = thread::Builder::new().name("agent-client".into()).spawn(move || {
            let _ = converse(&stream, peer, &events, &clocks);
            clocks.hang_up(peer.pid, connection);
            let _ = events.send(Event::Left(connection));
            drop(seat);
        });
    }
}

fn parse(line: &[u8]) -> Result<Request, String> {
    match serde_json::from_slice(line) {
        Ok(Envelope { version: VERSION, request }) => Ok(request),
        Ok(Envelope { version, .. }) => {
            Err(format!("this agent speaks version {VERSION}, not {version}"))
        }
        Err(error) => Err(format!("bad request: {error}")),
    }
}

fn converse(
    stream: &UnixStream,
    peer: Peer,
    events: &Sender<Event>,
    clocks: &SharedClocks,
) -> io::Result<()> {
    let mut is_urgent = false;
    stream.set_write_timeout(Some(PATIENCE))?;
    let mut reader = BufReader::new(stream);
    loop {
        let mut line = Vec::new();
        match reader.by_ref().take(MAX_REQUEST_BYTES).read_until(b'\n', &mut line)? as u64 {
            0 => return Ok(()),
            MAX_REQUEST_BYTES => {
                let problem = format!("a request must be shorter than {MAX_REQUEST_BYTES} bytes");
                return write_line(stream, &Reply::Error(problem));
            }
            _ if line.trim_ascii().is_empty() => continue,
            _ => {}
        }
        let (reply, file) = match parse(&line) {
            // A boost can wait neither for a round nor for a running call's time slice to end.
            Ok(Request::Pace { settings }) => {
                let done = clocks.set(peer.pid, peer.connection, &settings);
                if done.is_ok() && !std::mem::replace(&mut is_urgent, true) {
                    scheduling::prefer_short_slices();
                }
                (done.map_or_else(Reply::Error, |()| Reply::Done {}), None)
            }
            Ok(request) => {
                let (answer, answered) = mpsc::channel();
                events
                    .send(Event::Asked(peer, request.into(), answer))
                    .map_err(io::Error::other)?;
                answered.recv().map_err(io::Error::other)?
            }
            Err(problem) => (Reply::Error(problem), None),
        };
        if let Some(file) = file {
            let (space, rights) = ([IoSlice::new(b" ")], [file.as_raw_fd()]);
            let (control, flags) = ([ControlMessage::ScmRights(&rights)], MsgFlags::MSG_NOSIGNAL);
            socket::sendmsg::<()>(stream.as_raw_fd(), &space, &control, flags, None)?;
        }
        write_line(stream, &reply)?;
    }
}
