//! What a function's calls have taken, and so what the next will.

use manx_types::{Khz, MAX_FREQUENCY_LEVELS};
use serde::{Deserialize, Serialize};

use super::filter::Filter;

pub const FEATURES: usize = 12;
/// Numbers that describe a call's input. The logarithm of its time should be about linear in them.
pub type Features = [f64; FEATURES];

/// A function is unknown until it has had this many calls.
const CALLS_TO_KNOW: u64 = 8;
/// One call in 200 is this many deviations above the mean.
const HIGH_DEVIATIONS: f64 = 2.6;
/// Added to every time, so that zero has a logarithm and a few microseconds are a small error.
const GRAIN_SECONDS: f64 = 20e-6;
/// Longer than any call may run.
const LONGEST_SECONDS: f64 = 1e5;
/// Recent calls count for this much in a frequency's record.
const RECORD_WEIGHT: f64 = 0.05;
/// The fewest functions that two machines must share, to estimate how much their ratio varies.
const FEWEST_SHARED: usize = 2;

/// A time in seconds: its mean, and a figure that about one call in 200 exceeds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TimeEstimate {
    pub mean: f64,
    pub high: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Forecast {
    /// The time that it would take at the top frequency.
    pub running: TimeEstimate,
    pub blocked: TimeEstimate,
    /// The share of the running time that scales with frequency. The rest is waiting for memory.
    pub sensitivity: f64,
}

impl Forecast {
    /// How many times longer it runs than at the top frequency.
    pub fn stretch(&self, slowness: f64) -> f64 {
        1.0 + self.sensitivity * slowness
    }

    /// A high estimate of the whole call's time at the top frequency, with no wait for a core.
    pub fn best(&self) -> f64 {
        self.running.high + self.blocked.high
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Observation<'a> {
    /// `None` if the caller did not compute them.
    pub features: Option<&'a Features>,
    pub running_seconds: f64,
    pub blocked_seconds: f64,
    pub joules: f64,
    /// The mean slowness during the call. `khz` is the frequency nearest to it.
    pub slowness: f64,
    pub khz: Khz,
}

/// Recent means at one frequency.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Record {
    pub khz: Khz,
    pub calls: u64,
    pub running_seconds: f64,
    pub blocked_seconds: f64,
    pub joules: f64,
}

/// Two estimates of one time: a moving average, and a model of the input. The better one is used.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
struct Predictor {
    average: Option<Filter>,
    model: Option<Filter>,
    modelled_calls: u64,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct History {
    calls: u64,
    running: Predictor,
    blocked: Predictor,
    /// In order of frequency.
    records: Vec<Record>,
}

impl Predictor {
    fn learn(&mut self, features: Option<&Features>, seconds: f64, slowness: f64, earlier: u64) {
        let seconds = seconds + GRAIN_SECONDS;
        let train = |filter: &mut Option<Filter>, features: &[f64], earlier: u64| match filter {
            Some(filter) => filter.learn(features, seconds, slowness, earlier.max(1)),
            None => *filter = Some(Filter::new(features, seconds, slowness)),
        };
        train(&mut self.average, &[], earlier);
        if let Some(features) = features {
            train(&mut self.model, features, self.modelled_calls);
            self.modelled_calls = self.modelled_calls.saturating_add(1);
        }
    }

    fn winning_model(&self) -> Option<&Filter> {
        let rival = self.average.as_ref()?.error;
        self.model.as_ref().filter(|it| self.modelled_calls >= CALLS_TO_KNOW && it.error < rival)
    }

    /// Also returns the sensitivity.
    fn predict(&self, features: Option<&Features>) -> Option<(TimeEstimate, f64)> {
        let (filter, features) = match self.winning_model().zip(features) {
            Some((model, features)) => (model, &features[..]),
            None => (self.average.as_ref()?, &[][..]),
        };
        let seconds = |above: f64| {
            let whole = (filter.log_seconds(features) + above).exp();
            (whole - GRAIN_SECONDS).clamp(0.0, LONGEST_SECONDS)
        };
        let mean = seconds(filter.error / 2.0);
        let high = seconds(HIGH_DEVIATIONS * filter.error.sqrt()).max(mean);
        Some((TimeEstimate { mean, high }, filter.sensitivity()))
    }

    fn is_sound(&self) -> bool {
        self.average.iter().all(|filter| filter.is_sound(0))
            && self.model.iter().all(|filter| filter.is_sound(FEATURES))
    }
}

impl History {
    pub fn learn(&mut self, seen: Observation<'_>) {
        self.running.learn(seen.features, seen.running_seconds, seen.slowness, self.calls);
        self.blocked.learn(seen.features, seen.blocked_seconds, 0.0, self.calls);
        self.calls = self.calls.saturating_add(1);

        let Observation { khz, running_seconds, blocked_seconds, joules, .. } = seen;
        let record = match self.records.binary_search_by_key(&khz, |record| record.khz) {
            Ok(index) => &mut self.records[index],
            Err(index) => {
                let first = Record { khz, calls: 1, running_seconds, blocked_seconds, joules };
                self.records.insert(index, first);
                // The levels change when the operator narrows their range.
                if self.records.len() > MAX_FREQUENCY_LEVELS {
                    self.records = vec![first];
                }
                return;
            }
        };
        record.calls = record.calls.saturating_add(1);
        let weight = RECORD_WEIGHT.max(1.0 / record.calls as f64);
        record.running_seconds += (running_seconds - record.running_seconds) * weight;
        record.blocked_seconds += (blocked_seconds - record.blocked_seconds) * weight;
        record.joules += (joules - record.joules) * weight;
    }

    pub fn is_known(&self) -> bool {
        self.calls >= CALLS_TO_KNOW
    }

    /// Whether enough calls ran on this machine, as opposed to being transferred from another.
    pub fn is_first_hand(&self) -> bool {
        self.records.iter().map(|it| it.calls).fold(0, u64::saturating_add) >= CALLS_TO_KNOW
    }

    /// Pass no features for a call whose input is not known yet. `None` for an unknown function.
    pub fn forecast(&self, features: Option<&Features>) -> Option<Forecast> {
        let (running, sensitivity) = self.running.predict(features).filter(|_| self.is_known())?;
        Some(Forecast { running, blocked: self.blocked.predict(features)?.0, sensitivity })
    }

    /// Whether the model of the input has lately predicted running times better than the average.
    pub fn follows_input(&self) -> bool {
        self.running.winning_model().is_some()
    }

    pub fn records(&self) -> &[Record] {
        &self.records
    }

    /// Whether a history that was read from a file has valid sizes and numbers.
    pub fn is_sound(&self) -> bool {
        self.running.is_sound()
            && self.blocked.is_sound()
            && self.records.len() <= MAX_FREQUENCY_LEVELS
            && self.records.is_sorted_by_key(|record| record.khz)
    }
}

/// How running times on one kind of machine follow from those on another.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    log_ratio: f64,
    variance: f64,
}

impl Transfer {
    /// Each pair is one function's forecast on the other machine, and then on this one.
    pub fn between(shared: &[(Forecast, Forecast)]) -> Option<Self> {
        let log_ratio = |(there, here): &(Forecast, Forecast)| {
            ((here.running.mean + GRAIN_SECONDS) / (there.running.mean + GRAIN_SECONDS)).ln()
        };
        let count = shared.len() as f64;
        let mean = shared.iter().map(log_ratio).sum::<f64>() / count;
        let squares: f64 = shared.iter().map(|pair| (log_ratio(pair) - mean).powi(2)).sum();
        (shared.len() >= FEWEST_SHARED)
            .then(|| Self { log_ratio: mean, variance: squares / (count - 1.0) })
    }

    /// Blocked times carry over as they are.
    pub fn apply(&self, there: &History) -> History {
        let mut here = History { records: Vec::new(), ..there.clone() };
        let Predictor { average, model, .. } = &mut here.running;
        for filter in average.iter_mut().chain(model) {
            filter.shift(self.log_ratio, self.variance);
        }
        here
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sized(size: f64) -> Features {
        std::array::from_fn(|index| if index == 3 { size.ln() } else { 1.0 })
    }

    fn train(history: &mut History, size: f64, running_seconds: f64, slowness: f64) {
        history.learn(Observation {
            features: Some(&sized(size)),
            running_seconds,
            blocked_seconds: 0.002,
            joules: 1.0,
            slowness,
            khz: Khz(if slowness > 0.0 { 1 } else { 2 }),
        });
    }

    fn steady(seconds: f64) -> History {
        let mut history = History::default();
        (0..20).for_each(|_| train(&mut history, 1.0, seconds, 0.0));
        history
    }

    fn is_near(value: f64, expected: f64) -> bool {
        (value / expected - 1.0).abs() < 0.06
    }

    #[test]
    fn a_function_is_unknown_for_its_first_calls() {
        let mut history = History::default();
        for _ in 0..CALLS_TO_KNOW {
            assert_eq!(history.forecast(None), None);
            train(&mut history, 1.0, 0.01, 0.0);
        }
        let forecast = history.forecast(None).unwrap();
        assert!(is_near(forecast.running.mean, 0.01) && is_near(forecast.blocked.mean, 0.002));
        assert_eq!(forecast.sensitivity, 1.0);
    }

    #[test]
    fn the_input_is_used_only_while_it_predicts_better() {
        let mut history = History::default();
        let size = |call: u32| f64::from(1 + call * 7 % 10);
        (0..150).for_each(|call| train(&mut history, size(call), 0.001 * size(call).powi(2), 0.0));
        assert!(history.follows_input());
        let unseen = history.forecast(Some(&sized(15.0))).unwrap().running.mean;
        assert!(is_near(unseen, 0.225), "{unseen}");

        (0..200).for_each(|call| train(&mut history, size(call), 0.02, 0.0));
        assert!(!history.follows_input());
        assert!(is_near(history.forecast(Some(&sized(15.0))).unwrap().running.mean, 0.02));
    }

    #[test]
    fn slower_calls_show_how_much_of_the_time_follows_the_clock() {
        let mut history = steady(0.01);
        (0..200).for_each(|_| train(&mut history, 1.0, 0.01 * (1.0 + 0.4 * 1.5), 1.5));
        let forecast = history.forecast(None).unwrap();
        assert!((forecast.sensitivity - 0.4).abs() < 0.1, "{forecast:?}");
        assert!(is_near(forecast.running.mean * forecast.stretch(1.5), 0.016));
        let [slow, fast] = history.records() else { panic!("two frequencies") };
        assert!(is_near(slow.running_seconds, 0.016) && fast.calls == 20);
    }

    #[test]
    fn shared_functions_carry_another_to_a_new_machine() {
        let pair = |seconds: f64| {
            (steady(seconds).forecast(None).unwrap(), steady(1.5 * seconds).forecast(None).unwrap())
        };
        assert!(Transfer::between(&[pair(0.01)]).is_none());
        let transfer = Transfer::between(&[pair(0.01), pair(0.3)]).unwrap();
        let moved = transfer.apply(&steady(0.1)).forecast(None).unwrap();
        assert!(is_near(moved.running.mean, 0.15) && is_near(moved.blocked.mean, 0.002));
    }

    #[test]
    fn a_stored_history_predicts_and_learns_as_before() {
        let before = steady(0.01);
        let mut after: History =
            serde_json::from_str(&serde_json::to_string(&before).unwrap()).unwrap();
        assert!(after.is_sound());
        assert!(is_near(
            after.forecast(None).unwrap().best(),
            before.forecast(None).unwrap().best()
        ));
        (0..200).for_each(|_| train(&mut after, 1.0, 0.03, 0.0));
        assert!(is_near(after.forecast(None).unwrap().running.mean, 0.03));
    }
}
