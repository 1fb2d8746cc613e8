//! The agent's round for boosts: from requests and power readings to frequencies.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use manx_host::clock::uptime_seconds;
use manx_policy::boost::calendar::WeekTime;
use manx_policy::boost::governor::{BoostLimits, Candidate, Decision, Governor, Inputs, Reason};
use manx_policy::boost::shares::Lease;
use manx_policy::placement::hash;
use manx_protocol::config::boost::Settings;
use manx_types::{CoreSet, Khz};

use super::outcomes::Outcomes;
use super::priority::SpeedSelect;
use super::requests::{ActiveRequest, Instance, RequestTable};
use super::sensors::Sensors;
use super::share::PowerShare;
use super::store::Store;
use super::week_time;
use crate::journal::{Journal, Restored};
use crate::power::RaplSample;

/// The agent's rounds are at most 2 s apart.
const HORIZON_SECONDS: f64 = 2.5;

/// What a round is decided from.
#[derive(Clone, Debug, Default)]
pub(crate) struct BoostInputs {
    pub instances: Vec<Instance>,
    /// Threads that share a clock which can pass the sustained frequency, and their physical cores.
    pub units: Vec<(CoreSet, f64)>,
    pub top: Option<Khz>,
}

#[derive(Debug, Default)]
pub(crate) struct BoostController {
    sysroot: PathBuf,
    /// The last round's limits and inputs, while boosting is on.
    pub(super) last: Option<(BoostLimits, BoostInputs)>,
    pub(super) governor: Governor,
    pub(super) requests: RequestTable,
    pub(super) outcomes: Outcomes,
    pub(super) sensors: Sensors,
    pub(super) share: PowerShare,
    pub(super) store: Option<Store>,
    pub(super) store_problem: Option<String>,
    pub(super) speed_select: SpeedSelect,
    worn: WornCores,
}

/// Cores with little boost time left, and the workloads that should move off them.
#[derive(Debug, Default)]
struct WornCores {
    cores: CoreSet,
    /// The running workloads that have ever wanted a boost.
    avoided_by: BTreeSet<String>,
}

impl BoostInputs {
    /// The threads that a boost of `cores` raises, and their physical cores.
    pub(super) fn affected(&self, cores: CoreSet) -> (CoreSet, f64) {
        let met = self.units.iter().filter(|(unit, _)| unit.intersects(cores));
        (met.clone().map(|it| it.0).collect(), met.map(|it| it.1).sum())
    }

    fn candidate(&self, active: &ActiveRequest) -> Candidate {
        let (cores, physical_cores) = self.affected(active.instance.cores);
        Candidate {
            key: hash(0, active.instance.name.as_bytes()),
            priority: active.priority,
            cores,
            physical_cores,
            busy: active.instance.busy,
            starts_in_seconds: active.starts_in_seconds,
        }
    }
}

impl BoostController {
    pub fn new(sysroot: &Path) -> Self {
        Self { sysroot: sysroot.to_owned(), ..Self::default() }
    }

    /// Takes over the Speed Select classes that an earlier agent could not restore.
    pub fn inherit(&mut self, classes: super::priority::Classes) {
        self.speed_select.originals = classes;
    }

    pub fn retry_speed_select(&mut self) {
        self.speed_select.usable = None;
    }

    /// Returns the frequency of each boosted set of cores.
    pub fn round(
        &mut self,
        settings: &Settings,
        machine: BoostInputs,
        journal: &Journal,
    ) -> Vec<(CoreSet, Khz)> {
        let Some(sustained) = settings.sustained() else {
            self.turn_off(journal);
            return Vec::new();
        };
        let (now, at) = (uptime_seconds(), week_time());
        let top = machine.top.unwrap_or(sustained).min(settings.most());
        let mut limits =
            BoostLimits::new(sustained, top, settings.core_watts.0, settings.allowance_seconds());
        limits.lookahead_seconds = u32::from(settings.lookahead_minutes) * 60;
        (limits.horizon_seconds, limits.explores) = (HORIZON_SECONDS, settings.explore);
        self.share.lease = self.share.lease.or(settings.rack.map(|rack| Lease::new(rack, now)));
        self.sensors.update(&self.sysroot, settings.margin_watts, now);

        let active_requests = self.requests.active_requests(
            settings,
            &machine.instances,
            (now, at),
            limits.lookahead_seconds,
        );
        let candidates =
            Vec::from_iter(active_requests.iter().map(|active| machine.candidate(active)));
        let inputs = Inputs {
            now,
            at,
            reading: self.sensors.reading.map(|it| it.0),
            share_watts: self.share.watts(settings, now).map(|it| it.0.into()),
            backstop: self.share.limiter.backstop(),
            candidates: &candidates,
            reserved: &self.reservations(settings, &machine, at, None),
        };
        let mut decisions = Vec::new();
        self.store_problem = self.decide(&limits, &inputs, journal, &mut decisions).err();
        if self.store_problem.is_some() {
            self.governor.withdraw();
            decisions = vec![
                Decision { khz: None, shortage: Some((Reason::NoLedger, 0.0)) };
                candidates.len()
            ];
        }
        self.outcomes.record(&active_requests, &candidates, &decisions, now);

        self.worn.avoided_by.retain(|name| machine.instances.iter().any(|it| it.name == *name));
        self.worn.avoided_by.extend(active_requests.into_iter().map(|active| active.instance.name));
        self.worn.cores = self.find_worn(&limits, &machine);
        let prioritized = if settings.speed_select { self.boosted() } else { CoreSet::default() };
        self.speed_select.prioritize(prioritized, &self.sysroot, journal);
        self.last = Some((limits, machine));
        self.outcomes.grants.iter().map(|grant| (grant.cores, grant.khz)).collect()
    }

    fn decide(
        &mut self,
        limits: &BoostLimits,
        inputs: &Inputs<'_>,
        journal: &Journal,
        decisions: &mut Vec<Decision>,
    ) -> Result<(), String> {
        let store = match &mut self.store {
            Some(store) => store,
            none => none.insert(Store::open(journal.folder(), &mut self.governor, inputs.now)?),
        };
        self.governor.decide(limits, inputs, decisions);
        store.keep(&mut self.governor, limits.allowance_seconds, inputs.now)
    }

    /// What schedules will need before the budget is renewed, except for the one that is named.
    pub(super) fn reservations(
        &self,
        settings: &Settings,
        machine: &BoostInputs,
        at: WeekTime,
        except: Option<&str>,
    ) -> Vec<(CoreSet, f64)> {
        let mut reserved = Vec::new();
        for request in
            self.requests.requests(settings).filter(|request| Some(request.label()) != except)
        {
            let Some(schedule) = &request.schedule else { continue };
            let seconds = schedule.seconds_within(at, self.governor.ledger.whole_seconds_left());
            let own = machine.instances.iter().filter(|it| request.matches(&it.name));
            reserved.extend(own.map(|it| (machine.affected(it.cores).0, f64::from(seconds))));
        }
        reserved
    }

    /// Cores that would run out within the lookahead, and have under half of what the freshest has.
    fn find_worn(&self, limits: &BoostLimits, machine: &BoostInputs) -> CoreSet {
        let left = |core| self.governor.ledger.left_seconds(core, limits.allowance_seconds);
        let cores = CoreSet::from_iter(machine.units.iter().map(|unit| unit.0));
        let freshest = cores.iter().map(left).fold(0.0, f64::max);
        let soon = f64::from(limits.lookahead_seconds) + 2.0 * HORIZON_SECONDS;
        cores.iter().filter(|&core| left(core) < soon.min(freshest / 2.0)).collect()
    }

    /// The cores that a workload should move off, because they have little boost time left.
    pub fn worn_for(&self, workload: &str) -> CoreSet {
        if self.worn.avoided_by.contains(workload) { self.worn.cores } else { CoreSet::default() }
    }

    pub fn boosted(&self) -> CoreSet {
        self.governor.boosted
    }

    /// Returns each package's limit. There are none unless the server is boosted, or its rack was
    /// lately capped.
    pub fn tick(&mut self, settings: &Settings, sample: RaplSample) -> BTreeMap<String, u32> {
        if !settings.is_on() {
            return BTreeMap::new();
        }
        let now = uptime_seconds();
        self.sensors.estimator.record_rapl(now, sample.watts);
        self.sensors.update(&self.sysroot, settings.margin_watts, now);
        let is_enforced = self.share.is_capped(now) || !self.boosted().is_empty();
        let share = self.share.watts(settings, now).filter(|_| is_enforced);
        let share_watts = share.map(|it| f64::from(it.0) + self.governor.explorer.extra_watts());
        let draw_watts = self.sensors.reading.map(|(reading, _)| reading.watts);
        self.share.enforce(now, share_watts.zip(draw_watts), sample.packages)
    }

    fn close_ledger(&mut self) -> Result<(), String> {
        let Some(((limits, _), store)) = self.last.as_ref().zip(self.store.as_mut()) else {
            return Ok(());
        };
        let now = uptime_seconds();
        self.governor.settle(now, limits.allowance_seconds);
        self.governor.withdraw();
        store.save(&self.governor, limits.allowance_seconds, now)
    }

    fn turn_off(&mut self, journal: &Journal) {
        if self.last.is_some() {
            let mut restored = Restored::default();
            self.stop(journal, &mut restored);
            restored.log_failures();
            *self = Self::new(&self.sysroot);
        }
    }

    /// Call this after the frequencies have been restored.
    pub fn stop(&mut self, journal: &Journal, restored: &mut Restored) {
        if let Err(problem) = self.close_ledger() {
            tracing::warn!("{problem}");
        }
        self.speed_select.stop(journal, restored);
    }
}
