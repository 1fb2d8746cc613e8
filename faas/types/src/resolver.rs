//! Finding an action by name, for code that does not depend on the store.

use std::sync::Arc;

use super::deployed::Deployed;
use super::name::FullName;

#[derive(Debug, thiserror::Error)]
pub enum Unresolved {
    #[error("The action {0} does not exist.")]
    NoAction(FullName),
    #[error("The package {0} does not exist.")]
    NoPackage(FullName),
    #[error("The supplied authentication is not authorized to access '{0}'.")]
    Forbidden(FullName),
}

pub trait Resolver: Sync {
    /// The action as the namespace `caller` runs it.
    fn resolve(&self, caller: &str, name: &FullName) -> Result<Arc<Deployed>, Unresolved>;
}
