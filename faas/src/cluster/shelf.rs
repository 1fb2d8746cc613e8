//! This node's copy of the cluster's entities, and of their code, which etcd does not hold.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::join_all;
use manx_policy::placement::hash;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::Cluster;
use super::message::{Reply, Request};
use crate::entity::action::{CodeDigest, Revision};
use crate::store::catalog::code_of;
use crate::store::sqlite::SqliteStore;
use crate::store::{Change, CodeStore, EntityStore, StoreError, Swap};

/// Code is on this many nodes, or on all, before an action may refer to it.
const COPIES: usize = 3;
const TRANSFER_TIME: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(1);

pub(super) struct Shelf {
    pub(super) store: SqliteStore,
    /// The latest value of each key that the copy does not have yet.
    unwritten: Mutex<BTreeMap<String, Option<Bytes>>>,
    changed: Notify,
    missing: AtomicUsize,
}

impl Shelf {
    pub(super) fn open(path: &Path) -> Result<Self, StoreError> {
        let store = SqliteStore::open(path)?;
        Ok(Self { store, unwritten: Mutex::default(), changed: Notify::new(), missing: 0.into() })
    }

    pub(super) fn note(&self, change: &Change) {
        if !change.key.is_empty() {
            self.unwritten.lock().insert(change.key.clone(), change.value.clone());
            self.changed.notify_one();
        }
    }

    /// It counts entities that have not been looked at yet.
    pub(super) fn missing_code(&self) -> usize {
        self.missing.load(Ordering::Relaxed) + self.unwritten.lock().len()
    }
}

impl Cluster {
    /// Runs until it is dropped. Call it once etcd has been listed.
    pub(super) async fn keep_copy(self: Arc<Self>) -> Result<(), StoreError> {
        let shelf = &self.shelf;
        let stored = shelf.store.watch().await?.snapshot;
        let mut revisions = HashMap::new();
        let mut wanted = HashMap::new();
        for Change { key, value, revision } in stored {
            revisions.insert(key.clone(), revision);
            let mut unwritten = shelf.unwritten.lock();
            if unwritten.entry(key.clone()).or_default() == &value {
                unwritten.remove(&key);
                wanted.extend(value.as_deref().and_then(code_of).map(|code| (key, code)));
            }
        }
        loop {
            let batch = std::mem::take(&mut *shelf.unwritten.lock());
            shelf.missing.store(wanted.len() + batch.len(), Ordering::Relaxed);
            for (key, value) in batch {
                let code = value.as_deref().and_then(code_of);
                wanted.remove(&key);
                wanted.extend(code.clone().map(|code| (key.clone(), code)));
                if let Err(error) = self
                    .copy(
                        &mut revisions,
                        Swap { key: key.clone(), expected: None, value: value.clone(), code },
                    )
                    .await
                {
                    tracing::warn!("cannot copy {key} to this node: {error}");
                    shelf.unwritten.lock().entry(key).or_insert(value);
                    tokio::time::sleep(RETRY).await;
                }
            }
            for (key, code) in std::mem::take(&mut wanted) {
                if !shelf.store.has_code(&code).await.unwrap_or(false)
                    && self.fetch(&code).await.is_err()
                {
                    wanted.insert(key, code);
                }
            }
            shelf.missing.store(wanted.len(), Ordering::Relaxed);
            let _ = timeout(RETRY, shelf.changed.notified()).await;
        }
    }

    async fn copy(
        &self,
        revisions: &mut HashMap<String, Revision>,
        swap: Swap,
    ) -> Result<(), StoreError> {
        let (key, is_put) = (swap.key.clone(), swap.value.is_some());
        let revision =
            self.shelf.store.swap(Swap { expected: revisions.get(&key).copied(), ..swap }).await?;
        _ = if is_put { revisions.insert(key, revision) } else { revisions.remove(&key) };
        Ok(())
    }

    /// The nodes that were given it first are asked first.
    async fn fetch(&self, digest: &CodeDigest) -> Result<Bytes, StoreError> {
        let (view, request) = (self.standing.view(), Request::Code(digest.clone()));
        let mut order: Vec<_> = view.ring.walk(hash(0, digest.as_str().as_bytes())).collect();
        order.retain(|&index| Some(index) != view.own);
        order.sort_by_key(|&index| !self.is_answering(&view.members[index]));
        for index in order {
            let reply = timeout(TRANSFER_TIME, self.mesh.ask(&view.members[index], &request)).await;
            if let Ok(Ok(Reply::Bytes(code))) = reply {
                if self.shelf.store.put_code(code.clone()).await? == *digest {
                    return Ok(code);
                }
            }
        }
        Err(StoreError::Unavailable("no node that can be reached has the action's code".into()))
    }

    pub(crate) fn own_code(&self) -> &impl CodeStore {
        &self.shelf.store
    }
}

#[async_trait]
impl CodeStore for Cluster {
    async fn put_code(&self, code: Bytes) -> Result<CodeDigest, StoreError> {
        let (digest, request) =
            (self.shelf.store.put_code(code.clone()).await?, Request::Keep(code));
        let view = self.standing.view();
        let keepers =
            view.ring.walk(hash(0, digest.as_str().as_bytes())).filter(|&it| Some(it) != view.own);
        let keepers: Vec<_> = keepers.take(COPIES - 1).map(|index| &view.members[index]).collect();
        for result in
            join_all(keepers.into_iter().map(|it| self.insist(it, &request, TRANSFER_TIME))).await
        {
            result?;
        }
        Ok(digest)
    }

    async fn code(&self, digest: &CodeDigest) -> Result<Bytes, StoreError> {
        match self.shelf.store.code(digest).await {
            Ok(code) => Ok(code),
            Err(_) => self.fetch(digest).await,
        }
    }
}
