//! Replaces a file in one step, so that a reader or a crash finds the old contents or the new.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// A temporary file that takes its final name at [`Self::commit`]. Dropping it removes it.
#[derive(Debug)]
pub struct AtomicFile {
    pub file: NamedTempFile,
    path: PathBuf,
}

impl AtomicFile {
    /// Creates the temporary file beside `path`. The umask applies to `mode`.
    pub fn create(path: &Path, mode: u32) -> io::Result<Self> {
        Self::create_in(path.parent().unwrap_or(path), path, mode)
    }

    /// Creates it in `folder`, which must be on the same file system as `path`.
    pub fn create_in(folder: &Path, path: &Path, mode: u32) -> io::Result<Self> {
        let permissions = Permissions::from_mode(mode);
        let file = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
        Ok(Self { file, path: path.to_owned() })
    }

    /// Appends `bytes` to whatever has been written, and gives the file its name.
    pub fn commit(mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        // Without this, a power cut could leave an empty file under the final name.
        self.file.as_file().sync_all()?;
        self.file.persist(self.path).map(drop).map_err(io::Error::from)
    }
}
