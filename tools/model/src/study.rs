//! Runs many simulations in parallel: every seed of every case, and searches for the highest load.

use indexmap::IndexMap;
use manx_report::Estimate;
use serde::Serialize;

use crate::figures::Results;
use crate::numbers::{small, whole};
use crate::scenario::{Case, Scenario};
use crate::server::simulate;
use crate::settings::Arrivals;
pub use crate::workers::Workers;

/// A service meets its target if its p99 is within this many times its mean when the server is idle.
const TARGET_FACTOR: f64 = 5.0;
/// In flight, on average, on an idle server.
const IDLE_REQUESTS: f64 = 0.05;
const LEAST_RATE: f64 = 0.01;
/// The search steps down by this factor, and then narrows to 2%.
const SEARCH_RANGE: f64 = 4.0;
const SEARCH_STEPS: u32 = 6;
/// A trial lasts at least this many latencies, so that a backlog has time to show.
const LATENCIES_PER_TRIAL: f64 = 10.0;
const MAX_TRIAL_REQUESTS: f64 = 200_000.0;

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub variant: String,
    pub point: IndexMap<String, String>,
    pub seeds: u32,
    #[serde(flatten)]
    pub results: Results<Estimate>,
    /// In requests a second, if it was searched for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Estimate>,
}

#[derive(Debug, Serialize)]
pub struct Study {
    pub tier: &'static str,
    pub cases: Vec<Outcome>,
}

impl Workers<'_> {
    /// `wants_capacity` is asked of each case's index.
    pub fn study(self, cases: &[Case], wants_capacity: impl Fn(usize) -> bool + Sync) -> Study {
        let seeds = |(index, case): (usize, &Case)| {
            let run = &case.scenario.settings.run;
            (run.seed..run.seed + u64::from(run.seeds)).map(move |seed| (index, seed))
        };
        let jobs = Vec::from_iter(cases.iter().enumerate().flat_map(seeds));
        let work = |&(index, seed): &(usize, u64)| {
            let (scenario, results) =
                (&cases[index].scenario, simulate(&cases[index].scenario, seed));
            let capacity = wants_capacity(index).then(|| capacity(scenario, &results, seed));
            (results, capacity)
        };
        let mut finished = self.map(&jobs, work).into_iter();
        let outcome = |case: &Case| {
            let seeds = case.scenario.settings.run.seeds;
            let (runs, capacities): (Vec<_>, Vec<_>) =
                finished.by_ref().take(seeds as usize).unzip();
            let capacities: Option<Vec<f64>> = capacities.into_iter().collect();
            let (variant, point) = (case.variant.clone(), case.point.clone());
            Outcome {
                variant,
                point,
                seeds,
                results: Results::over(&runs),
                capacity: capacities.as_deref().map(Estimate::of),
            }
        };
        Study { tier: "model", cases: cases.iter().map(outcome).collect() }
    }
}

/// The highest Poisson rate at which every service meets its target, or 0.
fn capacity(scenario: &Scenario, usual: &Results<f64>, seed: u64) -> f64 {
    let (mut trial, requests) = (scenario.clone(), f64::from(scenario.settings.run.requests));
    (trial.settings.load.arrivals, trial.timetable) = (Arrivals::Poisson, None);
    let mut at = |rate: f64, requests: f64| {
        trial.settings.load.rate = rate;
        trial.settings.run.requests = small(whole(requests.clamp(100.0, MAX_TRIAL_REQUESTS)));
        simulate(&trial, seed)
    };
    let idle_rate = IDLE_REQUESTS * 1e6 / usual.latency_us["mean"].max(1.0);
    let idle = at(idle_rate.max(LEAST_RATE), requests / 4.0);
    let core_seconds = idle.server["service_cores"] / idle.server["requests_per_second"];
    let filling = f64::from(scenario.settings.primary_cores()) / core_seconds.max(1e-9);
    let meets = |results: &Results<f64>| {
        let limit =
            |name| idle.services.get(name).map_or(f64::MAX, |idle| TARGET_FACTOR * idle["mean"]);
        results.unstable.is_none()
            && results.services.iter().all(|(name, latency)| latency["p99"] <= limit(name))
    };
    let mut passes = |rate: f64| {
        let enough = rate * idle.latency_us["mean"] / 1e6 * LATENCIES_PER_TRIAL;
        meets(&at(rate, enough.max(requests / 2.0)))
    };
    // Something other than the cores may be the limit, and far lower.
    let mut high = 1.5 * filling;
    while !passes(high / SEARCH_RANGE) {
        high /= SEARCH_RANGE;
        if high < idle_rate {
            return 0.0;
        }
    }
    let mut low = high / SEARCH_RANGE;
    for _ in 0..SEARCH_STEPS {
        let rate = (low * high).sqrt();
        *(if passes(rate) { &mut low } else { &mut high }) = rate;
    }
    low
}
