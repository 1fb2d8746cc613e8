//! Entities in etcd. A write is acknowledged only when every member shows it and has a copy.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use faas_store::{EntityStore, StoreError, Swap, Watch};
use faas_types::action::Revision;
use futures_util::future::join_all;

use super::keyspace::Keyspace;
use super::mesh::Mesh;
use super::message::Request;
use super::replica::Replica;
use super::watcher::Watcher;

pub(super) struct EtcdStore {
    pub(super) keyspace: Arc<Keyspace>,
    pub(super) mesh: Arc<Mesh>,
    pub(super) replica: Arc<Replica>,
    /// How long a write waits for another node to show it.
    pub(super) spread_timeout: Duration,
}

#[async_trait]
impl EntityStore for EtcdStore {
    async fn swap(&self, Swap { key, expected, value, .. }: Swap) -> Result<Revision, StoreError> {
        let key = self.keyspace.entity_key(&key);
        let expected = expected.unwrap_or_default();
        self.keyspace.change(&key, expected.0, value.as_deref(), 0).await.map(Revision)
    }

    async fn watch(&self) -> Result<Watch, StoreError> {
        let membership = Arc::clone(&self.mesh.membership);
        let watch =
            Watcher::start(Arc::clone(&self.keyspace), membership, Arc::clone(&self.replica))
                .await?;
        self.replica.start_from(&watch.snapshot).await?;
        tokio::spawn(Arc::clone(&self.replica).keep_current());
        Ok(watch)
    }

    /// A node that joins after the write has seen it, and one that leaves serves nothing.
    async fn spread(&self, revision: Revision) -> Result<(), StoreError> {
        let request = Request::AwaitRevision(revision.0);
        let view = self.mesh.membership.view();
        let ask = |member| self.mesh.ask_until_done(member, &request, self.spread_timeout);
        let asking = join_all(view.others().map(ask));
        let (answers, ()) = tokio::join!(asking, self.replica.save());
        let failed = |error| {
            StoreError::Unavailable(format!(
                "the change is stored, but not yet everywhere: {error}"
            ))
        };
        answers.into_iter().try_for_each(|answer| answer.map_err(failed))
    }
}
