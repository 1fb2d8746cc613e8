//! Sets each package's RAPL limit: the operator's, or a lower backstop that keeps the server within
//! its share.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use manx_host::power_limit::PowerLimit;
use manx_host::rapl::{Domain, Zone};
use manx_host::sysfs::FileValue;
use manx_policy::boost::limiter::Package;

/// For a package that shows neither a rating nor a likely limit: a small server CPU's.
const UNRATED_TDP_WATTS: f64 = 150.0;

#[derive(Debug, Default)]
pub(super) struct Limits {
    /// The packages that have a limit of the agent's, by zone.
    held: BTreeMap<String, Held>,
    configured: Option<NonZeroU32>,
    /// By zone, a note of why it took no limit. A BIOS's lock lasts until reboot, so the zone is
    /// not tried again until `limit_watts` changes.
    refusals: BTreeMap<String, String>,
}

#[derive(Debug)]
struct Held {
    found: PowerLimit,
    wanted: Vec<FileValue>,
    /// Those of `wanted` that are yet to be written.
    pending: Vec<FileValue>,
}

impl Limits {
    /// A package's limit as it was before the agent set any. `None` if none can be set.
    fn found(&self, zone: &Zone) -> Option<PowerLimit> {
        if zone.domain != Domain::Package || self.refusals.contains_key(&zone.name) {
            return None;
        }
        self.held.get(&zone.name).map(|held| held.found.clone()).or_else(|| zone.limit())
    }

    /// The zone as the limiter needs it, if it is a package whose limit can be set.
    pub fn package(
        &self,
        zone: &Zone,
        watts: f64,
        configured: Option<NonZeroU32>,
    ) -> Option<Package> {
        let found = self.found(zone)?;
        let configured = configured.map(|watts| f64::from(watts.get()));
        Some(Package {
            watts,
            tdp_watts: found.tdp_watts().unwrap_or(UNRATED_TDP_WATTS),
            ceiling_watts: configured.or(found.watts()).unwrap_or(f64::INFINITY),
        })
    }

    /// `backstops` has watts by zone. Returns what must be put back.
    pub fn plan(
        &mut self,
        configured: Option<NonZeroU32>,
        backstops: &BTreeMap<String, u32>,
        zones: &[Zone],
    ) -> Vec<FileValue> {
        if std::mem::replace(&mut self.configured, configured) != configured {
            self.refusals.clear();
        }
        let plan = |zone: &Zone| {
            let backstop = backstops.get(&zone.name).copied();
            let watts = backstop.into_iter().chain(configured.map(u32::from)).min()?;
            let found = self.found(zone)?;
            let wanted = found.writes(watts, backstop.is_some());
            let is_written = |write: &&FileValue| {
                let earlier = self.held.get(&zone.name);
                earlier.is_some_and(|it| it.wanted.contains(write) && !it.pending.contains(write))
            };
            let pending = wanted.iter().filter(|write| !is_written(write)).cloned().collect();
            Some((zone.name.clone(), Held { found, wanted, pending }))
        };
        let held = zones.iter().filter_map(plan).collect();
        let mut undone = Vec::from_iter(self.originals());
        self.held = held;
        undone.retain(|earlier| self.originals().all(|kept| kept.path != earlier.path));
        undone
    }

    pub fn originals(&self) -> impl Iterator<Item = FileValue> {
        self.held.values().flat_map(|held| held.found.originals(&held.wanted))
    }

    /// Writes the planned limits.
    pub fn apply(&mut self) {
        for (zone, held) in &mut self.held {
            if let Err(problem) = held.found.write(&std::mem::take(&mut held.pending)) {
                let cause = "the BIOS may have locked it";
                let note = format!("cannot set the power limit of {zone}: {problem}; {cause}");
                self.refusals.insert(zone.clone(), note);
            }
        }
    }

    pub fn planned_changes(&self) -> impl Iterator<Item = String> {
        self.held.values().flat_map(|held| &held.pending).map(|write| format!("power: {write}"))
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        let is_idle = self.configured.is_some() && self.held.is_empty() && self.refusals.is_empty();
        let idle = "`power.limit_watts` does nothing, as no RAPL package has a limit";
        self.refusals.values().cloned().chain(is_idle.then(|| idle.into()))
    }
}
