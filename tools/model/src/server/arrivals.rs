//! When requests come, and for which service.

use rand::{Rng, SeedableRng};
use rand_distr::Exp1;
use rand_distr::weighted::WeightedIndex;

use crate::numbers::{Picos, Random, from_us, skewed};
use crate::scenario::{Scenario, settings};

pub(super) struct Arrivals<'a> {
    scenario: &'a Scenario,
    shares: WeightedIndex<f64>,
    random: Random,
    /// Apart, so that a change of rate leaves the bursts where they were.
    bursts: Random,
    /// The present rate as a multiple of the mean, and when that changes.
    level: f64,
    level_ends: Picos,
    position: usize,
}

impl<'a> Arrivals<'a> {
    pub(super) fn new(scenario: &'a Scenario, seed: u64) -> Self {
        let shares =
            WeightedIndex::new(scenario.settings.service.values().map(|service| service.share));
        let mut random = Random::seed_from_u64(seed);
        let bursts = Random::from_rng(&mut random);
        Self {
            scenario,
            shares: shares.expect("one has a share"),
            random,
            bursts,
            level: 1.0,
            level_ends: 0,
            position: 0,
        }
    }

    pub(super) fn next_after(&mut self, mut now: Picos) -> Picos {
        let load = &self.scenario.settings.load;
        if let Some(timetable) = &self.scenario.timetable {
            self.position = (self.position + 1) % timetable.gaps.len();
            return now.saturating_add(from_us(timetable.gaps[self.position] * 1e6 / load.speed));
        }
        let mut gap_us = self.random.sample::<f64, _>(Exp1) * 1e6 / load.rate;
        // A burst is never shorter than the mean gap, or a slow load would draw levels for ever.
        let length = from_us((load.burst_ms * 1e3).max(1e6 / load.rate)).max(1);
        while load.arrivals == settings::Arrivals::Bursty
            && now.saturating_add(from_us(gap_us / self.level)) > self.level_ends
        {
            gap_us -= (self.level_ends - now) as f64 / 1e6 * self.level;
            (now, self.level_ends) = (self.level_ends, self.level_ends.saturating_add(length));
            let mean = (load.burst_sigma.powi(2) / 2.0).exp();
            self.level = skewed(load.burst_sigma, &mut self.bursts) / mean;
        }
        now.saturating_add(from_us(gap_us / self.level))
    }

    /// A request's service, and the source of all its other choices.
    pub(super) fn request(&mut self) -> (usize, Random) {
        (self.random.sample(&self.shares), Random::from_rng(&mut self.random))
    }
}
