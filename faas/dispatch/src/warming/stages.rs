//! Picks when to load each stage of a workflow, by Monte Carlo over its measured times.

use std::collections::VecDeque;

use manx_policy::pacing::split::Flow;

/// Older samples are dropped, which follows drift.
const SAMPLES: usize = 32;
const RUNS: usize = 400;
/// The risks that are tried, least first. A risk is the share of runs whose stage loads too late.
const RISKS: [f64; 11] = [0.0, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 0.95];

/// The latest times that something took, in seconds.
#[derive(Clone, Debug, Default)]
pub(crate) struct Samples(VecDeque<f64>);

impl Samples {
    pub(crate) fn add(&mut self, seconds: f64) {
        self.0.truncate(SAMPLES - 1);
        self.0.push_front(seconds);
    }

    fn draw(&self, random: &mut fastrand::Rng) -> f64 {
        random.choice(&self.0).copied().unwrap_or(0.0)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Stage {
    pub(crate) loads: Samples,
    pub(crate) runs: Samples,
    pub is_loaded: bool,
    pub(crate) mib: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Goal {
    /// How much longer the mean and the p99 may be than with every stage loaded at once, as a share.
    pub lateness: f64,
    /// In seconds. No lateness is allowed beyond it.
    pub target: Option<f64>,
    /// The share of memory-time that is spent loading and running.
    pub utilisation: f64,
}

/// One stage in one simulated run.
#[derive(Clone, Copy)]
struct Draw {
    load: f64,
    run: f64,
}

struct Simulation {
    /// Of indexes into `stages`.
    flow: Flow<usize>,
    stages: Vec<Stage>,
    runs: Vec<Vec<Draw>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Figures {
    pub(super) p99: f64,
    mean: f64,
    pub(super) busy_mib_seconds: f64,
    pub(super) mib_seconds: f64,
}

fn quantile(values: &mut [f64], share: f64) -> f64 {
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
    let rank = (share * (values.len() - 1) as f64).round() as usize;
    *values.select_nth_unstable_by(rank, f64::total_cmp).1
}

/// When the flow ends. `step` is given a stage and when it is reached, and says when that ends.
fn walk(flow: &Flow<usize>, start: f64, step: &mut impl FnMut(usize, f64) -> f64) -> f64 {
    match flow {
        Flow::Step(index) => step(*index, start),
        Flow::Series(parts) => parts.iter().fold(start, |at, part| walk(part, at, step)),
        Flow::Parallel(parts) => {
            parts.iter().map(|part| walk(part, start, step)).fold(start, f64::max)
        }
    }
}

impl Simulation {
    fn new(flow: &Flow<Stage>, seed: u64) -> Self {
        let (mut stages, random) = (Vec::new(), &mut fastrand::Rng::with_seed(seed));
        let flow = flow.map(&mut |stage| {
            stages.push(stage.clone());
            stages.len() - 1
        });
        let mut draw = |stage: &Stage| Draw {
            load: if stage.is_loaded { 0.0 } else { stage.loads.draw(random) },
            run: stage.runs.draw(random),
        };
        let runs = (0..RUNS).map(|_| stages.iter().map(&mut draw).collect()).collect();
        Self { flow, stages, runs }
    }

    /// For each stage and run, the latest start of its load that would keep nothing waiting.
    fn last_moments(&self) -> Vec<Vec<f64>> {
        let mut moments = vec![Vec::new(); self.stages.len()];
        for draws in &self.runs {
            walk(&self.flow, 0.0, &mut |index, reached| {
                let Draw { load, run } = draws[index];
                moments[index].push((reached - load).max(0.0));
                reached.max(load) + run
            });
        }
        moments
    }

    fn figures(&self, delays: &[f64]) -> Figures {
        let (mut busy_mib_seconds, mut mib_seconds) = (0.0, 0.0);
        let latency = |draws: &Vec<Draw>| {
            walk(&self.flow, 0.0, &mut |index, reached| {
                let (Draw { load, run }, stage) = (draws[index], &self.stages[index]);
                // A stage that is reached before its time loads then.
                let began = if stage.is_loaded { reached } else { delays[index].min(reached) };
                let end = reached.max(began + load) + run;
                busy_mib_seconds += (load + run) * stage.mib;
                mib_seconds += (end - began) * stage.mib;
                end
            })
        };
        let mut latencies = Vec::from_iter(self.runs.iter().map(latency));
        let mean = latencies.iter().sum::<f64>() / RUNS as f64;
        Figures { p99: quantile(&mut latencies, 0.99), mean, busy_mib_seconds, mib_seconds }
    }
}

#[cfg(test)]
pub(super) fn figures(flow: &Flow<Stage>, delays: &[f64], seed: u64) -> Figures {
    Simulation::new(flow, seed).figures(delays)
}

/// Seconds from the workflow's start to each stage's load, in the flow's order.
///
/// Latency and utilisation both rise with the risk that is taken. So this takes the least risk that
/// reaches the utilisation, or else the most that keeps the latency.
pub fn delays(flow: &Flow<Stage>, goal: Goal) -> Vec<f64> {
    let simulation = Simulation::new(flow, 0);
    let mut chosen = vec![0.0; simulation.stages.len()];
    let mut figures = simulation.figures(&chosen);
    // The p99 alone would let every run but the slowest wait for its stages.
    let [allowed, mean] = [figures.p99, figures.mean].map(|it| it * (1.0 + goal.lateness));
    let allowed = goal.target.map_or(allowed, |target| allowed.min(target.max(figures.p99)));
    let mut moments = simulation.last_moments();
    for risk in RISKS {
        if figures.busy_mib_seconds >= goal.utilisation * figures.mib_seconds {
            break;
        }
        let delay = |(stage, moments): (&Stage, &mut Vec<f64>)| {
            if stage.loads.0.is_empty() { 0.0 } else { quantile(moments, risk) }
        };
        let delays = Vec::from_iter(simulation.stages.iter().zip(&mut moments).map(delay));
        figures = simulation.figures(&delays);
        // Sums of the same times in another order differ in their last bits.
        if figures.p99 > allowed + 1e-9 || figures.mean > mean + 1e-9 {
            break;
        }
        chosen = delays;
    }
    chosen
}
