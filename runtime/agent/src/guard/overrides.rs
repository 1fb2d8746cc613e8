//! Changes to a cgroup's settings that can be undone after a crash, and that never wait for a disk.
//!
//! The guard acts when a disk is flooded, which is when writing a journal takes longest. So the
//! journal only names the group, and the original values are kept in the group's own extended
//! attributes. Those are in memory, and last exactly as long as the settings do.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use manx_host::batch::{attributes, is_paused};
use manx_host::sysfs::FileValue;

/// Each thread of the guard has an attribute to itself.
pub(super) const BRAKES: &str = "trusted.manx.brakes";
pub(super) const MEMORY: &str = "trusted.manx.memory";

#[derive(Debug)]
pub(super) struct Overrides {
    group: PathBuf,
    attribute: &'static str,
    /// The writes that put each setting back.
    originals: BTreeMap<String, Vec<FileValue>>,
}

impl Overrides {
    pub fn load(group: &Path, attribute: &'static str) -> Self {
        let originals = attributes::get(group, attribute).unwrap_or_default();
        Self { group: group.into(), attribute, originals }
    }

    pub fn has(&self, setting: &str) -> bool {
        self.originals.contains_key(setting)
    }

    /// Call this before changing the setting.
    pub fn remember(&mut self, setting: &str, original: Vec<FileValue>) -> io::Result<()> {
        let mut originals = self.originals.clone();
        originals.insert(setting.into(), original);
        attributes::set(&self.group, self.attribute, &originals)?;
        self.originals = originals;
        Ok(())
    }

    pub fn restore(&mut self, setting: &str) -> io::Result<()> {
        let Some(writes) = self.originals.get(setting) else { return Ok(()) };
        // A job that its user has paused meanwhile stays frozen.
        let is_kept = |path: &Path| path.ends_with("cgroup.freeze") && is_paused(&self.group);
        let mut due = writes.iter().filter(|it| it.path.exists() && !is_kept(&it.path));
        due.try_for_each(FileValue::write)?;
        self.originals.remove(setting);
        match attributes::set(&self.group, self.attribute, &self.originals) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            saved => saved,
        }
    }

    /// Returns each write that it made.
    pub fn restore_all(&mut self) -> io::Result<Vec<FileValue>> {
        let originals = self.originals.clone();
        let outcomes = Vec::from_iter(originals.keys().map(|setting| self.restore(setting)));
        outcomes.into_iter().collect::<io::Result<()>>()?;
        Ok(originals.into_values().flatten().collect())
    }
}
