//! A group of actions with default parameters, or a binding that gives another package's new ones.

use serde::{Deserialize, Serialize};

use super::header::Header;
use super::name::FullName;
use super::pairs::Pairs;

/// Stands for no package, in a web action's URL.
pub const NO_PACKAGE: &str = "default";

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Package {
    pub header: Header,
    pub parameters: Pairs,
    pub binding: Option<FullName>,
}

impl Package {
    /// Only its owner may use a binding, even one that is published.
    pub fn is_open_to(&self, namespace: &str) -> bool {
        self.header.namespace == namespace || (self.header.publish && self.binding.is_none())
    }
}
