//! Puts frequencies and power limits back.

use std::io::ErrorKind;

use manx_host::sysfs::FileValue;
use manx_host::{cpufreq, power_limit};

use crate::journal::Restored;

/// Writes the original values, and returns those that the kernel refused.
///
/// A frequency limit is written even if it reads as the original, since the agent's own request may
/// be hidden behind a cap of the firmware's.
pub(crate) fn restore(originals: Vec<FileValue>, restored: &mut Restored) -> Vec<FileValue> {
    let mut refused = Vec::new();
    for original in originals {
        let differs = !original.holds();
        if !differs && power_limit::has_side_effects(&original.path) {
            continue;
        }
        // Until the kernel applies a limit, the next agent would take the old one for the
        // operator's.
        match cpufreq::write_now(&original) {
            Ok(()) if differs => restored.changes.push(format!("power: {original}")),
            // A file goes with its driver, and the setting with it.
            Err(error) if differs && error.kind() != ErrorKind::NotFound => {
                restored.failures.push(format!("power: cannot {original}: {error}"));
                refused.push(original);
            }
            _ => {}
        }
    }
    refused
}
