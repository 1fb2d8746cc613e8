//! An invocation from admission to its record.

mod admission;
mod alarms;
mod conductor;
mod firing;
mod memo;
mod recovery;
mod request;
mod sequence;
mod targets;

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

pub use self::admission::Refusal;
use self::admission::{Admission, Permit};
use self::memo::Memo;
pub use self::request::{PayloadError, Request};
use crate::clock;
use crate::config::{Config, Limits};
use crate::dispatch::{Call, Cancellation, Context, Dispatcher};
use crate::entity::action::{Exec, MIB};
use crate::entity::activation::{Activation, ActivationId, IdSource, Outcome, Status};
use crate::entity::deployed::Deployed;
use crate::metrics::Metrics;
use crate::power::Profiles;
use crate::store::StoreError;
use crate::store::catalog::Catalog;
use crate::store::records::{Accepted, Receipt, Records};
use crate::store::start_marks::{StartMark, StartMarks};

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
}

pub struct Invoker {
    pub parts: Parts,
    pub memo: Memo,
    admission: Admission,
    stopping: Cancellation,
    splits: targets::Splits,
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
        Arc::new(Self {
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
        let (id, of) = (self.parts.ids.next(), Arc::clone(&request.action.source));
        let mut running = self.start(id, request, permit, None);
        let work = running.work.as_mut().expect("it was just started");
        if let Ok((activation, permit)) = tokio::time::timeout(patience, work).await {
            running.work = None;
            let shown = show(&activation);
            self.close(activation, None, permit);
            return Ok(Answer::Finished(shown));
        }
        running.receipt = Some(Receipt { mark: None });
        self.parts.records.accept(Accepted { id, of, restart: None }).await?;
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
            let mark = invoker.parts.marks.claim(id.serial);
            let restart = Some((mark.slot, request.payload.clone()));
            invoker
                .parts
                .records
                .accept(Accepted { id, of: Arc::clone(&request.action.source), restart })
                .await?;
            drop(invoker.start(id, request, permit, Some(mark)));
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
    ) -> Running {
        let mark = mark.map(Arc::new);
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
        };
        let invoker = Arc::clone(self);
        let work = async move {
            let mut steps = sequence::Steps::default();
            (invoker.run(id, request.action, request.payload, context, &mut steps).await, permit)
        };
        let receipt = mark.is_some().then_some(Receipt { mark });
        Running { invoker: Arc::clone(self), work: Some(Box::pin(work)), receipt }
    }

    /// `steps` counts the actions that the outermost sequence or conductor has run.
    async fn run(
        &self,
        id: ActivationId,
        of: Arc<Deployed>,
        payload: Bytes,
        mut context: Context,
        steps: &mut sequence::Steps,
    ) -> Activation {
        let own_due = of.target.map(|target| clock::monotonic() + target);
        context.due = context.due.into_iter().chain(own_due).min();
        let (cause, source) = (context.parent, Arc::clone(&of.source));
        let payload = of.with_defaults(payload);
        let mut outcome = match (&of.action.exec, &of.conducting) {
            (Exec::Program(_), None) => self.run_program(Call::new(id, of, payload, context)).await,
            (Exec::Program(_), Some(own_runs)) => {
                // What it will run is not known, so no slack can be given out.
                let due = context.due.map(|_| Duration::ZERO);
                let context = Context { parent: Some(id), due, ..context };
                Box::pin(self.conduct(&of, own_runs, payload, context, steps)).await
            }
            (Exec::Sequence(components), _) => {
                let context = Context { parent: Some(id), ..context };
                Box::pin(self.run_sequence(&of, components, payload, context, steps)).await
            }
        };
        outcome.met_target = own_due.map(|due| clock::monotonic() <= due);
        Activation { id, of: source, cause, outcome }
    }

    async fn run_program(&self, mut call: Call) -> Outcome {
        if call.action.needs_key {
            let catalog = &self.parts.catalog;
            match Box::pin(catalog.with_function_key(&call.context.namespace.name)).await {
                Ok(namespace) => call.context.namespace = namespace,
                Err(error) => return Outcome::error(Status::InternalError, &error.to_string()),
            }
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
        // A stored invocation that the node stopped before starting runs after the restart.
        let mark = receipt.as_ref().and_then(|receipt| receipt.mark.as_ref());
        if !(self.stopping.is_cancelled() && mark.is_some_and(|mark| !mark.is_set())) {
            self.parts.records.add(activation, receipt);
        }
        drop(permit);
    }
}
