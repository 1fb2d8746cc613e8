//! The catalog's tables, and how a change in the store reaches them.

use std::collections::{BTreeSet, HashMap};
use std::ops::Deref;
use std::sync::Arc;

use faas_types::action::{Action, Revision};
use faas_types::annotations;
use faas_types::deployed::Deployed;
use faas_types::header::Header;
use faas_types::name::FullName;
use faas_types::namespace::Namespace;
use faas_types::package::Package;
use faas_types::source::Instance;
use faas_types::trigger::{Rule, Trigger};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::resolving::Views;
use crate::{Change, StoreError};

// The version is the format of the values, which are JSON.
pub(super) const NAMESPACE_PREFIX: &str = "v2/namespaces/";
/// All kinds of entity share one space of names, as in OpenWhisk.
pub(super) const ENTITY_PREFIX: &str = "v1/entities/";

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Entity {
    Action(Action),
    Package(Package),
    Trigger(Trigger),
    Rule(Rule),
}

#[derive(Debug)]
pub struct Stored<T> {
    entity: T,
    pub revision: Revision,
    pub instance: Instance,
}

impl<T> Deref for Stored<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.entity
    }
}

type Table<T> = HashMap<String, Arc<Stored<T>>>;

/// A package, a trigger or a rule.
pub trait Kind: Clone + Send + Sync + 'static {
    const NOUN: &'static str;
    fn header(&self) -> &Header;
    fn into_entity(self) -> Entity;
    fn table(space: &Space) -> &Table<Self>;
}

macro_rules! kind {
    ($kind:ident, $noun:literal, $table:ident) => {
        impl Kind for $kind {
            const NOUN: &'static str = $noun;

            fn header(&self) -> &Header {
                &self.header
            }

            fn into_entity(self) -> Entity {
                Entity::$kind(self)
            }

            fn table(space: &Space) -> &Table<Self> {
                &space.$table
            }
        }
    };
}

kind!(Package, "package", packages);
kind!(Trigger, "trigger", triggers);
kind!(Rule, "rule", rules);

/// One namespace's entities, by name. An action in a package is named `package/action`.
#[derive(Debug, Default)]
pub struct Space {
    pub(super) actions: HashMap<String, Arc<Deployed>>,
    packages: Table<Package>,
    triggers: Table<Trigger>,
    rules: Table<Rule>,
    /// Each is the name of a trigger and of one of its rules.
    links: BTreeSet<(String, String)>,
}

impl Space {
    pub(super) fn noun_of(&self, name: &str) -> Option<&'static str> {
        let found = [
            self.actions.contains_key(name).then_some("action"),
            self.packages.contains_key(name).then_some(Package::NOUN),
            self.triggers.contains_key(name).then_some(Trigger::NOUN),
            self.rules.contains_key(name).then_some(Rule::NOUN),
        ];
        found.into_iter().flatten().next()
    }

    pub(super) fn rules_of(&self, trigger: &str) -> Vec<Arc<Stored<Rule>>> {
        let links = self.links.range((trigger.to_owned(), String::new())..);
        let own = links.take_while(|(linked, _)| linked == trigger);
        own.map(|(_, rule)| Arc::clone(&self.rules[rule])).collect()
    }
}

#[derive(Debug, Default)]
pub(super) struct Contents {
    pub(super) namespaces: HashMap<String, (Arc<Namespace>, Revision)>,
    /// By the ids of their keys.
    pub(super) by_key: HashMap<String, Arc<Namespace>>,
    pub(super) spaces: HashMap<String, Space>,
    pub(super) views: Views,
    pub(super) trigger_changes: watch::Sender<u64>,
}

fn decode<T: DeserializeOwned>(change: &Change) -> Result<Option<T>, StoreError> {
    let decoded = change.value.as_deref().map(serde_json::from_slice).transpose();
    decoded
        .map_err(|error| StoreError::Corrupt { key: change.key.clone(), cause: error.to_string() })
}

fn insert<T: Kind>(table: &mut Table<T>, entity: T, revision: Revision) {
    let stored = Stored { entity, revision, instance: Instance::next() };
    table.insert(stored.header().name.clone(), stored.into());
}

impl Contents {
    pub(super) fn get<T: Kind>(&self, namespace: &str, name: &str) -> Option<&Arc<Stored<T>>> {
        T::table(self.spaces.get(namespace)?).get(name)
    }

    pub(super) fn apply(&mut self, change: &Change) -> Result<(), StoreError> {
        if let Some(name) = change.key.strip_prefix(NAMESPACE_PREFIX) {
            self.set_namespace(name, decode(change)?, change.revision);
        }
        let path = change.key.strip_prefix(ENTITY_PREFIX).and_then(|path| path.split_once('/'));
        if let Some((namespace, name)) = path {
            let entity = decode(change)?;
            self.remove(&FullName::new(namespace, name));
            entity.into_iter().for_each(|entity| self.add(namespace, entity, change.revision));
        }
        Ok(())
    }

    fn set_namespace(&mut self, name: &str, new: Option<Namespace>, revision: Revision) {
        if let Some((old, _)) = self.namespaces.remove(name) {
            old.keys.iter().for_each(|key| drop(self.by_key.remove(&key.id)));
            let has_changed = |key| Some(key) != new.as_ref().and_then(Namespace::function_key);
            if old.function_key().is_some_and(has_changed) {
                self.renew_key_holders(name);
            }
        }
        if let Some(new) = new.map(Arc::new) {
            self.by_key.extend(new.keys.iter().map(|key| (key.id.clone(), Arc::clone(&new))));
            self.namespaces.insert(name.to_owned(), (new, revision));
        }
    }

    /// Supersedes the actions whose processes have the namespace's old key in their environment.
    fn renew_key_holders(&mut self, namespace: &str) {
        self.views.drop_where(|view| view.needs_key && view.source.namespace == namespace);
        let actions = self.spaces.get_mut(namespace).map(|space| space.actions.values_mut());
        for deployed in actions.into_iter().flatten().filter(|deployed| deployed.needs_key) {
            deployed.source.supersede();
            *deployed = Deployed::new(deployed.action.clone(), deployed.revision).into();
        }
    }

    fn remove(&mut self, name: &FullName) {
        let Some(space) = self.spaces.get_mut(&name.namespace) else { return };
        if let Some(action) = space.actions.remove(&name.name) {
            action.source.supersede();
            self.views.drop_action(action.revision);
        } else if let Some(package) = space.packages.remove(&name.name) {
            self.views.drop_package(package.revision);
        } else if let Some(rule) = space.rules.remove(&name.name) {
            space.links.remove(&(rule.trigger.clone(), name.name.clone()));
        } else if space.triggers.remove(&name.name).is_some() {
            self.trigger_changes.send_modify(|count| *count += 1);
        }
    }

    fn add(&mut self, namespace: &str, entity: Entity, revision: Revision) {
        let space = self.spaces.entry(namespace.to_owned()).or_default();
        match entity {
            Entity::Action(action) => {
                if let Err(error) = annotations::check(&action.annotations) {
                    let action = action.full_name().to_string();
                    tracing::warn!(action, "a stored annotation is not understood. {error}");
                }
                space.actions.insert(action.name.clone(), Deployed::new(action, revision).into());
            }
            Entity::Package(package) => insert(&mut space.packages, package, revision),
            Entity::Trigger(trigger) => {
                insert(&mut space.triggers, trigger, revision);
                self.trigger_changes.send_modify(|count| *count += 1);
            }
            Entity::Rule(rule) => {
                space.links.insert((rule.trigger.clone(), rule.header.name.clone()));
                insert(&mut space.rules, rule, revision);
            }
        }
    }
}
