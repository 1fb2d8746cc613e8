//! One server's admission of boosts, and the loop that keeps them within its share.
//!
//! Each decision subtracts the boosts' estimated cost from the measured draw, and hands what the
//! share leaves to the candidates in order of priority, in whole steps. If boosts cost more than
//! was estimated, the next reading shows it as regular draw, and steps are taken back.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::fmt;

use manx_types::{CoreId, CoreSet, Khz};
use serde::{Deserialize, Serialize};

use super::calendar::WeekTime;
use super::explorer::Explorer;
use super::history::{History, PowerDraw, SLOT_SECONDS};
use super::ledger::Ledger;
use super::limiter::Backstop;
use crate::pacing::frequencies::PowerLaw;

const STEP_KHZ: u32 = 100_000;
/// This part of the share is left unused when raising, so that noise does not force a cut at once.
const BUFFER: f64 = 0.01;
/// The buffer where RAPL's limits enforce the share. Boosts stop short of where those slow all
/// work.
const BACKSTOP_BUFFER: f64 = 0.04;
/// While RAPL is throttling, the draw does not show by how much the boosts are too dear. They are
/// cut by this part of the share in each of the sensor's lags.
const THROTTLED_CUT: f64 = 0.03;
/// After a cut, frequencies rise a step at a time for this many of the sensor's lags.
const CAUTION_LAGS: f64 = 10.0;
/// Costs are remembered for this long beyond the sensor's lag, which grows as a reading ages.
const SPARE_MEMORY_SECONDS: f64 = 15.0;

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Priority {
    Metric,
    Deadline,
    Schedule,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// Its cores' frequency cannot be set, or cannot pass the sustained one.
    NoRange,
    NoReading,
    NoShare,
    Power,
    PredictedPower,
    Lifetime,
    NoLedger,
}

#[derive(Clone, Debug)]
pub struct BoostLimits {
    /// The sustained frequency first, each with what it adds to a busy core in watts.
    steps: Vec<(Khz, f64)>,
    pub allowance_seconds: f64,
    pub lookahead_seconds: u32,
    /// The longest time between two decisions.
    pub horizon_seconds: f64,
    pub explores: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// Identifies the workload from one decision to the next.
    pub key: u64,
    pub priority: Priority,
    /// Every thread whose clock would rise.
    pub cores: CoreSet,
    pub physical_cores: f64,
    /// The share of the time that they work.
    pub busy: f64,
    /// Above zero for a schedule that is yet to begin.
    pub starts_in_seconds: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub watts: f64,
    /// The reading may not yet show a change that was made less than this long ago.
    pub lag_seconds: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    /// Seconds on a steady clock.
    pub now: f64,
    pub at: WeekTime,
    pub reading: Option<Reading>,
    pub share_watts: Option<f64>,
    pub backstop: Backstop,
    pub candidates: &'a [Candidate],
    /// Seconds of this epoch that schedules will need on some cores.
    pub reserved: &'a [(CoreSet, f64)],
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Decision {
    pub khz: Option<Khz>,
    /// What the candidate will run out of, and in how many seconds. That is zero for a refusal.
    pub shortage: Option<(Reason, f64)>,
}

#[derive(Clone, Debug, Default)]
pub struct Governor {
    pub ledger: Ledger,
    pub history: History,
    pub explorer: Explorer,
    /// As of the last decision.
    pub boosted: CoreSet,
    pub present: Option<PowerDraw>,
    /// The history has a new slot.
    pub has_learnt: bool,
    /// The key and the frequency step of each granted candidate, oldest first.
    held: Vec<(u64, usize)>,
    /// Earlier values of `cost_watts`, each after the time at which it was replaced. That is what
    /// the grants cost if their cores are always busy.
    costs: VecDeque<(f64, f64)>,
    cost_watts: f64,
    /// What the grants cost, given how busy their cores were.
    likely_watts: f64,
    decided_at: Option<f64>,
    cut_at: Option<f64>,
}

/// Watts that are left for boosts.
struct Headroom {
    keeping: f64,
    raising: f64,
    /// For new boosts, going by the draw that the history predicts.
    admitting: f64,
    /// The most steps that a candidate may rise.
    rise: usize,
}

impl BoostLimits {
    /// `core_watts` is what a busy core adds between `sustained` and `top`.
    pub fn new(sustained: Khz, top: Khz, core_watts: f64, allowance_seconds: f64) -> Self {
        let (law, top) = (PowerLaw::default(), top.max(sustained));
        let base = law.added(sustained, top);
        let above = (sustained.0..top.0).step_by(STEP_KHZ as usize);
        let step = |below: u32| {
            let khz = Khz(below + STEP_KHZ).min(top);
            (khz, core_watts * (law.added(khz, top) - base) / (1.0 - base))
        };
        Self {
            steps: [(sustained, 0.0)].into_iter().chain(above.map(step)).collect(),
            allowance_seconds,
            lookahead_seconds: 0,
            horizon_seconds: 0.0,
            explores: false,
        }
    }

    /// The frequencies, each with the watts that it adds to a busy core.
    pub fn steps(&self) -> &[(Khz, f64)] {
        &self.steps
    }

    fn top(&self) -> usize {
        self.steps.len() - 1
    }

    fn cost(&self, candidate: &Candidate, step: usize) -> f64 {
        candidate.physical_cores * self.steps[step].1
    }

    fn highest_within(&self, candidate: &Candidate, watts: f64) -> usize {
        (1..=self.top()).rfind(|&step| self.cost(candidate, step) <= watts).unwrap_or(0)
    }
}

impl Governor {
    /// What this server will draw and want in the next minutes, for the rack's coordinator.
    pub fn forecast(&self, at: WeekTime) -> Option<PowerDraw> {
        let predicted = [at, at.after(SLOT_SECONDS)].map(|at| self.history.predict(at));
        predicted.into_iter().chain([self.present]).flatten().reduce(PowerDraw::max)
    }

    /// A core's remaining boost time, less what schedules have reserved.
    pub fn spare_seconds(
        &self,
        limits: &BoostLimits,
        core: CoreId,
        reserved: &[(CoreSet, f64)],
    ) -> f64 {
        let taken = reserved.iter().filter(|(cores, _)| cores.contains(core));
        self.ledger.left_seconds(core, limits.allowance_seconds) - taken.map(|it| it.1).sum::<f64>()
    }

    /// Charges the boosted cores for the time since the last call, and returns that time.
    pub fn settle(&mut self, now: f64, allowance_seconds: f64) -> f64 {
        let seconds = self.decided_at.replace(now).map_or(0.0, |then| now - then);
        self.ledger.pass(seconds, self.boosted, allowance_seconds);
        seconds
    }

    /// Drops every grant, as when the last decision could not be carried out.
    pub fn withdraw(&mut self) {
        (self.boosted, self.cost_watts, self.likely_watts) = (CoreSet::default(), 0.0, 0.0);
        self.held.clear();
    }

    /// Gives a decision for each candidate, in their order.
    pub fn decide(
        &mut self,
        limits: &BoostLimits,
        inputs: &Inputs<'_>,
        decisions: &mut Vec<Decision>,
    ) {
        let seconds = self.settle(inputs.now, limits.allowance_seconds);
        self.learn(limits, inputs, seconds);
        let mut headroom = self.headroom(inputs);
        let earlier = std::mem::take(&mut self.held);
        let rank =
            |candidate: &Candidate| earlier.iter().position(|&(key, _)| key == candidate.key);
        let mut order = Vec::from_iter(inputs.candidates.iter().enumerate());
        order.sort_by_key(|(_, candidate)| {
            (Reverse(candidate.priority), rank(candidate).unwrap_or(usize::MAX))
        });

        decisions.clear();
        decisions.resize(inputs.candidates.len(), Decision::default());
        let (cost_before, mut is_short) = (self.cost_watts, false);
        self.withdraw();
        for (index, candidate) in order {
            let held = rank(candidate).map_or(0, |rank| earlier[rank].1.min(limits.top()));
            let spare = self.spare_of(limits, candidate, inputs.reserved);
            let step = match &mut headroom {
                _ if limits.top() == 0 || candidate.cores.is_empty() => Err(Reason::NoRange),
                Err(reason) => Err(*reason),
                Ok(_) if spare < limits.horizon_seconds => Err(Reason::Lifetime),
                Ok(_) if candidate.starts_in_seconds > 0 => Ok(0),
                Ok(headroom) => headroom.give(limits, candidate, held),
            };
            is_short |= matches!(step, Err(Reason::Power | Reason::PredictedPower))
                || step.is_ok_and(|step| (1..limits.top()).contains(&step));
            decisions[index] = match step {
                Err(reason) => Decision {
                    khz: None,
                    shortage: Some((reason, candidate.starts_in_seconds.into())),
                },
                Ok(step) => Decision {
                    khz: (step > 0).then(|| limits.steps[step].0),
                    shortage: self.next_shortage(limits, inputs, candidate, spare),
                },
            };
            if let Ok(step @ 1..) = step {
                self.held.push((candidate.key, step));
                self.boosted |= candidate.cores;
                self.cost_watts += limits.cost(candidate, step);
                self.likely_watts += limits.cost(candidate, step) * candidate.busy;
            }
        }
        if self.cost_watts != cost_before {
            self.costs.push_back((inputs.now, cost_before));
            self.cut_at =
                (is_short && self.cost_watts < cost_before).then_some(inputs.now).or(self.cut_at);
        }
        self.explorer.advance(inputs.now, is_short && limits.explores);
    }

    fn learn(&mut self, limits: &BoostLimits, inputs: &Inputs<'_>, seconds: f64) {
        let begun = inputs.candidates.iter().filter(|candidate| candidate.starts_in_seconds == 0);
        let wanted_watts = begun.map(|candidate| limits.cost(candidate, limits.top())).sum();
        self.present = inputs.reading.map(|reading| PowerDraw {
            regular_watts: (reading.watts - self.likely_watts).max(0.0),
            wanted_watts,
        });
        if let Some(draw) = self.present {
            self.has_learnt |= self.history.record(inputs.at, draw, seconds);
        }
    }

    fn limit_watts(&self, inputs: &Inputs<'_>) -> Option<f64> {
        inputs.share_watts.map(|share| share + self.explorer.extra_watts())
    }

    fn headroom(&mut self, inputs: &Inputs<'_>) -> Result<Headroom, Reason> {
        let memory = inputs.reading.map_or(0.0, |it| it.lag_seconds) + SPARE_MEMORY_SECONDS;
        while self.costs.front().is_some_and(|&(until, _)| until < inputs.now - memory) {
            self.costs.pop_front();
        }
        let reading = inputs.reading.ok_or(Reason::NoReading)?;
        let limit = self.limit_watts(inputs).ok_or(Reason::NoShare)?;
        // The reading may show any of the costs within its lag, so neither a rise nor a cut is made
        // twice for one cause.
        let recent = self.costs.iter().filter(|it| it.0 > inputs.now - reading.lag_seconds);
        let widen = |(least, most): (f64, f64), it: &(f64, f64)| (least.min(it.1), most.max(it.1));
        let (least, most) = recent.fold((self.cost_watts, self.cost_watts), widen);
        let caution = CAUTION_LAGS * reading.lag_seconds;
        let predicted = self.history.predict(inputs.at);
        let (watts, buffer) = match inputs.backstop {
            Backstop::Absent => (reading.watts, BUFFER),
            Backstop::Ready => (reading.watts, BACKSTOP_BUFFER),
            Backstop::Throttling => {
                (reading.watts.max(limit * (1.0 + THROTTLED_CUT)), BACKSTOP_BUFFER)
            }
        };
        Ok(Headroom {
            keeping: limit - (watts - most),
            raising: limit * (1.0 - buffer) - (watts - least),
            admitting: predicted.map_or(f64::INFINITY, |draw| limit - draw.regular_watts),
            rise: match self.cut_at {
                Some(then) if inputs.now < then + caution => usize::from(least == most),
                _ => usize::MAX,
            },
        })
    }

    /// How long the candidate's most worn core can still be boosted.
    fn spare_of(
        &self,
        limits: &BoostLimits,
        candidate: &Candidate,
        reserved: &[(CoreSet, f64)],
    ) -> f64 {
        let reserved = if candidate.priority == Priority::Schedule { &[] } else { reserved };
        let each = candidate.cores.iter().map(|core| self.spare_seconds(limits, core, reserved));
        each.fold(f64::INFINITY, f64::min)
    }

    /// What a candidate will run out of within the lookahead, once earlier candidates are served.
    fn next_shortage(
        &self,
        limits: &BoostLimits,
        inputs: &Inputs<'_>,
        candidate: &Candidate,
        spare_seconds: f64,
    ) -> Option<(Reason, f64)> {
        let (starts_in, lookahead) = (candidate.starts_in_seconds, limits.lookahead_seconds);
        let left_watts = self.limit_watts(inputs)? - self.cost_watts - limits.cost(candidate, 1);
        let is_over = |ahead: &u32| {
            let predicted = self.history.predict(inputs.at.after(*ahead));
            predicted.is_some_and(|draw| draw.regular_watts > left_watts)
        };
        let over_in = (starts_in.max(1)..=lookahead).step_by(SLOT_SECONDS as usize).find(is_over);
        let worn_in = Some(f64::from(starts_in) + spare_seconds)
            .filter(|&it| it <= self.ledger.renews_in_seconds().min(lookahead.into()));
        let both = [
            over_in.map(|ahead| (Reason::PredictedPower, f64::from(ahead))),
            worn_in.map(|ahead| (Reason::Lifetime, ahead)),
        ];
        both.into_iter().flatten().min_by(|one, other| one.1.total_cmp(&other.1))
    }
}

impl Headroom {
    fn give(
        &mut self,
        limits: &BoostLimits,
        candidate: &Candidate,
        held: usize,
    ) -> Result<usize, Reason> {
        let kept = held.min(limits.highest_within(candidate, self.keeping));
        let raised =
            limits.highest_within(candidate, self.raising).min(held.saturating_add(self.rise));
        let step = kept.max(raised);
        if step == 0 {
            return Err(Reason::Power);
        }
        if held == 0 && limits.cost(candidate, 1) > self.admitting {
            return Err(Reason::PredictedPower);
        }
        for watts in [&mut self.keeping, &mut self.raising, &mut self.admitting] {
            *watts -= limits.cost(candidate, step);
        }
        Ok(step)
    }
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::NoRange => "no_range",
            Self::NoReading => "no_reading",
            Self::NoShare => "no_share",
            Self::Power => "power",
            Self::PredictedPower => "predicted_power",
            Self::Lifetime => "lifetime",
            Self::NoLedger => "no_ledger",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::NoRange => "its cores cannot be set above the sustained frequency",
            Self::NoReading => "there is no reading of the server's power",
            Self::NoShare => "the rack has not yet given this server a share",
            Self::Power => "the server's share of power is used up",
            Self::PredictedPower => "the server usually needs its whole share at that time",
            Self::Lifetime => "its cores' lifetime budget is spent or reserved",
            Self::NoLedger => "the ledger of wear cannot be read or written",
        })
    }
}
