//! Holds back a speculative stage's side effects, by seccomp notification.
//!
//! A guarded handler's filter (native/guard.c) passes the calls that concern only its own process,
//! and stops it at every other. This lets one go on if it is harmless too, or once the stage's turn
//! has come. It keeps a function from acting early by mistake; the sandbox is what confines it.

mod children;
mod judging;
mod post;

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use self::judging::Judge;
pub(super) use self::post::Post;
use crate::entity::action::Isolation;
use crate::entity::deployed::Deployed;
use crate::storage::Desk;
use crate::turn::Wait;

/// Each signal has a stopped call made again, so there can be many.
const MAX_HELD_CALLS: usize = 4096;
const CALLS_PER_TURN: usize = 32;
/// From Linux 6.6, the two sides wake each other on one core.
const SYNC_WAKE_UP: u64 = 1;

mod ioctl {
    nix::ioctl_readwrite!(receive, b'!', 0, libc::seccomp_notif);
    nix::ioctl_readwrite!(send, b'!', 1, libc::seccomp_notif_resp);
    nix::ioctl_write_int!(set_flags, b'!', 4);
}

/// What all guards share.
#[derive(Debug)]
pub struct Guarding {
    pub(crate) desk: Arc<Desk>,
    /// Where one stage could leave a file for another. None if that is anywhere.
    pub(crate) shared_folders: Option<Vec<PathBuf>>,
    /// Whether the handlers of `fresh` actions can be guarded.
    pub(crate) reaches_fresh: bool,
    /// Set once the machine has refused a guard.
    pub(crate) is_impossible: AtomicBool,
}

impl Guarding {
    pub(crate) fn reaches(&self, action: &Deployed) -> bool {
        self.reaches_fresh || action.isolation != Isolation::Fresh
    }

    pub(super) fn watches_reads(&self) -> bool {
        self.shared_folders.as_ref().is_none_or(|folders| !folders.is_empty())
    }
}

#[derive(Debug)]
struct Guard {
    listener: AsyncFd<OwnedFd>,
    judge: Judge,
}

impl Guard {
    fn new(listener: OwnedFd, judge: Judge) -> io::Result<Self> {
        // SAFETY: it takes an integer. An older kernel refuses it, and is only slower.
        let _ = unsafe { ioctl::set_flags(listener.as_raw_fd(), SYNC_WAKE_UP) };
        Ok(Self { listener: crate::readiness::watch(listener, Interest::READABLE)?, judge })
    }

    /// Receiving would block if there were none, whatever the descriptor's flags.
    fn next_call(&self) -> Option<libc::seccomp_notif> {
        let fd = self.listener.as_raw_fd();
        let mut ready = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        // SAFETY: each pointer is to one live value of its type, and zeros are a valid notification.
        unsafe {
            while libc::poll(&raw mut ready, 1, 0) == 1 && ready.revents & libc::POLLIN != 0 {
                let mut call = std::mem::zeroed();
                match ioctl::receive(fd, &raw mut call) {
                    Ok(_) => return Some(call),
                    Err(nix::Error::ENOENT | nix::Error::EINTR) => {}
                    Err(_) => break,
                }
            }
        }
        None
    }

    /// It fails for a call that a signal has interrupted, which is then made again.
    fn allow(&self, id: u64) {
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE.try_into().unwrap_or(1);
        let mut answer = libc::seccomp_notif_resp { id, val: 0, error: 0, flags };
        // SAFETY: the pointer is to a live value of the right type.
        let _ = unsafe { ioctl::send(self.listener.as_raw_fd(), &raw mut answer) };
    }

    /// `tell` is called when the handler has been stopped, and when it goes on.
    async fn watch(mut self, tell: impl Fn()) {
        let (mut held, mut wait): (Vec<u64>, Option<Wait>) = (Vec::new(), None);
        loop {
            let turn = wait.as_ref().map(|wait| Arc::clone(&wait.turn));
            tokio::select! {
                biased;
                Some(has_come) = async { Some(turn?.comes().await) } => {
                    if !has_come {
                        // It is about to be killed, and until then stays stopped.
                        return std::future::pending().await;
                    }
                    wait.take().into_iter().for_each(Wait::served);
                    held.drain(..).for_each(|id| self.allow(id));
                    tell();
                }
                ready = self.listener.readable() => match ready {
                    Ok(mut ready) if !ready.ready().is_read_closed() => ready.clear_ready(),
                    _ => return,
                },
            }
            for count in 1.. {
                let Some(call) = self.next_call() else { break };
                let awaited = if children::starts_concurrency(&call) {
                    self.judge.seat.note_concurrency();
                    None
                } else {
                    self.judge.follow_children(&call);
                    self.judge.awaited_turn(&call)
                };
                match awaited {
                    None => self.allow(call.id),
                    Some(_) if held.len() == MAX_HELD_CALLS => return,
                    Some(turn) => {
                        held.push(call.id);
                        wait.get_or_insert_with(|| Wait::new(turn));
                        tell();
                    }
                }
                if count % CALLS_PER_TURN == 0 {
                    tokio::task::yield_now().await;
                }
            }
        }
    }
}
