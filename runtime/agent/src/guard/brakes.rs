//! Freezes a job, and caps its rates on disks.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use manx_host::disks::{Caps, DeviceNumber};
use manx_host::sysfs::{FileValue, read_value, write_value};

use super::overrides::{self, Overrides};

const FREEZE: &str = "cgroup.freeze";

/// Who wants a job frozen.
#[derive(Clone, Copy, Debug)]
pub(super) enum Freezer {
    Guard,
    Pacer,
}

#[derive(Debug)]
pub(super) struct Brakes {
    group: PathBuf,
    overrides: Overrides,
    wanted_frozen: [bool; 2],
    /// The cap on each disk, and the caps that the job's owner had set there.
    caps: BTreeMap<DeviceNumber, (u64, Caps)>,
}

impl Brakes {
    pub fn new(group: &Path) -> Self {
        let overrides = Overrides::load(group, overrides::BRAKES);
        Self { group: group.into(), overrides, wanted_frozen: [false; 2], caps: BTreeMap::new() }
    }

    pub fn set_frozen(&mut self, by: Freezer, is_wanted: bool) -> io::Result<()> {
        self.wanted_frozen[by as usize] = is_wanted;
        if !self.wanted_frozen.contains(&true) {
            return self.overrides.restore(FREEZE);
        }
        let path = self.group.join(FREEZE);
        // What somebody else has frozen, as `docker pause` does, is theirs to thaw.
        if read_value(&path).as_deref() != Some("0") {
            return Ok(());
        }
        self.overrides
            .remember(FREEZE, vec![FileValue { path: path.clone(), value: "0".into() }])?;
        write_value(&path, "1")
    }

    pub fn cap(&self, disk: DeviceNumber) -> Option<u64> {
        self.caps.get(&disk).map(|(cap, _)| *cap)
    }

    /// `group` is the job's in the tree that has the disks' controller.
    pub fn set_cap(
        &mut self,
        group: &Path,
        disk: DeviceNumber,
        cap: Option<u64>,
    ) -> io::Result<()> {
        if cap == self.cap(disk) {
            return Ok(());
        }
        let (setting, before) = (disk.to_string(), self.caps.remove(&disk));
        let Some(cap) = cap else { return self.overrides.restore(&setting) };
        let owners = before.map_or_else(|| Caps::read(group, disk), |(_, owners)| owners);
        self.caps.insert(disk, (cap, owners));
        if !self.overrides.has(&setting) {
            self.overrides.remember(&setting, owners.writes(group, disk))?;
        }
        owners.within(cap).writes(group, disk).iter().try_for_each(FileValue::write)
    }
}
