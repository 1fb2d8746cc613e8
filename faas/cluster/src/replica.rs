//! This node's copy of the cluster's entities, and of their code, which etcd does not hold.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use faas_store::catalog::code_of;
use faas_store::sqlite::SqliteStore;
use faas_store::{Change, CodeStore, EntityStore, StoreError, Swap};
use faas_types::action::CodeDigest;
use futures_util::future::join_all;
use manx_policy::placement::hash;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::mesh::Mesh;
use super::message::{Reply, Request};
use super::placement::Placement;

/// Code is on this many nodes, or on all, before an action may refer to it.
const COPIES: usize = 3;
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(1);

pub struct Replica {
    pub(super) store: SqliteStore,
    /// The latest value of each key that the copy does not have yet.
    unwritten: Mutex<BTreeMap<String, Option<Bytes>>>,
    /// Held while the copy is written, so that an older value never lands after a newer one.
    writing: tokio::sync::Mutex<()>,
    /// The code of each entity, until it is known to be here.
    wanted: Mutex<HashMap<String, CodeDigest>>,
    changed: Notify,
    mesh: Arc<Mesh>,
    placement: Arc<Placement>,
}

impl Replica {
    pub(super) fn open(
        path: &Path,
        mesh: Arc<Mesh>,
        placement: Arc<Placement>,
    ) -> Result<Self, StoreError> {
        Ok(Self {
            store: SqliteStore::open(path)?,
            unwritten: Mutex::default(),
            writing: Default::default(),
            wanted: Mutex::default(),
            changed: Notify::new(),
            mesh,
            placement,
        })
    }

    /// Queues a change to be written to the copy.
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

    /// How many entities lack their code here, or have not been checked for it yet.
    pub fn missing_code(&self) -> usize {
        self.wanted.lock().len()
    }

    /// Makes the copy equal to `listed`, which is every entity in etcd. Each of those must have
    /// been passed to [`Self::note`].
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

    /// Returns once the copy has all that the catalog shows. A node whose disk refuses goes on
    /// serving, and tries again.
    pub async fn save(self: &Arc<Self>) {
        let replica = Arc::clone(self);
        if let Ok(Err(error)) = tokio::spawn(async move { replica.write().await }).await {
            tracing::warn!("cannot copy the cluster's entities to this node: {error}");
        }
    }

    /// Writes changes and fetches missing code. Runs until it is dropped.
    pub(super) async fn keep_current(self: Arc<Self>) {
        loop {
            self.save().await;
            let wanted = self.wanted.lock().clone();
            for (key, code) in wanted {
                let is_here = self.store.has_code(&code).await.unwrap_or(false)
                    || self.fetch(&code).await.is_ok();
                let mut wanted = self.wanted.lock();
                if is_here && wanted.get(&key) == Some(&code) {
                    wanted.remove(&key);
                }
            }
            let _ = timeout(RETRY, self.changed.notified()).await;
        }
    }

    /// Gets code from another node. It starts with those that were given copies when it was stored.
    async fn fetch(&self, digest: &CodeDigest) -> Result<Bytes, StoreError> {
        let (view, request) = (self.mesh.membership.view(), Request::FetchCode(digest.clone()));
        let mut order: Vec<_> = view.ring.walk(hash(0, digest.as_str().as_bytes())).collect();
        order.retain(|&index| Some(index) != view.own);
        order.sort_by_key(|&index| !self.placement.is_answering(&view.members[index]));
        for index in order {
            let reply =
                timeout(TRANSFER_TIMEOUT, self.mesh.ask(&view.members[index], &request)).await;
            if let Ok(Ok(Reply::Bytes(code))) = reply {
                if self.store.put_code(code.clone()).await? == *digest {
                    return Ok(code);
                }
            }
        }
        Err(StoreError::Unavailable("no node that can be reached has the action's code".into()))
    }

    /// Only this node's disk, with no copying to or from other nodes.
    pub fn local_code(&self) -> &impl CodeStore {
        &self.store
    }
}

#[async_trait]
impl CodeStore for Replica {
    async fn put_code(&self, code: Bytes) -> Result<CodeDigest, StoreError> {
        let digest = self.store.put_code(code.clone()).await?;
        let request = Request::StoreCode(code);
        let view = self.mesh.membership.view();
        let holders =
            view.ring.walk(hash(0, digest.as_str().as_bytes())).filter(|&it| Some(it) != view.own);
        let holders: Vec<_> = holders.take(COPIES - 1).map(|index| &view.members[index]).collect();
        let copy_to = |member| self.mesh.ask_until_done(member, &request, TRANSFER_TIMEOUT);
        join_all(holders.into_iter().map(copy_to)).await.into_iter().collect::<Result<(), _>>()?;
        Ok(digest)
    }

    async fn code(&self, digest: &CodeDigest) -> Result<Bytes, StoreError> {
        match self.store.code(digest).await {
            Ok(code) => Ok(code),
            Err(_) => self.fetch(digest).await,
        }
    }
}
