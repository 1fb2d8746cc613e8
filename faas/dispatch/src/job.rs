//! A call inside the engine, with the channel for its outcome.

use std::cmp::Reverse;
use std::time::Duration;

use faas_speculation::Phase;
use faas_types::activation::Outcome;
use faas_types::clock;
use manx_policy::pacing::history::Features;
use tokio::sync::oneshot;
use tokio::task;

use super::call::Call;
use super::policy::{CallId, PoolId, Ticket};

#[derive(Debug)]
pub(super) struct Job {
    pub(super) call: Call,
    pub(super) submitted: Duration,
    /// The task that submitted the call. For a blocking call, that is its connection's task.
    pub(super) caller: Option<task::Id>,
    /// These two are assigned when an engine receives the job.
    pub(super) key: CallId,
    pub(super) pool: PoolId,
    pub(super) dead_handlers: u8,
    /// The call's times will be added to its function's history.
    pub(super) is_sampled: bool,
    pub(super) features: Option<Box<Features>>,
    answer: oneshot::Sender<Outcome>,
}

impl Job {
    pub(super) fn new(call: Call, answer: oneshot::Sender<Outcome>) -> Self {
        Self {
            call,
            submitted: clock::monotonic(),
            caller: task::try_id(),
            key: CallId(0),
            pool: PoolId(0),
            dead_handlers: 0,
            is_sampled: false,
            features: None,
            answer,
        }
    }

    pub(super) fn ticket(&self) -> Ticket {
        let context = &self.call.context;
        Ticket { depth: Reverse(context.depth), deadline: context.deadline, call: self.key }
    }

    pub(super) fn answer(self, outcome: Outcome) {
        if let Some(trial) = &self.call.context.trial {
            trial.note_outcome(&self.call.action, &outcome);
        }
        let _ = self.answer.send(outcome);
    }

    pub(super) fn withdraw(&self) {
        self.call.context.start_mark.iter().for_each(|mark| mark.withdraw());
    }

    /// Answers a call that never reached a handler.
    pub(super) fn refuse(self, mut outcome: Outcome, now: Duration) {
        outcome.times.queued = now.saturating_sub(self.submitted).saturating_sub(outcome.duration);
        self.answer(outcome);
    }

    /// How much of `age` counts towards the time limit. Time before a stage's turn does not.
    pub(super) fn counted(&self, age: Duration, now: Duration) -> Duration {
        match self.call.context.turn.as_ref().map(|turn| turn.phase()) {
            None => age,
            Some(Phase::Due(since)) => age.min(now.saturating_sub(since)),
            Some(_) => Duration::ZERO,
        }
    }
}

pub(super) const CANCELLED: &str = "The invocation was cancelled because the node is stopping.";
