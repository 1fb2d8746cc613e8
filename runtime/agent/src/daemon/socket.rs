//! The agent's socket: a thread that accepts connections, and one more for each client.

use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader, IoSlice, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use manx_host::scheduling;
use manx_protocol::client::{Client, TIMEOUT, with_short_path, write_line};
use manx_protocol::messages::{Envelope, Reply, Request, VERSION};
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{self, ControlMessage, MsgFlags, getsockopt};
use nix::unistd::{Gid, chown};

use super::{Event, Peer};
use crate::power::SharedClocks;

const MAX_CLIENTS: usize = 64;
const MAX_REQUEST_BYTES: u64 = 2 << 20;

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
        let socket = with_short_path(path, UnixListener::bind)?;
        let listener = Self(path.to_owned());
        listener.admit(None)?;
        thread::Builder::new()
            .name("agent-socket".into())
            .spawn(move || accept(&socket, &events, &clocks))?;
        Ok(listener)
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
    let clients = Arc::new(());
    for (connection, stream) in listener.incoming().enumerate() {
        let Ok(stream) = stream else {
            thread::sleep(Duration::from_millis(100));
            continue;
        };
        if Arc::strong_count(&clients) > MAX_CLIENTS {
            let _ = write_line(
                &stream,
                &Reply::Error(format!("the agent has {MAX_CLIENTS} clients already")),
            );
            continue;
        }
        let Ok(credentials) = getsockopt(&stream, PeerCredentials) else { continue };
        let peer = Peer { connection, pid: credentials.pid() };
        let (client, events, clocks) = (Arc::clone(&clients), events.clone(), clocks.clone());
        let _ = thread::Builder::new().name("agent-client".into()).spawn(move || {
            let _ = serve_client(&stream, peer, &events, &clocks);
            clocks.disconnect(peer.pid, connection);
            let _ = events.send(Event::Left(connection));
            drop(client);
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

fn serve_client(
    stream: &UnixStream,
    peer: Peer,
    events: &Sender<Event>,
    clocks: &SharedClocks,
) -> io::Result<()> {
    let mut is_urgent = false;
    stream.set_write_timeout(Some(TIMEOUT))?;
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
            // A change of frequency cannot wait for a round, or for a running call's time slice to
            // end.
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
