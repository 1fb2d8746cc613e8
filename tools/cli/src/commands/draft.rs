//! A command's output file. It is opened before the work starts, so that a bad path fails early.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use manx_host::atomic_file::AtomicFile;

pub(super) struct Draft {
    pub(super) output: AtomicFile,
    path: PathBuf,
}

impl Draft {
    pub(super) fn new(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        let output = AtomicFile::create(&path, 0o666)
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { output, path })
    }

    pub(super) fn keep_text(self, text: &str) -> Result<()> {
        self.output
            .commit(text.as_bytes())
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}
