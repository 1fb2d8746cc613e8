//! The folders that a function process can write to and that no other handler shares.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nix::sys::statvfs::statvfs;
use nix::unistd::Pid;
use walkdir::WalkDir;

/// Where a cell has the file system that takes its writes. cell.py mounts it there.
const MEMORY: &str = "manx/code";
/// Its folders, for /action, /tmp and /dev/shm.
const FOLDERS: [&str; 3] = ["action", "tmp", "shm"];
/// Looking at more than this would hold up the dispatcher.
const MAX_ENTRIES: usize = 256;

/// These are paths and not descriptors, so that the server is never the last to let go of a file
/// system. Freeing a full one takes long.
#[derive(Clone, Debug, Default)]
pub struct Files {
    folders: Vec<PathBuf>,
}

/// It changes when a file is made, written, renamed or removed.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Fingerprint(u64);

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub bytes: usize,
    /// The share that is in use of the space or of the inodes, whichever is higher.
    pub fullness: f32,
}

impl Files {
    pub(super) fn in_memory_of(pid: Pid) -> Self {
        Self { folders: FOLDERS.map(|name| memory_of(pid).join(name)).into() }
    }

    pub(super) fn add(&mut self, folder: PathBuf) {
        self.folders.push(folder);
    }

    /// `None` if there are too many files, or if they cannot be read.
    pub fn fingerprint(&self) -> Option<Fingerprint> {
        let entries = self.folders.iter().flat_map(WalkDir::new);
        let mut hasher = DefaultHasher::new();
        for (count, entry) in entries.enumerate() {
            let entry = entry.ok().filter(|_| count < MAX_ENTRIES)?;
            let found = entry.metadata().ok()?;
            (entry.path(), found.ino(), found.size(), found.mode()).hash(&mut hasher);
            // A file that a call makes and removes again leaves a trace only in its folder's time.
            if !found.is_dir() {
                (found.ctime(), found.ctime_nsec()).hash(&mut hasher);
            }
        }
        Some(Fingerprint(hasher.finish()))
    }
}

impl Usage {
    /// All zeros for a process whose files are not kept in memory.
    pub fn of(pid: Pid) -> Self {
        let Ok(found) = statvfs(&memory_of(pid)) else { return Self::default() };
        let share = |free: u64, all: u64| 1.0 - free as f32 / all.max(1) as f32;
        let bytes = (found.blocks() - found.blocks_free()) * found.fragment_size();
        Self {
            bytes: bytes.try_into().unwrap_or(usize::MAX),
            fullness: share(found.blocks_free(), found.blocks())
                .max(share(found.files_free(), found.files())),
        }
    }
}

fn memory_of(pid: Pid) -> PathBuf {
    format!("/proc/{pid}/root/{MEMORY}").into()
}
