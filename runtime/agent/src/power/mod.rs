//! Sets frequencies and power limits, and accounts for energy.

mod accounts;
mod clocks;
mod limits;
pub(crate) mod originals;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use manx_host::rapl::{self, Zone};
use manx_host::sysfs::FileValue;
use manx_host::thread::Tid;
use manx_protocol::config;
use manx_protocol::messages::power::{PowerStatus, ZoneStatus};
use manx_types::{CoreSet, Khz, Tier, Topology};

use self::accounts::Accounts;
pub(crate) use self::accounts::WorkloadUsage;
pub(crate) use self::clocks::SharedClocks;
use self::limits::Limits;
use crate::journal::{Journal, Restored, Section};

const SAMPLING: Duration = Duration::from_millis(500);
/// Counters move every millisecond, so a shorter interval gives a rough rate.
const SHORTEST_SAMPLING: Duration = Duration::from_millis(100);

/// What a round is decided from.
pub(crate) struct PowerInputs<'a> {
    pub topology: &'a Topology,
    /// Each server's process, and the cores that no other Primary shares with it.
    pub servers: Vec<(Tid, CoreSet)>,
    pub workloads: Vec<WorkloadUsage<'a>>,
    /// The frequency that cores are held to outside a boost. Set while boosting is on.
    pub sustained: Option<Khz>,
    /// How much more the machine may draw. Set while RAPL's limits enforce the server's share.
    pub slack_watts: Option<f64>,
}

#[derive(Debug)]
pub(crate) struct PowerController {
    sysroot: PathBuf,
    pub clocks: SharedClocks,
    sustained: Option<Khz>,
    limits: Limits,
    zones: Vec<Zone>,
    sampled_at: Option<Instant>,
    accounts: Accounts,
    /// What the journal holds.
    saved: Vec<FileValue>,
    /// Settings that could not be put back.
    pub leftovers: Vec<FileValue>,
    notes: Vec<String>,
}

impl PowerController {
    pub fn new(sysroot: &Path) -> Self {
        Self {
            sysroot: sysroot.to_owned(),
            clocks: SharedClocks::default(),
            sustained: None,
            limits: Limits::default(),
            zones: Vec::new(),
            sampled_at: None,
            accounts: Accounts::default(),
            saved: Vec::new(),
            leftovers: Vec::new(),
            notes: Vec::new(),
        }
    }

    pub fn next_sample(&self) -> Option<Instant> {
        self.sampled_at.filter(|_| !self.zones.is_empty()).map(|then| then + SAMPLING)
    }

    pub fn sample(&mut self) {
        let now = Instant::now();
        if self.sampled_at.is_none_or(|then| now >= then + SHORTEST_SAMPLING) {
            self.sampled_at = Some(now);
            if self.zones.is_empty() {
                self.zones = Zone::find_all(&self.sysroot);
            }
            self.zones.iter_mut().for_each(|zone| zone.sample(now));
        }
    }

    /// `None` unless every zone of the total can be read.
    pub fn measured_watts(&self) -> Option<f64> {
        let domains = rapl::totalled(&self.zones);
        let zones = self.zones.iter().filter(|zone| domains.contains(&zone.domain));
        zones.map(|zone| zone.watts).reduce(|sum, watts| Some(sum? + watts?))?
    }

    /// With no journal, nothing is changed. Returns notes, and what it would change.
    pub fn round(
        &mut self,
        config: &config::Power,
        inputs: &PowerInputs<'_>,
        journal: Option<&Journal>,
    ) -> [Vec<String>; 2] {
        self.sample();
        let (shared, measured) = (self.clocks.clone(), self.measured_watts());
        let mut clocks = shared.lock();
        let busy = self.accounts.settle(config, inputs, &clocks.take_usage(), measured);
        clocks.check(&busy);

        // A core that was offline may be back, still with the frequency that the agent last set.
        let left = self.leftovers.len();
        self.leftovers =
            originals::restore(std::mem::take(&mut self.leftovers), &mut Restored::default());
        if self.leftovers.len() < left {
            clocks.scan_soon();
        }
        self.sustained = inputs.sustained;
        let mut undone = clocks.scan(config, inputs, &self.sysroot);
        undone.append(&mut self.limits.plan(config.limit_watts, inputs.slack_watts, &self.zones));
        let mut restored = Restored::default();
        self.leftovers.append(&mut originals::restore(undone, &mut restored));
        restored.log_failures();

        let (mut notes, mut changes) = (Vec::new(), Vec::new());
        let mut all = self.leftovers.clone();
        let live = clocks.originals().chain(self.limits.originals());
        all.extend(live.filter(|it| self.leftovers.iter().all(|left| left.path != it.path)));
        match journal.map(|it| {
            if all == self.saved { Ok(()) } else { it.save(Section::PowerSettings, &all) }
        }) {
            Some(Ok(())) => {
                self.saved = all;
                clocks.open(&self.leftovers);
                self.limits.apply();
            }
            Some(Err(error)) => {
                notes.push(format!("setting no frequency or limit for now: {error}"))
            }
            None => changes.extend(clocks.planned_changes().chain(self.limits.planned_changes())),
        }
        notes.extend(clocks.notes().chain(self.limits.notes()));
        self.notes.clone_from(&notes);
        [notes, changes]
    }

    /// The clock domains that can be boosted, each with its number of physical cores, and the
    /// highest frequency of any.
    pub fn boostable(&self, topology: &Topology) -> (Vec<(CoreSet, f64)>, Option<Khz>) {
        let clocks = self.clocks.lock();
        let domains = Vec::from_iter(self.sustained.iter().flat_map(|&khz| clocks.above(khz)));
        let part = |core| 1.0 / topology.siblings.get(&core).map_or(1, CoreSet::len) as f64;
        let sized = domains.iter().map(|&(cores, _)| (cores, cores.iter().map(part).sum()));
        (sized.collect(), domains.iter().map(|it| it.1).max())
    }

    pub fn boost(&self, boosts: &[(CoreSet, Khz)]) {
        self.clocks.lock().bound(self.sustained, boosts);
    }

    /// What a busy thread adds at the top frequency.
    pub fn busy_watts(&self) -> f64 {
        self.accounts.busy_watts()
    }

    pub fn status(&self) -> PowerStatus {
        let domains = rapl::totalled(&self.zones);
        let zone = |zone: &Zone| ZoneStatus {
            name: zone.name.clone(),
            is_in_total: domains.contains(&zone.domain),
            joules: zone.joules().ok(),
            watts: zone.watts,
            limit_watts: zone.limit_watts(),
            problem: zone.joules().err().map(Into::into),
        };
        let clocks = self.clocks.lock();
        PowerStatus {
            tier: if self.measured_watts().is_some() { Tier::Hardware } else { Tier::Model },
            total: self.accounts.total,
            idle: self.accounts.idle,
            other: self.accounts.other,
            zones: self.zones.iter().map(zone).collect(),
            workloads: self.accounts.workloads(),
            frequency: clocks.describe(),
            pools: clocks.pools(|khz| self.accounts.pool(khz)),
            notes: self.notes.clone(),
            boost: None,
        }
    }

    pub fn stop(&mut self, journal: &Journal, restored: &mut Restored) {
        let mut all = self.clocks.lock().close();
        all.append(&mut self.limits.plan(None, None, &self.zones));
        all.append(&mut self.leftovers);
        if let Err(error) = journal.save(Section::PowerSettings, &originals::restore(all, restored))
        {
            restored.failures.push(error.to_string());
        }
    }
}
