//! What the agent has changed, written down before it is changed.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use manx_host::sysfs::{FileValue, read_value};
use manx_host::thread::Tid;
use manx_types::{CoreSet, Topology};
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use serde::{Deserialize, Serialize};
use serde::de::DeserializeOwned;

use crate::boost::{self, priority};
use crate::cache::claim::{self, Claim};
use crate::harvest::record::UndoRecord;
use crate::power::originals;



pub const SYSTEM_FOLDER: &str = "/var/lib/manx";
const FILE: &str = "agent-journal.json";
const CLAIMS_FILE: &str = "cache-journal.json";
const POWER_FILE: &str = "power-journal.json";
const CLASSES_FILE: &str = "priority-journal.json";
/// Of all four files.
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
struct Written<T> {
    #[serde(flatten)]
    header: Header,
    #[serde(flatten)]
    body: T,
}

#[derive(Default, Deserialize, Serialize)]
struct Workloads<T> {
    workloads: T,
}

#[derive(Default, Deserialize, Serialize)]
struct Claims<T> {
    groups: T,
}

#[derive(Default, Deserialize, Serialize)]
struct Settings<T> {
    settings: T,
}

#[derive(Default, Deserialize, Serialize)]
struct Classes<T> {
    classes: T,
}

/// What could not be undone.
pub(crate) struct Leftovers {
    pub records: Vec<UndoRecord>,
    pub claims: Vec<Claim>,
    pub settings: Vec<FileValue>,
    pub classes: priority::Classes,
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

pub(crate) fn boot_id() -> String {
    read_value("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// Puts a workload back as it was. True if nothing is left to do.
pub(crate) fn undo(
    record: &UndoRecord,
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
        Ok(Self { folder: folder.to_owned(), _lock: lock })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn exists_in(folder: &Path) -> io::Result<bool> {
        let mut files = [FILE, CLAIMS_FILE, POWER_FILE, CLASSES_FILE].into_iter();
        files.try_fold(false, |exists, file| Ok(exists || folder.join(file).try_exists()?))
    }

    /// Every setting in a journal ends with the machine's uptime, so an earlier boot's is void.
    fn read<T: Default + DeserializeOwned>(&self, file: &str) -> Result<T, JournalError> {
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
        serde_json::from_slice(&bytes).map_err(damaged)
    }

    /// Replaces a file in one step, or removes it if there is nothing to undo.
    fn write(&self, file: &str, body: Option<impl Serialize>) -> Result<(), JournalError> {
        let (path, header) =
            (self.folder.join(file), Header { version: VERSION, boot_id: boot_id() });
        let done = match body {
            Some(body) => replace_file(&path, &Written { header, body }),
            None if path.exists() => fs::remove_file(&path),
            None => Ok(()),
        };
        done.map_err(|cause| JournalError::Io { path, cause })
    }

    pub(crate) fn save<'a>(
        &self,
        records: impl IntoIterator<Item = &'a UndoRecord>,
    ) -> Result<(), JournalError> {
        let workloads: Vec<_> =
            records.into_iter().filter(|record| record.has_changed_anything()).collect();
        self.write(FILE, (!workloads.is_empty()).then_some(Workloads { workloads }))
    }

    pub(crate) fn save_claims(&self, groups: &[Claim]) -> Result<(), JournalError> {
        self.write(CLAIMS_FILE, (!groups.is_empty()).then_some(Claims { groups }))
    }

    pub(crate) fn save_power(&self, settings: &[FileValue]) -> Result<(), JournalError> {
        self.write(POWER_FILE, (!settings.is_empty()).then_some(Settings { settings }))
    }

    pub(crate) fn save_classes(&self, classes: &priority::Classes) -> Result<(), JournalError> {
        self.write(CLASSES_FILE, (!classes.is_empty()).then_some(Classes { classes }))
    }

    /// Undoes what an agent left behind. Whatever the kernel refuses stays in the journal.
    pub fn restore(&self) -> Result<Restored, JournalError> {
        self.restore_keeping().map(|(restored, ..)| restored)
    }

    pub(crate) fn restore_keeping(&self) -> Result<(Restored, Leftovers), JournalError> {
        let mut restored = Restored::default();
        let settings =
            originals::restore(self.read::<Settings<_>>(POWER_FILE)?.settings, &mut restored);
        self.save_power(&settings)?;
        if settings.is_empty() {
            boost::end_boosts(&self.folder);
        }
        let classes =
            priority::restore(self.read::<Classes<_>>(CLASSES_FILE)?.classes, &mut restored);
        self.save_classes(&classes)?;
        let records = undo_all(self.read::<Workloads<_>>(FILE)?.workloads, &mut restored);
        self.save(&records)?;
        let claims = claim::release_all(self.read::<Claims<_>>(CLAIMS_FILE)?.groups, &mut restored);
        self.save_claims(&claims)?;
        Ok((restored, Leftovers { records, claims, settings, classes }))
    }
}

pub(crate) fn replace_file(path: &Path, contents: &impl Serialize) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(&serde_json::to_vec(contents)?)?;
    // Without this a power cut could leave an empty file, which would stop the next start.
    file.sync_data()?;
    fs::rename(draft, path)
}

/// Returns the records that could not be undone in full.
pub(crate) fn undo_all(records: Vec<UndoRecord>, restored: &mut Restored) -> Vec<UndoRecord> {
    let is_left = |record: &&UndoRecord| {
        let is_foreign = |tid| {
            !record.threads.contains_key(&tid)
                && records.iter().any(|other| other.threads.contains_key(&tid))
        };
        !undo(record, is_foreign, restored)
    };
    records.iter().filter(is_left).cloned().collect()
}
