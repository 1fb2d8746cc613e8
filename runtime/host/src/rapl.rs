//! RAPL's energy counters, through powercap.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Instant;

use crate::power_limit::PowerLimit;
use crate::sysfs::{folders_in, name_of, read_value};

const ZONES: &str = "sys/class/powercap";
/// `intel-rapl-mmio` is a second view of the same packages.
const PREFIX: &str = "intel-rapl:";
const CPU_ALIAS: &str = "sys/devices/system/cpu/modalias";
/// AMD's and Hygon's numbers in [`CPU_ALIAS`].
const PACKAGE_WIDE_VENDORS: [&str; 2] = ["ven0002", "ven0009"];
/// If a counter falls, and a wrap would imply more watts than this, it was reset or misread.
const MAX_WATTS: f64 = 10_000.0;
/// A counter can move by a whole unit, which is up to a joule, in no time at all.
const MAX_UNIT_JOULES: f64 = 1.0;
/// Counters move every millisecond, so one that is unchanged for this long has stopped.
const STUCK_SECONDS: f64 = 5.0;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Domain {
    /// A socket, or one die of it.
    Package,
    Memory,
    /// Includes the packages and memory.
    Platform,
    /// Is included in a package.
    Part,
}

#[derive(Debug)]
pub struct Zone {
    pub folder: PathBuf,
    /// The kernel's name for the zone, prefixed with its parent's if other zones have the same
    /// name.
    pub name: String,
    pub domain: Domain,
    last: Option<(u64, Instant)>,
    /// The reading before a fall that was not a wrap, in case the low reading was a glitch.
    before_fall: Option<(u64, Instant)>,
    joules: f64,
    /// Between its last two readings.
    pub watts: Option<f64>,
    /// The joules and the seconds since [`Self::take_mean_watts`].
    untaken: (f64, f64),
    /// Why the last reading failed.
    problem: Option<String>,
}

/// AMD has one counter for a package, but Linux 6.10 and 6.11 show it again for each die. This
/// keeps one die of each package.
fn drop_repeated_dies(named: &mut Vec<(String, PathBuf)>, sysroot: &Path) {
    let alias = read_value(sysroot.join(CPU_ALIAS)).unwrap_or_default();
    if PACKAGE_WIDE_VENDORS.iter().any(|vendor| alias.contains(vendor)) {
        let mut seen = BTreeSet::new();
        named.retain(|(name, _)| {
            name.split_once("-die-").is_none_or(|(package, _)| seen.insert(package.to_owned()))
        });
    }
}

impl Zone {
    pub fn find_all(sysroot: &Path) -> Vec<Self> {
        let name = |folder: &Path| read_value(folder.join("name"));
        let folders = folders_in(&sysroot.join(ZONES)).into_iter();
        let named = folders.filter(|it| name_of(it).starts_with(PREFIX));
        let mut named = Vec::from_iter(named.filter_map(|folder| Some((name(&folder)?, folder))));
        drop_repeated_dies(&mut named, sysroot);
        let zone = |(own, folder): &(String, PathBuf)| {
            let domain = match own.split('-').next() {
                Some("package") => Domain::Package,
                Some("dram") => Domain::Memory,
                Some("psys") => Domain::Platform,
                _ => Domain::Part,
            };
            let parent = || {
                let (parent, _) = name_of(folder).rsplit_once(':')?;
                name(&folder.with_file_name(parent))
            };
            let name = match named.iter().filter(|(other, _)| other == own).count() {
                1 => own.clone(),
                _ => format!("{}/{own}", parent().unwrap_or_else(|| name_of(folder).into())),
            };
            let (last, before_fall, watts, problem) = (None, None, None, None);
            Self {
                folder: folder.clone(),
                name,
                domain,
                last,
                before_fall,
                joules: 0.0,
                watts,
                untaken: (0.0, 0.0),
                problem,
            }
        };
        named.iter().map(zone).collect()
    }

    /// A package's zones go with its last online core, and come back with its first.
    pub fn find_again(zones: &mut Vec<Self>, sysroot: &Path) {
        let mut earlier = std::mem::replace(zones, Self::find_all(sysroot));
        for zone in zones {
            let is_same = |it: &Self| (&it.folder, it.domain) == (&zone.folder, zone.domain);
            if let Some(index) = earlier.iter().position(is_same) {
                *zone = Self { name: zone.name.clone(), ..earlier.swap_remove(index) };
            }
        }
    }

    fn number(&self, file: &str) -> Result<u64, String> {
        let text =
            fs::read_to_string(self.folder.join(file)).map_err(|error| match error.kind() {
                ErrorKind::PermissionDenied => format!("only root may read {file}"),
                _ => format!("cannot read {file}: {error}"),
            })?;
        text.trim().parse().map_err(|_| format!("{file} holds no number"))
    }

    pub fn sample(&mut self, now: Instant) {
        self.problem = self.step(now).err();
        self.watts.take_if(|_| self.problem.is_some());
    }

    fn step(&mut self, now: Instant) -> Result<(), String> {
        let reading = self.number("energy_uj")?;
        let undone = self.before_fall.filter(|&(before, _)| reading >= before);
        let Some((before, then)) = undone.or(self.last) else {
            self.last = Some((reading, now));
            return Ok(());
        };
        let seconds = now.duration_since(then).as_secs_f64();
        if reading == before {
            if seconds >= STUCK_SECONDS {
                // A part of a package can be powered down, but the package that runs this code
                // cannot.
                self.watts = (self.domain == Domain::Part).then_some(0.0);
            }
            return Ok(());
        }
        let is_possible = |&step: &u64| step as f64 / 1e6 <= MAX_WATTS * seconds + MAX_UNIT_JOULES;
        let microjoules = match reading.checked_sub(before) {
            None => self
                .number("max_energy_range_uj")?
                .checked_sub(before - reading)
                .filter(is_possible),
            step => step,
        };
        self.before_fall = self.last.replace((reading, now)).filter(|_| microjoules.is_none());
        self.joules += microjoules.unwrap_or(0) as f64 / 1e6;
        if let Some(joules) = microjoules.filter(is_possible).map(|step| step as f64 / 1e6) {
            self.watts = Some(joules / seconds);
            self.untaken = (self.untaken.0 + joules, self.untaken.1 + seconds);
        }
        Ok(())
    }

    /// Its mean since the last call.
    pub fn take_mean_watts(&mut self) -> Option<f64> {
        let (joules, seconds) = std::mem::take(&mut self.untaken);
        self.watts.map(|latest| if seconds > 0.0 { joules / seconds } else { latest })
    }

    /// Since the first reading.
    pub fn joules(&self) -> Result<f64, &str> {
        self.problem.as_deref().map_or(Ok(self.joules), Err)
    }

    pub fn limit(&self) -> Option<PowerLimit> {
        PowerLimit::read(&self.folder)
    }

    /// The long-term limit, if one is in force.
    pub fn limit_watts(&self) -> Option<f64> {
        self.limit()?.watts()
    }
}

/// Each zone's part of the machine's total, given a figure for each zone that can be read. The part
/// is `None` for a zone that would count something twice.
///
/// The total is that of the packages and their memory, or else the platform's. A zone that has no
/// figure counts as the mean of the others of its kind.
pub fn parts(zones: &[Zone], figures: &[Option<f64>]) -> Vec<Option<f64>> {
    let of = |domain| {
        let own = zones.iter().zip(figures).filter(move |(zone, _)| zone.domain == domain);
        own.filter_map(|(_, figure)| *figure)
    };
    let mean = |domain| of(domain).reduce(|a, b| a + b).map(|sum| sum / of(domain).count() as f64);
    // Each socket may have a zone for the whole platform.
    let mut platform = of(Domain::Platform).reduce(f64::max);
    let has_packages = mean(Domain::Package).is_some();
    let part = |(zone, &figure): (&Zone, &Option<f64>)| match zone.domain {
        Domain::Package | Domain::Memory if has_packages => figure.or(mean(zone.domain)),
        Domain::Platform if !has_packages => platform.take_if(|most| figure == Some(*most)),
        _ => None,
    };
    zones.iter().zip(figures).map(part).collect()
}

/// The sum of the [`parts`].
pub fn total(zones: &[Zone], figures: &[Option<f64>]) -> Option<f64> {
    parts(zones, figures).into_iter().flatten().reduce(|sum, part| sum + part)
}
