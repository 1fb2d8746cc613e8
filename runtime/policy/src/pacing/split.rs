//! Divides a workflow's target among its steps, for the least energy.
//!
//! Choosing a frequency for each step is a multiple-choice knapsack. Time is counted in whole ticks
//! of the target, so keeping the cheapest choice for each length solves it exactly.

use super::frequencies::FrequencyTable;
use super::history::Forecast;

const TICKS: usize = 2000;
/// From one step's end to the next one's start, at a low frequency.
const HANDOVER_SECONDS: f64 = 100e-6;

#[derive(Clone, Debug)]
pub enum Flow<T> {
    Step(T),
    Series(Vec<Flow<T>>),
    /// It ends when its slowest branch does.
    Parallel(Vec<Flow<T>>),
}

/// What one step costs at one frequency.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    pub ticks: usize,
    pub energy: f64,
}

/// The Pareto frontier of time and energy for part of a flow, quickest first.
struct Frontier {
    /// Each with its index among a step's levels, or its indexes in the two parts.
    points: Vec<(Cost, [usize; 2])>,
    source: Source,
}

enum Source {
    Nothing,
    Step,
    Parts(Box<[Frontier; 2]>),
}

impl<T> Flow<T> {
    pub fn map<U>(&self, change: &mut impl FnMut(&T) -> U) -> Flow<U> {
        let mut each = |parts: &[Self]| parts.iter().map(|part| part.map(change)).collect();
        match self {
            Self::Series(parts) => Flow::Series(each(parts)),
            Self::Parallel(parts) => Flow::Parallel(each(parts)),
            Self::Step(step) => Flow::Step(change(step)),
        }
    }

    /// From start to end, given each step's time.
    pub fn length(&self, time: &impl Fn(&T) -> f64) -> f64 {
        match self {
            Self::Step(step) => time(step),
            Self::Series(parts) => parts.iter().map(|part| part.length(time)).sum(),
            Self::Parallel(parts) => parts.iter().map(|part| part.length(time)).fold(0.0, f64::max),
        }
    }

    pub fn steps(&self) -> usize {
        match self {
            Self::Step(_) => 1,
            Self::Series(parts) | Self::Parallel(parts) => parts.iter().map(Self::steps).sum(),
        }
    }
}

impl Frontier {
    fn of(flow: &Flow<Vec<Cost>>, budget: usize) -> Self {
        let fold = |parts: &[Flow<Vec<Cost>>], join: fn(usize, usize) -> usize| {
            let frontiers = parts.iter().map(|part| Self::of(part, budget));
            frontiers.reduce(|all, next| all.join(next, join, budget)).unwrap_or(Self {
                points: vec![(Cost { ticks: 0, energy: 0.0 }, [0; 2])],
                source: Source::Nothing,
            })
        };
        match flow {
            Flow::Series(parts) => fold(parts, |first, second| first + second),
            Flow::Parallel(parts) => fold(parts, usize::max),
            Flow::Step(costs) => {
                let choices = costs.iter().enumerate().map(|(level, &cost)| (cost, [level, 0]));
                Self { points: undominated(choices, budget), source: Source::Step }
            }
        }
    }

    fn join(self, other: Self, join: fn(usize, usize) -> usize, budget: usize) -> Self {
        let pairs = self.points.iter().enumerate().flat_map(|(first, (one, _))| {
            let pair = move |(second, (two, _)): (usize, &(Cost, _))| {
                let (ticks, energy) = (join(one.ticks, two.ticks), one.energy + two.energy);
                (Cost { ticks, energy }, [first, second])
            };
            other.points.iter().enumerate().map(pair)
        });
        Self { points: undominated(pairs, budget), source: Source::Parts([self, other].into()) }
    }

    fn trace(&self, point: usize, levels: &mut Vec<usize>) {
        let from = self.points[point].1;
        match &self.source {
            Source::Nothing => {}
            Source::Step => levels.push(from[0]),
            Source::Parts(parts) => {
                parts.iter().zip(from).for_each(|(it, at)| it.trace(at, levels))
            }
        }
    }
}

fn undominated(
    choices: impl Iterator<Item = (Cost, [usize; 2])>,
    budget: usize,
) -> Vec<(Cost, [usize; 2])> {
    let mut best = vec![(Cost { ticks: 0, energy: f64::INFINITY }, [0; 2]); budget + 1];
    choices.for_each(|choice| {
        if let Some(known) = best.get_mut(choice.0.ticks).filter(|it| choice.0.energy < it.0.energy)
        {
            *known = choice;
        }
    });
    let mut least = f64::INFINITY;
    best.retain(|(cost, _)| {
        let is_cheaper = cost.energy < least;
        least = least.min(cost.energy);
        is_cheaper
    });
    best
}

/// Each step's level, in order, for the least energy within the budget. `None` if nothing fits.
pub(crate) fn cheapest(table: &Flow<Vec<Cost>>, budget: usize) -> Option<Vec<usize>> {
    let (frontier, mut levels) = (Frontier::of(table, budget), Vec::new());
    frontier.trace(frontier.points.len().checked_sub(1)?, &mut levels);
    Some(levels)
}

/// When each step is due, in order, as a share of the target. Since they count from the workflow's
/// start, a step that ends early leaves its slack to the next.
pub fn deadlines(
    flow: &Flow<Forecast>,
    frequencies: &FrequencyTable,
    target_seconds: f64,
) -> Vec<f64> {
    let switch = f64::from(frequencies.switch_us) / 1e6;
    let seconds = |step: &Forecast, level| {
        let delay = step.running.mean * (step.stretch(frequencies.slowness(level)) - 1.0);
        step.best()
            + delay
            + HANDOVER_SECONDS
            + if level == frequencies.top() { 0.0 } else { switch }
    };
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is clamped")]
    let cost = |step: &Forecast, level: usize| Cost {
        ticks: (seconds(step, level) / target_seconds * TICKS as f64).ceil().clamp(1.0, 1e9)
            as usize,
        energy: step.running.mean
            * step.stretch(frequencies.slowness(level))
            * frequencies.levels[level].power,
    };
    let table =
        flow.map(&mut |step| (0..=frequencies.top()).map(|level| cost(step, level)).collect());
    let mut levels = cheapest(&table, TICKS).unwrap_or_default().into_iter();
    let times = flow.map(&mut |step| seconds(step, levels.next().unwrap_or(frequencies.top())));
    let mut shares = Vec::new();
    stretch_over(&times, 0.0, 1.0, &mut shares);
    shares
}

/// Shares the leftover time among the steps by their length. It covers their waits for a core.
fn stretch_over(times: &Flow<f64>, mut start: f64, end: f64, shares: &mut Vec<f64>) {
    match times {
        Flow::Step(_) => shares.push(end),
        Flow::Parallel(parts) => parts.iter().for_each(|it| stretch_over(it, start, end, shares)),
        Flow::Series(parts) => {
            let scale = (end - start) / times.length(&|&time| time).max(f64::MIN_POSITIVE);
            for part in parts {
                let next = start + scale * part.length(&|&time| time);
                stretch_over(part, start, next, shares);
                start = next;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::pacing::tests::{forecast, frequencies};

    fn flows() -> impl Strategy<Value = Flow<Vec<Cost>>> {
        let cost = (0..40_usize, 0..100_u32)
            .prop_map(|(ticks, energy)| Cost { ticks, energy: energy.into() });
        let step = prop::collection::vec(cost, 1..=4).prop_map(Flow::Step);
        let flow = step.prop_recursive(3, 7, 3, |inner| {
            let parts = || prop::collection::vec(inner.clone(), 0..=3);
            prop_oneof![parts().prop_map(Flow::Series), parts().prop_map(Flow::Parallel)]
        });
        flow.prop_filter("brute force must end", |flow| flow.steps() <= 8)
    }

    fn cost_of(table: &Flow<Vec<Cost>>, levels: &[usize]) -> (f64, f64) {
        let (mut levels, mut energy) = (levels.iter(), 0.0);
        let chosen = table.map(&mut |costs| {
            let cost = costs[*levels.next().unwrap()];
            energy += cost.energy;
            cost.ticks as f64
        });
        (chosen.length(&|&ticks| ticks), energy)
    }

    fn every_choice(table: &Flow<Vec<Cost>>) -> Vec<Vec<usize>> {
        let mut choices = vec![Vec::new()];
        table.map(&mut |costs| {
            let longer =
                |level| choices.iter().map(move |it: &Vec<_>| [&it[..], &[level]].concat());
            choices = (0..costs.len()).flat_map(longer).collect();
        });
        choices
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..Default::default() })]

        #[test]
        fn the_split_equals_brute_force(table in flows(), budget in 0..120_usize) {
            let costs = every_choice(&table).into_iter().map(|levels| cost_of(&table, &levels));
            let fitting = costs.filter(|&(ticks, _)| ticks <= budget as f64);
            let least = fitting.map(|(_, energy)| energy).min_by(f64::total_cmp);
            let found = cheapest(&table, budget).map(|levels| cost_of(&table, &levels));
            prop_assert_eq!(found.map(|(_, energy)| energy), least);
            prop_assert!(found.is_none_or(|(ticks, _)| ticks <= budget as f64));
        }
    }

    #[test]
    fn scarce_slack_goes_to_the_step_that_saves_most_by_it() {
        let step = |sensitivity| Flow::Step(Forecast { sensitivity, ..forecast(100) });
        let flow = Flow::Series(vec![step(1.0), step(0.2)]);
        let [first, last] = deadlines(&flow, &frequencies(1), 0.245)[..] else {
            panic!("two steps")
        };
        assert!(first < 0.45 && (last - 1.0).abs() < 1e-9, "{first}");
    }

    #[test]
    fn branches_share_a_deadline_and_an_unreachable_target_is_split_by_length() {
        let [short, long] = [100, 300].map(|ms| Flow::Step(forecast(ms)));
        let flow = Flow::Series(vec![Flow::Parallel(vec![short.clone(), long]), short]);
        let shares = deadlines(&flow, &frequencies(1), 0.001);
        assert!(shares[0] == shares[1] && (shares[0] - 0.75).abs() < 0.01, "{shares:?}");
    }
}
