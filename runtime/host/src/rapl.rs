//! RAPL's energy counters and power limits, through powercap.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Instant;

use crate::sysfs::{FileValue, folders_in, name_of, read_value};

const ZONES: &str = "sys/class/powercap";
/// `intel-rapl-mmio` is a second view of the same packages.
const PREFIX: &str = "intel-rapl:";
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
    /// Why the last reading failed.
    problem: Option<String>,
}

impl Zone {
    pub fn find_all(sysroot: &Path) -> Vec<Self> {
        let name = |folder: &Path| read_value(folder.join("name"));
        let folders = folders_in(&sysroot.join(ZONES)).into_iter();
        let named = folders.filter(|it| name_of(it).starts_with(PREFIX));
        let named = Vec::from_iter(named.filter_map(|folder| Some((name(&folder)?, folder))));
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
                problem,
            }
        };
        named.iter().map(zone).collect()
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
        if let Some(joules) = microjoules.map(|step| step as f64 / 1e6) {
            (self.joules, self.watts) = (self.joules + joules, Some(joules / seconds));
        }
        Ok(())
    }

    /// Since the first reading.
    pub fn joules(&self) -> Result<f64, &str> {
        self.problem.as_deref().map_or(Ok(self.joules), Err)
    }

    fn limit_file(&self) -> Option<String> {
        let is_long_term = |index: &u8| {
            let name = read_value(self.folder.join(format!("constraint_{index}_name")));
            name.is_some_and(|name| name == "long_term")
        };
        (0..3).find(is_long_term).map(|index| format!("constraint_{index}_power_limit_uw"))
    }

    /// The long-term limit, if one is in force.
    pub fn limit_watts(&self) -> Option<f64> {
        let microwatts = self.number(&self.limit_file()?).ok().filter(|&limit| limit > 0)?;
        (self.number("enabled") != Ok(0)).then_some(microwatts as f64 / 1e6)
    }

    /// The writes that set that limit.
    pub fn limiting(&self, watts: u32) -> Option<[FileValue; 2]> {
        let value =
            |file, value: u64| FileValue { path: self.folder.join(file), value: value.to_string() };
        Some([value(self.limit_file()?, u64::from(watts) * 1_000_000), value("enabled".into(), 1)])
    }
}

/// The domains whose sum covers most of the machine, with nothing counted twice.
pub fn totalled(zones: &[Zone]) -> &'static [Domain] {
    match zones.iter().any(|zone| zone.domain == Domain::Package) {
        true => &[Domain::Package, Domain::Memory],
        false => &[Domain::Platform],
    }
}
