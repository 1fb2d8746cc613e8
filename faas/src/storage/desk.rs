//! How the rest of the server reaches the service's thread.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::buffer::{Transaction, TransactionId};
use super::combiner::Answer;
use super::commit_log::CommitLog;
use super::errands::{Commit, Errand, Reservation};
use super::resp::Request;
use super::traffic::Windows;
use crate::turn::{Seat, Turn};

/// The service claims a connection at its next request, unless it has already closed it.
const UNCLAIMED_TIME: Duration = Duration::from_secs(60);

/// By namespace and id.
type Transactions = HashMap<(Arc<str>, TransactionId), Weak<Transaction>>;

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
    pub(crate) traffic: Mutex<Windows>,
    pub(super) commit_log: CommitLog,
    pub(super) transactions: Mutex<Transactions>,
    errands: mpsc::UnboundedSender<Errand>,
    introductions: Mutex<HashMap<SocketAddr, Introduction>>,
    has_introductions: AtomicBool,
}

impl Desk {
    pub(super) fn new(
        address: SocketAddr,
        errands: mpsc::UnboundedSender<Errand>,
        commit_log: CommitLog,
    ) -> Self {
        Self {
            address,
            errands,
            commit_log,
            transactions: Mutex::default(),
            traffic: Mutex::default(),
            introductions: Mutex::default(),
            has_introductions: false.into(),
        }
    }

    /// None if Redis is lost.
    async fn answer(answer: oneshot::Receiver<Answer>) -> Option<Bytes> {
        let (Answer::Reply(reply) | Answer::Overtaken(reply)) = answer.await.ok()?;
        // A copy, as a slice would keep the link's buffer alive.
        Some(Bytes::copy_from_slice(&reply))
    }

    /// `reader` is squashed if the cache learns that the key has been written since.
    pub(super) async fn read(
        &self,
        namespace: &Arc<str>,
        request: Request,
        reader: Option<&Arc<Turn>>,
    ) -> Option<Bytes> {
        let (namespace, (answer, reply)) = (Arc::clone(namespace), oneshot::channel());
        self.errands
            .send(Errand::Read { namespace, request, reader: reader.cloned(), answer })
            .ok()?;
        Self::answer(reply).await
    }

    pub(super) async fn commit(
        &self,
        namespace: &Arc<str>,
        commit: Commit,
        reservation: Option<Reservation>,
    ) -> Option<Bytes> {
        let (namespace, (answer, reply)) = (Arc::clone(namespace), oneshot::channel());
        match reservation {
            Some(Reservation(sender)) => sender.send((commit, answer)).ok()?,
            None => self.errands.send(Errand::Commit { namespace, commit, answer }).ok()?,
        }
        Self::answer(reply).await
    }

    pub(super) async fn reserve(
        &self,
        namespace: &Arc<str>,
        keys: Vec<Bytes>,
    ) -> Option<Reservation> {
        let (granted, reservation) = oneshot::channel();
        self.errands
            .send(Errand::Reserve { namespace: Arc::clone(namespace), keys, granted })
            .ok()?;
        reservation.await.ok()
    }

    pub(crate) fn has_transactions(&self) -> bool {
        !self.transactions.lock().is_empty()
    }

    pub(crate) fn resize_cache(&self, unused_bytes: HashMap<String, usize>) {
        let _ = self.errands.send(Errand::Resize(unused_bytes));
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
