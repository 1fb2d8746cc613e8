//! Entities in etcd. A write is acknowledged only when every member shows it and has a copy.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use manx_etcd::EtcdError;
use tokio::time::{sleep, timeout};

use super::Cluster;
use super::following::{ENTITIES, Follower};
use super::leaving::{self, LeaveError};
use super::message::{Reply, Request};
use super::view::Member;
use crate::data_dir::{DataDir, ENTITIES_FILE, REDIS_FOLDER};
use crate::entity::action::Revision;
use crate::storage;
use crate::store::catalog::{code_of, first_namespace_key};
use crate::store::sqlite::SqliteStore;
use crate::store::{Change, CodeStore, EntityStore, StoreError, Swap, Watch};

const RETRY: Duration = Duration::from_millis(50);
/// The name of the node that imported its data folder.
const IMPORTER: &str = "importer";
const ETCD_IS_EMPTY: &str =
    "etcd has no entities, and this node has a copy of some; pass --import to put them back";
const NOT_NEW: &str =
    "it has entities already, and --import is for the first node of a new cluster";
const LEFT_OUT: &str = "this folder's own actions, keys and functions' data stay out of the \
                        cluster, since only --import brings them into a new one";

pub(crate) struct Entities(pub(crate) Arc<Cluster>);

#[async_trait]
impl EntityStore for Entities {
    async fn swap(&self, Swap { key, expected, value, .. }: Swap) -> Result<Revision, StoreError> {
        let (key, expected) = (self.0.entity_key(&key), expected.unwrap_or_default());
        self.0.change(&key, expected.0, value.as_deref(), 0).await.map(Revision)
    }

    async fn watch(&self) -> Result<Watch, StoreError> {
        let watch = Follower::start(Arc::clone(&self.0)).await?;
        self.0.shelf.start_from(&watch.snapshot).await?;
        tokio::spawn(Arc::clone(&self.0).keep_copy());
        Ok(watch)
    }

    /// A node that joins after the write has seen it, and one that leaves serves nothing.
    async fn spread(&self, revision: Revision) -> Result<(), StoreError> {
        let (cluster, request) = (&self.0, Request::Reach(revision.0));
        let (view, limit) = (cluster.standing.view(), 2 * cluster.settings.lease());
        let asking = join_all(view.others().map(|member| cluster.insist(member, &request, limit)));
        let (answers, ()) = tokio::join!(asking, cluster.save_copy());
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
    pub(super) async fn seed(
        &self,
        data_dir: &DataDir,
        storage: &storage::Settings,
    ) -> Result<(), Box<dyn Error>> {
        let (copy, imports) = (&self.shelf.store, self.settings.imports);
        let own_entities = data_dir.file(ENTITIES_FILE);
        let is_new = self.etcd.get(&self.entity_key(&first_namespace_key())).await?.is_none();
        let was_member = !copy.watch().await?.snapshot.is_empty();
        let (marker, name) = (format!("{}{IMPORTER}", self.prefix), self.name.as_bytes());
        match (imports, self.etcd.get(&marker).await?) {
            // Following that etcd would empty what may be the last copy.
            (false, _) if was_member && is_new => Err(ETCD_IS_EMPTY.into()),
            (false, _) => {
                if !was_member && own_entities.exists() {
                    tracing::warn!("{LEFT_OUT}");
                }
                Ok(())
            }
            (true, Some(importer)) if importer.value == name && !is_new => Ok(()),
            (true, _) if !is_new => Err(NOT_NEW.into()),
            (true, _) if was_member && !leaving::was_last_in_cluster(&data_dir.file("")) => {
                Err(format!("first run `manx cluster leave`: {}", LeaveError::UsedAlone).into())
            }
            (true, _) if !was_member && !own_entities.exists() => {
                let missing = own_entities.display();
                Err(format!("{missing} is missing, so there is nothing to import").into())
            }
            (true, importer) => {
                let expected = importer.map_or(0, |it| it.mod_revision);
                self.etcd.swap(&marker, expected, Some(name), 0).await?;
                if was_member {
                    return self.import(copy).await;
                }
                storage::import(storage, data_dir.file(REDIS_FOLDER)).await?;
                self.import(&SqliteStore::open(&own_entities)?).await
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
                Ok(_) | Err(EtcdError::Conflict) => {}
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
