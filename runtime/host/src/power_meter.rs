//! The whole server's power, as its BMC shows it through hwmon.

use std::path::Path;

use crate::sysfs::{folders_in, read_value};

const SENSORS: &str = "sys/class/hwmon";
/// ACPI's meter, and IBM's two. Other drivers measure one part, such as a GPU or one supply.
const DRIVERS: [&str; 3] = ["power_meter", "ibmaem", "ibmpex"];

/// A BMC that has no figure gives zero.
pub fn watts(sysroot: &Path) -> Option<f64> {
    let read = |folder: &Path| {
        let name = read_value(folder.join("name"))?;
        let files = ["power1_average", "power1_input"].into_iter();
        let mut values = files.filter(|_| DRIVERS.contains(&name.as_str()));
        let microwatts: u64 = values.find_map(|it| read_value(folder.join(it))?.parse().ok())?;
        (microwatts > 0).then(|| microwatts as f64 / 1e6)
    };
    // These drivers keep their files on the parent device.
    let folders = folders_in(&sysroot.join(SENSORS));
    folders.iter().find_map(|folder| read(folder).or_else(|| read(&folder.join("device"))))
}
