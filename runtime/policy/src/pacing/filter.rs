//! A Kalman filter that fits the logarithm of a call's time as a linear function of its features.
//!
//! With no features it is a moving average that sets its own weight. It also learns the
//! sensitivity, which is the share of the time that scales with frequency, so calls at every
//! frequency improve one estimate.

use serde::{Deserialize, Serialize};

const LEVEL: usize = 0;
const SENSITIVITY: usize = 1;
const FIRST_FEATURE: usize = 2;
/// Variances before any call: of the level, of the sensitivity, and of each feature's weight.
const PRIOR: [f64; 3] = [0.01, 0.25, 1.0];
/// How much each may drift from one call to the next, for each unit of the noise's variance.
const DRIFT: [f64; 3] = [1e-2, 1e-4, 1e-4];
const LEAST_VARIANCE: f64 = 0.02 * 0.02;
/// Errors are averaged over about the last 30 calls.
const ERROR_WEIGHT: f64 = 1.0 / 30.0;
/// No logarithm of a real time comes near this.
const LARGEST: f64 = 1e6;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Filter {
    /// The level, the sensitivity, and then a weight for each feature.
    weights: Vec<f64>,
    /// The first call's features, from which later ones are measured.
    origin: Vec<f64>,
    /// The mean square of the errors that it made before it saw each answer.
    pub(super) error: f64,
    /// The diagonal of the covariance, which is all that is stored.
    variances: Vec<f64>,
    #[serde(skip)]
    covariance: Vec<f64>,
}

fn of_kind(values: [f64; 3], index: usize) -> f64 {
    values[index.min(FIRST_FEATURE)]
}

impl Filter {
    /// Until a call is seen at another frequency, all of the time is taken to scale with frequency.
    pub(super) fn new(features: &[f64], seconds: f64, slowness: f64) -> Self {
        let mut weights = vec![0.0; FIRST_FEATURE + features.len()];
        (weights[LEVEL], weights[SENSITIVITY]) = ((seconds / (1.0 + slowness)).ln(), 1.0);
        let variances = (0..weights.len()).map(|index| of_kind(PRIOR, index)).collect();
        Self { weights, origin: features.into(), error: 0.0, variances, covariance: Vec::new() }
    }

    pub(super) fn is_sound(&self, features: usize) -> bool {
        let mut numbers = self.weights.iter().chain(&self.origin).chain(&self.variances);
        [self.weights.len(), self.variances.len()] == [FIRST_FEATURE + features; 2]
            && self.origin.len() == features
            && numbers.all(|number| number.abs() < LARGEST)
            && self.variances.iter().all(|&variance| variance >= 0.0)
            && (0.0..LARGEST).contains(&self.error)
            && (0.0..=1.0).contains(&self.sensitivity())
    }

    pub(super) fn sensitivity(&self) -> f64 {
        self.weights[SENSITIVITY]
    }

    fn offsets<'a>(&'a self, features: &'a [f64]) -> impl Iterator<Item = f64> + 'a {
        features.iter().zip(&self.origin).map(|(feature, origin)| feature - origin)
    }

    /// The logarithm of the predicted time at the top frequency.
    pub(super) fn log_seconds(&self, features: &[f64]) -> f64 {
        let terms = self.offsets(features).zip(&self.weights[FIRST_FEATURE..]);
        self.weights[LEVEL] + terms.map(|(offset, weight)| offset * weight).sum::<f64>()
    }

    /// Adapts the filter to a machine where times are longer by `log_ratio`, give or take
    /// `variance`.
    pub(super) fn shift(&mut self, log_ratio: f64, variance: f64) {
        self.weights[LEVEL] += log_ratio;
        self.error += variance;
        self.variances[LEVEL] += variance + PRIOR[LEVEL];
        self.covariance.clear();
    }

    /// `earlier` is how many calls it has seen.
    pub(super) fn learn(&mut self, features: &[f64], seconds: f64, slowness: f64, earlier: u64) {
        let stretch = 1.0 + self.sensitivity() * slowness;
        let miss = (seconds / stretch).ln() - self.log_seconds(features);
        let slopes =
            Vec::from_iter([1.0, slowness / stretch].into_iter().chain(self.offsets(features)));
        let size = slopes.len();
        if self.covariance.is_empty() {
            let cell = |at| if at % size == at / size { self.variances[at % size] } else { 0.0 };
            self.covariance = (0..size * size).map(cell).collect();
        }
        let dot = |row: &[f64]| row.iter().zip(&slopes).map(|(a, b)| a * b).sum::<f64>();
        let gains = Vec::from_iter(self.covariance.chunks(size).map(dot));
        self.error += (miss * miss - self.error) * ERROR_WEIGHT.max(1.0 / earlier as f64);
        let noise = self.error.max(LEAST_VARIANCE);
        let total = noise + dot(&gains).max(0.0);
        for (index, row) in self.covariance.chunks_mut(size).enumerate() {
            self.weights[index] += gains[index] * miss / total;
            row.iter_mut()
                .zip(&gains)
                .for_each(|(cell, gain)| *cell -= gains[index] * gain / total);
            // The variance of a feature that never changes must not grow without bound.
            if row[index] < of_kind(PRIOR, index) {
                row[index] = row[index].max(0.0) + of_kind(DRIFT, index) * noise;
            }
            self.variances[index] = row[index];
        }
        self.weights[SENSITIVITY] = self.sensitivity().clamp(0.0, 1.0);
    }
}
