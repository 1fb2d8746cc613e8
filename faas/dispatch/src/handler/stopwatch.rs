//! Adds up the spells that a call spends in some state.

use std::time::Duration;

#[derive(Debug, Default)]
pub(super) struct Stopwatch {
    since: Option<Duration>,
    total: Duration,
}

impl Stopwatch {
    pub(super) fn set(&mut self, is_on: bool, now: Duration) {
        self.total = self.read(now);
        self.since = is_on.then_some(now);
    }

    pub(super) fn read(&self, now: Duration) -> Duration {
        self.total + self.since.map_or(Duration::ZERO, |since| now.saturating_sub(since))
    }

    /// Returns the total and starts again from zero, on or off as before.
    pub(super) fn lap(&mut self, now: Duration) -> Duration {
        self.set(self.since.is_some(), now);
        std::mem::take(&mut self.total)
    }

    pub(super) fn is_on(&self) -> bool {
        self.since.is_some()
    }
}
