//! Holds each package to a power limit.

use std::num::NonZeroU32;

use crate::hardware::rapl::{Domain, Zone};
use crate::hardware::{FileValue, read_value};

#[derive(Debug, Default)]
pub(super) struct Limits {
    /// What the rest was planned for: the limit, and how many zones there were.
    planned: Option<(NonZeroU32, usize)>,
    originals: Vec<FileValue>,
    /// Each zone's name and writes, until they have been tried.
    pending: Vec<(String, Vec<FileValue>)>,
    notes: Vec<String>,
}

impl Limits {
    /// Returns what must be put back.
    pub fn plan(&mut self, watts: Option<NonZeroU32>, zones: &[Zone]) -> Vec<FileValue> {
        let wanted = watts.map(|watts| (watts, zones.len()));
        if wanted == self.planned {
            return Vec::new();
        }
        let earlier = std::mem::replace(self, Self { planned: wanted, ..Self::default() });
        let Some(watts) = watts else { return earlier.originals };
        self.originals = earlier.originals;
        for zone in zones.iter().filter(|zone| zone.domain == Domain::Package) {
            let mut writes = Vec::from_iter(zone.limiting(watts.get()).into_iter().flatten());
            writes.retain(|write| write.path.exists());
            for FileValue { path, .. } in &writes {
                let is_new = self.originals.iter().all(|original| original.path != *path);
                let value = read_value(path).filter(|_| is_new);
                self.originals.extend(value.map(|value| FileValue { path: path.clone(), value }));
            }
            // What cannot be read could not be put back.
            if !writes.is_empty() && writes.iter().all(|it| read_value(&it.path).is_some()) {
                self.pending.push((zone.name.clone(), writes));
            }
        }
        if self.pending.is_empty() {
            self.notes
                .push("`power.limit_watts` does nothing, as no RAPL package has a limit".into());
        }
        Vec::new()
    }

    pub fn originals(&self) -> impl Iterator<Item = FileValue> {
        self.originals.iter().cloned()
    }

    /// A refusal comes from a lock that lasts until a reboot, so it is not tried again.
    pub fn apply(&mut self) {
        for (zone, writes) in std::mem::take(&mut self.pending) {
            if let Err(error) = writes.iter().try_for_each(FileValue::write) {
                let cause = "the BIOS may have locked it";
                self.notes.push(format!("cannot set the power limit of {zone}: {error}; {cause}"));
            }
        }
    }

    pub fn intentions(&self) -> impl Iterator<Item = String> {
        self.pending.iter().flat_map(|(_, writes)| writes).map(|write| format!("power: {write}"))
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.notes.iter().cloned()
    }
}
