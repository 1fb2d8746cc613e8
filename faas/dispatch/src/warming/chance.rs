//! Estimates with their uncertainty.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Estimate {
    pub mean: f64,
    /// One standard deviation.
    pub spread: f64,
}

impl Estimate {
    pub fn upper(self) -> f64 {
        self.mean + self.spread
    }

    pub(super) fn average(parts: &[Self]) -> Self {
        let mean_of =
            |pick: fn(&Self) -> f64| parts.iter().map(pick).sum::<f64>() / parts.len() as f64;
        Self { mean: mean_of(|it| it.mean), spread: mean_of(|it| it.spread) }
    }

    /// The log loss of this chance, given what happened, in nats.
    pub(super) fn loss(self, happened: bool) -> f64 {
        /// A floor on the chance, which bounds what one surprise can cost a predictor.
        const LEAST: f64 = 1e-4;
        -(if happened { self.mean } else { 1.0 - self.mean }).max(LEAST).ln()
    }
}

/// How often something happened, of the times that it could have.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub(super) hits: f64,
    pub(super) tries: f64,
}

impl Tally {
    pub(super) fn add(&mut self, is_hit: bool) {
        self.hits += f64::from(is_hit);
        self.tries += 1.0;
    }

    pub(super) fn fade(&mut self, kept: f64) {
        (self.hits, self.tries) = (self.hits * kept, self.tries * kept);
    }

    /// The Beta posterior, from a prior chance that counts for `weight` tries.
    pub(super) fn chance(self, prior: f64, weight: f64) -> Estimate {
        let tries = self.tries + weight;
        let mean = (self.hits + weight * prior) / tries;
        Estimate { mean, spread: (mean * (1.0 - mean) / (tries + 1.0)).sqrt() }
    }
}

/// A moving mean and variance.
#[derive(Clone, Copy, Debug)]
pub(super) struct Moving {
    mean: f64,
    variance: f64,
}

impl Moving {
    const WEIGHT: f64 = 0.2;

    pub(super) fn new(first: f64) -> Self {
        Self { mean: first, variance: 0.0 }
    }

    pub(super) fn add(&mut self, value: f64) {
        let error = value - self.mean;
        self.mean += Self::WEIGHT * error;
        self.variance = (1.0 - Self::WEIGHT) * (self.variance + Self::WEIGHT * error * error);
    }

    pub(super) fn estimate(self) -> Estimate {
        Estimate { mean: self.mean, spread: self.variance.sqrt() }
    }
}
