//! What the node stores: entities and code, behind traits that a cluster's store implements too;
//! activation records, which always stay on their node; and backups of both.

pub mod backup;
pub mod catalog;
pub mod cluster_copy;
mod database;
pub mod progress;
mod record_log;
pub mod record_query;
mod record_table;
pub mod records;
mod runs;
pub mod sqlite;
pub mod start_marks;

use std::path::PathBuf;

use async_trait::async_trait;
use bytes::Bytes;
use faas_types::action::{CodeDigest, Revision};
use manx_etcd::EtcdError;
use tokio::sync::mpsc;

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("Concurrent modification to resource detected.")]
    Conflict,
    #[error("{path} has format {found} and this release reads up to {known}; use a newer release")]
    TooNew { path: PathBuf, found: usize, known: usize },
    #[error(
        "{path} has format {found}, from before the first release, and this release reads {oldest} and later; start with a new data folder"
    )]
    TooOld { path: PathBuf, found: usize, oldest: usize },
    #[error("cannot open {path}: {cause}")]
    Open { path: PathBuf, cause: String },
    #[error("cannot read the stored {key}: {cause}")]
    Corrupt { key: String, cause: String },
    #[error("{0}")]
    Unavailable(String),
    #[error("the store failed: {0}")]
    Failed(String),
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// A key as of one write. A deleted key has no value.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Change {
    pub key: String,
    pub value: Option<Bytes>,
    pub revision: Revision,
}

/// One compare-and-swap.
#[derive(Debug)]
pub struct Swap {
    pub key: String,
    /// The key's revision now, or `None` if it must not exist.
    pub expected: Option<Revision>,
    /// `None` deletes the key.
    pub value: Option<Bytes>,
    /// The code that the value refers to, which is kept for as long as any value does.
    pub code: Option<CodeDigest>,
}

/// Every key, and then every later change in the order of revisions.
#[derive(Debug)]
pub struct Watch {
    pub snapshot: Vec<Change>,
    pub changes: mpsc::Receiver<Change>,
}

#[async_trait]
pub trait EntityStore: Send + Sync {
    /// Returns once the write would survive a power failure, or with [`StoreError::Conflict`].
    async fn swap(&self, swap: Swap) -> Result<Revision, StoreError>;

    async fn watch(&self) -> Result<Watch, StoreError>;

    /// Returns once every other node that serves requests shows this revision.
    async fn spread(&self, _revision: Revision) -> Result<(), StoreError> {
        Ok(())
    }
}

/// Code, by its content.
#[async_trait]
pub trait CodeStore: Send + Sync {
    async fn put_code(&self, code: Bytes) -> Result<CodeDigest, StoreError>;

    async fn code(&self, digest: &CodeDigest) -> Result<Bytes, StoreError>;
}

impl From<EtcdError> for StoreError {
    fn from(error: EtcdError) -> Self {
        match error {
            EtcdError::Conflict => Self::Conflict,
            EtcdError::Unavailable(problem) => Self::Unavailable(problem),
        }
    }
}
