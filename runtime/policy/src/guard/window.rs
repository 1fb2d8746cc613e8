//! Gathers observations until there are enough for a mean.

use std::time::Duration;

use super::ladder::SEVERE;

/// What a Primary has experienced of one resource since the last observation. The measure is
/// `total` divided by `events`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Observation {
    pub total: f64,
    pub events: f64,
    /// The figures include Harvest's own requests, and so overstate the harm.
    pub is_upper_bound: bool,
    pub worst_report: Option<Duration>,
}

/// A window closes once it has this many events, or has lasted this long.
#[derive(Clone, Copy, Debug)]
pub(super) struct WindowSize {
    pub events: f64,
    pub longest: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Window {
    pub began: Duration,
    pub total: f64,
    pub events: f64,
    /// The most that Harvest work used of the resource meanwhile.
    pub harvest_use: f64,
}

impl Window {
    /// Returns the window if it has closed, which it does early once it is sure to be severe.
    pub fn add(
        &mut self,
        seen: Observation,
        size: WindowSize,
        limit: Option<f64>,
        now: Duration,
    ) -> Option<Self> {
        self.total += seen.total;
        self.events += seen.events;
        let is_severe = limit.is_some_and(|limit| self.total >= SEVERE * limit * size.events);
        let is_closed = is_severe || self.events >= size.events || now - self.began >= size.longest;
        is_closed.then(|| std::mem::replace(self, Self { began: now, ..Self::default() }))
    }

    pub fn mean(&self) -> f64 {
        self.total / self.events.max(f64::MIN_POSITIVE)
    }

    /// The mean, over at least a full window's events. So one late event of a mostly idle Primary
    /// does not look like a trend.
    pub fn cautious_mean(&self, size: WindowSize) -> f64 {
        self.total / self.events.max(size.events)
    }
}
