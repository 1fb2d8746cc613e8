//! A RAPL zone's long-term power limit, through powercap.

use std::io;
use std::path::Path;

use crate::sysfs::{FileValue, name_of, read_value};

/// intel_rapl answers every write to this file by also setting or clearing the clamp bits and the
/// short-term limit's enable bit, which sysfs does not show. So it is written only to change it.
const ENABLED: &str = "enabled";
/// The register holds 15 bits of eighths of a watt, and the kernel drops any higher bits.
const MOST_WATTS: u32 = 4095;
/// Firmware that wants no limit sets one far above any package's TDP.
const MOST_TDP_WATTS: f64 = 1000.0;
/// A limit holds for the mean over its window, so a long window allows seconds of more.
const SHORT_WINDOW_US: u64 = 1_000_000;

/// A limit as it was read.
#[derive(Clone, Debug)]
pub struct PowerLimit {
    microwatts: FileValue,
    enabled: Option<FileValue>,
    window_us: Option<FileValue>,
    rated_microwatts: Option<FileValue>,
}

fn number(file: &FileValue) -> u64 {
    file.value.parse().unwrap_or(0)
}

fn watts(microwatts: &FileValue) -> Option<f64> {
    Some(number(microwatts) as f64 / 1e6).filter(|&watts| watts > 0.0)
}

/// Whether writing this file changes hidden settings too, even if it holds that value already.
pub fn has_side_effects(path: &Path) -> bool {
    name_of(path) == ENABLED
}

impl PowerLimit {
    /// `None` if the zone has no such limit. One that cannot be read could not be put back.
    pub(crate) fn read(zone: &Path) -> Option<Self> {
        let file = |name: &str| {
            let path = zone.join(name);
            let value = read_value(&path).filter(|text| text.parse::<u64>().is_ok())?;
            Some(FileValue { path, value })
        };
        let is_long_term = |index: &u8| {
            let name = read_value(zone.join(format!("constraint_{index}_name")));
            name.is_some_and(|name| name == "long_term")
        };
        let index = (0..3).find(is_long_term)?;
        let own = |name: &str| file(&format!("constraint_{index}_{name}"));
        Some(Self {
            microwatts: own("power_limit_uw")?,
            enabled: file(ENABLED),
            window_us: own("time_window_us"),
            rated_microwatts: own("max_power_uw"),
        })
    }

    fn switch_if_off(&self) -> Option<&FileValue> {
        self.enabled.as_ref().filter(|enabled| number(enabled) == 0)
    }

    /// `None` unless it is in force.
    pub fn watts(&self) -> Option<f64> {
        watts(&self.microwatts).filter(|_| self.switch_if_off().is_none())
    }

    /// The package's rating, or else the limit itself, which firmware usually sets to that.
    pub fn tdp_watts(&self) -> Option<f64> {
        let files = self.rated_microwatts.iter().chain([&self.microwatts]);
        files.filter_map(watts).find(|&watts| watts < MOST_TDP_WATTS)
    }

    /// The writes that put a limit in force. With `is_urgent`, it takes effect within a second or
    /// so.
    pub fn writes(&self, watts: u32, is_urgent: bool) -> Vec<FileValue> {
        let set = |file: &FileValue, value: u64| FileValue {
            path: file.path.clone(),
            value: value.to_string(),
        };
        let is_long = |window: &&FileValue| is_urgent && number(window) > 2 * SHORT_WINDOW_US;
        let writes = [
            Some(set(&self.microwatts, u64::from(watts.min(MOST_WATTS)) * 1_000_000)),
            self.window_us.as_ref().filter(is_long).map(|window| set(window, SHORT_WINDOW_US)),
            self.switch_if_off().map(|enabled| set(enabled, 1)),
        ];
        writes.into_iter().flatten().collect()
    }

    /// The writes that undo `writes`.
    pub fn originals(&self, writes: &[FileValue]) -> impl Iterator<Item = FileValue> {
        let files = [Some(&self.microwatts), self.window_us.as_ref(), self.enabled.as_ref()];
        files
            .into_iter()
            .flatten()
            .filter(|file| writes.iter().any(|it| it.path == file.path))
            .cloned()
    }

    /// Makes some of its [`Self::writes`].
    pub fn write(&self, writes: &[FileValue]) -> io::Result<()> {
        for write in writes {
            let is_window = self.window_us.as_ref().is_some_and(|it| it.path == write.path);
            // The limit still works over the old window.
            write.write().or_else(|error| if is_window { Ok(()) } else { Err(error) })?;
            // Some packages ignore the write, and the kernel reports no error.
            if has_side_effects(&write.path) && !write.holds() {
                return Err(io::Error::other("it stays disabled"));
            }
        }
        Ok(())
    }
}
