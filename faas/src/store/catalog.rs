//! Actions and namespaces in memory, kept current by a watch on the entity store.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::RwLock;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::{Change, EntityStore, StoreError, Swap};
use crate::entity::action::{Action, CodeDigest, Deployed, Exec, Revision};
use crate::entity::namespace::Namespace;

// The `v1` is the format of the values, which are JSON.
const NAMESPACE_PREFIX: &str = "v1/namespaces/";
/// All kinds of entity share one space of names, as in OpenWhisk.
const ENTITY_PREFIX: &str = "v1/entities/";

#[derive(Debug, serde::Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum Entity {
    Action(Action),
}

#[derive(Debug, Default)]
struct Contents {
    /// By the UUID of their key.
    namespaces: HashMap<String, Arc<Namespace>>,
    /// By namespace, then by name.
    actions: HashMap<String, HashMap<String, Arc<Deployed>>>,
}

pub struct Catalog {
    store: Arc<dyn EntityStore>,
    contents: Arc<RwLock<Contents>>,
    applied: watch::Receiver<Revision>,
}

impl Catalog {
    pub async fn follow(store: Arc<dyn EntityStore>) -> Result<Self, StoreError> {
        let mut watch = store.watch().await?;
        let mut contents = Contents::default();
        watch.snapshot.iter().try_for_each(|change| contents.apply(change))?;
        let contents = Arc::new(RwLock::new(contents));
        let (progress, applied) = watch::channel(Revision::default());
        let followed = Arc::clone(&contents);
        tokio::spawn(async move {
            while let Some(change) = watch.changes.recv().await {
                if let Err(error) = followed.write().apply(&change) {
                    tracing::error!("{error}");
                }
                progress.send_replace(change.revision);
            }
        });
        Ok(Self { store, contents, applied })
    }

    pub fn action(&self, namespace: &str, name: &str) -> Option<Arc<Deployed>> {
        self.contents.read().actions.get(namespace)?.get(name).cloned()
    }

    pub fn actions(&self, namespace: &str) -> Vec<Arc<Deployed>> {
        let contents = self.contents.read();
        contents.actions.get(namespace).into_iter().flat_map(HashMap::values).cloned().collect()
    }

    pub fn action_count(&self) -> usize {
        self.contents.read().actions.values().map(HashMap::len).sum()
    }

    pub fn namespace_of_key(&self, uuid: &str) -> Option<Arc<Namespace>> {
        self.contents.read().namespaces.get(uuid).cloned()
    }

    pub fn namespace(&self, name: &str) -> Option<Arc<Namespace>> {
        let contents = self.contents.read();
        contents.namespaces.values().find(|namespace| namespace.name == name).cloned()
    }

    pub fn namespace_names(&self) -> Vec<String> {
        let contents = self.contents.read();
        contents.namespaces.values().map(|namespace| namespace.name.clone()).collect()
    }

    pub async fn put_action(
        &self,
        action: &Action,
        expected: Option<Revision>,
    ) -> Result<(), StoreError> {
        let code = match &action.exec {
            Exec::Program(program) => Some(program.code.clone()),
            Exec::Sequence(_) => None,
        };
        let entity = Entity::Action(action.clone());
        self.write(entity_key(action), expected, Some(&entity), code).await
    }

    pub async fn delete_action(&self, deployed: &Deployed) -> Result<(), StoreError> {
        self.write::<()>(entity_key(&deployed.action), Some(deployed.revision), None, None).await
    }

    pub async fn create_namespace(&self, namespace: &Namespace) -> Result<(), StoreError> {
        self.write(format!("{NAMESPACE_PREFIX}{}", namespace.name), None, Some(namespace), None)
            .await
    }

    /// Returns once this catalog shows the write.
    async fn write<T: Serialize>(
        &self,
        key: String,
        expected: Option<Revision>,
        value: Option<&T>,
        code: Option<CodeDigest>,
    ) -> Result<(), StoreError> {
        let value = value.map(|value| serde_json::to_vec(value).expect("entities are JSON").into());
        let revision = self.store.swap(Swap { key, expected, value, code }).await?;
        let mut applied = self.applied.clone();
        let seen = applied.wait_for(|&applied| applied >= revision).await;
        seen.map(drop).map_err(|_| StoreError::Failed("its watch has ended".into()))
    }
}

fn entity_key(action: &Action) -> String {
    format!("{ENTITY_PREFIX}{}/{}", action.namespace, action.name)
}

fn decode<T: DeserializeOwned>(change: &Change) -> Result<Option<T>, StoreError> {
    let decoded = change.value.as_deref().map(serde_json::from_slice).transpose();
    decoded
        .map_err(|error| StoreError::Corrupt { key: change.key.clone(), cause: error.to_string() })
}

impl Contents {
    fn apply(&mut self, change: &Change) -> Result<(), StoreError> {
        if let Some(name) = change.key.strip_prefix(NAMESPACE_PREFIX) {
            let decoded = decode::<Namespace>(change)?;
            self.namespaces.retain(|_, namespace| namespace.name != name);
            if let Some(namespace) = decoded {
                self.namespaces.insert(namespace.uuid.clone(), namespace.into());
            }
        }
        let path = change.key.strip_prefix(ENTITY_PREFIX).and_then(|path| path.split_once('/'));
        if let Some((namespace, name)) = path {
            let actions = self.actions.entry(namespace.to_owned()).or_default();
            let replaced = match decode(change)? {
                Some(Entity::Action(action)) => {
                    actions.insert(name.to_owned(), Deployed::new(action, change.revision).into())
                }
                None => actions.remove(name),
            };
            replaced.inspect(|deployed| deployed.supersede());
        }
        Ok(())
    }
}
