//! Sequences and compositions, compiled to tables. Nothing here does I/O; `invoke` runs them.
//!
//! ```text
//! annotation → syntax → table → machine ⇄ predictor
//! ```

pub(crate) mod answer;
mod builtin;
pub(crate) mod compiled;
pub(crate) mod evaluator;
pub(crate) mod form;
mod frames;
pub(crate) mod machine;
pub(crate) mod position;
pub(crate) mod predictor;
mod python;
pub mod report;
pub(crate) mod sequence;
pub(crate) mod site;
mod syntax;
pub(crate) mod table;
pub(crate) mod task;
pub(crate) mod timeline;
mod updating;
mod value;

pub use self::updating::PLACEHOLDER;
pub(crate) use self::updating::{check, drop_stale_workflow};
