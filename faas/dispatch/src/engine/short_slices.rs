//! Whether a shard's thread takes a core from a running task as soon as it wakes.
//!
//! Beside calls that compute it must, or every decision would wait for a time slice to end. When
//! all calls are brief it should not: letting work gather is then about a tenth faster.

use std::time::Duration;

use manx_host::scheduling;

/// How long after the last long call the thread keeps its short time slices.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct ShortSlices {
    /// Set while the thread has them.
    last_needed: Option<Duration>,
}

impl ShortSlices {
    pub(super) fn raise(&mut self, now: Duration) {
        if self.last_needed.replace(now).is_none() {
            scheduling::prefer_short_slices();
        }
    }

    pub(super) fn relax(&mut self, now: Duration) {
        if self.last_needed.take_if(|&mut last| now >= last + LINGER).is_some() {
            scheduling::restore_slices();
        }
    }
}
