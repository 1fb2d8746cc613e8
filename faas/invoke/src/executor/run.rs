//! What is kept of a workflow while it runs: its counts, and its records so far.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use faas_dispatch::Context;
use faas_store::progress::Progress;
use faas_types::activation::{Activation, ActivationId, Outcome, Status};
use faas_workflow::answer::Answer;
use faas_workflow::compiled::Workflow;
use faas_workflow::timeline::Timeline;
use rustc_hash::FxHashMap;

use super::Executor;
use crate::journal::Journal;
use crate::relay::RelayLimits;
use crate::targets::Deadlines;

/// Inline functions and branches are cheaper than actions, so a run may have more of them.
const SMALL_STEPS_PER_STEP: usize = 10;

/// An answer that ends the whole invocation. No `try` in the workflow catches it.
pub(super) type Abort = Answer;

/// What all the branches of one invocation share.
pub(super) struct Run<'a> {
    pub(super) executor: &'a Executor,
    pub(super) context: Context,
    pub(super) journal: Option<&'a Journal>,
    pub(super) timeline: Arc<Timeline>,
    pub(super) steps: AtomicUsize,
    pub(super) small_steps: AtomicUsize,
}

/// A workflow, or one branch of it, whose record is being put together.
pub(super) struct Scope {
    pub(super) id: ActivationId,
    pub(super) workflow: Arc<Workflow>,
    pub(super) whole: Outcome,
    pub(super) own_due: Option<Duration>,
    pub(super) deadlines: Option<Deadlines>,
    pub(super) visits: FxHashMap<usize, usize>,
}

impl Scope {
    pub(super) fn new(
        executor: &Executor,
        id: ActivationId,
        workflow: Arc<Workflow>,
        context: &Context,
    ) -> Self {
        let deadlines = executor.targets.deadlines(&workflow, context);
        let whole = Outcome::new(Status::Success, Bytes::new());
        Self { id, workflow, whole, own_due: None, deadlines, visits: FxHashMap::default() }
    }

    /// Counts a visit to a site, and returns when that visit should end.
    pub(super) fn visit(&mut self, site: usize) -> Option<Duration> {
        let deadlines = self.deadlines.as_ref()?;
        let visits = self.visits.entry(site).or_default();
        *visits += 1;
        self.workflow.predictor.lock().note_visits(site, *visits);
        Some(deadlines.due(site, *visits))
    }
}

impl Run<'_> {
    pub(super) fn count(&self, is_small: bool, count: usize, place: &str) -> Result<(), Abort> {
        let most = self.executor.parts.workflows.settings.max_steps.get();
        let (used, most, what) = match is_small {
            true => (
                &self.small_steps,
                most.saturating_mul(SMALL_STEPS_PER_STEP),
                "inline functions and branches",
            ),
            false => (&self.steps, most, "actions"),
        };
        if used.fetch_add(count, Ordering::Relaxed) + count <= most {
            return Ok(());
        }
        let message = format!(
            "Composition attempted to activate too many actions. It was stopped at {place}, past {most} {what} (workflows.max_steps)."
        );
        Err(Answer::error(Status::ApplicationError, &message))
    }

    pub(super) fn relay_limits(&self) -> RelayLimits {
        let most = self.executor.parts.workflows.settings.max_steps.get();
        let steps_left = most.saturating_sub(self.steps.load(Ordering::Relaxed));
        RelayLimits { may_repeat: self.journal.is_some(), steps_left }
    }

    pub(super) fn keep(&self, record: Option<Activation>, progress: Option<Progress>) {
        let progress = self.journal.map(|it| it.id.serial).zip(progress);
        self.executor.parts.records.add_step(record.as_ref(), progress);
    }
}

/// As in OpenWhisk, the log lists the steps' activation ids and the duration is their sum.
pub(super) fn absorb(whole: &mut Outcome, id: Option<ActivationId>, step: &Outcome) {
    whole.logs.extend(id.map(|id| id.to_string()));
    (whole.status, whole.result) = (step.status, step.result.clone());
    whole.duration += step.duration;
    whole.times.queued += step.times.queued;
    whole.times.running += step.times.running;
    whole.times.blocked += step.times.blocked;
    whole.joules = whole.joules.into_iter().chain(step.joules).reduce(|a, b| a + b);
}
