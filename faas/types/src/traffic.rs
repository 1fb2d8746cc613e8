//! What the shards know in common of one action's calls.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use crate::clock;

#[derive(Debug, Default)]
pub struct Traffic {
    in_flight: AtomicUsize,
    /// On the monotonic clock.
    spilled_until_ms: AtomicU64,
}

impl Traffic {
    pub fn in_flight(&self) -> usize {
        self.in_flight.load(Relaxed)
    }

    pub fn enter(&self) {
        self.in_flight.fetch_add(1, Relaxed);
    }

    pub fn leave(&self) {
        self.in_flight.fetch_sub(1, Relaxed);
    }

    pub fn is_spilled(&self, now: Duration) -> bool {
        clock::millis(now) < self.spilled_until_ms.load(Relaxed)
    }

    pub fn spill_until(&self, end: Duration) {
        self.spilled_until_ms.store(clock::millis(end), Relaxed);
    }
}
