//! The whole server's power, as its BMC shows it through hwmon.

use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::sysfs::{folders_in, read_value};

const SENSORS: &str = "sys/class/hwmon";
/// ACPI's meter, and IBM's two. Other drivers measure one part, such as a GPU or one supply.
const DRIVERS: [&str; 3] = ["power_meter", "ibmaem", "ibmpex"];
/// A BMC that has no figure gives zero, or all ones: 16 bits of watts, or 32 or 64 of milliwatts.
/// Only newer kernels turn some of those into an error.
const POSSIBLE_WATTS: Range<f64> = 1.0..50_000.0;
const POSSIBLE_INTERVAL_SECONDS: Range<f64> = 0.001..3601.0;

/// Reading it may wait for the BMC, which can take seconds.
#[derive(Debug)]
pub struct PowerMeter {
    folder: PathBuf,
}

impl PowerMeter {
    /// Of several meters, the one with the highest figure. The others measure parts of the server.
    pub fn find(sysroot: &Path) -> Option<Self> {
        // These drivers may keep their files on the parent device.
        let folders = folders_in(&sysroot.join(SENSORS)).into_iter();
        let meters = folders.flat_map(|it| [it.join("device"), it]).map(|folder| Self { folder });
        let read = meters.filter(Self::exists).filter_map(|meter| Some((meter.watts()?, meter)));
        read.max_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, meter)| meter)
    }

    pub fn exists(&self) -> bool {
        read_value(self.folder.join("name")).is_some_and(|name| DRIVERS.contains(&name.as_str()))
    }

    fn number(&self, file: &str) -> Option<f64> {
        read_value(self.folder.join(file))?.parse().ok()
    }

    pub fn watts(&self) -> Option<f64> {
        let microwatts = self.number("power1_average").or_else(|| self.number("power1_input"))?;
        Some(microwatts / 1e6).filter(|watts| POSSIBLE_WATTS.contains(watts))
    }

    /// The time that a figure is the mean of.
    pub fn interval_seconds(&self) -> Option<f64> {
        let seconds = self.number("power1_average_interval")? / 1e3;
        Some(seconds).filter(|seconds| POSSIBLE_INTERVAL_SECONDS.contains(seconds))
    }
}
