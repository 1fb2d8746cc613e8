//! The kernel's pressure stall information (PSI).

use std::path::Path;

use crate::sysfs::read_value;

/// For how many microseconds some task of a cgroup v2 group has been stalled on `io` or `memory`.
/// `None` if the kernel has PSI turned off.
pub fn stalled_us(group: &Path, resource: &str) -> Option<u64> {
    let text = read_value(group.join(format!("{resource}.pressure")))?;
    text.lines().next()?.rsplit_once("total=")?.1.parse().ok()
}
