//! The messages between a job's launcher and its keeper.
//!
//! When the command ends, the keeper sends `CommandEnded`. The launcher passes on any signal that
//! it has not yet read, and then sends `Finish`. So the keeper always knows of a Ctrl-C that ended
//! the command before it decides what becomes of the other processes.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signalfd::SignalFd;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::usage::Usage;

const MAX_MESSAGE_BYTES: usize = 128 * 1024;

#[derive(Debug, Deserialize, Serialize)]
pub(super) enum ToKeeper {
    /// Send this signal to the command.
    Signal(i32),
    /// A terminating signal has come, so the job must end with its command.
    Stopping {
        was_frozen: bool,
    },
    Finish,
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) enum ToLauncher {
    CannotStart { errno: i32 },
    CommandEnded,
    Finished { wait_status: i32, usage: Usage, keeper_stays: bool },
}

#[derive(Debug)]
pub(super) struct Channel(UnixDatagram);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        Ok((Self(one.into()), Self(other.into())))
    }

    /// If the other side has died, the next `receive` says so.
    pub fn send(&self, message: &impl Serialize) {
        let _ = serde_json::to_vec(message).map(|bytes| self.0.send(&bytes));
    }

    /// `None` once the other side has died.
    pub fn receive<T: DeserializeOwned>(&self) -> Option<T> {
        let mut bytes = vec![0; MAX_MESSAGE_BYTES];
        // A peer that exits with messages unread causes one error, ahead of what it has sent.
        let length = self.0.recv(&mut bytes).or_else(|_| self.0.recv(&mut bytes)).ok()?;
        serde_json::from_slice(&bytes[..length]).ok()
    }
}

/// Waits for a signal or a message, and returns whether there is something to receive.
pub(super) fn wait(signals: &SignalFd, channel: Option<&Channel>, timeout: PollTimeout) -> bool {
    let files = [Some(signals.as_fd()), channel.map(|channel| channel.0.as_fd())];
    let mut watched: Vec<_> =
        files.into_iter().flatten().map(|file| PollFd::new(file, PollFlags::POLLIN)).collect();
    poll(&mut watched, timeout).is_ok() && watched.get(1).and_then(|it| it.any()) == Some(true)
}
