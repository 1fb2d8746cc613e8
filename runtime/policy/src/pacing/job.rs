//! One call, and how far it has got.

use super::history::Forecast;

/// A call is always assumed to have at least this share of its work left.
const LEAST_LEFT: f64 = 0.1;
/// A call that has overrun its forecast is assumed to need this many times the overrun again.
const OVERRUN_FACTOR: f64 = 2.0;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct JobId(pub u64);

/// How a call ran, on average.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pace {
    pub slowness: f64,
    /// As in [`super::frequencies::FrequencyLevel`].
    pub power: f64,
}

impl Pace {
    pub const FULL: Self = Self { slowness: 0.0, power: 1.0 };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    Ready,
    /// It has woken and is running, but the pacer has not yet given it a slot.
    Unplaced,
    /// In this slot.
    Running(usize),
}

#[derive(Clone, Debug)]
pub(super) struct Job {
    pub(super) id: JobId,
    pub(super) deadline: f64,
    pub(super) forecast: Forecast,
    /// The slowest level that would have met its deadline when it arrived.
    pub(super) wanted: usize,
    pub(super) state: State,
    pub(super) last_slot: Option<usize>,
    pub(super) blocked: f64,
    pub(super) has_waited: bool,
    pub(super) progress: Progress,
    /// The furthest step of boosting that it has needed, from 1.
    pub(super) boost: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Progress {
    work: f64,
    ran: f64,
    /// Weighted by work and by time, respectively.
    slowness: f64,
    power: f64,
}

impl Job {
    pub(super) fn new(id: JobId, deadline: f64, forecast: Forecast) -> Self {
        Self {
            id,
            deadline,
            forecast,
            wanted: 0,
            state: State::Ready,
            last_slot: None,
            blocked: 0.0,
            has_waited: false,
            progress: Progress::default(),
            boost: 0,
        }
    }

    /// Returns the work that this did.
    pub(super) fn run(&mut self, seconds: f64, pace: Pace) -> f64 {
        let (work, progress) = (seconds / self.forecast.stretch(pace.slowness), &mut self.progress);
        progress.work += work;
        progress.ran += seconds;
        progress.slowness += work * pace.slowness;
        progress.power += seconds * pace.power;
        work
    }

    pub(super) fn pace(&self) -> Option<Pace> {
        let Progress { work, ran, slowness, power } = self.progress;
        (work > 0.0).then(|| Pace { slowness: slowness / work, power: power / ran })
    }

    /// The work that it probably has left.
    pub(super) fn work_left(&self) -> f64 {
        let (mean, done) = (self.forecast.running.mean, self.progress.work);
        (mean - done).max(LEAST_LEFT * mean.max(done))
    }

    /// The time that it has for its expected work and for waiting. Time is set aside to do any more
    /// work at the top frequency, so only a call that does run long costs a boost.
    pub(super) fn time_available(&self, now: f64) -> f64 {
        let (Forecast { running, blocked, .. }, done) = (self.forecast, self.progress.work);
        let overrun = OVERRUN_FACTOR * (done - running.mean);
        let tail = (running.high - done - self.work_left()).max(overrun).max(0.0);
        self.deadline - now - tail - (blocked.high - self.blocked).max(0.0)
    }
}
