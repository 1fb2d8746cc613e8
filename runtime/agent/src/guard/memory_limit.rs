//! Sets one job's memory limit, within the limit that its owner gave it.

use std::io;
use std::path::{Path, PathBuf};

use manx_host::memory::MemoryGroup;
use manx_host::sysfs::{FileValue, read_value, write_value};

use super::overrides::{self, Overrides};

#[derive(Debug)]
pub(super) struct MemoryLimit {
    overrides: Overrides,
    owners: Option<u64>,
    /// The limit as the kernel showed it after the last write. Any other is the owner's doing.
    last_seen: Option<Option<u64>>,
}

impl MemoryLimit {
    pub fn new(group: &Path) -> Self {
        Self { overrides: Overrides::load(group, overrides::MEMORY), owners: None, last_seen: None }
    }

    pub fn in_force(&self) -> Option<u64> {
        self.last_seen.flatten()
    }

    /// Whether the limit in force is the owner's, because that is the lower.
    pub fn is_owners(&self) -> bool {
        self.owners.is_some() && self.in_force() == self.owners
    }

    fn remember(&mut self, setting: &str, path: PathBuf) -> io::Result<()> {
        let value = read_value(&path).ok_or(io::Error::from_raw_os_error(libc::ENOENT))?;
        self.overrides.remember(setting, vec![FileValue { path, value }])
    }

    /// If the owner has set another limit, that becomes the one to restore.
    pub fn follow_owner(&mut self, group: &MemoryGroup) -> io::Result<()> {
        let now = group.limit();
        if self.last_seen != Some(now) {
            self.remember("limit", group.limit_file())?;
            (self.owners, self.last_seen) = (now, Some(now));
        }
        Ok(())
    }

    /// A change of less than `tolerance` is not worth a write.
    pub fn set(&mut self, group: &MemoryGroup, wanted: u64, tolerance: u64) -> io::Result<()> {
        self.follow_owner(group)?;
        if group.is_unified && !self.overrides.has("whole") {
            let path = group.folder.join("memory.oom.group");
            self.remember("whole", path.clone())?;
            write_value(&path, "1")?;
        }
        let wanted = wanted.min(self.owners.unwrap_or(u64::MAX));
        if self.in_force().is_some_and(|now| now.abs_diff(wanted) <= tolerance) {
            return Ok(());
        }
        let written = write_value(&group.limit_file(), &wanted.to_string());
        self.last_seen = Some(group.limit());
        // cgroup v1 refuses a limit that it cannot reclaim down to. The next pass tries again.
        written.or_else(|error| {
            if error.kind() == io::ErrorKind::ResourceBusy { Ok(()) } else { Err(error) }
        })
    }

    pub fn reclaim(&mut self, group: &MemoryGroup, bytes: u64) -> io::Result<()> {
        if bytes < 1 << 20 {
            return Ok(());
        }
        // On cgroup v1, reclaiming goes through the limit, whose original is known already.
        if group.is_unified {
            self.remember("high", group.reclaim_file())?;
        }
        group.reclaim(bytes).and(self.overrides.restore("high"))
    }
}
