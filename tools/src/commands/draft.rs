//! A file that takes its name only once it is whole. Making it early finds a bad path early.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub(super) struct Draft {
    pub(super) file: tempfile::NamedTempFile,
    path: PathBuf,
}

impl Draft {
    pub(super) fn new(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        let mut builder = tempfile::Builder::new();
        let file = builder
            .permissions(PermissionsExt::from_mode(0o666))
            .tempfile_in(path.parent().unwrap_or(&path));
        Ok(Self { file: file.with_context(|| format!("cannot write {}", path.display()))?, path })
    }

    pub(super) fn keep_text(mut self, text: &str) -> Result<()> {
        self.file.write_all(text.as_bytes())?;
        self.keep()
    }

    pub(super) fn keep(self) -> Result<()> {
        self.file
            .persist(&self.path)
            .map(drop)
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}
