//! The two clocks, as durations.

use std::time::{Duration, SystemTime};

use nix::time::ClockId;

/// Time on the clock that handlers also read.
pub fn monotonic() -> Duration {
    ClockId::CLOCK_MONOTONIC.now().expect("Linux has a monotonic clock").into()
}

pub fn epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub fn epoch_ms() -> u64 {
    millis(epoch())
}

pub fn epoch_ms_signed() -> i64 {
    epoch_ms().try_into().unwrap_or(i64::MAX)
}

pub fn millis(duration: Duration) -> u64 {
    duration.as_secs().saturating_mul(1000).saturating_add(duration.subsec_millis().into())
}
