//! This node's copy of the cluster's entities, and of their code, which etcd does not hold.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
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
use crate::entity::action::CodeDigest;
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
    /// Held while the copy is written, so that an older value never lands after a newer one.
    writing: tokio::sync::Mutex<()>,
    /// The code of each entity, until it is known to be here.
    wanted: Mutex<HashMap<String, CodeDigest>>,
    changed: Notify,
}

impl Shelf {
    pub(super) fn open(path: &Path) -> Result<Self, StoreError> {
        Ok(Self {
            store: SqliteStore::open(path)?,
            unwritten: Mutex::default(),
            writing: Default::default(),
            wanted: Mutex::default(),
            changed: Notify::new(),
        })
    }

    pub(super) fn note(&self, Change { key, value, .. }: &Change) {
        if key.is_empty() {
            return;
        }
        self.unwritten.lock().insert(key.clone(), value.clone());
        _ = match value.as_deref().and_then(code_of) {
            Some(code) => self.wanted.lock().insert(key.clone(), code),
            None => self.wanted.lock().remove(key),
        };
        self.changed.notify_one();
    }

    /// It counts entities that have not been looked at yet.
    pub(super) fn missing_code(&self) -> usize {
        self.wanted.lock().len()
    }

    /// Brings the copy level with `listed`, which is all that etcd has and has just been noted.
    pub(super) async fn start_from(&self, listed: &[Change]) -> Result<(), StoreError> {
        let listed: HashSet<_> = listed.iter().map(|change| &change.key).collect();
        for Change { key, value, .. } in self.store.watch().await?.snapshot {
            let mut unwritten = self.unwritten.lock();
            if !listed.contains(&key) {
                unwritten.entry(key).or_default();
            } else if unwritten.get(&key) == Some(&value) {
                unwritten.remove(&key);
            }
        }
        self.write().await
    }

    /// Writes every change that has been noted. It must not be cancelled.
    async fn write(&self) -> Result<(), StoreError> {
        let _alone = self.writing.lock().await;
        let batch = std::mem::take(&mut *self.unwritten.lock());
        if batch.is_empty() {
            return Ok(());
        }
        let swap = |(key, value): (String, Option<Bytes>)| {
            let code = value.as_deref().and_then(code_of);
            Swap { key, expected: None, value, code }
        };
        let written = self.store.overwrite(batch.clone().into_iter().map(swap).collect()).await;
        written.inspect_err(|_| {
            let mut unwritten = self.unwritten.lock();
            batch.into_iter().for_each(|(key, value)| _ = unwritten.entry(key).or_insert(value));
        })
    }
}

impl Cluster {
    /// Returns once the copy has all that the catalog shows. A node whose disk refuses goes on
    /// serving, and tries again.
    pub(crate) async fn save_copy(self: &Arc<Self>) {
        let cluster = Arc::clone(self);
        if let Ok(Err(error)) = tokio::spawn(async move { cluster.shelf.write().await }).await {
            tracing::warn!("cannot copy the cluster's entities to this node: {error}");
        }
    }

    /// Runs until it is dropped.
    pub(super) async fn keep_copy(self: Arc<Self>) {
        let shelf = &self.shelf;
        loop {
            self.save_copy().await;
            let wanted = shelf.wanted.lock().clone();
            for (key, code) in wanted {
                let is_here = shelf.store.has_code(&code).await.unwrap_or(false)
                    || self.fetch(&code).await.is_ok();
                let mut wanted = shelf.wanted.lock();
                if is_here && wanted.get(&key) == Some(&code) {
                    wanted.remove(&key);
                }
            }
            let _ = timeout(RETRY, shelf.changed.notified()).await;
        }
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
