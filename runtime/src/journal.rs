//! What the agent has changed, written down before it is changed.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use serde::{Deserialize, Serialize};

use crate::CoreSet;
use crate::hardware::read_value;
use crate::hardware::thread::Tid;
use crate::hardware::topology::Topology;
use crate::harvest::record::Record;

pub const SYSTEM_FOLDER: &str = "/var/lib/manx";
const FILE: &str = "agent-journal.json";
const VERSION: u32 = 1;
/// Threads fork while they are being put back, so undoing is repeated until it finds nothing.
const UNDO_PASSES: usize = 5;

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

#[derive(Deserialize, Serialize)]
struct Header {
    version: u32,
    boot_id: String,
}

#[derive(Serialize)]
struct Written<'a> {
    #[serde(flatten)]
    header: Header,
    workloads: Vec<&'a Record>,
}

#[derive(Deserialize)]
struct Body {
    workloads: Vec<Record>,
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
    path: PathBuf,
    _lock: Flock<File>,
}

fn boot_id() -> String {
    read_value("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// Puts a workload back as it was. True if nothing is left to do.
pub(crate) fn undo(
    record: &Record,
    is_foreign: impl Fn(Tid) -> bool,
    restored: &mut Restored,
) -> bool {
    let online = Topology::read_online(Path::new("/")).unwrap_or(CoreSet::ALL);
    let (mut done, mut failures) = (Vec::new(), Vec::new());
    for _ in 0..UNDO_PASSES {
        failures.clear();
        let mut changes = record.undo(online, &is_foreign);
        changes.retain(|change| !done.contains(change));
        if changes.is_empty() {
            break;
        }
        for change in changes {
            match change.apply() {
                Ok(()) => done.push(change),
                Err(error) => failures.push(format!("{}: cannot {change}: {error}", record.name)),
            }
        }
    }
    restored.changes.extend(done.iter().map(|change| format!("{}: {change}", record.name)));
    let is_complete = failures.is_empty();
    restored.failures.append(&mut failures);
    is_complete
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
        Ok(Self { path: folder.join(FILE), _lock: lock })
    }

    pub fn exists_in(folder: &Path) -> io::Result<bool> {
        folder.join(FILE).try_exists()
    }

    fn failed(&self, cause: io::Error) -> JournalError {
        JournalError::Io { path: self.path.clone(), cause }
    }

    /// Every setting in a journal ends with the machine's uptime, so an earlier boot's is void.
    fn read(&self) -> Result<Vec<Record>, JournalError> {
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            read => read.map_err(|cause| self.failed(cause))?,
        };
        let damaged = |cause| JournalError::Damaged { path: self.path.clone(), cause };
        let header: Header = serde_json::from_slice(&bytes).map_err(damaged)?;
        if header.boot_id != boot_id() {
            return Ok(Vec::new());
        }
        if header.version > VERSION {
            return Err(JournalError::Newer { path: self.path.clone(), version: header.version });
        }
        Ok(serde_json::from_slice::<Body>(&bytes).map_err(damaged)?.workloads)
    }

    /// Replaces the journal in one step, or removes it if there is nothing to undo.
    pub(crate) fn save<'a>(
        &self,
        records: impl IntoIterator<Item = &'a Record>,
    ) -> Result<(), JournalError> {
        let workloads: Vec<_> =
            records.into_iter().filter(|record| record.has_changed_anything()).collect();
        let write = || {
            if workloads.is_empty() {
                return if self.path.exists() { fs::remove_file(&self.path) } else { Ok(()) };
            }
            let header = Header { version: VERSION, boot_id: boot_id() };
            let draft = self.path.with_extension("new");
            let mut file = File::create(&draft)?;
            file.write_all(&serde_json::to_vec(&Written { header, workloads })?)?;
            // Without this a power cut could leave an empty file, which would stop the next start.
            file.sync_data()?;
            fs::rename(draft, &self.path)
        };
        write().map_err(|cause| self.failed(cause))
    }

    /// Undoes what an agent left behind. Whatever the kernel refuses stays in the journal.
    pub fn restore(&self) -> Result<Restored, JournalError> {
        self.restore_keeping().map(|(restored, _)| restored)
    }

    pub(crate) fn restore_keeping(&self) -> Result<(Restored, Vec<Record>), JournalError> {
        let mut restored = Restored::default();
        let left = undo_all(self.read()?, &mut restored);
        self.save(&left)?;
        Ok((restored, left))
    }
}

/// Returns the records that could not be undone in full.
pub(crate) fn undo_all(records: Vec<Record>, restored: &mut Restored) -> Vec<Record> {
    let is_left = |record: &&Record| {
        let is_foreign = |tid| {
            !record.threads.contains_key(&tid)
                && records.iter().any(|other| other.threads.contains_key(&tid))
        };
        !undo(record, is_foreign, restored)
    };
    records.iter().filter(is_left).cloned().collect()
}
