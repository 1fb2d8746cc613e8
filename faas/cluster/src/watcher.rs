//! One watch on etcd, which keeps both the members and the entities current, in one order.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use faas_store::{Change, StoreError, Watch};
use faas_types::action::Revision;
use manx_etcd::{Entry, Event};
use tokio::sync::mpsc;

use super::keyspace::{ENTITIES, Keyspace, LAST_CHANGE, MEMBERS};
use super::membership::{Member, Membership};
use super::replica::Replica;

const RETRY: Duration = Duration::from_millis(200);
const BACKLOG: usize = 1024;

pub(super) struct Watcher {
    keyspace: Arc<Keyspace>,
    membership: Arc<Membership>,
    replica: Arc<Replica>,
    members: BTreeMap<String, Member>,
    /// Each entity's revision, for finding what a gap in the watch has changed.
    known: HashMap<String, i64>,
    revision: i64,
}

impl Watcher {
    pub(super) async fn start(
        keyspace: Arc<Keyspace>,
        membership: Arc<Membership>,
        replica: Arc<Replica>,
    ) -> Result<Watch, StoreError> {
        let mut watcher = Self {
            keyspace,
            membership,
            replica,
            members: BTreeMap::new(),
            known: HashMap::new(),
            revision: 0,
        };
        let snapshot = watcher.list().await?;
        let (sender, changes) = mpsc::channel(BACKLOG);
        tokio::spawn(watcher.follow(sender));
        Ok(Watch { snapshot, changes })
    }

    fn publish(&self) {
        self.membership.publish(self.revision, self.members.values().cloned().collect());
    }

    fn name_in(&self, folder: &str, entry: &Entry) -> Option<String> {
        let name = std::str::from_utf8(&entry.key).ok()?.strip_prefix(&self.keyspace.prefix)?;
        name.strip_prefix(folder).map(String::from)
    }

    /// An event that is not about an entity becomes a change with an empty key, which only advances
    /// the catalog's revision.
    fn apply(&mut self, Event { deletion, kv: entry }: Event) -> Change {
        let key = self.name_in(ENTITIES, &entry).unwrap_or_default();
        let (is_put, revision) = (deletion.is_none(), entry.mod_revision);
        if let Some(name) = self.name_in(MEMBERS, &entry) {
            let info = serde_json::from_slice(&entry.value).unwrap_or_default();
            let member =
                Member { name: name.clone(), info, lease: entry.lease, incarnation: revision };
            _ = if is_put { self.members.insert(name, member) } else { self.members.remove(&name) };
        } else if !is_put {
            self.known.remove(&key);
        } else if !key.is_empty() {
            self.known.insert(key.clone(), revision);
        }
        let change =
            Change { key, value: is_put.then_some(entry.value), revision: Revision(revision) };
        self.replica.note(&change);
        change
    }

    /// Lists all keys, and returns what has changed since the last event. The changes are in order
    /// of revision, so the catalog never shows a revision before it has all earlier changes.
    async fn list(&mut self) -> Result<Vec<Change>, StoreError> {
        let (mut entries, revision) = self.keyspace.etcd.list(&self.keyspace.prefix).await?;
        let is_last_change = |entry: &Entry| self.name_in(LAST_CHANGE, entry).is_some();
        entries.sort_by_cached_key(|entry| (entry.mod_revision, is_last_change(entry)));
        let mut gone = self.known.clone();
        entries.retain(|entry| {
            let known = self.name_in(ENTITIES, entry).and_then(|key| gone.remove(&key));
            known != Some(entry.mod_revision)
        });
        let deletion = |name: String| {
            let key = self.keyspace.entity_key(&name).into();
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
        let keyspace = Arc::clone(&self.keyspace);
        let mut events = keyspace.etcd.watch(&keyspace.prefix, self.revision + 1).await?;
        let mut failovers = keyspace.etcd.failovers.subscribe();
        loop {
            let batch = tokio::select! {
                batch = events.next() => batch?,
                _ = failovers.changed() => return Ok(()),
                () = keyspace.watch_is_behind.notified() => None,
            };
            let Some(batch) = batch else {
                for change in self.list().await? {
                    catalog.send(change).await?;
                }
                // A list does not show at which revision a member left. Writing this node's entry
                // again gives all nodes a newer epoch to agree on.
                self.membership.reincarnate.notify_one();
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
