//! One watch on etcd, which keeps both the members and the entities current, in one order.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use manx_etcd::{Entry, Event};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::Cluster;
use super::view::{Member, View};
use crate::entity::action::Revision;
use crate::store::catalog::Catalog;
use crate::store::{Change, StoreError, Watch};

pub(super) const MEMBERS: &str = "members/";
pub(super) const ENTITIES: &str = "store/";
/// Written with every change to an entity and every member's entry, so that one read shows whether
/// a node's watch has missed any.
const LAST_CHANGE: &str = "last-change";
const RETRY: Duration = Duration::from_millis(200);
const BACKLOG: usize = 1024;

pub(super) struct Follower {
    cluster: Arc<Cluster>,
    members: BTreeMap<String, Member>,
    /// Each entity's revision, for finding what a gap in the watch has changed.
    known: HashMap<String, i64>,
    revision: i64,
}

impl Cluster {
    /// [`manx_etcd::Etcd::swap`], for a change that every node must follow.
    pub(super) async fn change(
        &self,
        key: &str,
        expected: i64,
        value: Option<&[u8]>,
        lease: i64,
    ) -> Result<i64, StoreError> {
        let last_change = format!("{}{LAST_CHANGE}", self.prefix);
        Ok(self.etcd.swap_and_touch(key, expected, value, lease, Some(&last_change)).await?)
    }

    /// Waits until the catalog has every change made so far.
    pub(super) async fn catch_up(
        &self,
        catalog: &Catalog,
        limit: Duration,
    ) -> Result<(), StoreError> {
        let last_change = format!("{}{LAST_CHANGE}", self.prefix);
        self.await_watch(catalog, self.etcd.revision_of(&last_change, limit).await?, limit).await
    }

    /// After `limit` the watch is replaced, since one can fall silent without ending.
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

impl Follower {
    pub(super) async fn start(cluster: Arc<Cluster>) -> Result<Watch, StoreError> {
        let mut follower =
            Self { cluster, members: BTreeMap::new(), known: HashMap::new(), revision: 0 };
        let (snapshot, (sender, changes)) = (follower.list().await?, mpsc::channel(BACKLOG));
        tokio::spawn(follower.follow(sender));
        Ok(Watch { snapshot, changes })
    }

    fn publish(&self) {
        let (members, lease) =
            (self.members.values().cloned(), self.cluster.lease.load(Ordering::SeqCst));
        self.cluster.standing.publish(View::new(self.revision, members.collect(), lease));
    }

    fn name_in(&self, folder: &str, entry: &Entry) -> Option<String> {
        let name = std::str::from_utf8(&entry.key).ok()?.strip_prefix(&self.cluster.prefix)?;
        name.strip_prefix(folder).map(String::from)
    }

    /// What is not an entity becomes a change to no key, which moves the catalog's revision on.
    fn apply(&mut self, Event { deletion, kv: entry }: Event) -> Change {
        let (key, is_put) =
            (self.name_in(ENTITIES, &entry).unwrap_or_default(), deletion.is_none());
        if let Some(name) = self.name_in(MEMBERS, &entry) {
            let card = serde_json::from_slice(&entry.value).unwrap_or_default();
            let member = Member {
                name: name.clone(),
                card,
                lease: entry.lease,
                incarnation: entry.mod_revision,
            };
            _ = if is_put { self.members.insert(name, member) } else { self.members.remove(&name) };
        } else if !key.is_empty() {
            _ = if is_put {
                self.known.insert(key.clone(), entry.mod_revision)
            } else {
                self.known.remove(&key)
            };
        }
        let change = Change {
            key,
            value: is_put.then_some(entry.value),
            revision: Revision(entry.mod_revision),
        };
        self.cluster.shelf.note(&change);
        change
    }

    /// Returns what has changed since it last knew. No revision is reached until all of it has been.
    async fn list(&mut self) -> Result<Vec<Change>, StoreError> {
        let (mut entries, revision) = self.cluster.etcd.list(&self.cluster.prefix).await?;
        let is_last_change = |entry: &Entry| self.name_in(LAST_CHANGE, entry).is_some();
        entries.sort_by_cached_key(|entry| (entry.mod_revision, is_last_change(entry)));
        let mut gone = self.known.clone();
        entries.retain(|entry| {
            let known = self.name_in(ENTITIES, entry).and_then(|key| gone.remove(&key));
            known != Some(entry.mod_revision)
        });
        let deletion = |name: String| {
            let key = format!("{}{ENTITIES}{name}", self.cluster.prefix).into();
            Event {
                deletion: Some(name),
                kv: Entry { key, mod_revision: self.revision, ..Entry::default() },
            }
        };
        let puts = entries.into_iter().map(|kv| Event { deletion: None, kv });
        let events: Vec<_> = gone.into_keys().map(deletion).chain(puts).collect();
        self.members.clear();
        let mut changes: Vec<_> = events.into_iter().map(|event| self.apply(event)).collect();
        self.revision = revision;
        changes.push(Change { key: String::new(), value: None, revision: Revision(revision) });
        self.publish();
        Ok(changes)
    }

    async fn follow(mut self, catalog: mpsc::Sender<Change>) {
        while !catalog.is_closed() {
            if let Err(error) = self.watch(&catalog).await {
                tracing::debug!("watching etcd again: {error}");
                tokio::time::sleep(RETRY).await;
            }
        }
    }

    async fn watch(
        &mut self,
        catalog: &mpsc::Sender<Change>,
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let cluster = Arc::clone(&self.cluster);
        let mut events = cluster.etcd.watch(&cluster.prefix, self.revision + 1).await?;
        let mut failovers = cluster.etcd.failovers.subscribe();
        loop {
            let batch = tokio::select! {
                batch = events.next() => batch?,
                _ = failovers.changed() => return Ok(()),
                () = cluster.watch_is_behind.notified() => None,
            };
            let Some(batch) = batch else {
                for change in self.list().await? {
                    catalog.send(change).await?;
                }
                // A list cannot say when a member left, so all agree on a new epoch in place of that.
                cluster.standing.renewal.notify_one();
                return Ok(());
            };
            for event in batch {
                let is_member = self.name_in(MEMBERS, &event.kv).is_some();
                self.revision = event.kv.mod_revision;
                let change = self.apply(event);
                if is_member {
                    self.publish();
                }
                catalog.send(change).await?;
            }
        }
    }
}
