//! Measures the load on each frequency pool, from which the pools are resized.

use super::job::Job;
use super::pools::Demand;

/// The newest period's weight. One period of long calls is too few to go by.
const WEIGHT: f64 = 0.35;
/// How full the pools are planned to be. Waiting grows without limit as this nears 1.
const LEAST_FILL: f64 = 0.5;
const MOST_FILL: f64 = 0.92;
/// How much the fill falls when pools are too full, and how much it rises otherwise.
const FILL_STEPS: [f64; 2] = [0.03, 0.01];
/// Pools are too full when waiting makes these shares of calls need a boost, or end late.
const BOOSTED_SHARE: f64 = 0.05;
const LATE_SHARE: f64 = 0.005;

#[derive(Debug)]
pub(super) struct Load {
    /// By level, in seconds.
    period: Vec<Demand>,
    /// Thread-seconds that were used by ordinary calls, which belong to no pool.
    pub(super) taken: f64,
    ended: u32,
    boosted: u32,
    late: u32,
    /// Smoothed, in threads. `None` before the first refresh.
    demands: Option<Vec<Demand>>,
    fill: f64,
}

impl Load {
    pub(super) fn new(levels: usize) -> Self {
        let period = vec![Demand::default(); levels];
        Self { period, taken: 0.0, ended: 0, boosted: 0, late: 0, demands: None, fill: 0.8 }
    }

    pub(super) fn add_work(&mut self, job: &Job, work: f64) {
        self.period[job.wanted].work += work;
        self.period[job.wanted].sensitive += work * job.forecast.sensitivity;
    }

    pub(super) fn add_end(&mut self, job: &Job, now: f64) {
        self.ended += 1;
        self.boosted += u32::from(job.has_waited && job.boost > 0);
        self.late += u32::from(job.has_waited && now > job.deadline);
    }

    /// Returns the demands, and the share of the threads' time that they may fill.
    pub(super) fn close(&mut self, seconds: f64, threads: usize) -> (&[Demand], f64) {
        let passes = |count: u32, share| f64::from(count) > share * f64::from(self.ended);
        let is_too_full = passes(self.boosted, BOOSTED_SHARE) || passes(self.late, LATE_SHARE);
        let step = if is_too_full { -FILL_STEPS[0] } else { FILL_STEPS[1] };
        self.fill = (self.fill + step).clamp(LEAST_FILL, MOST_FILL);
        let left = (1.0 - self.taken / seconds / threads as f64).max(f64::EPSILON);
        (self.taken, self.ended, self.boosted, self.late) = (0.0, 0, 0, 0);

        let weight = if self.demands.is_some() { WEIGHT } else { 1.0 };
        let demands = self.demands.get_or_insert_with(|| self.period.clone());
        for (mean, latest) in demands.iter_mut().zip(self.period.iter_mut().map(std::mem::take)) {
            mean.work += (latest.work / seconds - mean.work) * weight;
            mean.sensitive += (latest.sensitive / seconds - mean.sensitive) * weight;
        }
        (demands, self.fill * left)
    }
}
