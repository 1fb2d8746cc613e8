//! Sets each package's RAPL limit: the operator's, or a lower backstop that keeps boosts within the
//! server's share.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use manx_host::rapl::{Domain, Zone};
use manx_host::sysfs::{FileValue, read_value};

/// A backstop moves in steps of this many watts, and is never below `LEAST_WATTS`.
const STEP_WATTS: f64 = 5.0;
const LEAST_WATTS: f64 = 25.0;

#[derive(Debug, Default)]
pub(super) struct Limits {
    /// The limit that was last planned for each package.
    planned: Option<Vec<Option<u32>>>,
    /// By zone, the limit that was in force before any of these.
    found: BTreeMap<String, Option<f64>>,
    originals: Vec<FileValue>,
    /// Each zone's name and writes, until they have been tried.
    pending: Vec<(String, Vec<FileValue>)>,
    notes: Vec<String>,
}

impl Limits {
    /// A backstop gives each package what it draws and an even part of the slack, since an even
    /// part of the whole would slow a busy socket beside an idle one. It never raises a limit.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    fn watts_for(&mut self, zone: &Zone, set: Option<u32>, slack: Option<f64>) -> Option<u32> {
        let Some(backstop) = slack.zip(zone.watts).map(|(slack, own)| slack + own) else {
            return set;
        };
        let backstop = ((backstop / STEP_WATTS).floor() * STEP_WATTS).max(LEAST_WATTS);
        let most = set.map(f64::from).or(self.found[&zone.name]);
        Some(most.map_or(backstop, |most| most.min(backstop)) as u32)
    }

    /// `slack_watts` is how much more the packages may draw in all. Returns what must be put back.
    pub fn plan(
        &mut self,
        configured: Option<NonZeroU32>,
        slack_watts: Option<f64>,
        zones: &[Zone],
    ) -> Vec<FileValue> {
        if configured.is_none() && slack_watts.is_none() {
            return std::mem::take(self).originals;
        }
        let packages = Vec::from_iter(zones.iter().filter(|zone| zone.domain == Domain::Package));
        let slack = slack_watts.map(|watts| watts / packages.len() as f64);
        let wanted = Vec::from_iter(packages.iter().map(|zone| {
            self.found.entry(zone.name.clone()).or_insert_with(|| zone.limit_watts());
            self.watts_for(zone, configured.map(u32::from), slack)
        }));
        if self.planned.replace(wanted.clone()).as_ref() == Some(&wanted) {
            return Vec::new();
        }
        (self.pending, self.notes) = Default::default();
        for (zone, watts) in packages.into_iter().zip(wanted) {
            let writes = watts.and_then(|watts| zone.limiting(watts));
            let mut writes = Vec::from_iter(writes.into_iter().flatten());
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
        if self.pending.is_empty() && configured.is_some() {
            self.notes
                .push("`power.limit_watts` does nothing, as no RAPL package has a limit".into());
        }
        Vec::new()
    }

    pub fn originals(&self) -> impl Iterator<Item = FileValue> {
        self.originals.iter().cloned()
    }

    /// Writes the planned limits. A refusal means a BIOS lock that lasts until reboot, so is not
    /// retried.
    pub fn apply(&mut self) {
        for (zone, writes) in std::mem::take(&mut self.pending) {
            if let Err(error) = writes.iter().try_for_each(FileValue::write) {
                let cause = "the BIOS may have locked it";
                self.notes.push(format!("cannot set the power limit of {zone}: {error}; {cause}"));
            }
        }
    }

    pub fn planned_changes(&self) -> impl Iterator<Item = String> {
        self.pending.iter().flat_map(|(_, writes)| writes).map(|write| format!("power: {write}"))
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.notes.iter().cloned()
    }
}
