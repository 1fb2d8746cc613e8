//! What the combiner learns from replies: how long to gather, and whether to merge reads into
//! MGETs.

use std::time::Duration;

/// A busy link sends this many times in a round trip, so gathering adds a quarter of one at most.
const BATCHES_PER_ROUND_TRIP: u32 = 4;
/// A shorter window would save less than its timer costs.
const MIN_WINDOW: Duration = Duration::from_micros(50);
const MAX_WINDOW: Duration = Duration::from_millis(1);
/// The share of misses is a mean over about this many reads.
const MISS_MEMORY: f32 = 64.0;
const MAX_MISS_SHARE: f32 = 0.125;

#[derive(Debug, Default)]
pub(super) struct Pace {
    /// Falls at once and rises slowly, so that a slow command is not taken for network delay.
    round_trip: Option<Duration>,
    last_sent: Duration,
    miss_share: f32,
}

impl Pace {
    pub(super) fn sent(&mut self, now: Duration) {
        self.last_sent = now;
    }

    pub(super) fn answered(&mut self, took: Duration) {
        self.round_trip = Some(self.round_trip.map_or(took, |known| took.min(known + known / 256)));
    }

    pub(super) fn window_end(&self) -> Duration {
        let window = self.round_trip.unwrap_or_default() / BATCHES_PER_ROUND_TRIP;
        if window < MIN_WINDOW { Duration::ZERO } else { self.last_sent + window.min(MAX_WINDOW) }
    }

    pub(super) fn found(&mut self, is_hit: bool) {
        self.miss_share += (f32::from(u8::from(!is_hit)) - self.miss_share) / MISS_MEMORY;
    }

    /// A miss in an MGET costs a second round trip.
    pub(super) fn are_misses_rare(&self) -> bool {
        self.miss_share < MAX_MISS_SHARE
    }
}
