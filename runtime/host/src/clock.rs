//! The kernel's clocks, and the identity of this boot.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use crate::sysfs::read_value;

/// Seconds since boot, which no setting of the clock changes.
pub fn uptime_seconds() -> f64 {
    let time = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has this clock");
    Duration::from(time).as_secs_f64()
}

/// Nanoseconds on the clock that the kernel modules use.
pub fn monotonic_ns() -> u64 {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default();
    now.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// The CPU time that the calling thread has used.
pub fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default()
}

/// A random text that changes at each boot. It is empty if /proc does not show it.
pub fn boot_id() -> String {
    read_value("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}
