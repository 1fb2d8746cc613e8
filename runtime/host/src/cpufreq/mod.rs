//! cpufreq's policies, each of which sets the frequency of some cores.

mod requests;

use std::path::{Path, PathBuf};

use manx_types::{CoreSet, Khz, MAX_FREQUENCY_LEVELS};

pub use self::requests::{Requests, write_now};
use crate::sysfs::{FileValue, folders_in, name_of, read_value};

const POLICIES: &str = "sys/devices/system/cpu/cpufreq";
const NO_TURBO: &str = "sys/devices/system/cpu/intel_pstate/no_turbo";
const BOOST: &str = "sys/devices/system/cpu/cpufreq/boost";
const GOVERNOR: &str = "scaling_governor";
const MIN: &str = "scaling_min_freq";
const MAX: &str = "scaling_max_freq";
const SPEED: &str = "scaling_setspeed";
/// Intel's P-states are this far apart.
const STEP_KHZ: u32 = 100_000;

/// A policy as it was found.
#[derive(Clone, Debug)]
pub struct Policy {
    folder: PathBuf,
    /// The policy's online cores.
    pub cores: CoreSet,
    pub driver: String,
    /// The limits in force, which Manx stays within. They are the operator's or the platform's.
    pub min: Khz,
    pub max: Khz,
    /// Anything above this is turbo, which the hardware may withhold.
    pub base: Option<Khz>,
    /// Set under the userspace governor.
    speed: Option<Khz>,
    /// Empty if the driver takes any frequency.
    table: Vec<Khz>,
    /// The hardware's range.
    lowest: Khz,
    highest: Khz,
    is_turbo_off: bool,
    /// What is put back. Until [`Self::probe`], every limit in force counts as the operator's.
    pub requests: Requests,
}

fn read_khz(path: PathBuf) -> Option<Khz> {
    read_value(path)?.parse().ok().filter(|&khz| khz > 0).map(Khz)
}

impl Policy {
    /// A policy whose cores are all offline cannot be read, and is left out.
    pub fn read_all(sysroot: &Path) -> Vec<Self> {
        let holds = |file, value| read_value(sysroot.join(file)).is_some_and(|text| text == value);
        let is_turbo_off = holds(NO_TURBO, "1") || holds(BOOST, "0");
        let folders = folders_in(&sysroot.join(POLICIES)).into_iter();
        let folders = folders.filter(|it| name_of(it).starts_with("policy"));
        folders.filter_map(|folder| Self::read(folder, is_turbo_off)).collect()
    }

    fn read(folder: PathBuf, is_turbo_off: bool) -> Option<Self> {
        let (text, khz) =
            (|file| read_value(folder.join(file)), |file| read_khz(folder.join(file)));
        let listed = text("scaling_available_frequencies").unwrap_or_default();
        let is_userspace = text(GOVERNOR).is_some_and(|name| name == "userspace");
        let (min, max, speed) = (khz(MIN)?, khz(MAX)?, khz(SPEED).filter(|_| is_userspace));
        let mut policy = Self {
            cores: text("affected_cpus")?.parse().ok()?,
            driver: text("scaling_driver").unwrap_or_default(),
            min,
            max,
            base: khz("base_frequency"),
            speed,
            table: listed.split_whitespace().filter_map(|it| it.parse().ok().map(Khz)).collect(),
            lowest: khz("cpuinfo_min_freq").unwrap_or(min),
            highest: khz("cpuinfo_max_freq").unwrap_or(max),
            is_turbo_off,
            requests: Requests { min, max, speed },
            folder: folder.clone(),
        };
        if is_turbo_off && policy.step_above().is_none() {
            policy.requests.max = policy.no_upper_limit();
        }
        (!policy.cores.is_empty() && policy.min <= policy.max).then_some(policy)
    }

    /// Whether the files showed the same for both.
    pub fn reads_as(&self, other: &Self) -> bool {
        let shown = |it: &Self| (it.cores, it.min, it.max, it.speed, it.highest, it.is_turbo_off);
        (&self.driver, shown(self)) == (&other.driver, shown(other))
    }

    pub fn method(&self) -> &'static str {
        if self.speed.is_some() { "the userspace governor" } else { "its limits" }
    }

    fn value(&self, file: &str, khz: Khz) -> FileValue {
        FileValue { path: self.folder.join(file), value: khz.0.to_string() }
    }

    /// The writes that leave the frequency to the governor, up to `ceiling`.
    pub fn capping(&self, ceiling: Khz) -> Vec<FileValue> {
        let max = self.max_under(ceiling);
        match self.speed {
            Some(speed) => vec![self.value(SPEED, speed.min(max))],
            // The lower limit comes down first.
            None => vec![self.value(MIN, self.min), self.value(MAX, max)],
        }
    }

    pub fn clamp(&self, khz: Khz) -> Khz {
        khz.clamp(self.min, self.max)
    }

    /// The highest frequency that it has up to `khz`, or else its lowest.
    pub fn at_most(&self, khz: Khz) -> Khz {
        let listed = self.table.iter().copied().filter(|&it| it <= khz).max();
        self.clamp(if self.table.is_empty() { khz } else { listed.unwrap_or(self.min) })
    }

    pub fn max_under(&self, ceiling: Khz) -> Khz {
        if ceiling < self.max { self.at_most(ceiling) } else { self.max }
    }

    /// The policy as it would be if the operator's upper limit were at most `ceiling`.
    pub fn under(&self, ceiling: Khz) -> Self {
        Self { max: self.max_under(ceiling), ..self.clone() }
    }

    /// The writes that change its frequency to `to`. Setting both limits equal pins any governor,
    /// and is the only control that intel_pstate's active mode has.
    pub fn change(&self, from: Option<Khz>, to: Khz) -> Vec<FileValue> {
        let files: &[&str] = match from {
            _ if self.speed.is_some() => &[SPEED],
            // The lower limit must never be above the upper.
            Some(from) if to < from => &[MIN, MAX],
            _ => &[MAX, MIN],
        };
        files.iter().map(|file| self.value(file, self.clamp(to))).collect()
    }

    /// The frequency that the hardware reports, or the kernel's recent mean if the driver has none.
    pub fn current(&self) -> Option<Khz> {
        let read = |file| read_khz(self.folder.join(file));
        read("cpuinfo_cur_freq").or_else(|| read("scaling_cur_freq"))
    }
}

/// Up to [`MAX_FREQUENCY_LEVELS`] frequencies, evenly spread over what the policies allow from
/// `least` up.
pub fn levels(policies: &[Policy], least: Khz) -> Vec<Khz> {
    let Some(fastest) = policies.iter().max_by_key(|policy| policy.max) else { return Vec::new() };
    let lowest = policies.iter().map(|policy| policy.min).fold(least, Khz::max);
    let steps = (1..=fastest.max.0.min(100 * STEP_KHZ) / STEP_KHZ).map(|step| Khz(step * STEP_KHZ));
    let mut all = if fastest.table.is_empty() { steps.collect() } else { fastest.table.clone() };
    all.retain(|khz| (lowest..fastest.max).contains(khz));
    all.push(fastest.max);
    all.sort_unstable();
    all.dedup();
    let gaps = all.len().min(MAX_FREQUENCY_LEVELS) - 1;
    (0..=gaps).map(|level| all[(level * (all.len() - 1) + gaps / 2) / gaps.max(1)]).collect()
}
