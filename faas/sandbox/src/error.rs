//! Why a function process could not be started, and the messages for limits that it passed.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use faas_store::StoreError;
use faas_types::action::Limits;

use super::{allocator, archive};

/// What importing an action printed and took. It goes into the record of the call that waited.
#[derive(Clone, Debug, Default)]
pub struct Import {
    pub logs: Vec<String>,
    pub duration: Duration,
}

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
    NoAllocator(#[from] allocator::Missing),
    #[error("bad configuration: {0}")]
    Settings(String),
    /// The machine does not allow some part of the sandbox.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Cgroup(#[from] manx_host::cgroup::CgroupError),
    #[error("cannot start a process: {0}")]
    Io(#[from] io::Error),
    #[error(transparent)]
    Cores(#[from] manx_host::scheduling::CoreError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Archive(#[from] archive::ArchiveError),
    /// The action's own fault.
    #[error("{message}")]
    Import { message: String, import: Import, timed_out: bool },
}

/// The message has no full stop, so that callers can extend it.
pub fn timeout_message(limits: &Limits) -> String {
    format!("The action exceeded its time limits of {} milliseconds", limits.timeout_ms)
}

pub fn memory_message(limit_bytes: usize) -> String {
    let limit = limit_bytes >> 20;
    format!("The action exhausted its memory and was aborted. Its limit is {limit} MB.")
}
