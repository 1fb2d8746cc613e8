//! How long each core has been busy.

use std::collections::BTreeMap;

use manx_types::CoreId;

use crate::sysfs::read_value;

/// /proc counts in these on every architecture that Manx runs on.
pub(crate) const TICKS_PER_SECOND: f64 = 100.0;
/// The columns for user, nice, system, irq and softirq. Guests' time is within the first two.
const BUSY: [usize; 5] = [0, 1, 2, 5, 6];

/// Each online core's busy time, in seconds since boot.
pub fn read() -> BTreeMap<CoreId, f64> {
    let core = |line: &str| {
        let (number, ticks) = line.strip_prefix("cpu")?.split_once(' ')?;
        let busy = ticks.split(' ').enumerate().filter(|(column, _)| BUSY.contains(column));
        let ticks: f64 = busy.filter_map(|(_, ticks)| ticks.parse::<f64>().ok()).sum();
        Some((CoreId(number.parse().ok()?), ticks / TICKS_PER_SECOND))
    };
    read_value("/proc/stat").unwrap_or_default().lines().filter_map(core).collect()
}
