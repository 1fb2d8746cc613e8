//! Receives a filter's notifications, and lets each stopped system call go on when it may.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use faas_speculation::Wait;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::children;
use super::classifier::Classifier;

/// Each signal makes the kernel restart a stopped call under a new id, so there can be many.
const MAX_HELD_CALLS: usize = 4096;
const CALLS_PER_YIELD: usize = 32;
/// From Linux 6.6, this flag has the handler and the supervisor wake each other on one core.
const SYNC_WAKE_UP: u64 = 1;

mod ioctl {
    nix::ioctl_readwrite!(receive, b'!', 0, libc::seccomp_notif);
    nix::ioctl_readwrite!(send, b'!', 1, libc::seccomp_notif_resp);
    nix::ioctl_write_int!(set_flags, b'!', 4);
}

#[derive(Debug)]
pub(super) struct Supervisor {
    listener: AsyncFd<OwnedFd>,
    classifier: Classifier,
}

impl Supervisor {
    pub(super) fn new(listener: OwnedFd, classifier: Classifier) -> io::Result<Self> {
        // SAFETY: it takes an integer. An older kernel refuses it, and is only slower.
        let _ = unsafe { ioctl::set_flags(listener.as_raw_fd(), SYNC_WAKE_UP) };
        Ok(Self { listener: faas_io::readiness::watch(listener, Interest::READABLE)?, classifier })
    }

    /// Polls first, because the ioctl blocks when no call waits, whatever the descriptor's flags.
    fn next_call(&self) -> Option<libc::seccomp_notif> {
        let fd = self.listener.as_raw_fd();
        let mut ready = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        // SAFETY: each pointer is to one live value of its type, and zeros are a valid
        // notification.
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

    /// A failure means that a signal interrupted the call, which the handler then makes again.
    fn allow(&self, id: u64) {
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE.try_into().unwrap_or(1);
        let mut answer = libc::seccomp_notif_resp { id, val: 0, error: 0, flags };
        // SAFETY: the pointer is to a live value of the right type.
        let _ = unsafe { ioctl::send(self.listener.as_raw_fd(), &raw mut answer) };
    }

    pub(super) async fn run(mut self, notify: impl Fn()) {
        let mut held: Vec<u64> = Vec::new();
        let mut wait: Option<Wait> = None;
        loop {
            let turn = wait.as_ref().map(|wait| Arc::clone(&wait.turn));
            tokio::select! {
                biased;
                Some(has_come) = async { Some(turn?.comes().await) } => {
                    if !has_come {
                        // The handler is about to be killed, and must stay stopped until then.
                        return std::future::pending().await;
                    }
                    wait.take().into_iter().for_each(Wait::served);
                    held.drain(..).for_each(|id| self.allow(id));
                    notify();
                }
                ready = self.listener.readable() => match ready {
                    Ok(mut ready) if !ready.ready().is_read_closed() => ready.clear_ready(),
                    _ => return,
                },
            }
            for count in 1.. {
                let Some(call) = self.next_call() else { break };
                let awaited = if children::starts_concurrency(&call) {
                    self.classifier.stage.note_concurrency();
                    None
                } else {
                    self.classifier.follow_children(&call);
                    self.classifier.awaited_turn(&call)
                };
                match awaited {
                    None => self.allow(call.id),
                    Some(_) if held.len() == MAX_HELD_CALLS => return,
                    Some(turn) => {
                        held.push(call.id);
                        wait.get_or_insert_with(|| Wait::new(turn));
                        notify();
                    }
                }
                if count % CALLS_PER_YIELD == 0 {
                    tokio::task::yield_now().await;
                }
            }
        }
    }
}
