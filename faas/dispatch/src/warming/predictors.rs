//! Light predictors of whether a function will be called in the next window.
//!
//! A function's age is the number of windows since the last in which it was called.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::chance::{Estimate, Tally};

/// Schedules repeat by the hour and by the day. These are their lengths in minutes.
pub(super) const PERIODS: [u32; 2] = [60, 1440];
/// The chance that a call falls in a given neighbour of its window.
const JITTER: f64 = 0.15;
/// What is left of each earlier gap's weight after a call, and of a loss after a window.
const GAPS_KEPT: f64 = 0.98;
const LOSS_KEPT: f64 = 0.998;
const MAX_GAPS: usize = 64;
/// Another predictor replaces the blend only if it explains the past 20 times better.
const EVIDENCE_NATS: f64 = 3.0;

#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Trigger {
    #[default]
    Http,
    Timer,
    Event,
    /// It is a stage of a workflow.
    Workflow,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Predictor {
    /// The mean of the next four.
    Blend,
    /// From the exact gaps that it has had.
    Gaps,
    /// From its rate at about this age.
    Rate,
    /// From whether it was called a period ago.
    Hourly,
    Daily,
    Network,
}

impl Predictor {
    const ALL: [Self; 6] =
        [Self::Blend, Self::Gaps, Self::Rate, Self::Hourly, Self::Daily, Self::Network];

    pub fn name(self) -> &'static str {
        ["blend", "gaps", "rate", "hourly", "daily", "network"][self as usize]
    }
}

/// How often functions were called after a longer silence than any in their own history. It is the
/// only evidence for a new function.
#[derive(Debug, Default)]
pub(super) struct Population(FxHashMap<(Trigger, u32), Tally>);

/// Whether a function was called one period before a window.
#[derive(Clone, Copy, Debug)]
enum PeriodAgo {
    Silent,
    /// In a neighbouring window.
    Near,
    Called,
}

#[derive(Debug, Default)]
pub(super) struct CallHistory {
    /// Whether it was called in each past window, the latest first.
    called: VecDeque<bool>,
    /// The gaps between its calls, in windows, each with its weight.
    gaps: Vec<(u32, f64)>,
    /// By [`band`].
    rates: Vec<Tally>,
    periodic: [[Tally; 3]; PERIODS.len()],
    /// Each predictor's loss, less the blend's over the same windows.
    regrets: [f64; Predictor::ALL.len()],
    predictions: [Option<Estimate>; Predictor::ALL.len()],
}

/// Ages 1, 2, 3 to 4, 5 to 8, and so on.
fn band(age: u32) -> usize {
    age.next_power_of_two().ilog2() as usize
}

impl CallHistory {
    /// For a function that has just had its first call.
    pub(super) fn new() -> Self {
        Self { called: [true].into(), ..Self::default() }
    }

    pub(super) fn has_recurred(&self) -> bool {
        !self.gaps.is_empty()
    }

    fn at_age(&self, age: u32) -> Tally {
        let weight = |fits: fn(&u32, &u32) -> bool| {
            self.gaps.iter().filter(|(gap, _)| fits(gap, &age)).map(|(_, weight)| weight).sum()
        };
        Tally { hits: weight(u32::eq), tries: weight(u32::ge) }
    }

    /// What happened one period before the next window.
    fn period_ago(&self, period: u32, age: u32) -> Option<PeriodAgo> {
        let ago = |windows: u32| self.called.get(windows as usize - 1).copied();
        let is_near = ago(period - 1)? || ago(period + 1) == Some(true);
        Some(match ago(period) {
            Some(true) => PeriodAgo::Called,
            // At age 1, the periodic call has probably just come early, so no other is expected.
            _ if is_near && age > 1 => PeriodAgo::Near,
            _ => PeriodAgo::Silent,
        })
    }

    fn add_gap(&mut self, age: u32) {
        self.gaps.iter_mut().for_each(|(_, weight)| *weight *= GAPS_KEPT);
        self.rates.iter_mut().for_each(|tally| tally.fade(GAPS_KEPT));
        for (gap, share) in
            [((age - 1).max(1), JITTER), (age, 1.0 - 2.0 * JITTER), (age + 1, JITTER)]
        {
            match self.gaps.iter_mut().find(|(known, _)| *known == gap) {
                Some((_, weight)) => *weight += share,
                None => self.gaps.push((gap, share)),
            }
        }
        if self.gaps.len() > MAX_GAPS {
            self.gaps.sort_by(|one, other| other.1.total_cmp(&one.1));
            self.gaps.truncate(MAX_GAPS);
        }
    }

    /// Learns from a window that has ended, in which the function had this age.
    pub(super) fn learn(
        &mut self,
        (trigger, age): (Trigger, u32),
        was_called: bool,
        population: &mut Population,
    ) {
        let predictions = std::mem::take(&mut self.predictions);
        let blend = predictions[Predictor::Blend as usize].map(|it| it.loss(was_called));
        for (regret, chance) in self.regrets.iter_mut().zip(predictions) {
            let excess = chance.zip(blend).map(|(it, blend)| it.loss(was_called) - blend);
            *regret = *regret * LOSS_KEPT + excess.unwrap_or(0.0);
        }
        if self.at_age(age).tries < 0.5 {
            population.0.entry((trigger, age)).or_default().add(was_called);
        }
        self.rates.resize(self.rates.len().max(band(age) + 1), Tally::default());
        self.rates[band(age)].add(was_called);
        for (index, period) in PERIODS.into_iter().enumerate() {
            if let Some(period_ago) = self.period_ago(period, age) {
                let tally = &mut self.periodic[index][period_ago as usize];
                tally.fade(LOSS_KEPT);
                tally.add(was_called);
            }
        }
        if was_called {
            self.add_gap(age);
        }
        self.called.truncate(PERIODS[1] as usize);
        self.called.push_front(was_called);
    }

    /// The chance of a call in the next window, by the predictor that has done best.
    pub(super) fn predict(
        &mut self,
        (trigger, age): (Trigger, u32),
        population: &Population,
        network: Option<Estimate>,
    ) -> (Predictor, Estimate) {
        // With no scale to go by, the longer a silence has been the longer it will be.
        let unknown = 0.5 / f64::from(age + 1);
        let others = population.0.get(&(trigger, age)).copied().unwrap_or_default();
        let gaps = self.at_age(age).chance(others.chance(unknown, 4.0).mean, 1.0);
        let rate = self.rates.get(band(age)).copied().unwrap_or_default().chance(unknown, 2.0);
        let usual = Estimate::average(&[gaps, rate]).mean;
        let [hourly, daily] = [0, 1].map(|index| {
            let period_ago = self.period_ago(PERIODS[index], age)? as usize;
            let prior = [usual / 2.0, usual.max(JITTER), usual.max(0.5)][period_ago];
            Some(self.periodic[index][period_ago].chance(prior, 2.0))
        });
        let hourly = hourly.unwrap_or(gaps);
        let parts = [gaps, rate, hourly, daily.unwrap_or_default()];
        let blend = Estimate::average(&parts[..3 + usize::from(daily.is_some())]);
        self.predictions = [Some(blend), Some(gaps), Some(rate), Some(hourly), daily, network];
        let regret = |predictor: Predictor| match predictor {
            Predictor::Blend => -EVIDENCE_NATS,
            _ => self.regrets[predictor as usize],
        };
        let available =
            Predictor::ALL.into_iter().filter_map(|it| Some((it, self.predictions[it as usize]?)));
        let best = available.min_by(|one, other| regret(one.0).total_cmp(&regret(other.0)));
        best.expect("the blend always has a prediction")
    }
}
