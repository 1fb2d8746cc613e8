//! Sequences and compositions, compiled to tables. Nothing here does I/O: faas-invoke runs them.
//!
//! ```text
//! annotation → syntax → table → machine ⇄ predictor
//! ```

pub mod answer;
mod builtin;
pub mod compiled;
pub mod evaluator;
pub mod form;
mod frames;
pub mod machine;
pub mod position;
pub mod predictor;
mod python;
pub mod report;
pub mod sequence;
pub mod site;
mod syntax;
pub mod table;
pub mod task;
pub mod timeline;
mod updating;
mod value;

pub use self::updating::{PLACEHOLDER, check, drop_stale_workflow};
