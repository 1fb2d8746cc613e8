//! The places in a workflow where an action or an inline function is run.

use std::sync::Arc;

use bytes::Bytes;
use faas_types::name::FullName;

#[derive(Debug)]
pub(crate) enum Work {
    Action(FullName),
    /// JavaScript, as a JSON string.
    Function(Bytes),
    /// The action that the parameters name.
    Dynamic,
}

/// A place where something has to be run.
#[derive(Debug)]
pub struct Site {
    pub place: Arc<str>,
    pub(crate) work: Work,
    /// Only the truth of its result's `value` is used.
    pub(crate) is_test: bool,
}

impl Site {
    pub fn action(&self) -> Option<&FullName> {
        if let Work::Action(name) = &self.work { Some(name) } else { None }
    }
}
