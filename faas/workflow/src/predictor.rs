//! Guesses at what a stage will answer, and whom a function will call. Only committed work is
//! ever shown to these.

use std::hash::BuildHasher;
use std::time::Duration;

use bytes::Bytes;
use faas_types::activation::Status;
use faas_types::json::is_same;
use faas_types::name::FullName;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::answer::Answer;
use super::form::Form;
use super::value;

/// As in SpecFaaS, what goes one way between 40 and 60% of the time is not guessed at.
const LIKELY: f32 = 0.6;
/// Odds are a mean of about this many outcomes.
const MEMORY: u8 = 32;
/// For a stage shorter than this, speculation saves less than a filter and a squash cost.
pub const BRIEF: Duration = Duration::from_millis(1);
/// A stage is taken to be brief until it has been long this many times in a row.
const LONG_RUNS: u8 = 3;
/// Speculation itself can make a brief stage long, so now and then it is tried alone.
const RUNS_BETWEEN_TRIALS: u8 = 32;
const MAX_PATHS: usize = 256;
const MAX_USUAL_BYTES: usize = 4096;
pub const MAX_CALLEES: usize = 16;

#[derive(Clone, Copy, Debug)]
struct Odds {
    chance: f32,
    weight: u8,
}

impl Odds {
    /// The prior counts as two outcomes.
    const fn from(chance: f32) -> Self {
        Self { chance, weight: 2 }
    }

    fn learn(&mut self, has_happened: bool) {
        self.weight = (self.weight + 1).min(MEMORY);
        self.chance += (f32::from(has_happened) - self.chance) / f32::from(self.weight);
    }
}

#[derive(Clone, Debug)]
pub struct Guess {
    pub answer: Answer,
    pub chance: f32,
}

/// What the predictor needs to know of a stage. The fields are those of its task and its site.
pub(super) struct Query<'a> {
    pub(super) site: usize,
    pub(super) path: u64,
    pub(super) input: &'a Bytes,
    pub(super) form: Form,
    pub(super) is_inline: bool,
    pub(super) is_test: bool,
}

impl Query<'_> {
    /// Which way a branch goes on this answer, unless it fails.
    fn decision(&self, answer: &Answer) -> Option<bool> {
        let params =
            if self.is_inline { value::member(&answer.result, "params")? } else { &answer.result };
        let holds = || self.form.holds(&value::boxed(answer.result.slice_ref(params)));
        (answer.status == Status::Success).then(holds)
    }

    /// An answer that makes the branch go this way.
    fn deciding(&self, truth: bool) -> Answer {
        let params = value::boolean(truth);
        let result =
            if self.is_inline { value::object([("params", Some(&*params))]) } else { params };
        Answer { status: Status::Success, result }
    }
}

#[derive(Clone, Debug)]
struct SiteStats {
    /// The chance that the stage answers as it last did to the same input.
    repeats: Odds,
    /// The chance that it answers as it did last time, whatever the input.
    is_constant: Odds,
    /// Its last answer, with a hash of the input.
    last: Option<(u64, Answer)>,
    passes_input: Odds,
    /// The chance that its test holds, for each path that has led to it.
    branches: FxHashMap<u64, Odds>,
    most_visits: usize,
    /// How many long runs it has had since its last brief one.
    long_runs: u8,
    /// Its longest recent run on another node. Each shorter run shrinks this.
    longest: Option<Duration>,
}

/// The statistics of each site of one workflow.
#[derive(Debug)]
pub struct Predictor(Vec<SiteStats>);

impl Predictor {
    pub(super) fn new(sites: usize) -> Self {
        let stats = SiteStats {
            repeats: Odds::from(0.9),
            is_constant: Odds::from(0.25),
            last: None,
            passes_input: Odds::from(0.25),
            branches: FxHashMap::default(),
            most_visits: 0,
            long_runs: 0,
            longest: None,
        };
        Self(vec![stats; sites])
    }

    /// `recalled` is what it last answered to this input.
    pub(super) fn guess(&self, stage: &Query<'_>, recalled: Option<&Answer>) -> Option<Guess> {
        let stats = &self.0[stage.site];
        let guess = |answer: Option<&Answer>, odds: Odds| {
            Some(Guess { answer: answer?.clone(), chance: odds.chance })
        };
        let branch = stats.branches.get(&stage.path).map(|odds| Guess {
            answer: stage.deciding(odds.chance > 0.5),
            chance: odds.chance.max(1.0 - odds.chance),
        });
        let same = Answer { status: Status::Success, result: stage.input.clone() };
        let all = [
            branch,
            guess(stats.last.as_ref().map(|(_, last)| last), stats.is_constant),
            guess(Some(&same), stats.passes_input),
            guess(recalled, stats.repeats),
        ];
        all.into_iter()
            .flatten()
            .filter(|it| it.chance >= LIKELY)
            .max_by(|a, b| a.chance.total_cmp(&b.chance))
    }

    pub(super) fn learn(&mut self, stage: &Query<'_>, recalled: Option<&Answer>, answer: &Answer) {
        let stats = &mut self.0[stage.site];
        let decision = stage.decision(answer).filter(|_| stage.is_test);
        let agrees = |earlier: &Answer| {
            earlier == answer || decision.is_some() && stage.decision(earlier) == decision
        };
        recalled.into_iter().for_each(|earlier| stats.repeats.learn(agrees(earlier)));
        if let Some(truth) = decision {
            if stats.branches.len() == MAX_PATHS && !stats.branches.contains_key(&stage.path) {
                stats.branches.clear();
            }
            return stats.branches.entry(stage.path).or_insert(Odds::from(0.5)).learn(truth);
        }
        // The same answer to the same input says nothing of other inputs.
        let input = FxBuildHasher.hash_one(stage.input);
        if let Some((_, last)) = stats.last.as_ref().filter(|(earlier, _)| *earlier != input) {
            stats.is_constant.learn(last == answer);
        }
        stats.passes_input.learn(is_same(&answer.result, stage.input));
        stats.last = (answer.result.len() <= MAX_USUAL_BYTES).then(|| (input, answer.clone()));
    }

    pub(super) fn note_time(&mut self, site: usize, time: Duration) {
        let runs = &mut self.0[site].long_runs;
        *runs = match *runs {
            _ if time < BRIEF => 0,
            RUNS_BETWEEN_TRIALS => LONG_RUNS - 1,
            runs => runs + 1,
        };
    }

    pub fn is_brief(&self, site: usize) -> bool {
        self.0[site].long_runs < LONG_RUNS
    }

    pub fn note_length(&mut self, site: usize, time: Duration) {
        let longest = &mut self.0[site].longest;
        *longest = Some(longest.map_or(time, |old| time.max(old - old / u32::from(MEMORY))));
    }

    pub fn longest(&self, site: usize) -> Option<Duration> {
        self.0[site].longest
    }

    pub fn note_visits(&mut self, site: usize, visits: usize) {
        self.0[site].most_visits = self.0[site].most_visits.max(visits);
    }

    /// The most times that one run has come to a site.
    pub fn most_visits(&self, site: usize) -> usize {
        self.0[site].most_visits
    }

    /// How often a site's test holds, on each path that has led to it.
    pub(crate) fn branch_chances(&self, site: usize) -> Vec<f32> {
        let mut chances: Vec<_> = self.0[site].branches.values().map(|it| it.chance).collect();
        chances.sort_by(f32::total_cmp);
        chances
    }
}

/// An action's name, and its payload.
pub type Callee = (FullName, Bytes);

/// The calls that a function makes, in the order that they were first seen.
#[derive(Clone, Debug, Default)]
pub struct Callees(Vec<(Callee, Odds)>);

impl Callees {
    /// `first_chance` is for a call that has not been seen before.
    pub fn learn(&mut self, mut made: Vec<Callee>, first_chance: f32) {
        for (callee, odds) in &mut self.0 {
            let found = made.iter().position(|call| call == callee);
            odds.learn(found.map(|index| made.remove(index)).is_some());
        }
        self.0.retain(|(_, odds)| odds.chance >= first_chance / 2.0 + 0.2);
        let room = MAX_CALLEES - self.0.len();
        self.0.extend(made.into_iter().take(room).map(|call| (call, Odds::from(first_chance))));
    }

    pub fn likely(&self) -> Vec<Callee> {
        let likely = self.0.iter().filter(|(_, odds)| odds.chance >= LIKELY);
        likely.map(|(callee, _)| callee.clone()).collect()
    }

    pub fn size_bytes(&self) -> usize {
        self.0.iter().map(|((name, payload), _)| 96 + name.name.len() + payload.len()).sum()
    }
}

/// How many stages may run ahead, when the node's cores are this busy. The steps are SpecFaaS's,
/// and a last one stops it where every wasted cycle would delay another call.
pub fn depth_at(load: f32, most: u8) -> usize {
    let allowed = match load {
        ..0.6 => most,
        ..0.7 => 6,
        ..0.8 => 5,
        ..0.9 => 4,
        _ => 0,
    };
    allowed.min(most).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn depth_only_shrinks_as_load_grows() {
        let depths = [0.0, 0.65, 0.75, 0.85, 0.95].map(|load| depth_at(load, 12));
        assert_eq!((depths, depth_at(0.65, 2)), ([12, 6, 5, 4, 0], 2));
    }

    #[test]
    fn a_call_is_expected_while_it_is_mostly_made() {
        let call = |name| (FullName::new("guest", name), Bytes::new());
        let mut callees = Callees::default();
        for round in 0..40 {
            let made = [
                Some("always"),
                (round % 10 > 0).then_some("mostly"),
                (round % 4 == 0).then_some("seldom"),
            ];
            callees.learn(made.into_iter().flatten().map(call).collect(), 0.35);
        }
        assert_eq!(callees.likely(), [call("always"), call("mostly")]);
    }
}
