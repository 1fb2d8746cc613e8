//! The cluster's keys in etcd.

use std::time::Duration;

use bytes::Bytes;
use faas_store::StoreError;
use faas_store::catalog::Catalog;
use faas_types::action::Revision;
use manx_etcd::{Etcd, EtcdError};
use tokio::sync::Notify;
use tokio::time::timeout;
use uuid::Uuid;

pub(super) const MEMBERS: &str = "members/";
pub(super) const ENTITIES: &str = "store/";
/// Written with every change to an entity and every member's entry, so that one read shows whether
/// a node's watch has missed any.
pub(super) const LAST_CHANGE: &str = "last-change";
const SECRET: &str = "secret";

pub(super) struct Keyspace {
    pub(super) etcd: Etcd,
    /// What all its keys begin with.
    pub(super) prefix: String,
    /// Tells the watcher to list the keys again, and start a new watch.
    pub(super) watch_is_behind: Notify,
}

impl Keyspace {
    pub(super) fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub(super) fn entity_key(&self, name: &str) -> String {
        self.key(ENTITIES) + name
    }

    /// What nodes prove their membership with. The first node to start creates it.
    pub(super) async fn secret(&self) -> Result<Bytes, StoreError> {
        let key = self.key(SECRET);
        loop {
            if let Some(entry) = self.etcd.get(&key).await? {
                return Ok(entry.value);
            }
            let made = format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
            match self.etcd.swap(&key, 0, Some(made.as_bytes()), 0).await {
                Ok(_) | Err(EtcdError::Conflict) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// [`manx_etcd::Etcd::swap`], for a change that every node must follow.
    pub(super) async fn change(
        &self,
        key: &str,
        expected: i64,
        value: Option<&[u8]>,
        lease: i64,
    ) -> Result<i64, StoreError> {
        let last_change = self.key(LAST_CHANGE);
        Ok(self.etcd.swap_and_touch(key, expected, value, lease, Some(&last_change)).await?)
    }

    /// Waits until the catalog has every change made so far.
    pub(super) async fn catch_up(
        &self,
        catalog: &Catalog,
        limit: Duration,
    ) -> Result<(), StoreError> {
        let last_change = self.key(LAST_CHANGE);
        self.await_watch(catalog, self.etcd.revision_of(&last_change, limit).await?, limit).await
    }

    /// Waits until the catalog has reached `revision`. After `limit` it has the watch replaced,
    /// since a watch can stop delivering events without ending.
    pub(super) async fn await_watch(
        &self,
        catalog: &Catalog,
        revision: i64,
        limit: Duration,
    ) -> Result<(), StoreError> {
        timeout(limit, catalog.reach(Revision(revision))).await.unwrap_or_else(|_| {
            self.watch_is_behind.notify_waiters();
            Err(StoreError::Unavailable("etcd's watch is behind".into()))
        })
    }
}
