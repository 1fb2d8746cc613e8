//! Keeps the first namespace's key in the data folder current, for the `manx` command to read.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use faas_config::data_dir::{self, AUTH_FILE, DataDir, DataDirError};
use faas_store::catalog::Catalog;
use faas_types::namespace::FIRST_NAMESPACE;
use parking_lot::Mutex;

pub(crate) struct AuthFile {
    catalog: Arc<Catalog>,
    path: PathBuf,
    /// Its lock keeps an older key from being written after a newer one.
    scratch: Mutex<PathBuf>,
}

impl AuthFile {
    pub(crate) fn new(data_dir: &DataDir, catalog: Arc<Catalog>) -> Self {
        Self { catalog, path: data_dir.file(AUTH_FILE), scratch: data_dir.scratch().into() }
    }

    pub(crate) fn update(&self) -> Result<(), DataDirError> {
        let scratch = self.scratch.lock();
        let key = self.catalog.namespace(FIRST_NAMESPACE).and_then(|first| first.function_key());
        let is_new = |text: &String| fs::read_to_string(&self.path).ok().as_ref() != Some(text);
        let text = key.map(|key| format!("{key}\n")).filter(is_new);
        text.map_or(Ok(()), |text| data_dir::publish(&self.path, &scratch, &text))
    }

    /// For a cluster, where the key may have been changed on another node.
    pub(crate) fn update_or_warn(&self) {
        if let Err(error) = self.update() {
            tracing::warn!("{error}");
        }
    }
}
