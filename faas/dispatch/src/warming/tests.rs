use faas_config::warming::{Policy, Settings};
use manx_policy::pacing::split::Flow;
use proptest::prelude::*;

use super::planner::{Allocation, Forecast, Forecasts, FunctionId, Planner, WindowUsage};
use super::stages::{self, Goal, Stage};
use super::{Estimate, Predictor, Trigger};

const GOAL: Goal = Goal { lateness: 0.01, target: None, utilisation: 0.95 };

fn planner(policy: Policy, budget_mib: f64) -> Planner {
    Planner::new(&Settings { policy, ..Settings::default() }, 600, budget_mib)
}

fn usage(id: u64, peak: u32) -> WindowUsage {
    let (id, trigger, upstream) = (FunctionId(id), Trigger::Http, Vec::new());
    WindowUsage { id, calls: peak, peak, trigger, upstream, mib: 100.0, spare_mib: 10.0 }
}

/// One function's allocation for each window from the second.
fn follow(
    policy: Policy,
    called: &[bool],
    network: impl Fn(usize) -> Forecasts,
) -> Vec<Allocation> {
    let mut planner = planner(policy, 1e6);
    let step = |(window, &is_called): (usize, &bool)| {
        planner.end_window(&Vec::from_iter(is_called.then(|| usage(0, 1))));
        planner.plan(&network(window + 1))[0]
    };
    called.iter().enumerate().map(step).collect()
}

#[test]
fn a_timer_is_loaded_for_its_calls_and_little_else() {
    let called = Vec::from_iter((0..600).map(|window| window % 20 == 0));
    for (policy, is_warm, most) in
        [(Policy::KeepAlive, false, 10), (Policy::Histogram, true, 3), (Policy::Forecast, true, 4)]
    {
        let allocations = follow(policy, &called, |_| Forecasts::default());
        let last_period = &allocations[580..];
        assert_eq!(last_period[19].handlers > 0, is_warm, "{policy:?}");
        assert!(last_period.iter().filter(|it| it.handlers > 0).count() <= most, "{policy:?}");
    }
}

#[test]
fn the_network_is_followed_only_where_it_has_done_better() {
    let random = &mut fastrand::Rng::with_seed(1);
    let called = Vec::from_iter((0..300).map(|window| window == 0 || random.f64() < 0.1));
    for is_right in [true, false] {
        let network = |window: usize| {
            let mean = if (called.get(window) == Some(&true)) == is_right { 0.99 } else { 0.01 };
            let [chance, peak] = [mean, 1.0].map(|mean| Estimate { mean, spread: 0.0 });
            Forecasts::from_iter([(FunctionId(0), Forecast { chance, peak })])
        };
        let allocations = follow(Policy::Forecast, &called, network);
        assert_eq!(allocations[299].forecast.unwrap().0 == Predictor::Network, is_right);
    }
}

#[test]
fn a_daily_call_is_found() {
    let hours = [0, 200, 530, 540, 1111];
    let called = Vec::from_iter((0..4 * 1440).map(|window| hours.contains(&(window % 1440))));
    let allocations = follow(Policy::Forecast, &called, |_| Forecasts::default());
    assert!(hours.iter().all(|hour| allocations[3 * 1440 + hour - 1].handlers > 0));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), cases: 32, ..ProptestConfig::default() })]

    #[test]
    fn no_plan_passes_the_budget(
        windows in prop::collection::vec(prop::collection::vec(0_u32..9, 6), 1..40),
        budget_mib in 0.0..800.0,
        policy in prop::sample::select(&Policy::ALL[..]),
    ) {
        let mut planner = planner(policy, budget_mib);
        for peaks in windows {
            let called = (0..).zip(peaks).filter(|&(_, peak)| peak > 0);
            planner.end_window(&Vec::from_iter(called.map(|(id, peak)| usage(id, peak))));
            let mib = |it: &Allocation| if it.handlers == 0 { 0 } else { 90 + 10 * it.handlers };
            let planned: u32 = planner.plan(&Forecasts::default()).iter().map(mib).sum();
            prop_assert!(f64::from(planned) <= budget_mib);
        }
    }
}

/// Its times are within a fifth of these.
fn measure(stage: &mut Stage, load: f64, run: f64, random: &mut fastrand::Rng) {
    for _ in 0..32 {
        stage.loads.add(load * (0.8 + 0.4 * random.f64()));
        stage.runs.add(run * (0.8 + 0.4 * random.f64()));
    }
}

/// A stage, two side by side, and a last.
fn diamond(seed: u64, pasts: &[f64]) -> Flow<Stage> {
    let random = &mut fastrand::Rng::with_seed(seed);
    let mut step = || {
        let mut stage = Stage { mib: 50.0, ..Stage::default() };
        pasts.iter().for_each(|&run| measure(&mut stage, 0.3, run, random));
        Flow::Step(stage)
    };
    Flow::Series(vec![step(), Flow::Parallel(vec![step(), step()]), step()])
}

#[test]
fn delays_save_memory_on_times_that_they_were_not_fitted_to() {
    for seed in 0..10 {
        let (delays, future) =
            (stages::delays(&diamond(seed, &[1.0]), GOAL), diamond(!seed, &[1.0]));
        let [timed, at_once] = [&delays[..], &[0.0; 4]].map(|it| stages::figures(&future, it, 7));
        assert!(timed.mib_seconds < 0.85 * at_once.mib_seconds, "{timed:?} {at_once:?}");
        assert!(timed.p99 < 1.05 * at_once.p99, "{timed:?} {at_once:?}");
    }
}

#[test]
fn delays_follow_drift_and_their_goal() {
    let last = |pasts, goal| stages::delays(&diamond(0, pasts), goal)[3];
    assert!(last(&[1.0], GOAL) > 1.4);
    assert!(last(&[1.0, 0.4], GOAL) < 0.9);
    assert_eq!(last(&[1.0], Goal { utilisation: 0.3, ..GOAL }), 0.0);
    assert_eq!(last(&[], GOAL), 0.0);
    let greedy = Goal { lateness: 0.5, utilisation: 1.0, ..GOAL };
    assert!(last(&[1.0], Goal { target: Some(0.1), ..greedy }) < last(&[1.0], greedy));
}
