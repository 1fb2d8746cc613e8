//! Checks a data folder against etcd before its node joins, and imports it if that is asked for.

use std::error::Error;

use faas_config::Config;
use faas_config::data_dir::{DataDir, ENTITIES_FILE};
use faas_store::catalog::{code_of, first_namespace_key};
use faas_store::sqlite::SqliteStore;
use faas_store::{Change, CodeStore, EntityStore, cluster_copy};
use manx_etcd::EtcdError;

use super::keyspace::Keyspace;
use super::leaving::LeaveError;

/// The key that holds the name of the node that imported its data folder.
const IMPORTER: &str = "importer";
const ETCD_IS_EMPTY: &str =
    "etcd has no entities, and this node has a copy of some; pass --import to put them back";
const NOT_NEW: &str =
    "it has entities already, and --import is for the first node of a new cluster";
const LEFT_OUT: &str = "this folder's own actions, keys and functions' data stay out of the \
                        cluster, since only --import brings them into a new one";

/// `copy` is the folder's copy of the cluster's entities. `import_storage` copies functions' data
/// into the cluster's Redis, and is awaited only when a single node's folder is imported.
pub(super) async fn check_and_import(
    config: &Config,
    data_dir: &DataDir,
    keyspace: &Keyspace,
    copy: &SqliteStore,
    import_storage: impl Future<Output = Result<(), String>>,
) -> Result<(), Box<dyn Error>> {
    let own_entities = data_dir.file(ENTITIES_FILE);
    let is_new = keyspace.etcd.get(&keyspace.entity_key(&first_namespace_key())).await?.is_none();
    let was_member = !copy.watch().await?.snapshot.is_empty();
    let marker = keyspace.key(IMPORTER);
    let name = config.server.node_name.as_bytes();
    match (config.cluster.imports, keyspace.etcd.get(&marker).await?) {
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
        (true, _) if was_member && !cluster_copy::was_last_in_cluster(&data_dir.file("")) => {
            Err(format!("first run `manx cluster leave`: {}", LeaveError::UsedAlone).into())
        }
        (true, _) if !was_member && !own_entities.exists() => {
            let missing = own_entities.display();
            Err(format!("{missing} is missing, so there is nothing to import").into())
        }
        (true, importer) => {
            let expected = importer.map_or(0, |it| it.mod_revision);
            keyspace.etcd.swap(&marker, expected, Some(name), 0).await?;
            if was_member {
                return import(keyspace, copy, copy).await;
            }
            import_storage.await?;
            import(keyspace, &SqliteStore::open(&own_entities)?, copy).await
        }
    }
}

/// It can be interrupted and run again: a cluster counts as new until it has the first namespace,
/// and that is written last.
async fn import(
    keyspace: &Keyspace,
    old: &SqliteStore,
    copy: &SqliteStore,
) -> Result<(), Box<dyn Error>> {
    let mut changes = old.watch().await?.snapshot;
    changes.sort_by_cached_key(|change| change.key == first_namespace_key());
    for Change { key, value, .. } in &changes {
        if let Some(code) = value.as_deref().and_then(code_of) {
            // A member may not have copied all code yet. Another member then supplies it.
            match old.code(&code).await {
                Ok(code) => drop(copy.put_code(code).await?),
                Err(error) => tracing::warn!("{key} is imported without its code: {error}"),
            }
        }
        match keyspace.etcd.swap(&keyspace.entity_key(key), 0, value.as_deref(), 0).await {
            Ok(_) | Err(EtcdError::Conflict) => {}
            Err(error) => return Err(format!("cannot import {key}: {error}").into()),
        }
    }
    tracing::info!("imported {} namespaces and entities", changes.len());
    Ok(())
}
