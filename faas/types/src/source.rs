//! What all the records of one version of an action, or of a trigger, have in common.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::name::FullName;
use super::pairs::Pair;

/// Identifies one loaded form of an entity within one run of the server. Unlike a revision, it also
/// differs between an action's bindings.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Instance(u64);

impl Instance {
    pub fn next() -> Self {
        static LAST: AtomicU64 = AtomicU64::new(0);
        Self(LAST.fetch_add(1, Ordering::Relaxed))
    }
}

#[derive(Clone, Debug)]
pub struct Source {
    pub instance: Instance,
    /// Where it runs, and who gets its records.
    pub namespace: String,
    /// As that namespace invokes it: `name`, `package/name` or `/other/package/name`.
    pub name: String,
    pub version: String,
    /// The items of a JSON array.
    pub annotations: String,
    /// The action whose metrics count these records.
    pub counted_as: Option<FullName>,
    superseded: Arc<AtomicBool>,
}

impl Source {
    /// `path` is where it is stored.
    pub fn new(namespace: &str, name: &str, version: &str, path: &FullName, more: &[Pair]) -> Self {
        let path = Pair::new("path", &path.path());
        let written = |pair| serde_json::to_string(pair).expect("pairs are JSON");
        Self {
            instance: Instance::next(),
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            version: version.to_owned(),
            annotations: Vec::from_iter([&path].into_iter().chain(more).map(written)).join(","),
            counted_as: None,
            superseded: Arc::default(),
        }
    }

    pub fn with_instance(self, instance: Instance) -> Self {
        Self { instance, ..self }
    }

    /// Another instance, which is superseded when `origin` is.
    pub(crate) fn following(&self, origin: &Self) -> Self {
        let superseded = Arc::clone(&origin.superseded);
        Self { instance: Instance::next(), superseded, ..self.clone() }
    }

    /// Another instance, which is superseded on its own.
    pub(crate) fn apart(&self) -> Self {
        Self { instance: Instance::next(), superseded: Arc::default(), ..self.clone() }
    }

    pub fn counted_as(self, action: FullName) -> Self {
        Self { counted_as: Some(action), ..self }
    }

    /// It has been updated or deleted, or something that it depends on has.
    pub fn is_superseded(&self) -> bool {
        self.superseded.load(Ordering::Relaxed)
    }

    pub fn supersede(&self) {
        self.superseded.store(true, Ordering::Relaxed);
    }
}
