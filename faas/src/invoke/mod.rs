//! An invocation from admission to its record.

mod admission;
mod alarms;
mod conductor;
mod firing;
mod journal;
mod memo;
mod outline;
mod pipeline;
mod recollections;
mod recovery;
mod request;
mod sequence;
mod stage;
mod targets;
mod workflow;

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

pub use self::admission::Refusal;
use self::admission::{Admission, Permit};
use self::journal::Journal;
use self::memo::Memo;
pub use self::request::{PayloadError, Request};
use self::stage::{Head, Speculation};
use crate::clock;
use crate::config::{Config, Limits};
use crate::dispatch::guard::Guarding;
use crate::dispatch::{Call, Cancellation, Context, Dispatcher};
use crate::entity::action::MIB;
use crate::entity::activation::{Activation, ActivationId, IdSource, Outcome, Status};
use crate::entity::deployed::Deployed;
use crate::metrics::Metrics;
use crate::power::Profiles;
use crate::store::StoreError;
use crate::store::catalog::Catalog;
use crate::store::records::{Accepted, Receipt, Records};
use crate::store::start_marks::{StartMark, StartMarks};
use crate::workflow::Workflows;
use crate::workflow::timeline::Timelines;

pub use self::sequence::{SequenceError, check_sequence};

#[derive(Debug, thiserror::Error)]
pub enum InvokeError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Store(#[from] StoreError),
}

#[derive(Debug)]
pub enum Answer<T> {
    Finished(T),
    /// It is stored, and will end with a record under this id.
    Accepted(ActivationId),
}

/// What an [`Invoker`] works with.
pub struct Parts {
    pub catalog: Arc<Catalog>,
    pub dispatcher: Dispatcher,
    pub records: Records,
    pub marks: Arc<StartMarks>,
    pub ids: IdSource,
    pub metrics: Arc<Metrics>,
    pub profiles: Arc<Profiles>,
    pub guarding: Arc<Guarding>,
}

pub struct Invoker {
    pub parts: Parts,
    pub memo: Memo,
    admission: Admission,
    stopping: Cancellation,
    splits: targets::Splits,
    pub(crate) workflows: Workflows,
    pub(crate) timelines: Timelines,
    speculation: Speculation,
}

/// What an invocation may bring besides its request.
enum Extra {
    None,
    Resumes(Box<Journal>),
    /// A stage waits for it, and may have had it started early.
    Called(Box<Head>),
}

type Work = Pin<Box<dyn Future<Output = (Activation, Permit)> + Send>>;

/// An admitted invocation. It runs to its record even if it is dropped, as it is when a client
/// hangs up.
struct Running {
    invoker: Arc<Invoker>,
    work: Option<Work>,
    receipt: Option<Receipt>,
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(work) = self.work.take() {
            let (invoker, receipt) = (Arc::clone(&self.invoker), self.receipt.take());
            tokio::spawn(async move {
                let (activation, permit) = work.await;
                invoker.close(activation, receipt, permit);
            });
        }
    }
}

impl Invoker {
    pub fn new(config: &Config, parts: Parts) -> Arc<Self> {
        let fates = parts.metrics.speculated.clone();
        Arc::new(Self {
            workflows: Workflows::new(config.workflows.clone()),
            timelines: Timelines::default(),
            speculation: Speculation::new(config, Arc::clone(&parts.guarding), fates),
            parts,
            memo: Memo::new(config.functions.memo_mib.saturating_mul(MIB)),
            admission: Admission::new(config.limits.clone()),
            stopping: Cancellation::default(),
            splits: targets::Splits::default(),
        })
    }

    /// Waits up to `patience` for the invocation, and hands its record to `show`.
    pub async fn invoke<T>(
        self: &Arc<Self>,
        request: Request,
        patience: Duration,
        show: impl FnOnce(&Activation) -> T,
    ) -> Result<Answer<T>, InvokeError> {
        let permit = self.admit(&request)?;
        let called = self.adopt(&request);
        let id = called.as_ref().map_or_else(|| self.parts.ids.next(), |head| head.id);
        let of = Arc::clone(&request.action.source);
        // What a function waits for is run again with that function, or not at all.
        let extra = match self.resumed_payload(&request).filter(|_| request.lineage.is_none()) {
            None => called.map_or(Extra::None, Extra::Called),
            resumes => {
                self.parts.records.begin(Accepted {
                    id,
                    of: Arc::clone(&of),
                    restart: None,
                    resumes,
                });
                Extra::Resumes(Journal::new(id, Vec::new()).into())
            }
        };
        let mut running = self.start(id, request, permit, None, extra);
        let work = running.work.as_mut().expect("it was just started");
        if let Ok((activation, permit)) = tokio::time::timeout(patience, work).await {
            running.work = None;
            let shown = show(&activation);
            self.close(activation, running.receipt.take(), permit);
            return Ok(Answer::Finished(shown));
        }
        running.receipt.get_or_insert_default();
        self.parts.records.accept(Accepted { id, of, restart: None, resumes: None }).await?;
        Ok(Answer::Accepted(id))
    }

    /// Returns once the invocation is stored.
    pub async fn invoke_later(
        self: &Arc<Self>,
        request: Request,
    ) -> Result<ActivationId, InvokeError> {
        let permit = self.admit(&request)?;
        let invoker = Arc::clone(self);
        // In a task, so that an invocation is never stored and then forgotten by a dropped caller.
        let accept = tokio::spawn(async move {
            let id = invoker.parts.ids.next();
            let resumes = invoker.resumed_payload(&request);
            let mark = resumes.is_none().then(|| invoker.parts.marks.claim(id.serial));
            let restart = mark.as_ref().map(|mark| (mark.slot, request.payload.clone()));
            let extra = if mark.is_some() {
                Extra::None
            } else {
                Extra::Resumes(Journal::new(id, Vec::new()).into())
            };
            invoker
                .parts
                .records
                .accept(Accepted { id, of: Arc::clone(&request.action.source), restart, resumes })
                .await?;
            drop(invoker.start(id, request, permit, mark, extra));
            Ok(id)
        });
        accept.await.map_err(|error| StoreError::Failed(error.to_string()))?
    }

    /// Lets invocations in flight finish for up to `patience`, and then cancels the rest.
    pub async fn drain(&self, patience: impl Future<Output = ()>) {
        tokio::select! {
            () = self.admission.emptied() => {}
            () = patience => {}
        }
        self.admission.close();
        self.parts.dispatcher.cancel(&self.stopping);
        self.admission.emptied().await;
    }

    pub(crate) fn can_speculate(&self) -> bool {
        self.speculation.is_possible()
    }

    /// Its payload, if it is a workflow that goes on after a crash.
    fn resumed_payload(&self, Request { action, payload, .. }: &Request) -> Option<Bytes> {
        (action.resumes && self.workflows.for_payload(action, payload).is_some())
            .then(|| payload.clone())
    }

    pub fn limits(&self) -> Limits {
        self.admission.limits()
    }

    pub fn set_limits(&self, limits: Limits) {
        self.admission.set_limits(limits);
    }

    pub fn in_flight(&self) -> usize {
        self.admission.in_flight()
    }

    fn admit(&self, request: &Request) -> Result<Permit, Refusal> {
        let admitted = if self.parts.records.is_backlogged() {
            Err(Refusal::RecordsBacklogged)
        } else {
            self.admission.admit(request, clock::monotonic())
        };
        admitted.inspect_err(|refusal| self.parts.metrics.count_refusal(refusal.label()))
    }

    fn start(
        self: &Arc<Self>,
        id: ActivationId,
        request: Request,
        permit: Permit,
        mark: Option<StartMark>,
        extra: Extra,
    ) -> Running {
        let (mark, resumes) = (mark.map(Arc::new), matches!(extra, Extra::Resumes(_)));
        let context = Context {
            namespace: request.namespace,
            parent: None,
            depth: request.lineage.map_or(0, |lineage| lineage.depth),
            deadline: request
                .lineage
                .and_then(|lineage| lineage.deadline)
                .unwrap_or_else(|| clock::monotonic() + self.admission.max_queue_time()),
            due: None,
            cancellation: self.stopping.clone(),
            start_mark: mark.clone(),
            turn: None,
        };
        let invoker = Arc::clone(self);
        let work = async move {
            let mut steps = sequence::Steps::default();
            (
                invoker.run(id, request.action, request.payload, context, &mut steps, extra).await,
                permit,
            )
        };
        let receipt = (mark.is_some() || resumes).then_some(Receipt { mark, resumes });
        Running { invoker: Arc::clone(self), work: Some(Box::pin(work)), receipt }
    }

    /// `steps` counts the actions that the outermost conductor has run.
    async fn run(
        &self,
        id: ActivationId,
        of: Arc<Deployed>,
        payload: Bytes,
        mut context: Context,
        steps: &mut sequence::Steps,
        extra: Extra,
    ) -> Activation {
        let own_due = of.target.map(|target| clock::monotonic() + target);
        context.due = context.due.into_iter().chain(own_due).min();
        let (cause, source) = (context.parent, Arc::clone(&of.source));
        let payload = of.with_defaults(payload);
        let mut outcome = match extra {
            Extra::None => self.execute(id, of, payload, context, steps, None).await,
            Extra::Resumes(journal) => {
                Box::pin(self.execute(id, of, payload, context, steps, Some(&journal))).await
            }
            Extra::Called(head) => Box::pin(self.run_head(*head, context)).await,
        };
        outcome.met_target = own_due.map(|due| clock::monotonic() <= due);
        Activation { id, of: source, cause, outcome }
    }

    /// `payload` has the action's default parameters.
    async fn execute(
        &self,
        id: ActivationId,
        of: Arc<Deployed>,
        payload: Bytes,
        context: Context,
        steps: &mut sequence::Steps,
        journal: Option<&Journal>,
    ) -> Outcome {
        if let Some(workflow) = self.workflows.for_payload(&of, &payload) {
            return Box::pin(self.run_workflow(
                id,
                workflow,
                payload,
                context,
                steps.depth,
                journal,
            ))
            .await;
        }
        let Some(own_runs) = &of.conducting else {
            let speculates = of.speculates == Some(true) && self.can_speculate();
            let call = Call::new(id, of, payload, context);
            return if speculates {
                Box::pin(self.run_alone(call)).await
            } else {
                self.run_program(call).await
            };
        };
        // What it will run is not known, so no slack can be given out.
        let context =
            Context { parent: Some(id), due: context.due.map(|_| Duration::ZERO), ..context };
        Box::pin(self.conduct(&of, own_runs, payload, context, steps)).await
    }

    async fn provide_key(&self, action: &Deployed, context: &mut Context) -> Result<(), Outcome> {
        if action.needs_key {
            let namespace =
                Box::pin(self.parts.catalog.with_function_key(&context.namespace.name)).await;
            context.namespace = namespace
                .map_err(|error| Outcome::error(Status::InternalError, &error.to_string()))?;
        }
        Ok(())
    }

    async fn run_program(&self, mut call: Call) -> Outcome {
        if let Err(failure) = self.provide_key(&call.action, &mut call.context).await {
            return failure;
        }
        let key = call
            .action
            .is_pure
            .then(|| (memo::Key::of(&call.action, &call.payload), Arc::clone(&call.action)));
        if let Some(result) = key.as_ref().and_then(|(key, _)| self.memo.get(*key)) {
            call.context.start_mark.iter().for_each(|mark| mark.set());
            return Outcome { is_memoised: true, ..Outcome::new(Status::Success, result) };
        }
        let outcome = self.parts.dispatcher.run(call).await;
        if let Some((key, action)) = key.filter(|_| outcome.status == Status::Success) {
            self.memo.insert(key, &action, &outcome.result);
        }
        outcome
    }

    fn close(&self, activation: Activation, receipt: Option<Receipt>, permit: Permit) {
        // A stored invocation that the node stopped before starting runs after the restart, and a
        // workflow that resumes goes on.
        let mark = receipt.as_ref().and_then(|receipt| receipt.mark.as_ref());
        let resumes = receipt.as_ref().is_some_and(|it| it.resumes)
            && activation.outcome.status == Status::InternalError;
        if !(self.stopping.is_cancelled() && (resumes || mark.is_some_and(|mark| !mark.is_set()))) {
            self.parts.records.add(activation, receipt);
        }
        drop(permit);
    }
}
