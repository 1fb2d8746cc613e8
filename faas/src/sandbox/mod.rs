//! Function processes: how they start, what they are told, and what they print.
//!
//! ```text
//! server ── root interpreter ─┬─ template (imports once) ─┬─ handler
//!                             │                           └─ handler
//!                             └─ handler that imports for itself
//! ```

pub mod archive;
mod launcher;
pub mod output;
mod process;
pub mod procfs;
mod protocol;
mod python;
mod template;

use std::io;
use std::path::PathBuf;

pub use launcher::Launcher;
pub use process::Process;
pub use protocol::Exit;
pub use template::{Import, Template};

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error(
        "cannot use {path} to run functions: {problem}. Name CPython 3.8 or later with --python"
    )]
    Interpreter { path: PathBuf, problem: String },
    #[error("cannot start a process: {0}")]
    Io(#[from] io::Error),
    #[error(transparent)]
    Cores(#[from] manx_runtime::cores::CoreError),
    #[error(transparent)]
    Store(#[from] crate::store::StoreError),
    #[error(transparent)]
    Archive(#[from] archive::ArchiveError),
    /// The action's own fault.
    #[error("{message}")]
    Import { message: String, import: Import, timed_out: bool },
}

/// Without its full stop.
pub fn timeout_message(limits: &crate::entity::action::Limits) -> String {
    format!("The action exceeded its time limits of {} milliseconds", limits.timeout_ms)
}

pub fn memory_message(limit_bytes: usize) -> String {
    format!(
        "The action exhausted its memory and was aborted. Its limit is {} MB.",
        limit_bytes >> 20
    )
}
