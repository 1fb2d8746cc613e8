//! Entities in etcd. A write is acknowledged only when every member shows it and has a copy.

use std::sync::Arc;

use async_trait::async_trait;
use faas_store::{EntityStore, StoreError, Swap, Watch};
use faas_types::action::Revision;
use futures_util::future::join_all;

use super::Cluster;
use super::message::Request;
use super::watcher::Watcher;

#[async_trait]
impl EntityStore for Cluster {
    async fn swap(&self, Swap { key, expected, value, .. }: Swap) -> Result<Revision, StoreError> {
        let key = self.lease.keyspace.entity_key(&key);
        let expected = expected.unwrap_or_default();
        self.lease.keyspace.change(&key, expected.0, value.as_deref(), 0).await.map(Revision)
    }

    async fn watch(&self) -> Result<Watch, StoreError> {
        let (keyspace, membership) =
            (Arc::clone(&self.lease.keyspace), Arc::clone(&self.membership));
        let watch = Watcher::start(keyspace, membership, Arc::clone(&self.replica)).await?;
        self.replica.start_from(&watch.snapshot).await?;
        tokio::spawn(Arc::clone(&self.replica).keep_current());
        Ok(watch)
    }

    /// A node that joins after the write has seen it, and one that leaves serves nothing.
    async fn spread(&self, revision: Revision) -> Result<(), StoreError> {
        let request = Request::AwaitRevision(revision.0);
        let view = self.membership.view();
        let ask = |member| self.mesh.ask_until_done(member, &request, 2 * self.settings.lease());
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
