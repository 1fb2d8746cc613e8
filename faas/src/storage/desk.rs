//! How the rest of the server reaches the service's thread, on behalf of speculation.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::combiner::Answer;
use super::resp::Request;
use super::tenant::Waiter;
use crate::turn::Seat;

/// The service claims a connection at its next request, unless it has already closed it.
const UNCLAIMED_TIME: Duration = Duration::from_secs(60);

pub(super) struct Errand {
    pub(super) namespace: Arc<str>,
    pub(super) request: Request,
    pub(super) may_write: bool,
    pub(super) waiter: Waiter,
}

#[derive(Debug)]
struct Introduction {
    seat: Arc<Seat>,
    /// It keeps the address from passing to another connection.
    _socket: OwnedFd,
    made: Instant,
}

#[derive(Debug)]
pub(crate) struct Desk {
    pub(crate) address: SocketAddr,
    errands: mpsc::UnboundedSender<Errand>,
    introductions: Mutex<HashMap<SocketAddr, Introduction>>,
    has_introductions: AtomicBool,
}

impl Desk {
    pub(super) fn new(address: SocketAddr, errands: mpsc::UnboundedSender<Errand>) -> Self {
        Self { address, errands, introductions: Mutex::default(), has_introductions: false.into() }
    }

    /// Sends a command on the namespace's link. None if Redis is lost.
    pub(super) async fn ask(
        &self,
        namespace: &Arc<str>,
        request: Request,
        may_write: bool,
    ) -> Option<Bytes> {
        let (waiter, answer) = oneshot::channel();
        self.errands
            .send(Errand { namespace: Arc::clone(namespace), request, may_write, waiter })
            .ok()?;
        let (Answer::Reply(reply) | Answer::Overtaken(reply)) = answer.await.ok()?;
        // A copy, as a slice would keep the link's buffer alive.
        Some(Bytes::copy_from_slice(&reply))
    }

    /// Says which handler a connection is from. Call it before the handler can send on it.
    pub(crate) fn introduce(&self, from: SocketAddr, socket: OwnedFd, seat: Arc<Seat>) {
        let mut introductions = self.introductions.lock();
        introductions.retain(|_, it| it.made.elapsed() < UNCLAIMED_TIME);
        introductions.insert(from, Introduction { seat, _socket: socket, made: Instant::now() });
        self.has_introductions.store(true, Ordering::SeqCst);
    }

    pub(super) fn claim(&self, from: SocketAddr) -> Option<Arc<Seat>> {
        if !self.has_introductions.load(Ordering::SeqCst) {
            return None;
        }
        let mut introductions = self.introductions.lock();
        let claimed = introductions.remove(&from);
        self.has_introductions.store(!introductions.is_empty(), Ordering::SeqCst);
        claimed.map(|it| it.seat)
    }
}
