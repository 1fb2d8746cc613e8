//! Sets frequencies and power limits, and accounts for energy.

mod accounts;
mod clocks;
mod counters;
mod limits;
pub(crate) mod originals;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use manx_host::sysfs::FileValue;
use manx_host::thread::Tid;
use manx_policy::boost::limiter::{PERIOD_SECONDS, Package};
use manx_protocol::config;
use manx_protocol::messages::power::PowerStatus;
use manx_types::{CoreSet, Khz, Tier, Topology};

use self::accounts::Accounts;
pub(crate) use self::accounts::WorkloadUsage;
use self::clocks::Clocks;
pub(crate) use self::clocks::SharedClocks;
use self::counters::Counters;
use self::limits::Limits;
use crate::journal::{Journal, JournalError, Restored, Section};

/// What a round is decided from.
pub(crate) struct PowerInputs<'a> {
    pub topology: &'a Topology,
    /// Each server's process, and the cores that no other Primary shares with it.
    pub servers: Vec<(Tid, CoreSet)>,
    pub workloads: Vec<WorkloadUsage<'a>>,
    /// The frequency that cores are held to outside a boost. Set while boosting is on.
    pub sustained: Option<Khz>,
}

/// What RAPL has counted since the last tick.
#[derive(Debug)]
pub(crate) struct RaplSample {
    pub watts: Option<f64>,
    /// The packages whose limits can be set, by zone.
    pub packages: BTreeMap<String, Package>,
}

#[derive(Debug)]
pub(crate) struct PowerController {
    sysroot: PathBuf,
    pub clocks: SharedClocks,
    sustained: Option<Khz>,
    limits: Limits,
    /// The limits that hold the server to its share, by zone.
    backstops: BTreeMap<String, u32>,
    counters: Counters,
    ticked_at: Instant,
    /// The last tick had a figure, so another must follow even if the zones have gone.
    was_counting: bool,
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
            backstops: BTreeMap::new(),
            counters: Counters::new(sysroot),
            ticked_at: Instant::now(),
            was_counting: false,
            accounts: Accounts::default(),
            saved: Vec::new(),
            leftovers: Vec::new(),
            notes: Vec::new(),
        }
    }

    /// Ticks keep their own time, however far apart the rounds are.
    pub fn next_tick(&self) -> Option<Instant> {
        let period = Duration::from_secs_f64(PERIOD_SECONDS);
        (self.was_counting || !self.counters.zones.is_empty()).then(|| self.ticked_at + period)
    }

    pub fn sample(&mut self) {
        self.counters.sample();
    }

    /// The sample lists no packages unless `wants_packages`, since that reads their limits.
    pub fn tick(&mut self, config: &config::Power, wants_packages: bool) -> RaplSample {
        self.ticked_at = Instant::now();
        self.counters.sample();
        let parts = self.counters.take_parts();
        let zones = self.counters.zones.iter().zip(&parts).filter(|_| wants_packages);
        let packages = zones.filter_map(|(zone, &watts)| {
            Some((zone.name.clone(), self.limits.package(zone, watts?, config.limit_watts)?))
        });
        let watts = parts.iter().flatten().copied().reduce(|sum, part| sum + part);
        self.was_counting = watts.is_some();
        RaplSample { watts, packages: packages.collect() }
    }

    pub fn set_backstops(
        &mut self,
        config: &config::Power,
        backstops: BTreeMap<String, u32>,
        journal: &Journal,
    ) {
        if self.backstops == backstops {
            return;
        }
        self.backstops = backstops;
        let undone = self.limits.plan(config.limit_watts, &self.backstops, &self.counters.zones);
        self.put_back(undone);
        // The next round reports a journal that cannot be written.
        if self.save(&self.clocks.clone().lock(), journal).is_ok() {
            self.limits.apply();
        }
    }

    fn put_back(&mut self, undone: Vec<FileValue>) {
        let mut restored = Restored::default();
        self.leftovers.append(&mut originals::restore(undone, &mut restored));
        restored.log_failures();
    }

    /// Brings the journal up to date with the original of everything that may be changed.
    fn save(&mut self, clocks: &Clocks, journal: &Journal) -> Result<(), JournalError> {
        let mut all = self.leftovers.clone();
        let live = clocks.originals().chain(self.limits.originals());
        all.extend(live.filter(|it| self.leftovers.iter().all(|left| left.path != it.path)));
        if all != self.saved {
            journal.save(Section::PowerSettings, &all)?;
            self.saved = all;
        }
        Ok(())
    }

    fn commit(&mut self, clocks: &mut Clocks, journal: &Journal) -> Result<(), JournalError> {
        self.save(clocks, journal)?;
        if clocks.probe(&self.leftovers) {
            self.save(clocks, journal)?;
        }
        clocks.open(&self.leftovers);
        self.limits.apply();
        Ok(())
    }

    /// With no journal, nothing is changed. Returns notes, and what it would change.
    pub fn round(
        &mut self,
        config: &config::Power,
        inputs: &PowerInputs<'_>,
        journal: Option<&Journal>,
    ) -> [Vec<String>; 2] {
        self.sample();
        let (shared, measured) = (self.clocks.clone(), self.counters.watts());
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
        undone.extend(self.limits.plan(config.limit_watts, &self.backstops, &self.counters.zones));
        self.put_back(undone);

        let (mut notes, mut changes) = (Vec::new(), Vec::new());
        match journal.map(|journal| self.commit(&mut clocks, journal)) {
            Some(Ok(())) => {}
            Some(Err(error)) => {
                notes.push(format!("setting no frequency or limit for now: {error}"))
            }
            None => changes.extend(clocks.planned_changes().chain(self.limits.planned_changes())),
        }
        notes.extend(clocks.notes().chain(self.limits.notes()).chain(self.counters.notes()));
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
        let clocks = self.clocks.lock();
        PowerStatus {
            tier: if self.counters.watts().is_some() { Tier::Hardware } else { Tier::Model },
            total: self.accounts.total,
            idle: self.accounts.idle,
            other: self.accounts.other,
            zones: self.counters.describe(),
            workloads: self.accounts.workloads(),
            frequency: clocks.describe(),
            pools: clocks.pools(|khz| self.accounts.pool(khz)),
            notes: self.notes.clone(),
            boost: None,
        }
    }

    pub fn stop(&mut self, journal: &Journal, restored: &mut Restored) {
        let mut all = self.clocks.lock().close();
        all.extend(std::mem::take(&mut self.limits).originals());
        all.append(&mut self.leftovers);
        if let Err(error) = journal.save(Section::PowerSettings, &originals::restore(all, restored))
        {
            restored.failures.push(error.to_string());
        }
    }
}
