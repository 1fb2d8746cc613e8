//! cpufreq's policies, each of which sets the frequency of some cores.

use std::path::{Path, PathBuf};

use manx_types::{CoreSet, Khz, MAX_FREQUENCY_LEVELS};

use crate::sysfs::{FileValue, folders_in, name_of, read_value};

const POLICIES: &str = "sys/devices/system/cpu/cpufreq";
const MIN: &str = "scaling_min_freq";
const MAX: &str = "scaling_max_freq";
const SPEED: &str = "scaling_setspeed";
/// Intel's P-states are this far apart.
const STEP_KHZ: u32 = 100_000;

/// A policy as it was found.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    folder: PathBuf,
    /// The policy's online cores.
    pub cores: CoreSet,
    pub driver: String,
    /// The operator's limits, which Manx never goes outside.
    pub min: Khz,
    pub max: Khz,
    /// Anything above this is turbo, which the hardware may withhold.
    pub base: Option<Khz>,
    /// Set under the userspace governor.
    speed: Option<Khz>,
    /// Empty if the driver takes any frequency.
    table: Vec<Khz>,
}

fn read_khz(path: PathBuf) -> Option<Khz> {
    read_value(path)?.parse().ok().filter(|&khz| khz > 0).map(Khz)
}

impl Policy {
    /// A policy whose cores are all offline cannot be read, and is left out.
    pub fn read_all(sysroot: &Path) -> Vec<Self> {
        let folders = folders_in(&sysroot.join(POLICIES)).into_iter();
        folders.filter(|it| name_of(it).starts_with("policy")).filter_map(Self::read).collect()
    }

    fn read(folder: PathBuf) -> Option<Self> {
        let (text, khz) =
            (|file| read_value(folder.join(file)), |file| read_khz(folder.join(file)));
        let listed = text("scaling_available_frequencies").unwrap_or_default();
        let is_userspace = text("scaling_governor").is_some_and(|name| name == "userspace");
        let policy = Self {
            cores: text("affected_cpus")?.parse().ok()?,
            driver: text("scaling_driver").unwrap_or_default(),
            min: khz(MIN)?,
            max: khz(MAX)?,
            base: khz("base_frequency"),
            speed: khz(SPEED).filter(|_| is_userspace),
            table: listed.split_whitespace().filter_map(|it| it.parse().ok().map(Khz)).collect(),
            folder: folder.clone(),
        };
        (!policy.cores.is_empty() && policy.min <= policy.max).then_some(policy)
    }

    pub fn method(&self) -> &'static str {
        if self.speed.is_some() { "the userspace governor" } else { "its limits" }
    }

    fn value(&self, file: &str, khz: Khz) -> FileValue {
        FileValue { path: self.folder.join(file), value: khz.0.to_string() }
    }

    /// The writes that restore the policy. Any order works, since Manx keeps it within these
    /// limits.
    pub fn originals(&self) -> Vec<FileValue> {
        match self.speed {
            Some(speed) => vec![self.value(SPEED, speed)],
            None => vec![self.value(MAX, self.max), self.value(MIN, self.min)],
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
        let max = self.max_under(ceiling);
        Self { max, speed: self.speed.map(|speed| speed.min(max)), ..self.clone() }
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

/// Up to [`MAX_FREQUENCY_LEVELS`] frequencies, evenly spread over what the policies allow from `least` up.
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
