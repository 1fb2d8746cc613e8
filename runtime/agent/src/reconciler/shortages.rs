//! Tells the operator which Primaries lack cores, or share them.

use std::collections::BTreeMap;

use manx_policy::allocation::Demand;
use manx_types::{CoreId, CoreSet};

use crate::workloads::Workload;

pub(super) fn shortages(primaries: &[&mut Workload]) -> Vec<String> {
    let mut notes = Vec::new();
    let (mut of_all, mut of_sized) = (FirstOwners::default(), FirstOwners::default());
    for primary in primaries {
        let (name, has) = (primary.name(), primary.cores.len());
        match primary.demand() {
            Demand::Count(count) if has < count => {
                notes.push(format!("{name} has {has} of the {count} cores that it needs"))
            }
            Demand::Exactly(listed) if !primary.cores.covers(listed) => {
                notes.push(format!(
                    "{name} lacks core {}, which is offline",
                    listed - primary.cores
                ));
            }
            _ => {}
        }
        // Primaries with no count are meant to share with one another.
        let is_sized = primary.demand() != Demand::Rest;
        for other in (if is_sized { &of_all } else { &of_sized }).of(primary.cores).values() {
            let shared = other.cores & primary.cores;
            notes.push(format!("{} and {name} share core {shared}", other.name()));
        }
        of_all.add(primary);
        if is_sized {
            of_sized.add(primary);
        }
    }
    for primary in primaries {
        for other in of_sized.of(primary.emulator_cores).values() {
            let (name, shared) = (primary.name(), other.cores & primary.emulator_cores);
            notes.push(format!(
                "{name}'s emulator is pinned to core {shared}, which {} has",
                other.name()
            ));
        }
    }
    notes
}

/// The first Primary that was given each core.
#[derive(Default)]
struct FirstOwners<'a> {
    taken: CoreSet,
    owners: BTreeMap<CoreId, &'a Workload>,
}

impl<'a> FirstOwners<'a> {
    fn add(&mut self, primary: &'a Workload) {
        self.owners.extend((primary.cores - self.taken).iter().map(|core| (core, primary)));
        self.taken |= primary.cores;
    }

    /// By name.
    fn of(&self, cores: CoreSet) -> BTreeMap<&'a str, &'a Workload> {
        (cores & self.taken).iter().map(|it| (self.owners[&it].name(), self.owners[&it])).collect()
    }
}
