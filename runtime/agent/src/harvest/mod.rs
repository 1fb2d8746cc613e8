//! Work that runs on the cycles that nothing else wants.

mod batch;
pub(crate) mod change;
pub(crate) mod custody;
pub(crate) mod discovery;
pub(crate) mod guard;
mod idle_group;
pub(crate) mod record;
pub(crate) mod terms;

pub use manx_host::batch::{BatchError, BatchJob};
pub use manx_host::batch::idle_group::Limitation;
