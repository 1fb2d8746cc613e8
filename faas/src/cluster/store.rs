//! Entities in etcd. A write is acknowledged only when every member shows it.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::Cluster;
use super::following::{ENTITIES, Follower};
use super::message::{Reply, Request};
use super::view::Member;
use crate::entity::action::Revision;
use crate::store::catalog::{code_of, first_namespace_key};
use crate::store::sqlite::SqliteStore;
use crate::store::{Change, CodeStore, EntityStore, StoreError, Swap, Watch};

const RETRY: Duration = Duration::from_millis(50);
/// The name of the node that imported its data folder.
const IMPORTER: &str = "importer";

pub(crate) struct Entities(pub(crate) Arc<Cluster>);

#[async_trait]
impl EntityStore for Entities {
    async fn swap(&self, Swap { key, expected, value, .. }: Swap) -> Result<Revision, StoreError> {
        let (key, expected) = (self.0.entity_key(&key), expected.unwrap_or_default());
        self.0.change(&key, expected.0, value.as_deref(), 0).await.map(Revision)
    }

    async fn watch(&self) -> Result<Watch, StoreError> {
        let watch = Follower::start(Arc::clone(&self.0)).await?;
        let copying = Arc::clone(&self.0).keep_copy();
        tokio::spawn(async { copying.await.inspect_err(|error| tracing::error!("{error}")) });
        Ok(watch)
    }

    /// A node that joins after the write has seen it, and one that leaves serves nothing.
    async fn spread(&self, revision: Revision) -> Result<(), StoreError> {
        let (cluster, request) = (&self.0, Request::Reach(revision.0));
        let (view, limit) = (cluster.standing.view(), 2 * cluster.settings.lease());
        let answers =
            join_all(view.others().map(|member| cluster.insist(member, &request, limit))).await;
        let failed = |error| {
            StoreError::Unavailable(format!(
                "the change is stored, but not yet everywhere: {error}"
            ))
        };
        answers.into_iter().try_for_each(|answer| answer.map_err(failed))
    }
}

impl Cluster {
    /// Asks until the member has done it, or has left.
    pub(super) async fn insist(
        &self,
        member: &Member,
        request: &Request,
        limit: Duration,
    ) -> Result<(), StoreError> {
        let ask = async {
            while !matches!(self.mesh.ask(member, request).await, Ok(Reply::Done)) {
                sleep(RETRY).await;
            }
        };
        let mut views = self.standing.views.subscribe();
        let leaves = async {
            drop(views.wait_for(|it| it.members.iter().all(|it| it.lease != member.lease)).await)
        };
        let either = async {
            tokio::select! {
                () = ask => {}
                () = leaves => {}
            }
        };
        let silent =
            |_| StoreError::Unavailable(format!("the node {} does not answer", member.name));
        timeout(limit, either).await.map_err(silent)
    }

    /// Imports what this data folder has, if that is asked for.
    pub(super) async fn seed(&self, own_entities: &Path) -> Result<(), Box<dyn Error>> {
        let (copy, imports) = (&self.shelf.store, self.settings.imports);
        let is_new = self.etcd.get(&self.entity_key(&first_namespace_key())).await?.is_none();
        let was_member = is_new && !copy.watch().await?.snapshot.is_empty();
        let (marker, name) = (format!("{}{IMPORTER}", self.prefix), self.name.as_bytes());
        match (imports, self.etcd.get(&marker).await?) {
            // Following that etcd would empty what may be the last copy.
            (false, _) if was_member => Err("etcd has no entities, and this node has a copy of some; pass --import to put them back".into()),
            (false, _) => Ok(()),
            (true, Some(importer)) if importer.value == name && !is_new => Ok(()),
            (true, _) if !is_new => Err("it has entities already, and --import is for the first node of a new cluster".into()),
            (true, _) if !was_member && !own_entities.exists() => Err(format!("{} is missing, so there is nothing to import", own_entities.display()).into()),
            (true, importer) => {
                self.etcd.swap(&marker, importer.map_or(0, |it| it.mod_revision), Some(name), 0).await?;
                if was_member { self.import(copy).await } else { self.import(&SqliteStore::open(own_entities)?).await }
            }
        }
    }

    /// It can be cut short and run again, as the first namespace, which a cluster is never without,
    /// goes last.
    async fn import(&self, old: &SqliteStore) -> Result<(), Box<dyn Error>> {
        let mut changes = old.watch().await?.snapshot;
        changes.sort_by_cached_key(|change| change.key == first_namespace_key());
        for Change { key, value, .. } in &changes {
            if let Some(code) = value.as_deref().and_then(code_of) {
                // A member may not have had all code yet, which another then brings.
                match old.code(&code).await {
                    Ok(code) => drop(self.shelf.store.put_code(code).await?),
                    Err(error) => tracing::warn!("{key} is imported without its code: {error}"),
                }
            }
            match self.etcd.swap(&self.entity_key(key), 0, value.as_deref(), 0).await {
                Ok(_) | Err(StoreError::Conflict) => {}
                Err(error) => return Err(format!("cannot import {key}: {error}").into()),
            }
        }
        tracing::info!("imported {} namespaces and entities", changes.len());
        Ok(())
    }

    fn entity_key(&self, key: &str) -> String {
        format!("{}{ENTITIES}{key}", self.prefix)
    }
}
