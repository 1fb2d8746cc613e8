//! Loads a workflow's later stages while its earlier ones run.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use faas_config::warming::{self, Stages};
use faas_dispatch::warming::stages::{self, Goal};
use faas_dispatch::{Call, Context};
use faas_types::clock;
use faas_types::deployed::Deployed;
use faas_workflow::compiled::Workflow;
use manx_policy::pacing::split::Flow;
use tokio::time::Instant;

use super::outline::Outline;
use super::parts::Parts;

/// Runs that begin closer together than this share one round of loading.
const REST: Duration = Duration::from_millis(250);

pub(super) struct Prewarmer {
    pub(super) parts: Arc<Parts>,
    pub(super) settings: warming::Settings,
}

impl Prewarmer {
    fn speculates(&self, workflow: &Workflow) -> bool {
        workflow.of.speculates.unwrap_or(self.parts.workflows.settings.speculate)
            && self.parts.can_speculate()
    }

    /// A call that loads each step, in order. The first step gets `None`, as it is about to run.
    fn later_calls(&self, workflow: &Workflow, flow: &Flow<Arc<Deployed>>) -> Vec<Option<Call>> {
        let (speculates, mut calls) = (self.speculates(workflow), Vec::new());
        flow.map(&mut |step| {
            let filtered = (speculates && self.parts.may_run_ahead(step))
                .then(|| self.parts.workflows.filtered(step));
            let is_later = !calls.is_empty();
            calls.push(
                self.parts.warming_call(filtered.as_ref().unwrap_or(step)).filter(|_| is_later),
            );
        });
        calls
    }

    /// Loads all later stages at once, for a workflow that has a latency target.
    pub(super) fn warm_for_target(&self, workflow: &Workflow, flow: &Flow<Arc<Deployed>>) {
        if self.settings.stages == Stages::Targeted {
            let calls = self.later_calls(workflow, flow).into_iter().flatten();
            calls.for_each(|call| self.parts.dispatcher.load_for(call, Weak::new()));
        }
    }

    /// Schedules the loads for a new run. Dropping the result cancels those still to come.
    pub(super) fn warm_stages(&self, workflow: &Workflow, context: &Context) -> Option<Arc<()>> {
        if self.settings.stages == Stages::Targeted || context.trial.is_some() {
            return None;
        }
        let (now, began) = (clock::monotonic(), Instant::now());
        *workflow.next_warming.try_lock().filter(|next| now >= **next)? = now + REST;
        let flow = Outline::new(&self.parts).of_workflow(workflow)?;
        let (calls, dispatcher) =
            (self.later_calls(workflow, &flow), self.parts.dispatcher.clone());
        // A speculative stage may start at any moment, so its load is not delayed.
        let is_timed = self.settings.stages == Stages::JustInTime && !self.speculates(workflow);
        let (mut seen, mut is_all_loaded) = (HashSet::new(), true);
        let timed = flow.map(&mut |step| {
            let mut stage = self.parts.dispatcher.timings().of(step);
            stage.is_loaded |= !seen.insert(step.instance());
            is_all_loaded &= stage.is_loaded;
            stage
        });
        let goal = Goal {
            lateness: self.settings.lateness_percent.share(),
            target: context.due.map(|due| due.saturating_sub(now).as_secs_f64()),
            utilisation: self.settings.utilisation_percent.share(),
        };
        let run = Arc::new(());
        let running = Arc::downgrade(&run);
        tokio::spawn(async move {
            let plan = move || stages::delays(&timed, goal);
            let delays = match is_timed && !is_all_loaded {
                true => tokio::task::spawn_blocking(plan).await.unwrap_or_default(),
                false => vec![0.0; calls.len()],
            };
            let mut loads = Vec::from_iter(delays.into_iter().zip(calls));
            loads.sort_by(|one, other| one.0.total_cmp(&other.0));
            for (delay, call) in loads.into_iter().filter_map(|(at, call)| Some((at, call?))) {
                tokio::time::sleep_until(began + Duration::from_secs_f64(delay)).await;
                if running.strong_count() > 0 {
                    dispatcher.load_for(call, running.clone());
                }
            }
        });
        Some(run)
    }
}
