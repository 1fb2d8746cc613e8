//! The data folder: what lives where, and the lock that gives it to one server.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use faas_types::clock;
use manx_host::atomic_file::AtomicFile;
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};

/// The first namespace's key.
pub const AUTH_FILE: &str = "auth";
/// The URL that the running server answers at on this machine, without TLS.
pub const URL_FILE: &str = "url";
pub const ENTITIES_FILE: &str = "entities.db";
/// In a cluster: a copy of its entities, and their code, in the format of [`ENTITIES_FILE`].
pub const CLUSTER_FILE: &str = "cluster.db";
pub const RECORDS_FILE: &str = "activations.db";
/// The private Redis's folder.
pub const REDIS_FOLDER: &str = "redis";

#[derive(Debug, thiserror::Error)]
pub enum DataDirError {
    #[error("{0} is in use by another server; stop that one or choose another --data-dir")]
    InUse(PathBuf),
    #[error("cannot write to {path}: {cause}")]
    Write { path: PathBuf, cause: io::Error },
}

#[derive(Debug)]
pub struct DataDir {
    path: PathBuf,
    _lock: Flock<File>,
}

impl DataDir {
    pub fn open(path: &Path) -> Result<Self, DataDirError> {
        let failed = |cause| DataDirError::Write { path: path.to_owned(), cause };
        DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(failed)?;
        let path = path.canonicalize().map_err(failed)?;
        let folder = File::open(&path).map_err(failed)?;
        let lock = match Flock::lock(folder, FlockArg::LockExclusiveNonblock) {
            Err((_, Errno::EAGAIN)) => return Err(DataDirError::InUse(path)),
            locked => locked.map_err(|(_, errno)| failed(errno.into()))?,
        };
        let data_dir = Self { path, _lock: lock };
        // A function may have left files that cannot be removed; new ones never reuse a name.
        let _ = fs::remove_dir_all(data_dir.scratch());
        DirBuilder::new().recursive(true).mode(0o700).create(data_dir.scratch()).map_err(failed)?;
        Ok(data_dir)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// For what can be rebuilt. It is emptied at every start.
    pub fn scratch(&self) -> PathBuf {
        self.file("manx-scratch")
    }

    pub fn publish(&self, name: &str, text: &str) -> Result<(), DataDirError> {
        publish(&self.file(name), &self.scratch(), text)
    }

    /// Those of `names` that are here, each followed by the files that SQLite keeps beside it.
    pub fn present(&self, names: &[&str]) -> Vec<String> {
        let with_side_files =
            |name| ["", "-wal", "-shm", "-journal"].map(|ending| format!("{name}{ending}"));
        names.iter().flat_map(with_side_files).filter(|name| self.file(name).exists()).collect()
    }

    /// Moves those of `names` that exist to a new folder, `LABEL-TIME`, which it returns.
    pub fn set_aside(&self, label: &str, names: &[&str]) -> io::Result<Option<PathBuf>> {
        let aside = self.file(&format!("{label}-{}", clock::epoch_ms()));
        let present = self.present(names);
        for name in &present {
            fs::create_dir_all(&aside)?;
            fs::rename(self.file(name), aside.join(name))?;
        }
        Ok((!present.is_empty()).then_some(aside))
    }
}

/// Replaces a file in one step, through a temporary file in `scratch`. Only its owner can read it.
pub fn publish(path: &Path, scratch: &Path, text: &str) -> Result<(), DataDirError> {
    AtomicFile::create_in(scratch, path, 0o600)
        .and_then(|file| file.commit(text.as_bytes()))
        .map_err(|cause| DataDirError::Write { path: path.to_owned(), cause })
}

impl Drop for DataDir {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.file(URL_FILE));
        let _ = fs::remove_dir_all(self.scratch());
    }
}
