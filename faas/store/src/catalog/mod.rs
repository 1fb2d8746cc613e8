//! Namespaces and entities in memory, kept current by a watch on the entity store.

mod contents;
mod resolving;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use faas_types::action::{Action, CodeDigest, Revision};
use faas_types::deployed::Deployed;
use faas_types::name::FullName;
use faas_types::namespace::{FIRST_NAMESPACE, Key, Namespace};
use faas_types::trigger::Rule;
use parking_lot::RwLock;
use serde::Serialize;
use tokio::sync::watch;

use self::contents::{Contents, ENTITY_PREFIX, Entity, NAMESPACE_PREFIX};
pub use self::contents::{Kind, Stored};
use super::{EntityStore, StoreError, Swap};

pub struct Catalog {
    store: Arc<dyn EntityStore>,
    contents: Arc<RwLock<Contents>>,
    /// How many changes have been applied to the contents.
    version: Arc<AtomicU64>,
    applied: watch::Receiver<Revision>,
    trigger_changes: watch::Receiver<u64>,
}

impl Catalog {
    pub async fn follow(store: Arc<dyn EntityStore>) -> Result<Self, StoreError> {
        let mut watch = store.watch().await?;
        let mut contents = Contents::default();
        watch.snapshot.iter().try_for_each(|change| contents.apply(change))?;
        let trigger_changes = contents.trigger_changes.subscribe();
        let contents = Arc::new(RwLock::new(contents));
        let latest = watch.snapshot.iter().map(|change| change.revision).max();
        let (progress, applied) = watch::channel(latest.unwrap_or_default());
        let version = Arc::new(AtomicU64::new(0));
        let (followed, changes) = (Arc::clone(&contents), Arc::clone(&version));
        tokio::spawn(async move {
            while let Some(change) = watch.changes.recv().await {
                if let Err(error) = followed.write().apply(&change) {
                    tracing::error!("{error}");
                }
                changes.fetch_add(1, Ordering::SeqCst);
                progress.send_modify(|applied| *applied = change.revision.max(*applied));
            }
        });
        Ok(Self { store, contents, version, applied, trigger_changes })
    }

    /// Whatever is looked up after this still holds for as long as this stays the same. It changes
    /// before a write returns.
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::SeqCst)
    }

    /// The action as it is stored. To run one, use [`Self::resolve`].
    pub fn action(&self, namespace: &str, name: &str) -> Option<Arc<Deployed>> {
        self.contents.read().spaces.get(namespace)?.actions.get(name).cloned()
    }

    /// All of a namespace's actions, including those in packages.
    pub fn actions(&self, namespace: &str) -> Vec<Arc<Deployed>> {
        let contents = self.contents.read();
        let space = contents.spaces.get(namespace);
        space.into_iter().flat_map(|space| space.actions.values()).cloned().collect()
    }

    pub fn actions_in(&self, package: &FullName) -> Vec<Arc<Deployed>> {
        let mut actions = self.actions(&package.namespace);
        actions.retain(|deployed| deployed.action.package() == Some(&package.name));
        actions
    }

    pub fn action_count(&self) -> usize {
        self.contents.read().spaces.values().map(|space| space.actions.len()).sum()
    }

    pub fn get<T: Kind>(&self, namespace: &str, name: &str) -> Option<Arc<Stored<T>>> {
        self.contents.read().get(namespace, name).cloned()
    }

    pub fn list<T: Kind>(&self, namespace: &str) -> Vec<Arc<Stored<T>>> {
        let contents = self.contents.read();
        let space = contents.spaces.get(namespace);
        space.into_iter().flat_map(|space| T::table(space).values()).cloned().collect()
    }

    /// The matching entities of every namespace.
    pub fn select<T: Kind>(&self, wanted: impl Fn(&T) -> bool) -> Vec<Arc<Stored<T>>> {
        let contents = self.contents.read();
        let all = contents.spaces.values().flat_map(|space| T::table(space).values());
        all.filter(|stored| wanted(stored)).cloned().collect()
    }

    pub fn count<T: Kind>(&self) -> usize {
        self.contents.read().spaces.values().map(|space| T::table(space).len()).sum()
    }

    /// What kind of entity has the name.
    pub fn noun_of(&self, namespace: &str, name: &str) -> Option<&'static str> {
        self.contents.read().spaces.get(namespace)?.noun_of(name)
    }

    /// In the order of their names.
    pub fn rules_of(&self, trigger: &FullName) -> Vec<Arc<Stored<Rule>>> {
        let contents = self.contents.read();
        let space = contents.spaces.get(&trigger.namespace);
        space.map(|space| space.rules_of(&trigger.name)).unwrap_or_default()
    }

    pub fn trigger_changes(&self) -> watch::Receiver<u64> {
        self.trigger_changes.clone()
    }

    pub fn namespace_of_key(&self, id: &str) -> Option<Arc<Namespace>> {
        self.contents.read().by_key.get(id).cloned()
    }

    pub fn namespace(&self, name: &str) -> Option<Arc<Namespace>> {
        self.contents.read().namespaces.get(name).map(|(namespace, _)| Arc::clone(namespace))
    }

    pub fn namespace_names(&self) -> Vec<String> {
        self.contents.read().namespaces.keys().cloned().collect()
    }

    pub async fn put_action(
        &self,
        action: &Action,
        expected: Option<Revision>,
    ) -> Result<(), StoreError> {
        let code = action.code().cloned();
        let entity = Entity::Action(action.clone());
        self.write(entity_key(&action.full_name()), expected, Some(&entity), code).await
    }

    pub async fn put<T: Kind>(
        &self,
        entity: &T,
        expected: Option<Revision>,
    ) -> Result<(), StoreError> {
        let key = entity_key(&entity.header().full_name());
        self.write(key, expected, Some(&entity.clone().into_entity()), None).await
    }

    pub async fn delete(&self, name: &FullName, expected: Revision) -> Result<(), StoreError> {
        self.write::<()>(entity_key(name), Some(expected), None, None).await
    }

    pub async fn create_namespace(&self, namespace: &Namespace) -> Result<(), StoreError> {
        self.write(namespace_key(&namespace.name), None, Some(namespace), None).await
    }

    /// `change` runs again if another write comes first. Expired keys are dropped before it.
    pub async fn change_keys<T, E: From<StoreError>>(
        &self,
        name: &str,
        change: impl Fn(&mut Vec<Key>) -> Result<T, E>,
    ) -> Result<T, E> {
        loop {
            let found = self.contents.read().namespaces.get(name).cloned();
            let gone = || StoreError::Failed(format!("the namespace {name} is gone"));
            let (old, revision) = found.ok_or_else(gone)?;
            let mut new = Namespace::clone(&old);
            new.keys.retain(|key| !key.has_expired());
            let outcome = change(&mut new.keys)?;
            match self.write(namespace_key(name), Some(revision), Some(&new), None).await {
                Err(StoreError::Conflict) => tokio::task::yield_now().await,
                written => return Ok(written.map(|()| outcome)?),
            }
        }
    }

    /// The namespace as it is now, with a key for its functions. That is made on first need.
    pub async fn with_function_key(&self, name: &str) -> Result<Arc<Namespace>, StoreError> {
        loop {
            if let Some(ready) = self.namespace(name).filter(|it| it.function_key().is_some()) {
                return Ok(ready);
            }
            let add = |keys: &mut Vec<Key>| {
                let is_missing = !keys.iter().any(Key::is_for_functions);
                keys.extend(is_missing.then(|| Key::generate(true).0));
                Ok::<_, StoreError>(())
            };
            self.change_keys(name, add).await?;
        }
    }

    /// Returns once this catalog, and any other node's, shows the write.
    async fn write<T: Serialize>(
        &self,
        key: String,
        expected: Option<Revision>,
        value: Option<&T>,
        code: Option<CodeDigest>,
    ) -> Result<(), StoreError> {
        let value = value.map(|value| serde_json::to_vec(value).expect("entities are JSON").into());
        let (logged_key, is_deletion) = (key.clone(), value.is_none());
        let revision = self.store.swap(Swap { key, expected, value, code }).await?;
        tracing::debug!(key = logged_key, is_deletion, revision = revision.0, "stored a change");
        self.reach(revision).await?;
        self.store.spread(revision).await
    }

    pub async fn reach(&self, revision: Revision) -> Result<(), StoreError> {
        let mut applied = self.applied.clone();
        let seen = applied.wait_for(|&applied| applied >= revision).await;
        seen.map(drop).map_err(|_| StoreError::Failed("its watch has ended".into()))
    }
}

/// The code that a stored value refers to.
pub fn code_of(value: &[u8]) -> Option<CodeDigest> {
    match serde_json::from_slice(value).ok()? {
        Entity::Action(action) => action.code().cloned(),
        _ => None,
    }
}

pub fn first_namespace_key() -> String {
    namespace_key(FIRST_NAMESPACE)
}

fn entity_key(name: &FullName) -> String {
    format!("{ENTITY_PREFIX}{}", name.path())
}

fn namespace_key(name: &str) -> String {
    format!("{NAMESPACE_PREFIX}{name}")
}
