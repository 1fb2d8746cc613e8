//! Decides which functions are loaded in the next window, and with how many handlers.
//!
//! It is told of each window only once that has ended, so it cannot see the future.

use std::collections::BTreeMap;

use faas_config::warming::{Policy, Settings};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::chance::{Estimate, Moving};
use super::histogram::Histogram;
use super::predictors::{CallHistory, PERIODS, Population, Predictor, Trigger};
use super::price::{Bid, Price, Spending};

/// Whatever the price, a function is loaded at `SURE_CHANCE` or more, and never under `NO_CHANCE`.
const SURE_CHANCE: f64 = 0.2;
const NO_CHANCE: f64 = 0.001;
/// A function that has been silent for this many windows is forgotten.
const FORGOTTEN_AT: u32 = 2 * PERIODS[1];
const LEAST_MIB: f64 = 1.0;

#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub struct FunctionId(pub u64);

/// A function that was called in a window.
#[derive(Clone, Debug, Serialize)]
pub struct WindowUsage {
    pub id: FunctionId,
    pub calls: u32,
    /// The most that were in progress at once.
    pub peak: u32,
    pub trigger: Trigger,
    /// The functions that come just before it in a workflow.
    pub upstream: Vec<FunctionId>,
    /// Its memory with one handler. `spare_mib` is that of each further one.
    pub mib: f64,
    pub spare_mib: f64,
}

/// What is expected of a function in the next window.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Forecast {
    pub chance: Estimate,
    /// Calls at once, if there are any.
    pub peak: Estimate,
}

pub type Forecasts = FxHashMap<FunctionId, Forecast>;

#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    pub id: FunctionId,
    /// Zero unloads the function.
    pub handlers: u32,
    pub mib: f64,
    pub forecast: Option<(Predictor, Forecast)>,
}

#[derive(Debug)]
struct Function {
    latest: WindowUsage,
    /// Windows since the last in which it was called.
    age: u32,
    histogram: Histogram,
    history: CallHistory,
    peak: Moving,
    bid: Bid,
    is_loaded: bool,
}

#[derive(Debug)]
pub struct Planner {
    policy: Policy,
    keep_alive_windows: u32,
    memory_share: f64,
    budget_mib: f64,
    functions: BTreeMap<FunctionId, Function>,
    population: Population,
    price: Price,
}

impl Planner {
    pub fn new(settings: &Settings, keep_alive_seconds: u32, budget_mib: f64) -> Self {
        Self {
            policy: settings.policy,
            keep_alive_windows: keep_alive_seconds.div_ceil(settings.window_seconds.get()),
            memory_share: settings.memory_percent.share(),
            budget_mib,
            functions: BTreeMap::new(),
            population: Population::default(),
            price: Price::default(),
        }
    }

    pub fn forget(&mut self, id: FunctionId) {
        self.functions.remove(&id);
    }

    pub fn knows(&self, id: FunctionId) -> bool {
        self.functions.contains_key(&id)
    }

    /// Learns from a window that has ended. Call [`Self::plan`] next.
    pub fn end_window(&mut self, sightings: &[WindowUsage]) {
        let mut seen: FxHashMap<_, _> = sightings.iter().map(|it| (it.id, it)).collect();
        self.price.fade();
        for (id, function) in &mut self.functions {
            let (usage, age) = (seen.remove(id), function.age);
            let (was_called, mib) = (usage.is_some(), function.mib());
            if self.policy == Policy::Forecast {
                let is_kept_alive = was_called || age <= self.keep_alive_windows;
                let allowed_mib = self.memory_share * mib * f64::from(is_kept_alive);
                let (bid, was_loaded) = (function.bid, function.is_loaded);
                self.price.add(Spending { mib, allowed_mib, bid, was_called, was_loaded });
                let situation = (function.latest.trigger, age);
                function.history.learn(situation, was_called, &mut self.population);
            }
            function.age = if was_called { 1 } else { age + 1 };
            let Some(usage) = usage else { continue };
            if self.policy == Policy::Histogram {
                function.histogram.add(age);
            }
            function.peak.add(usage.peak.into());
            function.latest.clone_from(usage);
        }
        let oldest = FORGOTTEN_AT.max(self.keep_alive_windows);
        self.functions.retain(|_, function| function.age <= oldest);
        for usage in sightings.iter().filter(|it| seen.contains_key(&it.id)) {
            let function = Function::new(usage);
            let (mib, bid) = (function.mib(), Bid::NONE);
            let allowed_mib = self.memory_share * mib;
            self.price.add(Spending { mib, allowed_mib, bid, was_called: true, was_loaded: false });
            self.functions.insert(usage.id, function);
        }
    }

    /// An allocation for every known function. `network` has the neural predictor's forecasts.
    pub fn plan(&mut self, network: &Forecasts) -> Vec<Allocation> {
        let (price, mut allocations) = (self.price.current(), Vec::new());
        for (&id, function) in &mut self.functions {
            let is_kept_alive = function.age <= self.keep_alive_windows;
            let forecast = (self.policy == Policy::Forecast)
                .then(|| function.forecast(&self.population, network.get(&id), is_kept_alive));
            let is_wanted = match (forecast, &function.histogram.loaded) {
                (Some(_), _) => function.bid > price,
                (None, Some(ages)) => ages.contains(&function.age),
                (None, None) => is_kept_alive,
            };
            #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
            let handlers = forecast.map_or(1, |(_, it)| it.peak.upper().round().max(1.0) as u32);
            let handlers = handlers * u32::from(is_wanted);
            allocations.push((Allocation { id, handlers, mib: 0.0, forecast }, function));
        }
        // The budget goes first to the likeliest for their size, and then to the most recently
        // called.
        let (mut wanted, mut left) = (Vec::new(), self.budget_mib);
        wanted.extend(allocations.iter_mut().filter(|(allocation, _)| allocation.handlers > 0));
        wanted.sort_by_key(|(_, function)| (std::cmp::Reverse(function.bid), function.age));
        for (allocation, function) in wanted.iter_mut().map(|it| (&mut it.0, &it.1)) {
            if function.mib() <= left {
                allocation.mib = function.mib();
                left -= allocation.mib;
            } else {
                allocation.handlers = 0;
            }
        }
        // A spare handler saves only a fork, so spares get what is left.
        for (allocation, function) in wanted.into_iter().filter(|(it, _)| it.handlers > 1) {
            let each = function.latest.spare_mib;
            let fits = |spares: &u32| f64::from(*spares) * each <= left;
            let spares = (1..allocation.handlers).rev().find(fits).unwrap_or(0);
            allocation.handlers = 1 + spares;
            allocation.mib += f64::from(spares) * each;
            left -= f64::from(spares) * each;
        }
        let settle = |(allocation, function): (Allocation, &mut Function)| {
            function.is_loaded = allocation.handlers > 0;
            allocation
        };
        allocations.into_iter().map(settle).collect()
    }
}

impl Function {
    fn new(first: &WindowUsage) -> Self {
        Self {
            latest: first.clone(),
            age: 1,
            histogram: Histogram::default(),
            history: CallHistory::new(),
            peak: Moving::new(first.peak.into()),
            bid: Bid::NONE,
            is_loaded: false,
        }
    }

    fn mib(&self) -> f64 {
        self.latest.mib.max(LEAST_MIB)
    }

    fn forecast(
        &mut self,
        all: &Population,
        network: Option<&Forecast>,
        is_kept_alive: bool,
    ) -> (Predictor, Forecast) {
        let now = (self.latest.trigger, self.age);
        let (predictor, chance) = self.history.predict(now, all, network.map(|it| it.chance));
        self.bid = match chance.mean {
            // A function with no history yet is kept for its keep-alive.
            _ if is_kept_alive && !self.history.has_recurred() => Bid::SURE,
            SURE_CHANCE.. => Bid::SURE,
            NO_CHANCE.. => Bid::new(chance.upper(), self.mib()),
            _ => Bid::NONE,
        };
        let own = Forecast { chance, peak: self.peak.estimate() };
        (predictor, network.copied().filter(|_| predictor == Predictor::Network).unwrap_or(own))
    }
}
