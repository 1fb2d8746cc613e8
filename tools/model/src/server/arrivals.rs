//! When requests come, and for which function.

use rand::{Rng, SeedableRng};
use rand_distr::Exp1;
use rand_distr::weighted::WeightedIndex;

use crate::numbers::{Picos, Random, from_us, skewed};
use crate::scenario::Scenario;
use crate::settings;

pub(super) struct Arrivals<'a> {
    scenario: &'a Scenario,
    /// Each function's share of the mean rate.
    shares: Vec<f64>,
    /// Their rates at present, which add up to `level` times the mean, and when those change.
    levels: WeightedIndex<f64>,
    level: f64,
    level_ends: Picos,
    random: Random,
    /// Apart, so that a change of rate leaves the bursts where they were.
    bursts: Random,
    position: usize,
}

impl<'a> Arrivals<'a> {
    pub(super) fn new(scenario: &'a Scenario, seed: u64) -> Self {
        let services = || scenario.settings.service.values();
        let total: f64 = services().map(|service| service.share).sum();
        let each = |service: &settings::Service| {
            vec![service.share / total / f64::from(service.instances); service.instances as usize]
        };
        let (shares, mut random) =
            (Vec::from_iter(services().flat_map(each)), Random::seed_from_u64(seed));
        let (levels, bursts) =
            (WeightedIndex::new(&shares).expect("one has a share"), Random::from_rng(&mut random));
        Self { scenario, shares, levels, level: 1.0, level_ends: 0, random, bursts, position: 0 }
    }

    /// Each function bursts on its own.
    fn change_levels(&mut self) {
        let sigma = self.scenario.settings.load.burst_sigma;
        let mean = (sigma * sigma / 2.0).exp();
        let levels = self.shares.iter().map(|share| share * skewed(sigma, &mut self.bursts) / mean);
        self.levels = WeightedIndex::new(levels).expect("one has a share");
        self.level = self.levels.total_weight();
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
            self.change_levels();
        }
        now.saturating_add(from_us(gap_us / self.level))
    }

    /// A request's function, and the source of all its other choices.
    pub(super) fn request(&mut self) -> (usize, Random) {
        (self.random.sample(&self.levels), Random::from_rng(&mut self.random))
    }
}
