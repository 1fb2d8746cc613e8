//! Runs functions before their turn in filtered handlers, and then commits or squashes them.

pub(super) mod pipeline;
mod recent_calls;

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use faas_config::Config;
use faas_dispatch::{Call, Context};
use faas_speculation::{Fate, Order, Phase, ReadConflict, Turn};
use faas_storage::buffer::{Buffer, StallTable};
use faas_types::action::MIB;
use faas_types::activation::{ActivationId, Outcome, Status};
use faas_types::clock;
use faas_types::deployed::Deployed;
use faas_types::json::is_same;
use faas_types::name::FullName;
use faas_workflow::predictor::{self, Callee, MAX_CALLEES};
use faas_workflow::timeline::{Span, Timeline};
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use rustc_hash::FxHashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use self::recent_calls::RecentCalls;
use super::functions::FunctionRunner;
use super::memo;
use super::parts::Parts;
use super::request::Request;

type CallsByStage = Arc<Mutex<FxHashMap<i64, Weak<StageCalls>>>>;

/// What all speculation on the node shares.
pub(crate) struct Speculator {
    parts: Arc<Parts>,
    functions: Arc<FunctionRunner>,
    stalls: Arc<StallTable>,
    recent_calls: RecentCalls,
    /// Limits early stages, which keep their handlers while they wait and must leave some for
    /// others.
    slots: Arc<Semaphore>,
    /// Each running stage's calls, by the serial number of the stage's activation.
    calls_by_stage: CallsByStage,
}

/// The write buffer and timeline that consecutive stages share.
#[derive(Clone, Debug)]
pub(crate) struct StageChain {
    pub(super) buffer: Arc<Buffer>,
    timeline: Arc<Timeline>,
}

/// What a stage is to run, and its position in program order.
#[derive(Clone, Debug)]
pub(super) struct StageSpec {
    pub(super) action: Arc<Deployed>,
    /// With the action's default parameters.
    pub(super) input: Bytes,
    pub(super) chain: StageChain,
    pub(super) order: Order,
    pub(super) place: Option<Arc<str>>,
}

/// A stage's calls: those that it is expected to make, already running, and those that it has made.
#[derive(Debug)]
struct StageCalls {
    chain: StageChain,
    order: Order,
    expected: Mutex<Vec<Stage>>,
    made: Mutex<Vec<Callee>>,
}

/// One run of a function. Dropping a stage that has not had its turn squashes it.
#[derive(Debug)]
pub(super) struct Stage {
    pub(super) id: ActivationId,
    spec: StageSpec,
    pub(super) turn: Arc<Turn>,
    receiver: oneshot::Receiver<Outcome>,
    outcome: Option<Outcome>,
    stage_calls: Arc<StageCalls>,
    started: Duration,
    was_ahead: bool,
    slot: Option<OwnedSemaphorePermit>,
    calls_by_stage: CallsByStage,
    fates: IntCounterVec,
}

impl Stage {
    /// The outcome, if the stage has ended. A crash or a limit might not recur in its turn, so
    /// those squash it.
    pub(super) fn early_outcome(&mut self) -> Option<&Outcome> {
        self.outcome = self.outcome.take().or_else(|| self.receiver.try_recv().ok());
        if matches!(self.outcome.as_ref()?.status, Status::DeveloperError | Status::InternalError) {
            self.turn.squash(Fate::Failed);
        }
        self.outcome.as_ref().filter(|_| !self.turn.is_squashed())
    }

    async fn outcome(&mut self) -> Outcome {
        match self.outcome.take() {
            Some(outcome) => outcome,
            None => faas_dispatch::answered((&mut self.receiver).await),
        }
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.turn.squash(Fate::Mispredicted);
        self.spec.chain.buffer.close(&self.turn);
        self.calls_by_stage.lock().remove(&self.id.serial);
        self.stage_calls.expected.lock().clear();
        let (fate, turn) = match self.turn.phase() {
            Phase::Squashed(fate) => (fate, None),
            Phase::Due(since) => (Fate::Committed, self.was_ahead.then_some(since)),
            _ => (Fate::Failed, None),
        };
        if self.was_ahead {
            self.fates.with_label_values(&[fate.name()]).inc();
        }
        let (of, place) = (Arc::clone(&self.spec.action.source), self.spec.place.clone());
        let end = self.turn.finished_at.get().copied().unwrap_or_else(clock::monotonic);
        self.spec.chain.timeline.add(Span { of, place, start: self.started, end, turn, fate });
    }
}

/// The stage whose turn has come, with its early run or the conflict that squashed that run.
#[derive(Debug)]
pub(super) struct HeadStage {
    pub(super) id: ActivationId,
    pub(super) spec: StageSpec,
    pub(super) stage: Option<Stage>,
    pub(super) conflict: Option<ReadConflict>,
}

impl Speculator {
    pub(super) fn new(parts: Arc<Parts>, functions: Arc<FunctionRunner>, config: &Config) -> Self {
        let settings = &config.functions;
        let slots =
            (settings.max_handlers.get() / 4).min(settings.max_handlers_per_action.get() / 2);
        Self {
            parts,
            functions,
            stalls: Arc::default(),
            recent_calls: RecentCalls::new(config.workflows.memo_mib.saturating_mul(MIB)),
            slots: Semaphore::new(slots.min(Semaphore::MAX_PERMITS)).into(),
            calls_by_stage: CallsByStage::default(),
        }
    }

    pub(super) fn chain(&self, context: &Context, timeline: &Arc<Timeline>) -> StageChain {
        let buffer = Buffer::new(&self.parts.storage, &context.namespace.name, &self.stalls);
        StageChain { buffer, timeline: Arc::clone(timeline) }
    }

    /// How many stages of one run may be ahead now.
    pub(super) fn depth_allowed(&self) -> usize {
        predictor::depth_at(self.parts.dispatcher.load(), self.parts.workflows.settings.max_ahead)
    }

    fn launch(
        &self,
        id: ActivationId,
        spec: StageSpec,
        mut context: Context,
        slot: Option<OwnedSemaphorePermit>,
        allowance: &mut usize,
    ) -> Stage {
        let dispatcher = &self.parts.dispatcher;
        let was_ahead = slot.is_some();
        let StageSpec { action, input, chain, order, .. } = &spec;
        let waker = Some(dispatcher.waker());
        let turn = chain.buffer.open(order.clone(), action.instance(), was_ahead, waker);
        // A stage that runs early runs at full speed.
        context.due = context.due.map(|due| if was_ahead { Duration::ZERO } else { due });
        let own = Context { turn: Some(Arc::clone(&turn)), ..context.clone() };
        let started = clock::monotonic();
        let filtered = self.parts.workflows.filtered(action);
        let receiver = dispatcher.submit(Call::new(id, filtered, input.clone(), own));

        context.depth = context.depth.saturating_add(1);
        let callees =
            if *allowance > 0 { self.recent_calls.callees(action, input) } else { Vec::new() };
        let expected = (1..).zip(callees).filter_map(|(index, (name, payload))| {
            let action = self.parts.catalog.resolve(&context.namespace.name, &name).ok()?;
            let (input, order) = (action.with_defaults(payload), [&order[..], &[index]].concat());
            let spec = StageSpec { action, input, chain: chain.clone(), order, place: None };
            self.launch_ahead(spec, &context, allowance)
        });
        let (expected, made) = (Vec::from_iter(expected).into(), Mutex::default());
        let stage_calls =
            Arc::new(StageCalls { chain: chain.clone(), order: order.clone(), expected, made });
        self.calls_by_stage.lock().insert(id.serial, Arc::downgrade(&stage_calls));
        let (calls_by_stage, fates) =
            (Arc::clone(&self.calls_by_stage), self.parts.metrics.speculated.clone());
        Stage {
            id,
            spec,
            turn,
            receiver,
            outcome: None,
            stage_calls,
            started,
            was_ahead,
            slot,
            calls_by_stage,
            fates,
        }
    }

    /// Starts a stage early. It and each of its expected calls take one from `allowance`.
    pub(super) fn launch_ahead(
        &self,
        spec: StageSpec,
        context: &Context,
        allowance: &mut usize,
    ) -> Option<Stage> {
        let action = &spec.action;
        if !self.parts.may_run_ahead(action)
            || self.functions.known_result(action, &spec.input).is_some()
        {
            return None;
        }
        // A function key is made only for a call that is sure to run.
        let namespace = self.parts.catalog.namespace(&context.namespace.name);
        let namespace = namespace.filter(|it| !action.needs_key || it.function_key().is_some())?;
        let slot = Arc::clone(&self.slots).try_acquire_owned().ok()?;
        *allowance = allowance.checked_sub(1)?;
        let context = Context { namespace, ..context.clone() };
        Some(self.launch(self.parts.ids.next(), spec, context, Some(slot), allowance))
    }

    pub(super) async fn run_head(&self, head: HeadStage, context: Context) -> Outcome {
        self.check_files(&head).await;
        self.run_checked_head(head, context).await
    }

    async fn check_files(&self, head: &HeadStage) {
        let early = head.stage.as_ref().map(|stage| Arc::clone(&stage.turn));
        self.parts.dispatcher.check_files(&head.spec.action, early).await;
    }

    /// Commits the stage's early run, or else runs the function now.
    async fn run_checked_head(&self, head: HeadStage, mut context: Context) -> Outcome {
        let HeadStage { id, spec, stage, mut conflict } = head;
        let (action, input) = (Arc::clone(&spec.action), spec.input.clone());
        if action.keeps_files() {
            stage.into_iter().for_each(|stage| stage.turn.squash(Fate::Conflicted));
            return self.run_in_order(id, spec, context).await;
        }
        let was_tried = stage.is_some() || conflict.is_some();
        let mut kept = None;
        if let Some(mut stage) = stage {
            stage.early_outcome();
            match spec.chain.buffer.commit(&stage.turn).await {
                Ok(true) => kept = Some(stage),
                Ok(false) => conflict = stage.turn.conflict.get().copied().or(conflict),
                Err(doubt) => return Outcome::error(Status::InternalError, &doubt.to_string()),
            }
        }
        let mut stage = match kept {
            Some(stage) => stage,
            None if self.functions.known_result(&action, &input).is_some() => {
                return self.run_in_order(id, spec, context).await;
            }
            None => {
                if let Err(failure) = self.functions.provide_key(&action, &mut context).await {
                    return failure;
                }
                self.launch(id, spec, context.clone(), None, &mut self.depth_allowed())
            }
        };
        stage.slot = None;
        let outcome = stage.outcome().await;
        if !(self.parts.can_speculate() || stage.turn.has_started.load(Ordering::Relaxed)) {
            return self.functions.run(Call::new(id, action, input, context)).await;
        }
        if was_tried {
            self.stalls.learn(action.instance(), conflict);
        }
        let made = std::mem::take(&mut *stage.stage_calls.made.lock());
        self.recent_calls.note_calls(&action, &input, made);
        if action.is_pure && outcome.status == Status::Success {
            self.functions.memo.insert(memo::Key::of(&action, &input), &action, &outcome.result);
        }
        outcome
    }

    /// Runs a stage as an ordinary call, and adds it to its timeline.
    async fn run_in_order(&self, id: ActivationId, spec: StageSpec, context: Context) -> Outcome {
        let StageSpec { action, input, chain, place, .. } = spec;
        let (start, of) = (clock::monotonic(), Arc::clone(&action.source));
        let outcome = self.functions.run(Call::new(id, action, input, context)).await;
        let fate = if outcome.is_memoised { Fate::Skipped } else { Fate::Committed };
        chain.timeline.add(Span { of, place, start, end: clock::monotonic(), turn: None, fate });
        outcome
    }

    /// Runs a function that is in no workflow, and speculates on the calls that it will make.
    pub(super) async fn run_alone(&self, call: Call) -> Outcome {
        let Call { id, action, payload: input, context, .. } = call;
        let timeline = Timeline::new(id, &action.source);
        let chain = self.chain(&context, &timeline);
        let spec = StageSpec { action, input, chain, order: vec![0], place: None };
        let outcome =
            self.run_head(HeadStage { id, spec, stage: None, conflict: None }, context).await;
        self.parts.timelines.keep(timeline);
        outcome
    }

    /// Matches a stage's call with one that was started early for it. The stage has had its turn.
    pub(super) fn adopt(&self, request: &Request) -> Option<Box<HeadStage>> {
        let lineage = request.lineage.filter(|lineage| lineage.transaction.is_none())?;
        let (caller, action) = (lineage.caller?, &request.action);
        let stage_calls = self.calls_by_stage.lock().get(&caller.serial)?.upgrade();
        let stage_calls = stage_calls.filter(|_| self.parts.may_run_ahead(action))?;
        let source = &action.source;
        let name = FullName::resolve(&source.name, &source.namespace).ok()?;
        let mut made = stage_calls.made.lock();
        let index = u32::try_from(made.len()).ok().filter(|_| made.len() < 2 * MAX_CALLEES)?;
        made.push((name, request.payload.clone()));
        let input = action.with_defaults(request.payload.clone());
        let mut expected = stage_calls.expected.lock();
        let is_it = |it: &Stage| {
            it.spec.action.instance() == action.instance() && is_same(&it.spec.input, &input)
        };
        let stage = expected.iter().position(is_it).map(|position| expected.remove(position));
        // In program order, an unexpected call comes after its caller and before the expected
        // calls.
        let (chain, order) =
            (stage_calls.chain.clone(), [&stage_calls.order[..], &[0, index]].concat());
        let unexpected =
            || StageSpec { action: Arc::clone(action), input, chain, order, place: None };
        let spec = stage.as_ref().map_or_else(unexpected, |stage| stage.spec.clone());
        let id = stage.as_ref().map_or_else(|| self.parts.ids.next(), |stage| stage.id);
        Some(HeadStage { id, spec, stage, conflict: None }.into())
    }
}
