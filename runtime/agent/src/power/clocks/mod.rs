//! The cores whose frequency each server may set, and the setting of it.
//!
//! While boosting is on, every other core is here too, to be held to the sustained frequency.
//!
//! A call cannot wait for a round, so connections' threads come here themselves. They find only
//! units whose original settings a round has already written to the journal.

mod unit;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use manx_host::cpufreq::{self, Policy};
use manx_host::sysfs::{FileValue, read_value};
use manx_host::thread::Tid;
use manx_policy::pacing::frequencies::{FrequencySetting, FrequencyTable, PowerLaw};
use manx_protocol::config;
use manx_protocol::messages::power::{Account, FrequencyStatus, PoolStatus};
use manx_types::{CoreId, CoreSet, Khz};

use self::domain::ClockDomain;
use super::PowerInputs;


/// How often policies are read again, in case the operator has changed them.
const SURVEY: Duration = Duration::from_secs(2);
/// How long a unit is left alone once it has refused or ignored a frequency.
const REST: Duration = Duration::from_secs(300);
/// Below this, the kernel's figure for a core's frequency is mostly of its waking.
const BUSY_ENOUGH: f64 = 0.5;

#[derive(Clone, Debug, Default)]
pub(crate) struct SharedClocks(Arc<Mutex<Clocks>>);

/// A unit that is set, over a round.
#[derive(Debug)]
pub(super) struct Usage {
    pub cores: CoreSet,
    pub pool_khz: Khz,
    pub power: f64,
}

#[derive(Debug)]
struct Backoff {
    cores: CoreSet,
    note: String,
    until: Instant,
}

#[derive(Debug)]
struct Scan {
    at: Instant,
    servers: Vec<(Tid, CoreSet)>,
    config: config::Power,
    sustained: Option<Khz>,
}

#[derive(Debug, Default)]
pub(super) struct Clocks {
    units: Vec<ClockDomain>,
    offers: BTreeMap<Tid, FrequencyTable>,
    /// The connection on which each server last set frequencies.
    connections: BTreeMap<Tid, usize>,
    rests: Vec<Backoff>,
    surveyed: Option<Scan>,
    shortage: Option<&'static str>,
}

fn machine_name(sysroot: &Path) -> String {
    let text = read_value(sysroot.join("proc/cpuinfo")).or_else(|| read_value("/proc/cpuinfo"));
    let line = text.iter().flat_map(|text| text.lines()).find(|it| it.starts_with("model name"));
    line.and_then(|line| line.split_once(':')).map_or("a CPU", |(_, name)| name.trim()).into()
}

impl SharedClocks {
    pub(super) fn lock(&self) -> MutexGuard<'_, Clocks> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn offer(&self, server: Tid) -> Option<FrequencyTable> {
        let clocks = self.lock();
        let is_open = clocks.units.iter().all(|unit| unit.owner != Some(server) || unit.is_open);
        clocks.offers.get(&server).filter(|_| is_open).cloned()
    }

    /// Any of the server's cores that the settings leave out go back to their governor.
    pub fn set(&self, server: Tid, connection: usize, settings: &[FrequencySetting]) -> Result<(), String> {
        let mut clocks = self.lock();
        let gears = clocks.offers.get(&server).ok_or("this process may set no frequency")?;
        let mut named = settings.iter().flat_map(|it| [it.pool_khz, it.khz]);
        if let Some(khz) = named.find(|&khz| gears.levels.iter().all(|level| level.khz != khz)) {
            return Err(format!("{khz} is not on offer"));
        }
        clocks.connections.insert(server, connection);
        clocks.set(server, settings);
        Ok(())
    }

    /// A server that has died leaves no core slow.
    pub fn hang_up(&self, server: Tid, connection: usize) {
        let mut clocks = self.lock();
        if clocks.connections.get(&server) == Some(&connection) {
            clocks.connections.remove(&server);
            clocks.set(server, &[]);
        }
    }
}

impl Clocks {
    fn set(&mut self, server: Tid, settings: &[FrequencySetting]) {
        self.attempt(|unit| {
            let setting = settings.iter().find(|setting| setting.cores.covers(unit.cores));
            if unit.owner == Some(server) {
                unit.setting = setting.map(|it| (it.pool_khz, it.khz));
            }
            unit.write()
        });
    }

    /// Every unit that `boosts` leaves out is held to `sustained`.
    pub fn bound(&mut self, sustained: Option<Khz>, boosts: &[(CoreSet, Khz)]) {
        self.attempt(|unit| {
            let own = boosts.iter().filter(|(cores, _)| cores.meets(unit.cores));
            (unit.sustained, unit.boost) = (sustained, own.map(|it| it.1).max());
            unit.write()
        });
    }

    /// The units that can pass `sustained`, each with the most that it can reach.
    pub fn above(&self, sustained: Khz) -> impl Iterator<Item = (CoreSet, Khz)> {
        let open = self.units.iter().filter(|unit| unit.is_open);
        open.map(|unit| (unit.cores, unit.policies[0].max)).filter(move |it| it.1 > sustained)
    }

    /// A unit for which this fails is taken out of use.
    fn attempt(&mut self, mut action: impl FnMut(&mut ClockDomain) -> Result<(), String>) {
        for unit in self.units.iter_mut().filter(|unit| unit.is_open) {
            if let Err(problem) = action(unit) {
                // If this fails too, the next survey tries again.
                let _ = unit.free();
                (unit.is_open, self.surveyed) = (false, None);
                let note =
                    format!("{problem}; it is left alone for {} minutes", REST.as_secs() / 60);
                self.rests.push(Backoff { cores: unit.cores, note, until: Instant::now() + REST });
            }
        }
    }

    pub fn check(&mut self, busy: &BTreeMap<CoreId, f64>) {
        self.attempt(|unit| {
            let shares = unit.policies[0].cores.iter().filter_map(|core| busy.get(&core));
            if shares.sum::<f64>() >= BUSY_ENOUGH { unit.check() } else { Ok(()) }
        });
    }

    pub fn take_usage(&mut self) -> Vec<Usage> {
        let usage = |unit: &mut ClockDomain| {
            let power = unit.take_power();
            Some(Usage { cores: unit.cores, pool_khz: unit.setting?.0, power })
        };
        self.units.iter_mut().filter_map(usage).collect()
    }

    pub fn survey_soon(&mut self) {
        self.surveyed = None;
    }

    /// Decides which units each server has. Returns what must be put back.
    pub fn survey(
        &mut self,
        config: &config::Power,
        scene: &PowerInputs<'_>,
        sysroot: &Path,
    ) -> Vec<FileValue> {
        let is_current = |last: &Scan| {
            last.at.elapsed() < SURVEY
                && (&last.servers, last.config, last.sustained)
                    == (&scene.servers, *config, scene.sustained)
        };
        if self.surveyed.as_ref().is_some_and(is_current) {
            return Vec::new();
        }
        self.surveyed = Some(Scan {
            at: Instant::now(),
            servers: scene.servers.clone(),
            config: *config,
            sustained: scene.sustained,
        });
        self.rests.retain(|rest| Instant::now() < rest.until);
        // Taken before the files are read, so that a unit which settles meanwhile is not misread.
        let mut earlier =
            Vec::from_iter(self.units.drain(..).map(|unit| (unit.is_changed(), unit)));
        let is_bounded = scene.sustained.is_some();
        let policies =
            if config.frequency || is_bounded { Policy::read_all(sysroot) } else { Vec::new() };
        let has_driver = !policies.is_empty();
        for (cores, policies) in unit::group(policies, scene.topology) {
            let owner = scene.servers.iter().find(|(_, own)| own.covers(cores));
            let owner = owner.filter(|_| config.frequency).map(|it| it.0);
            if owner.is_none() && !is_bounded
                || self.rests.iter().any(|rest| rest.cores.meets(cores))
            {
                continue;
            }
            let known = earlier.iter().position(|(is_changed, unit)| {
                unit.cores.meets(cores) && (*is_changed || unit.policies == policies)
            });
            match known.map(|index| (index, &earlier[index].1)) {
                None => self.units.push(ClockDomain::new(cores, owner, policies)),
                Some((index, unit)) if (unit.cores, unit.owner) == (cores, owner) => {
                    self.units.push(earlier.swap_remove(index).1);
                }
                // It stays under the sustained frequency as it changes hands.
                Some((index, unit)) if unit.cores == cores && is_bounded => {
                    let (_, mut unit) = earlier.swap_remove(index);
                    (unit.owner, unit.setting) = (owner, None);
                    self.units.push(unit);
                }
                // It is put back first, and read again in the next round.
                Some(_) => self.surveyed = None,
            }
        }
        let has_owned = self.units.iter().any(|unit| unit.owner.is_some());
        self.shortage = match () {
            () if !config.frequency => None,
            () if !has_driver => Some("there is no cpufreq driver"),
            () if scene.servers.is_empty() || has_owned || !self.rests.is_empty() => None,
            () => self.surveyed.is_some().then_some("no server has a whole core to itself"),
        };
        self.make_offers(config, scene, sysroot);
        let changed = earlier.iter().filter(|(is_changed, _)| *is_changed);
        changed.flat_map(|(_, unit)| unit.originals()).collect()
    }

    fn make_offers(&mut self, config: &config::Power, scene: &PowerInputs<'_>, sysroot: &Path) {
        let earlier = std::mem::take(&mut self.offers);
        for &(server, _) in &scene.servers {
            let units = || self.units.iter().filter(|unit| unit.owner == Some(server));
            let ceiling = scene.sustained.unwrap_or(Khz(u32::MAX));
            let policies = units().flat_map(|unit| &unit.policies).map(|it| it.under(ceiling));
            let policies = Vec::from_iter(policies);
            let frequencies = cpufreq::levels(&policies, Khz(config.min_mhz.saturating_mul(1000)));
            let Some(top) = frequencies.last() else { continue };
            let levels = FrequencyTable::levels(&frequencies, &PowerLaw::default());
            // Reading the name interrupts every core.
            let machine = match earlier.get(&server).filter(|gears| gears.levels == levels) {
                Some(gears) => gears.machine.clone(),
                None => format!("{} up to {top}", machine_name(sysroot)),
            };
            let units = units().map(|unit| unit.cores).collect();
            self.offers
                .insert(server, FrequencyTable { machine, levels, units, switch_us: config.switch_us });
        }
    }

    pub fn originals(&self) -> impl Iterator<Item = FileValue> {
        self.units.iter().flat_map(ClockDomain::originals)
    }

    /// Their originals have been saved. A unit with a setting still to be put back was misread.
    pub fn open(&mut self, leftovers: &[FileValue]) {
        for unit in self.units.iter_mut().filter(|unit| !unit.is_open) {
            let is_left = |own: FileValue| leftovers.iter().any(|left| left.path == own.path);
            let is_resting = self.rests.iter().any(|rest| rest.cores.meets(unit.cores));
            let is_clear = !is_resting && !unit.originals().any(is_left);
            unit.is_open = is_clear;
        }
    }

    /// Returns what must be put back.
    pub fn close(&mut self) -> Vec<FileValue> {
        let units = std::mem::take(self).units;
        units.iter().filter(|unit| unit.is_changed()).flat_map(ClockDomain::originals).collect()
    }

    pub fn intentions(&self) -> impl Iterator<Item = String> {
        let is_wanted = self.surveyed.as_ref().is_some_and(|survey| survey.config.frequency);
        let intention = "power: let servers set the frequency of their whole cores";
        let sustained = self.surveyed.as_ref().and_then(|survey| survey.sustained);
        let ceiling = sustained.filter(|_| !self.units.is_empty());
        let ceiling = ceiling.map(|khz| format!("power: hold every core to {khz}, but for boosts"));
        (is_wanted && self.shortage.is_none()).then(|| intention.into()).into_iter().chain(ceiling)
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        let shortage = self.shortage.map(|why| format!("no frequency is set, because {why}"));
        self.rests.iter().map(|rest| rest.note.clone()).chain(shortage)
    }

    pub fn describe(&self) -> Option<FrequencyStatus> {
        let owned = self.units.iter().filter(|unit| unit.owner.is_some());
        let first = owned.clone().next()?;
        Some(FrequencyStatus {
            driver: first.policies[0].driver.clone(),
            method: first.policies[0].method().into(),
            cores: owned.map(|unit| unit.cores).collect(),
            levels_khz: self.offers.get(&first.owner?)?.levels.iter().map(|it| it.khz).collect(),
        })
    }

    pub fn pools(&self, account: impl Fn(Khz) -> Account) -> Vec<PoolStatus> {
        let mut pools = BTreeMap::new();
        for unit in &self.units {
            let Some((khz, now)) = unit.setting else { continue };
            let (cores, boosted) = Default::default();
            let pool = pools.entry(khz).or_insert(PoolStatus {
                khz,
                cores,
                boosted,
                account: account(khz),
            });
            pool.cores |= unit.cores;
            if now > khz {
                pool.boosted |= unit.cores;
            }
        }
        pools.into_values().collect()
    }
}
