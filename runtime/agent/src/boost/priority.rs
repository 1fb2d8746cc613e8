//! Puts boosted cores in Speed Select's first class, which is served first when power is short.

use std::collections::BTreeMap;
use std::path::Path;

use manx_host::speed_select;
use manx_types::{CoreId, CoreSet};

use crate::journal::{Journal, Restored, Section};

/// Each core's original Speed Select class.
pub(crate) type Classes = BTreeMap<usize, u8>;

#[derive(Debug, Default)]
pub(super) struct SpeedSelect {
    pub originals: Classes,
    prioritized: CoreSet,
    /// `None` until it is first needed. A failure lasts until the configuration is read again.
    pub usable: Option<Result<bool, String>>,
}

/// Returns those that could not be put back.
pub(crate) fn restore(mut classes: Classes, restored: &mut Restored) -> Classes {
    for class in std::collections::BTreeSet::from_iter(classes.values().copied()) {
        let own = classes.iter().filter(|&(_, &it)| it == class);
        let cores = CoreSet::from_iter(own.map(|(&core, _)| CoreId(core)));
        let change = format!("put core {cores} in Speed Select class {class}");
        match speed_select::assign(cores, class) {
            Ok(()) => {
                restored.changes.push(format!("power: {change}"));
                classes.retain(|_, it| *it != class);
            }
            Err(problem) => restored.failures.push(format!("power: cannot {change}: {problem}")),
        }
    }
    classes
}

impl SpeedSelect {
    pub fn prioritize(&mut self, cores: CoreSet, sysroot: &Path, journal: &Journal) {
        if std::mem::replace(&mut self.prioritized, cores) == cores {
            return;
        }
        let usable = self.usable.get_or_insert_with(|| speed_select::is_enabled(sysroot));
        let wanted = if *usable == Ok(true) { cores } else { CoreSet::default() };
        if let Err(problem) = self.change(wanted, journal) {
            self.usable = Some(Err(problem));
        }
    }

    fn change(&mut self, wanted: CoreSet, journal: &Journal) -> Result<(), String> {
        let had = CoreSet::from_iter(self.originals.keys().copied().map(CoreId));
        if had == wanted {
            return Ok(());
        }
        let all = std::mem::take(&mut self.originals).into_iter();
        let (kept, done) = all.partition(|&(core, _)| wanted.contains(CoreId(core)));
        let mut restored = Restored::default();
        self.originals = kept;
        self.originals.append(&mut restore(done, &mut restored));
        restored.log_failures();
        let new = wanted - had;
        let found = if new.is_empty() { Ok(Classes::new()) } else { speed_select::classes(new) };
        self.originals.extend(found.iter().flatten());
        journal.save(Section::SpeedSelect, &self.originals).map_err(|error| error.to_string())?;
        if found?.is_empty() { Ok(()) } else { speed_select::assign(new, 0) }
    }

    pub fn note(&self) -> Option<String> {
        let problem = self.usable.as_ref()?.as_ref().err()?;
        Some(format!("boosted cores get no Speed Select priority: {problem}"))
    }

    pub fn stop(&mut self, journal: &Journal, restored: &mut Restored) {
        let left = restore(std::mem::take(&mut self.originals), restored);
        restored
            .failures
            .extend(journal.save(Section::SpeedSelect, &left).err().map(|it| it.to_string()));
    }
}
