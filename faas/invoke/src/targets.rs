//! Gives each step of a workflow its share of the workflow's target.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use faas_dispatch::Context;
use faas_types::clock;
use faas_types::deployed::Deployed;
use faas_types::source::Instance;
use faas_workflow::compiled::Workflow;
use manx_policy::pacing::history::Forecast;
use manx_policy::pacing::split::{self, Flow};
use parking_lot::Mutex;

use super::outline::{Outline, Visit};
use super::parts::Parts;
use super::prewarming::Prewarmer;

/// How long a split is used, as in EcoFaaS. One that could not be made is retried sooner.
const LIFETIME: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct Split {
    /// When each visit is due, as a share of the workflow's time. Empty while any is unknown.
    shares: Arc<HashMap<Visit, f64>>,
    pub solved_in: Option<Duration>,
    expires: Duration,
}

pub struct TargetSplitter {
    parts: Arc<Parts>,
    prewarmer: Arc<Prewarmer>,
    /// The latest split of each workflow.
    splits: Mutex<HashMap<Instance, Split>>,
}

/// When each step of one run is due.
#[derive(Clone)]
pub(super) struct Deadlines {
    start: Duration,
    allowed: Duration,
    shares: Arc<HashMap<Visit, f64>>,
}

impl Deadlines {
    /// Without a share, a step is due at once, and so runs at full speed.
    pub(super) fn due(&self, site: usize, visit: usize) -> Duration {
        self.start + self.allowed.mul_f64(self.shares.get(&(site, visit)).copied().unwrap_or(0.0))
    }
}

impl TargetSplitter {
    pub(super) fn new(parts: Arc<Parts>, prewarmer: Arc<Prewarmer>) -> Self {
        Self { parts, prewarmer, splits: Mutex::default() }
    }

    /// `None` if any step has no history, or is a conductor, whose steps are not known in advance.
    fn forecasts(&self, flow: &Flow<Arc<Deployed>>, machine: &str) -> Option<Flow<Forecast>> {
        let mut is_known = true;
        let forecasts = flow.map(&mut |step| {
            let profile =
                step.conductor_source.is_none().then(|| self.parts.profiles.open(step, machine));
            let forecast = profile.and_then(|it| it.lock().on(machine)?.forecast(None));
            is_known &= forecast.is_some();
            forecast.unwrap_or_default()
        });
        is_known.then_some(forecasts)
    }

    /// The least that an action's p99 could be, at full speed and with a core for every step.
    pub fn best_latency(&self, of: &Arc<Deployed>) -> Option<Duration> {
        let flow = self.forecasts(
            &Outline::new(&self.parts).of_action(of)?,
            &self.parts.profiles.frequencies()?.machine,
        )?;
        let usual = |step: &Forecast| step.running.mean + step.blocked.mean;
        // Steps seldom run long together, so their excesses add in quadrature.
        let spread = flow.length(&|step| (step.best() - usual(step)).powi(2)).sqrt();
        Duration::try_from_secs_f64(flow.length(&usual) + spread).ok()
    }

    pub fn split_of(&self, sequence: &Deployed) -> Option<Split> {
        self.splits.lock().get(&sequence.instance()).cloned()
    }

    pub(super) fn deadlines(&self, workflow: &Workflow, context: &Context) -> Option<Deadlines> {
        let (due, start) = (context.due?, clock::monotonic());
        let allowed = due.saturating_sub(start);
        let current = self.split_of(&workflow.of).filter(|split| start < split.expires);
        let split = current.unwrap_or_else(|| {
            let split = self.split(workflow, allowed);
            let splits = &mut *self.splits.lock();
            if splits.len() == splits.capacity() {
                splits.retain(|_, split| start < split.expires);
            }
            splits.insert(workflow.of.instance(), split.clone());
            split
        });
        Some(Deadlines { start, allowed, shares: split.shares })
    }

    /// Divides `allowed` among the steps, and has the later ones loaded while the first runs.
    fn split(&self, workflow: &Workflow, allowed: Duration) -> Split {
        let (began, mut outline) = (clock::monotonic(), Outline::new(&self.parts));
        let flow = outline.of_workflow(workflow);
        let unknown =
            |lifetime| Split { shares: Arc::default(), solved_in: None, expires: began + lifetime };
        let Some(flow) = &flow else { return unknown(RETRY) };
        self.prewarmer.warm_for_target(workflow, flow);
        let Some(frequencies) = self.parts.profiles.frequencies() else { return unknown(LIFETIME) };
        let forecasts = self.forecasts(flow, &frequencies.machine).filter(|_| !allowed.is_zero());
        let Some(forecasts) = forecasts else { return unknown(RETRY) };
        let solving = clock::monotonic();
        let deadlines = split::deadlines(&forecasts, &frequencies, allowed.as_secs_f64());
        let solved_in = Some(clock::monotonic() - solving);
        let last = |steps: Range<usize>| deadlines[steps].iter().copied().fold(0.0, f64::max);
        let shares = outline.visits.into_iter().map(|(visit, steps)| (visit, last(steps)));
        Split { shares: Arc::new(shares.collect()), solved_in, expires: began + LIFETIME }
    }
}
