//! Loads a workflow's later stages while its earlier ones run.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use manx_policy::pacing::split::Flow;
use tokio::time::Instant;

use super::Invoker;
use super::outline::Outline;
use crate::clock;
use crate::config::warming::Stages;
use crate::dispatch::{Call, Context};
use crate::entity::deployed::Deployed;
use crate::entity::name::FullName;
use crate::warming::stages::{self, Goal};
use crate::workflow::compiled::Workflow;

/// Runs that begin closer together than this share one warming.
const REST: Duration = Duration::from_millis(250);

type Steps = Vec<Arc<Deployed>>;

/// Gives each step with the steps just before it, and returns the flow's last ones.
fn link(flow: &Flow<Arc<Deployed>>, before: Steps, out: &mut Vec<(Arc<Deployed>, Steps)>) -> Steps {
    match flow {
        Flow::Step(step) => {
            out.push((Arc::clone(step), before));
            vec![Arc::clone(step)]
        }
        Flow::Series(parts) => parts.iter().fold(before, |before, part| link(part, before, out)),
        Flow::Parallel(parts) => {
            let mut last =
                Vec::from_iter(parts.iter().flat_map(|it| link(it, before.clone(), out)));
            let mut seen = HashSet::new();
            last.retain(|step| seen.insert(step.instance()));
            last
        }
    }
}

impl Invoker {
    /// A call that loads its action and is never run. A function key is made only for one that is.
    pub(crate) fn warming_call(&self, action: &Arc<Deployed>) -> Option<Call> {
        let namespace = self.parts.catalog.namespace(&action.source.namespace);
        let namespace = namespace.filter(|it| !action.needs_key || it.function_key().is_some())?;
        let context = Context::new(namespace, Duration::ZERO);
        Some(Call::new(self.parts.ids.next(), Arc::clone(action), Bytes::new(), context))
    }

    /// What a function has been updated to.
    pub(crate) fn latest(&self, old: &Deployed) -> Option<Arc<Deployed>> {
        let (namespace, name) = (&old.source.namespace, &old.source.name);
        let name = match name.starts_with('/') {
            true => FullName::resolve(name, namespace).ok()?,
            false => FullName::new(namespace, name),
        };
        let new =
            self.parts.catalog.resolve(namespace, &name).ok().filter(|it| it.is_function())?;
        Some(if old.is_filtered { self.workflows.filtered(&new) } else { new })
    }

    /// Each stage of a namespace's workflows, with the stages just before it.
    pub(crate) fn stage_order(&self, namespace: &str) -> Vec<(Arc<Deployed>, Steps)> {
        let (actions, mut order) = (self.parts.catalog.actions(namespace), Vec::new());
        for workflow in actions.iter().filter_map(|action| self.workflows.of(action).ok()) {
            if let Some(flow) = Outline::new(self).of_workflow(&workflow) {
                link(&flow, Vec::new(), &mut order);
            }
        }
        order
    }

    fn speculates(&self, workflow: &Workflow) -> bool {
        workflow.of.speculates.unwrap_or(self.workflows.settings.speculate) && self.can_speculate()
    }

    /// One for each step, apart from the first.
    fn later_calls(&self, workflow: &Workflow, flow: &Flow<Arc<Deployed>>) -> Vec<Option<Call>> {
        let (speculates, mut calls) = (self.speculates(workflow), Vec::new());
        flow.map(&mut |step| {
            let filtered =
                (speculates && self.may_run_ahead(step)).then(|| self.workflows.filtered(step));
            let is_later = !calls.is_empty();
            calls.push(self.warming_call(filtered.as_ref().unwrap_or(step)).filter(|_| is_later));
        });
        calls
    }

    /// For a workflow whose target is being divided.
    pub(super) fn warm_for_target(&self, workflow: &Workflow, flow: &Flow<Arc<Deployed>>) {
        if self.stages.stages == Stages::Targeted {
            let loader = self.parts.dispatcher.loader();
            let calls = self.later_calls(workflow, flow).into_iter().flatten();
            calls.for_each(|call| loader.load(call, Weak::new()));
        }
    }

    /// For a run that is beginning. Dropping the result calls off the loads that are still to come.
    pub(super) fn warm_stages(&self, workflow: &Workflow, context: &Context) -> Option<Arc<()>> {
        if self.stages.stages == Stages::Targeted || context.trial.is_some() {
            return None;
        }
        let (now, began) = (clock::monotonic(), Instant::now());
        *workflow.next_warming.try_lock().filter(|next| now >= **next)? = now + REST;
        let flow = Outline::new(self).of_workflow(workflow)?;
        let (calls, loader) = (self.later_calls(workflow, &flow), self.parts.dispatcher.loader());
        // A stage that speculates may be wanted at any moment.
        let is_timed = self.stages.stages == Stages::JustInTime && !self.speculates(workflow);
        let (mut seen, mut is_all_loaded) = (HashSet::new(), true);
        let timed = flow.map(&mut |step| {
            let mut stage = self.parts.dispatcher.timings.of(step);
            stage.is_loaded |= !seen.insert(step.instance());
            is_all_loaded &= stage.is_loaded;
            stage
        });
        let goal = Goal {
            lateness: self.stages.lateness_percent.share(),
            target: context.due.map(|due| due.saturating_sub(now).as_secs_f64()),
            utilisation: self.stages.utilisation_percent.share(),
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
                    loader.load(call, running.clone());
                }
            }
        });
        Some(run)
    }
}
