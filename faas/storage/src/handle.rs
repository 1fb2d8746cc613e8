//! How other threads send requests to the storage service's thread.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use faas_speculation::Turn;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::combiner::Answer;
use super::resp::Request;
use super::traffic::Windows;

pub(crate) enum StorageRequest {
    Read {
        namespace: Arc<str>,
        request: Request,
        reader: Option<Arc<Turn>>,
        answer: oneshot::Sender<Answer>,
    },
    Commit {
        namespace: Arc<str>,
        commit: Commit,
        answer: oneshot::Sender<Answer>,
    },
    Reserve {
        namespace: Arc<str>,
        keys: Vec<Bytes>,
        granted: oneshot::Sender<Reservation>,
    },
    /// Sizes the cache by each namespace's unused memory.
    Resize(HashMap<String, usize>),
}

#[derive(Debug)]
pub(crate) struct Commit {
    pub(crate) request: Request,
    pub(crate) written: Vec<Bytes>,
}

/// Keeps other writers from a set of keys until it is dropped, or until Redis has answered the
/// commit that is sent through it.
#[derive(Debug)]
pub(crate) struct Reservation(pub(crate) oneshot::Sender<(Commit, oneshot::Sender<Answer>)>);

#[derive(Debug)]
pub struct StorageHandle {
    pub traffic: Mutex<Windows>,
    requests: mpsc::UnboundedSender<StorageRequest>,
}

impl StorageHandle {
    pub(crate) fn new(requests: mpsc::UnboundedSender<StorageRequest>) -> Self {
        Self { requests, traffic: Mutex::default() }
    }

    /// None if the link to Redis is lost.
    async fn answer(answer: oneshot::Receiver<Answer>) -> Option<Bytes> {
        let (Answer::Reply(reply) | Answer::Overtaken(reply)) = answer.await.ok()?;
        // A copy, as a slice would keep the link's buffer alive.
        Some(Bytes::copy_from_slice(&reply))
    }

    /// Reads through the cache. `reader` is squashed if the cache learns that the key has changed.
    pub(crate) async fn read(
        &self,
        namespace: &Arc<str>,
        request: Request,
        reader: Option<&Arc<Turn>>,
    ) -> Option<Bytes> {
        let (namespace, (answer, reply)) = (Arc::clone(namespace), oneshot::channel());
        let reader = reader.cloned();
        self.requests.send(StorageRequest::Read { namespace, request, reader, answer }).ok()?;
        Self::answer(reply).await
    }

    pub(crate) async fn commit(
        &self,
        namespace: &Arc<str>,
        commit: Commit,
        reservation: Option<Reservation>,
    ) -> Option<Bytes> {
        let (namespace, (answer, reply)) = (Arc::clone(namespace), oneshot::channel());
        match reservation {
            Some(Reservation(sender)) => sender.send((commit, answer)).ok()?,
            None => {
                self.requests.send(StorageRequest::Commit { namespace, commit, answer }).ok()?
            }
        }
        Self::answer(reply).await
    }

    /// Waits until no other writer, on any node, has the keys.
    pub(crate) async fn reserve(
        &self,
        namespace: &Arc<str>,
        keys: Vec<Bytes>,
    ) -> Option<Reservation> {
        let (namespace, (granted, reservation)) = (Arc::clone(namespace), oneshot::channel());
        self.requests.send(StorageRequest::Reserve { namespace, keys, granted }).ok()?;
        reservation.await.ok()
    }

    pub fn resize_cache(&self, unused_bytes: HashMap<String, usize>) {
        let _ = self.requests.send(StorageRequest::Resize(unused_bytes));
    }
}
