//! Puts frequencies and power limits back.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use manx_host::sysfs::FileValue;

use crate::journal::Restored;

/// How long to wait for values to read back. A limit that the platform also lowers never does.
const READ_BACK_TIMEOUT: Duration = Duration::from_millis(500);

/// Writes the original values, and returns those that the kernel refused.
///
/// cpufreq applies a limit some time after it is written. Until then it reads as the old one, which
/// the next agent would take for the operator's. So every value is written, and then waited for.
pub(crate) fn restore(originals: Vec<FileValue>, restored: &mut Restored) -> Vec<FileValue> {
    let (mut pending, mut refused) = (Vec::new(), Vec::new());
    for original in originals {
        let differs = !original.holds();
        match original.write() {
            Ok(()) if differs => {
                restored.changes.push(format!("power: {original}"));
                pending.push(original);
            }
            // A file goes with its driver, and the setting with it.
            Err(error) if differs && error.kind() != ErrorKind::NotFound => {
                restored.failures.push(format!("power: cannot {original}: {error}"));
                refused.push(original);
            }
            _ => {}
        }
    }
    let began = Instant::now();
    while !pending.iter().all(FileValue::holds) && began.elapsed() < READ_BACK_TIMEOUT {
        std::thread::sleep(Duration::from_millis(2));
    }
    refused
}
