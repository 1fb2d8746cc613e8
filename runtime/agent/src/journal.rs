//! The journal of original settings. The agent writes each here before it changes the machine.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use manx_host::atomic_file::AtomicFile;
use manx_host::clock::boot_id;
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub const SYSTEM_FOLDER: &str = "/var/lib/manx";
/// The format of every section's file.
const VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    #[error("an agent is running on {0}; it restores everything when it stops")]
    InUse(PathBuf),
    #[error("cannot use {path}: {cause}")]
    Io { path: PathBuf, cause: io::Error },
    #[error("{path} has format {version}, and this Manx knows {VERSION}; restore with a newer one")]
    Newer { path: PathBuf, version: u32 },
    #[error("{path} is damaged ({cause}); remove it to go on without restoring, or reboot")]
    Damaged { path: PathBuf, cause: serde_json::Error },
}

/// A part of the journal. Each has a file of its own, which exists while there is something to undo.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Section {
    Workloads,
    CacheGroups,
    PowerSettings,
    SpeedSelect,
    Guard,
    Unlisted,
    Interrupts,
}

impl Section {
    const ALL: [Self; 7] = [
        Self::Workloads,
        Self::CacheGroups,
        Self::PowerSettings,
        Self::SpeedSelect,
        Self::Guard,
        Self::Unlisted,
        Self::Interrupts,
    ];

    /// The file's name, and the key that its entries are under.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Workloads => ("agent-journal.json", "workloads"),
            Self::CacheGroups => ("cache-journal.json", "groups"),
            Self::PowerSettings => ("power-journal.json", "settings"),
            Self::SpeedSelect => ("priority-journal.json", "classes"),
            Self::Guard => ("guard-journal.json", "changes"),
            Self::Unlisted => ("unlisted-journal.json", "confinements"),
            Self::Interrupts => ("interrupts-journal.json", "machines"),
        }
    }
}

#[derive(Deserialize, Serialize)]
struct Header {
    version: u32,
    boot_id: String,
}

#[derive(Serialize)]
struct Written<T> {
    #[serde(flatten)]
    header: Header,
    #[serde(flatten)]
    body: T,
}

#[derive(Debug, Default, Serialize)]
pub struct Restored {
    pub changes: Vec<String>,
    pub failures: Vec<String>,
}

impl Restored {
    pub(crate) fn log_failures(&self) {
        self.failures.iter().for_each(|failure| tracing::warn!("{failure}"));
    }
}

#[derive(Debug)]
pub struct Journal {
    folder: PathBuf,
    _lock: Flock<File>,
}

impl Journal {
    /// Takes the folder's journal for this process alone.
    pub fn open(folder: &Path) -> Result<Self, JournalError> {
        let failed = |cause| JournalError::Io { path: folder.to_owned(), cause };
        DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(failed)?;
        let file = File::create(folder.join("agent.lock")).map_err(failed)?;
        let lock =
            Flock::lock(file, FlockArg::LockExclusiveNonblock).map_err(
                |(_, errno)| match errno {
                    Errno::EAGAIN => JournalError::InUse(folder.to_owned()),
                    errno => failed(errno.into()),
                },
            )?;
        Ok(Self { folder: folder.to_owned(), _lock: lock })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn exists_in(folder: &Path) -> io::Result<bool> {
        let mut files = Section::ALL.into_iter().map(|section| section.names().0);
        files.try_fold(false, |exists, file| Ok(exists || folder.join(file).try_exists()?))
    }

    /// A reboot resets every setting that a journal records, so an earlier boot's file counts as empty.
    pub(crate) fn load<T: Default + DeserializeOwned>(
        &self,
        section: Section,
    ) -> Result<T, JournalError> {
        let (file, key) = section.names();
        let path = self.folder.join(file);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(T::default()),
            read => read.map_err(|cause| JournalError::Io { path: path.clone(), cause })?,
        };
        let damaged = |cause| JournalError::Damaged { path: path.clone(), cause };
        let header: Header = serde_json::from_slice(&bytes).map_err(damaged)?;
        if header.boot_id != boot_id() {
            return Ok(T::default());
        }
        if header.version > VERSION {
            return Err(JournalError::Newer { path, version: header.version });
        }
        let body: BTreeMap<String, &RawValue> = serde_json::from_slice(&bytes).map_err(damaged)?;
        let entries = body.get(key).ok_or_else(|| damaged(Error::missing_field(key)))?;
        serde_json::from_str(entries.get()).map_err(damaged)
    }

    /// Replaces a section's file in one step, or removes it if there are no entries.
    pub(crate) fn save(
        &self,
        section: Section,
        entries: impl Copy + IntoIterator + Serialize,
    ) -> Result<(), JournalError> {
        let (file, key) = section.names();
        let path = self.folder.join(file);
        let done = if entries.into_iter().next().is_some() {
            let header = Header { version: VERSION, boot_id: boot_id() };
            write_json(&path, &Written { header, body: BTreeMap::from([(key, entries)]) })
        } else if path.exists() {
            fs::remove_file(&path)
        } else {
            Ok(())
        };
        done.map_err(|cause| JournalError::Io { path, cause })
    }
}

/// Replaces one of the agent's files in one step.
pub(crate) fn write_json(path: &Path, contents: &impl Serialize) -> io::Result<()> {
    AtomicFile::create(path, 0o666)?.commit(&serde_json::to_vec(contents)?)
}
