//! The agent's round for boosts: from wishes and readings to frequencies.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use manx_host::clock::uptime_seconds;
use manx_policy::boost::calendar::WeekTime;
use manx_policy::boost::governor::{BoostLimits, Candidate, Decision, Governor, Inputs, Reading, Reason};
use manx_policy::boost::shares::Lease;
use manx_policy::placement::hash;
use manx_protocol::config::boost::Settings;
use manx_protocol::messages::boost::{RackStatus, Sensor, ShareSource};
use manx_types::{CoreSet, Khz};

use crate::journal::{Journal, Restored};
use super::outcomes::Outcomes;
use super::priority::SpeedSelect;
use super::requests::{ActiveRequest, Instance, RequestTable};
use super::sensors::Sensors;
use super::store::Store;


/// The agent's rounds are at most 2 s apart.
const HORIZON_SECONDS: f64 = 2.5;
/// After a capping event, RAPL holds the server to its share for this long, boosted or not.
const CAPPED_SECONDS: f64 = 60.0;

/// What a round is decided from.
#[derive(Clone, Debug, Default)]
pub(crate) struct BoostInputs {
    pub instances: Vec<Instance>,
    /// Threads that share a clock which can pass the sustained frequency, and their physical cores.
    pub units: Vec<(CoreSet, f64)>,
    pub top: Option<Khz>,
    pub rapl_watts: Option<f64>,
}

#[derive(Debug, Default)]
pub(crate) struct BoostController {
    sysroot: PathBuf,
    /// The last round's, while boosting is on.
    pub(super) last: Option<(BoostLimits, BoostInputs)>,
    pub(super) governor: Governor,
    pub(super) desk: RequestTable,
    pub(super) outcomes: Outcomes,
    pub(super) sensors: Sensors,
    pub(super) reading: Option<(Reading, Sensor)>,
    first_round_at: Option<f64>,
    /// RAPL's first reading takes two samples.
    pub(super) awaits_rapl: bool,
    pub(super) lease: Option<Lease>,
    pub(super) rack: Option<RackStatus>,
    pub(super) store: Option<Store>,
    pub(super) store_problem: Option<String>,
    pub(super) favours: SpeedSelect,
    pub(super) capped_at: Option<f64>,
    /// Workloads that have wanted a boost, and so are kept off worn cores.
    wishers: BTreeSet<String>,
    worn: CoreSet,
}

impl BoostInputs {
    /// The threads that a boost of `cores` raises, and their physical cores.
    pub(super) fn reach(&self, cores: CoreSet) -> (CoreSet, f64) {
        let met = self.units.iter().filter(|(unit, _)| unit.meets(cores));
        (met.clone().map(|it| it.0).collect(), met.map(|it| it.1).sum())
    }

    fn want(&self, wish: &ActiveRequest) -> Candidate {
        let (cores, physical_cores) = self.reach(wish.instance.cores);
        Candidate {
            key: hash(0, wish.instance.name.as_bytes()),
            priority: wish.priority,
            cores,
            physical_cores,
            busy: wish.instance.busy,
            starts_in_seconds: wish.starts_in_seconds,
        }
    }
}

impl BoostController {
    pub fn new(sysroot: &Path) -> Self {
        Self { sysroot: sysroot.to_owned(), ..Self::default() }
    }

    /// Takes over what could not be put back.
    pub fn inherit(&mut self, classes: super::priority::Classes) {
        self.favours.originals = classes;
    }

    pub fn reconsider(&mut self) {
        self.favours.usable = None;
    }

    /// Returns the frequency of each boosted set of cores.
    pub fn round(
        &mut self,
        settings: &Settings,
        scene: BoostInputs,
        journal: &Journal,
    ) -> Vec<(CoreSet, Khz)> {
        let Some(sustained) = settings.sustained() else {
            self.turn_off(journal);
            return Vec::new();
        };
        let (now, at) = (uptime_seconds(), WeekTime::now());
        let top = scene.top.unwrap_or(sustained).min(settings.most());
        let mut terms =
            BoostLimits::new(sustained, top, settings.core_watts.0, settings.allowance_seconds());
        terms.lookahead_seconds = u32::from(settings.lookahead_minutes) * 60;
        (terms.horizon_seconds, terms.explores) = (HORIZON_SECONDS, settings.explore);
        self.lease = self.lease.or(settings.rack.map(|rack| Lease::new(rack, now)));
        let rapl_watts = scene.rapl_watts.zip(settings.margin_watts);
        let rapl_watts = rapl_watts.map(|(watts, margin)| watts + f64::from(margin));
        self.reading = self.sensors.read(&self.sysroot, rapl_watts, now);
        self.awaits_rapl = settings.margin_watts.is_some()
            && now < *self.first_round_at.get_or_insert(now) + HORIZON_SECONDS;

        let wishes =
            self.desk.wishes(settings, &scene.instances, (now, at), terms.lookahead_seconds);
        let wants = Vec::from_iter(wishes.iter().map(|wish| scene.want(wish)));
        let inputs = Inputs {
            now,
            at,
            reading: self.reading.map(|it| it.0),
            share_watts: self.share(settings, now).map(|it| it.0.into()),
            wants: &wants,
            reserved: &self.reservations(settings, &scene, at, None),
        };
        let mut verdicts = Vec::new();
        self.store_problem = self.decide(&terms, &inputs, journal, &mut verdicts).err();
        if self.store_problem.is_some() {
            self.governor.withdraw();
            verdicts =
                vec![Decision { khz: None, shortage: Some((Reason::NoLedger, 0.0)) }; wants.len()];
        }
        self.outcomes.record(&wishes, &wants, &verdicts, now);

        self.wishers.retain(|name| scene.instances.iter().any(|it| it.name == *name));
        self.wishers.extend(wishes.into_iter().map(|wish| wish.instance.name));
        self.worn = self.find_worn(&terms, &scene);
        let favoured = if settings.speed_select { self.boosted() } else { CoreSet::default() };
        self.favours.favour(favoured, &self.sysroot, journal);
        self.last = Some((terms, scene));
        self.outcomes.grants.iter().map(|grant| (grant.cores, grant.khz)).collect()
    }

    fn decide(
        &mut self,
        terms: &BoostLimits,
        inputs: &Inputs<'_>,
        journal: &Journal,
        verdicts: &mut Vec<Decision>,
    ) -> Result<(), String> {
        let store = match &mut self.store {
            Some(store) => store,
            none => none.insert(Store::open(journal.folder(), &mut self.governor, inputs.now)?),
        };
        self.governor.decide(terms, inputs, verdicts);
        store.keep(&mut self.governor, terms.allowance_seconds, inputs.now)
    }

    pub(super) fn share(&self, settings: &Settings, now: f64) -> Option<(u32, ShareSource)> {
        let configured = settings.share_watts.map(|watts| (watts.get(), ShareSource::Configured));
        let Some(lease) = &self.lease else { return configured };
        let basis = if lease.is_current(now) { ShareSource::Coordinator } else { ShareSource::Safe };
        let leased = (lease.watts(now)?, basis);
        Some(configured.filter(|it| it.0 < leased.0).unwrap_or(leased))
    }

    /// What schedules will need before the budget is renewed, except for the one that is named.
    pub(super) fn reservations(
        &self,
        settings: &Settings,
        scene: &BoostInputs,
        at: WeekTime,
        except: Option<&str>,
    ) -> Vec<(CoreSet, f64)> {
        let mut reserved = Vec::new();
        for ask in self.desk.asks(settings).filter(|ask| Some(ask.label()) != except) {
            let Some(schedule) = &ask.schedule else { continue };
            let seconds = schedule.seconds_within(at, self.governor.ledger.whole_seconds_left());
            let own = scene.instances.iter().filter(|it| ask.matches(&it.name));
            reserved.extend(own.map(|it| (scene.reach(it.cores).0, f64::from(seconds))));
        }
        reserved
    }

    /// Cores that would run out within the lookahead, and have under half of what the freshest has.
    fn find_worn(&self, terms: &BoostLimits, scene: &BoostInputs) -> CoreSet {
        let left = |core| self.governor.ledger.left_seconds(core, terms.allowance_seconds);
        let cores = CoreSet::from_iter(scene.units.iter().map(|unit| unit.0));
        let freshest = cores.iter().map(left).fold(0.0, f64::max);
        let soon = f64::from(terms.lookahead_seconds) + 2.0 * HORIZON_SECONDS;
        cores.iter().filter(|&core| left(core) < soon.min(freshest / 2.0)).collect()
    }

    /// The cores that a workload had better leave.
    pub fn worn_for(&self, workload: &str) -> CoreSet {
        if self.wishers.contains(workload) { self.worn } else { CoreSet::default() }
    }

    pub fn boosted(&self) -> CoreSet {
        self.governor.boosted
    }

    /// How much more RAPL is to let the server draw, while it is the backstop.
    pub fn slack_watts(&self, settings: &Settings) -> Option<f64> {
        let now = uptime_seconds();
        let is_capped = self.capped_at.is_some_and(|then| now < then + CAPPED_SECONDS);
        let (reading, _) = self.reading.filter(|_| is_capped || !self.boosted().is_empty())?;
        let share = f64::from(self.share(settings, now)?.0);
        Some(share + self.governor.explorer.extra_watts() - reading.watts)
    }

    fn close_ledger(&mut self) -> Result<(), String> {
        let Some(((terms, _), store)) = self.last.as_ref().zip(self.store.as_mut()) else {
            return Ok(());
        };
        let now = uptime_seconds();
        self.governor.settle(now, terms.allowance_seconds);
        self.governor.withdraw();
        store.save(&self.governor, terms.allowance_seconds, now)
    }

    fn turn_off(&mut self, journal: &Journal) {
        if self.last.is_some() {
            let mut restored = Restored::default();
            self.stop(journal, &mut restored);
            restored.log_failures();
            *self = Self::new(&self.sysroot);
        }
    }

    /// For after the frequencies have been put back.
    pub fn stop(&mut self, journal: &Journal, restored: &mut Restored) {
        if let Err(problem) = self.close_ledger() {
            tracing::warn!("{problem}");
        }
        self.favours.stop(journal, restored);
    }
}
