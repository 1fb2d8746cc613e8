//! One run of a function in a guarded handler, with the calls that it is expected to make.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use rustc_hash::FxHashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::recollections::Recollections;
use super::{Invoker, Request, memo};
use crate::clock;
use crate::config::Config;
use crate::dispatch::guard::Guarding;
use crate::dispatch::{self, Call, Context};
use crate::entity::action::MIB;
use crate::entity::activation::{ActivationId, Outcome, Status};
use crate::entity::deployed::Deployed;
use crate::entity::name::FullName;
use crate::storage::buffer::{Buffer, Lesson, Stalls};
use crate::turn::{Order, Phase, Turn};
use crate::workflow::is_same;
use crate::workflow::predictor::{self, Callee, MAX_CALLEES};
use crate::workflow::report::Fate;
use crate::workflow::timeline::{Span, Timeline};

type Families = Arc<Mutex<FxHashMap<i64, Weak<Family>>>>;

/// What all speculation on the node shares.
#[derive(Debug)]
pub(super) struct Speculation {
    guarding: Arc<Guarding>,
    stalls: Arc<Stalls>,
    pub(super) recollections: Recollections,
    /// Stages that wait for their turn keep their handlers, and must leave some for the others.
    places: Arc<Semaphore>,
    /// By the serial number of the function's activation.
    families: Families,
    fates: IntCounterVec,
}

impl Speculation {
    pub(super) fn new(config: &Config, guarding: Arc<Guarding>, fates: IntCounterVec) -> Self {
        let functions = &config.functions;
        let places =
            (functions.max_handlers.get() / 4).min(functions.max_handlers_per_action.get() / 2);
        Self {
            guarding,
            stalls: Arc::default(),
            recollections: Recollections::new(config.workflows.memo_mib.saturating_mul(MIB)),
            places: Semaphore::new(places.min(Semaphore::MAX_PERMITS)).into(),
            families: Families::default(),
            fates,
        }
    }

    pub(super) fn is_possible(&self) -> bool {
        !self.guarding.is_impossible.load(Ordering::Relaxed)
    }

    pub(super) fn track(&self, context: &Context, timeline: &Arc<Timeline>) -> Track {
        let buffer = Buffer::new(&self.guarding.desk, &context.namespace.name, &self.stalls);
        Track { buffer, timeline: Arc::clone(timeline) }
    }
}

/// What stages that follow one another share.
#[derive(Clone, Debug)]
pub(super) struct Track {
    pub(super) buffer: Arc<Buffer>,
    timeline: Arc<Timeline>,
}

/// What a stage is to run, and where it stands.
#[derive(Clone, Debug)]
pub(super) struct Part {
    pub(super) action: Arc<Deployed>,
    /// With the action's default parameters.
    pub(super) input: Bytes,
    pub(super) track: Track,
    pub(super) order: Order,
    pub(super) place: Option<Arc<str>>,
}

/// A stage's calls: those that it is expected to make, already running, and those that it has made.
#[derive(Debug)]
struct Family {
    track: Track,
    order: Order,
    expected: Mutex<Vec<Stage>>,
    made: Mutex<Vec<Callee>>,
}

/// Dropping one that has not had its turn squashes it.
#[derive(Debug)]
pub(super) struct Stage {
    pub(super) id: ActivationId,
    part: Part,
    pub(super) turn: Arc<Turn>,
    receiver: oneshot::Receiver<Outcome>,
    outcome: Option<Outcome>,
    family: Arc<Family>,
    started: Duration,
    was_ahead: bool,
    place: Option<OwnedSemaphorePermit>,
    families: Families,
    fates: IntCounterVec,
}

impl Stage {
    /// One that the node or a limit ended might have gone otherwise in its turn, so it is squashed.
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
            None => dispatch::answered((&mut self.receiver).await),
        }
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.turn.squash(Fate::Mispredicted);
        self.part.track.buffer.close(&self.turn);
        self.families.lock().remove(&self.id.serial);
        self.family.expected.lock().clear();
        let (fate, turn) = match self.turn.phase() {
            Phase::Squashed(fate) => (fate, None),
            Phase::Due(since) => (Fate::Committed, self.was_ahead.then_some(since)),
            _ => (Fate::Failed, None),
        };
        if self.was_ahead {
            self.fates.with_label_values(&[fate.name()]).inc();
        }
        let (of, place) = (Arc::clone(&self.part.action.source), self.part.place.clone());
        let end = self.turn.finished_at.get().copied().unwrap_or_else(clock::monotonic);
        self.part.track.timeline.add(Span { of, place, start: self.started, end, turn, fate });
    }
}

/// A stage whose turn has come: what was begun early, if anything was, and why it was squashed.
#[derive(Debug)]
pub(super) struct Head {
    pub(super) id: ActivationId,
    pub(super) part: Part,
    pub(super) stage: Option<Stage>,
    pub(super) lesson: Option<Lesson>,
}

impl Invoker {
    /// How many stages of one run may be ahead now.
    pub(super) fn depth_allowed(&self) -> usize {
        predictor::depth_at(self.parts.dispatcher.load(), self.workflows.settings.max_ahead)
    }

    pub(super) fn may_run_ahead(&self, action: &Deployed) -> bool {
        action.may_run_ahead() && self.parts.guarding.reaches(action)
    }

    pub(super) fn known_result(&self, action: &Deployed, input: &[u8]) -> Option<Bytes> {
        action.is_pure.then(|| self.memo.get(memo::Key::of(action, input)))?
    }

    fn launch(
        &self,
        id: ActivationId,
        part: Part,
        mut context: Context,
        place: Option<OwnedSemaphorePermit>,
        allowance: &mut usize,
    ) -> Stage {
        let (shared, dispatcher, was_ahead) =
            (&self.speculation, &self.parts.dispatcher, place.is_some());
        let Part { action, input, track, order, .. } = &part;
        let turn = Turn::new(
            order.clone(),
            action.instance(),
            &track.buffer,
            was_ahead,
            Some(dispatcher.herald()),
        );
        // A stage that runs early runs at full speed.
        context.due = context.due.map(|due| if was_ahead { Duration::ZERO } else { due });
        let own = Context { turn: Some(Arc::clone(&turn)), ..context.clone() };
        let started = clock::monotonic();
        let receiver =
            dispatcher.submit(Call::new(id, self.workflows.guarded(action), input.clone(), own));

        context.depth = context.depth.saturating_add(1);
        let callees =
            if *allowance > 0 { shared.recollections.callees(action, input) } else { Vec::new() };
        let expected = (1..).zip(callees).filter_map(|(index, (name, payload))| {
            let action = self.parts.catalog.resolve(&context.namespace.name, &name).ok()?;
            let (input, order) = (action.with_defaults(payload), [&order[..], &[index]].concat());
            self.launch_ahead(
                Part { action, input, track: track.clone(), order, place: None },
                &context,
                allowance,
            )
        });
        let (expected, made) = (Vec::from_iter(expected).into(), Mutex::default());
        let family =
            Arc::new(Family { track: track.clone(), order: order.clone(), expected, made });
        shared.families.lock().insert(id.serial, Arc::downgrade(&family));
        let (families, fates) = (Arc::clone(&shared.families), shared.fates.clone());
        Stage {
            id,
            part,
            turn,
            receiver,
            outcome: None,
            family,
            started,
            was_ahead,
            place,
            families,
            fates,
        }
    }

    /// `allowance` counts down the stages that may start, its expected calls among them.
    pub(super) fn launch_ahead(
        &self,
        part: Part,
        context: &Context,
        allowance: &mut usize,
    ) -> Option<Stage> {
        let action = &part.action;
        if !self.may_run_ahead(action) || self.known_result(action, &part.input).is_some() {
            return None;
        }
        // A function key is made only for a call that is sure to run.
        let namespace = self.parts.catalog.namespace(&context.namespace.name);
        let namespace = namespace.filter(|it| !action.needs_key || it.function_key().is_some())?;
        let place = Arc::clone(&self.speculation.places).try_acquire_owned().ok()?;
        *allowance = allowance.checked_sub(1)?;
        let context = Context { namespace, ..context.clone() };
        Some(self.launch(self.parts.ids.next(), part, context, Some(place), allowance))
    }

    pub(super) async fn run_head(&self, head: Head, context: Context) -> Outcome {
        self.check_files(&head).await;
        self.run_checked_head(head, context).await
    }

    pub(super) async fn check_files(&self, head: &Head) {
        let early = head.stage.as_ref().map(|stage| Arc::clone(&stage.turn));
        self.parts.dispatcher.check_files(&head.part.action, early).await;
    }

    /// Commits what was begun early, or else runs the function now.
    pub(super) async fn run_checked_head(&self, head: Head, mut context: Context) -> Outcome {
        let Head { id, part, stage, mut lesson } = head;
        let (action, input) = (Arc::clone(&part.action), part.input.clone());
        if action.keeps_files() {
            stage.into_iter().for_each(|stage| stage.turn.squash(Fate::Conflicted));
            return self.run_in_order(id, part, context).await;
        }
        let was_tried = stage.is_some() || lesson.is_some();
        let mut kept = None;
        if let Some(mut stage) = stage {
            stage.early_outcome();
            match part.track.buffer.commit(&stage.turn).await {
                Ok(true) => kept = Some(stage),
                Ok(false) => lesson = stage.turn.lesson.get().copied().or(lesson),
                Err(doubt) => return Outcome::error(Status::InternalError, &doubt.to_string()),
            }
        }
        let mut stage = match kept {
            Some(stage) => stage,
            None if self.known_result(&action, &input).is_some() => {
                return self.run_in_order(id, part, context).await;
            }
            None => {
                if let Err(failure) = self.provide_key(&action, &mut context).await {
                    return failure;
                }
                self.launch(id, part, context.clone(), None, &mut self.depth_allowed())
            }
        };
        stage.place = None;
        let outcome = stage.outcome().await;
        if !(self.speculation.is_possible() || stage.turn.has_started.load(Ordering::Relaxed)) {
            return self.run_program(Call::new(id, action, input, context)).await;
        }
        if was_tried {
            self.speculation.stalls.learn(action.instance(), lesson);
        }
        self.speculation.recollections.note_calls(
            &action,
            &input,
            std::mem::take(&mut stage.family.made.lock()),
        );
        if action.is_pure && outcome.status == Status::Success {
            self.memo.insert(memo::Key::of(&action, &input), &action, &outcome.result);
        }
        outcome
    }

    /// Runs a stage as an ordinary call, and adds it to its timeline.
    async fn run_in_order(&self, id: ActivationId, part: Part, context: Context) -> Outcome {
        let Part { action, input, track, place, .. } = part;
        let (start, of) = (clock::monotonic(), Arc::clone(&action.source));
        let outcome = self.run_program(Call::new(id, action, input, context)).await;
        let fate = if outcome.is_memoised { Fate::Skipped } else { Fate::Committed };
        track.timeline.add(Span { of, place, start, end: clock::monotonic(), turn: None, fate });
        outcome
    }

    /// For a function that speculates on its calls, and is in no workflow.
    pub(super) async fn run_alone(&self, call: Call) -> Outcome {
        let Call { id, action, payload: input, context, .. } = call;
        let timeline = Timeline::new(id, &action.source);
        let part = Part {
            action,
            input,
            track: self.speculation.track(&context, &timeline),
            order: vec![0],
            place: None,
        };
        let outcome = self.run_head(Head { id, part, stage: None, lesson: None }, context).await;
        self.timelines.keep(timeline);
        outcome
    }

    /// For a call that a stage makes and waits for. A stage can make one only in its turn.
    pub(super) fn adopt(&self, request: &Request) -> Option<Box<Head>> {
        let lineage = request.lineage.filter(|lineage| lineage.transaction.is_none())?;
        let (caller, action) = (lineage.caller?, &request.action);
        let family = self.speculation.families.lock().get(&caller.serial)?.upgrade();
        let family = family.filter(|_| self.may_run_ahead(action))?;
        let source = &action.source;
        let name = FullName::resolve(&source.name, &source.namespace).ok()?;
        let mut made = family.made.lock();
        let index = u32::try_from(made.len()).ok().filter(|_| made.len() < 2 * MAX_CALLEES)?;
        made.push((name, request.payload.clone()));
        let input = action.with_defaults(request.payload.clone());
        let mut expected = family.expected.lock();
        let is_it = |it: &Stage| {
            it.part.action.instance() == action.instance() && is_same(&it.part.input, &input)
        };
        let stage = expected.iter().position(is_it).map(|position| expected.remove(position));
        // A call that was not expected goes between its caller and those that were.
        let (track, order) = (family.track.clone(), [&family.order[..], &[0, index]].concat());
        let unexpected = || Part { action: Arc::clone(action), input, track, order, place: None };
        let part = stage.as_ref().map_or_else(unexpected, |stage| stage.part.clone());
        let id = stage.as_ref().map_or_else(|| self.parts.ids.next(), |stage| stage.id);
        Some(Head { id, part, stage, lesson: None }.into())
    }
}
