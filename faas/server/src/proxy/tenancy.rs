//! Keeps apart the data of containers that share a Redis. Each serves one of the platform's
//! namespaces, and gets that namespace's database, as a function on a node does.

use faas_config::Config;
use faas_invoke::exposure::{self, Gap};
use faas_storage::Storage;
use faas_types::namespace::FIRST_NAMESPACE;

pub(super) struct Tenancy {
    storage: Storage,
    /// The namespace that has the database in Redis's URL.
    first: String,
    config: Config,
}

impl Tenancy {
    pub(super) fn new(storage: Storage, first: Option<String>, config: &Config) -> Self {
        let first = first.unwrap_or_else(|| FIRST_NAMESPACE.into());
        Self { storage, first, config: config.clone() }
    }

    /// A namespace's name in storage. A function with no namespace is in the first one.
    fn stored_as(&self, namespace: Option<&str>) -> String {
        match namespace {
            None => FIRST_NAMESPACE.into(),
            Some(name) if name == self.first => FIRST_NAMESPACE.into(),
            // This one is only named like the first namespace, and must not get its database. No
            // real name has a slash.
            Some(FIRST_NAMESPACE) => format!("/{FIRST_NAMESPACE}"),
            Some(name) => name.into(),
        }
    }

    pub(super) fn variable_for(&self, namespace: Option<&str>) -> Option<String> {
        self.storage.variable_for(&self.stored_as(namespace))
    }

    /// Refuses a namespace whose function could go around the storage service.
    pub(super) async fn admit(&self, namespace: Option<&str>) -> Result<(), Gap> {
        if self.stored_as(namespace) == FIRST_NAMESPACE {
            Ok(())
        } else if self.config.sets("storage.redis") && !self.config.sandbox.enabled {
            Err(Gap::ConfigFile)
        } else if exposure::is_redis_open(&self.config).await {
            Err(Gap::Redis)
        } else {
            Ok(())
        }
    }
}
