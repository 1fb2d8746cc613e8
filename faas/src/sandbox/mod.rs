//! Function processes: how they start, what confines them, and what they print.
//!
//! ```text
//! server ── root interpreter ─┬─ keeper of a cell ── template (imports once) ─┬─ handler
//!                             │                                               └─ handler
//!                             ├─ keeper of a cell ── handler that imports for itself
//!                             └─ base (holds numpy) ── keeper of a cell ── …
//! ```

mod allowance;
pub mod archive;
mod bases;
mod cell;
pub mod files;
mod imports;
pub mod kinds;
mod launcher;
mod layout;
pub mod output;
mod process;
pub mod procfs;
mod protection;
mod protocol;
mod root;
mod runtimes;
mod seccomp;
mod site;
mod template;

use std::io;
use std::path::PathBuf;

pub use self::runtimes::SDK_FILES;
pub use launcher::Launcher;
pub(crate) use layout::follow;
pub use process::Process;
pub(crate) use process::{open_pidfd, take_descriptor};
pub use protocol::Exit;
pub use template::{Import, Template};

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error(
        "cannot use {path} to run functions: {problem}. Name CPython 3.8 or later with --python"
    )]
    Interpreter { path: PathBuf, problem: String },
    #[error(
        "cannot run Node.js actions with {0}. Install Node.js 18 or later, or set `functions.node`, and restart the server"
    )]
    NoNode(String),
    #[error(transparent)]
    NoAllocator(#[from] crate::allocator::Missing),
    #[error("bad configuration: {0}")]
    Settings(String),
    /// By the machine, which does not allow some part of the sandbox.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Cgroup(#[from] manx_host::cgroup::CgroupError),
    #[error("cannot start a process: {0}")]
    Io(#[from] io::Error),
    #[error(transparent)]
    Cores(#[from] manx_host::scheduling::CoreError),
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
