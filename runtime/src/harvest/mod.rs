//! Work that runs on the cycles that nothing else wants.

mod batch;
mod idle_group;

pub use batch::{BatchError, BatchJob};
pub use idle_group::Weakness;
