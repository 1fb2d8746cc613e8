//! An invocation from admission to its record.

mod admission;
mod alarms;
mod commits;
mod conductor;
mod executing;
mod firing;
mod forwarding;
mod journal;
mod memo;
mod outline;
mod pipeline;
mod prewarming;
mod recollections;
mod recovery;
pub(crate) mod relay;
mod request;
mod run;
mod sequence;
mod stage;
mod targets;
mod transacting;
mod workflow;

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

pub use self::admission::Refusal;
use self::admission::{Admission, Permit};
use self::commits::{CommitKey, Commits};
use self::journal::Journal;
use self::memo::Memo;
pub use self::request::{PayloadError, Request};
use self::stage::{Head, Speculation};
use crate::clock;
use crate::cluster::Cluster;
use crate::config::{Config, Limits};
use crate::dispatch::guard::Guarding;
use crate::dispatch::{Cancellation, Context, Dispatcher};
use crate::entity::action::MIB;
use crate::entity::activation::{Activation, ActivationId, IdSource, Status};
use crate::metrics::Metrics;
use crate::power::Profiles;
use crate::store::StoreError;
use crate::store::catalog::Catalog;
use crate::store::records::{Accepted, Receipt, Records};
use crate::store::start_marks::{StartMark, StartMarks};
use crate::warming::{self, keeper};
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
    pub(crate) cluster: Option<Arc<Cluster>>,
}

pub struct Invoker {
    pub parts: Parts,
    pub memo: Memo,
    admission: Admission,
    stopping: Cancellation,
    splits: targets::Splits,
    stages: warming::Settings,
    pub(crate) warming: Mutex<keeper::Report>,
    pub(crate) workflows: Workflows,
    pub(crate) timelines: Timelines,
    speculation: Speculation,
    commits: Commits,
    /// The operator has pointed functions past the storage service.
    has_own_redis_url: bool,
    pub(crate) relays: relay::Relays,
    /// Each invocation that waits for another node has a reference.
    forwarded: Arc<()>,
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
            stages: config.warming.clone(),
            warming: keeper::Report::new(&config.warming).into(),
            commits: Commits::default(),
            has_own_redis_url: config.functions.env.contains_key(crate::storage::URL_VARIABLE),
            relays: Default::default(),
            forwarded: Arc::default(),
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
        if let Some(cluster) = self.placing(&request) {
            match Box::pin(self.forward(cluster, &request, Some(patience))).await? {
                Some(Answer::Finished(activation)) => {
                    return Ok(Answer::Finished(show(&activation)));
                }
                Some(Answer::Accepted(id)) => return Ok(Answer::Accepted(id)),
                None => {}
            }
        }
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
            let resumes = running.receipt.as_ref().is_some_and(|receipt| receipt.resumes);
            let is_cut_short = activation.outcome.status == Status::InternalError;
            let goes_on = resumes && is_cut_short && self.stopping.is_cancelled();
            self.close(activation, running.receipt.take(), permit);
            if resumes {
                // Otherwise a crash would run stages again whose caller has had its answer.
                self.parts.records.flush().await;
            }
            if goes_on {
                return Ok(Answer::Accepted(id));
            }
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
        if let Some(transaction) = self.transaction_of(&request) {
            return self.invoke_after(&transaction, request);
        }
        let permit = self.admit(&request)?;
        if let Some(cluster) = self.placing(&request) {
            if let Some(Answer::Accepted(id)) =
                Box::pin(self.forward(cluster, &request, None)).await?
            {
                return Ok(id);
            }
        }
        // In a task, so that an invocation is never stored and then forgotten by a dropped caller.
        let accept = tokio::spawn(Arc::clone(self).accept(self.parts.ids.next(), request, permit));
        accept.await.map_err(|error| StoreError::Failed(error.to_string()))?
    }

    /// Stores an admitted invocation, and starts it.
    async fn accept(
        self: Arc<Self>,
        id: ActivationId,
        request: Request,
        permit: Permit,
    ) -> Result<ActivationId, InvokeError> {
        let resumes = self.resumed_payload(&request);
        let mark = resumes.is_none().then(|| self.parts.marks.claim(id.serial));
        let restart = mark.as_ref().map(|mark| (mark.slot, request.payload.clone()));
        let extra = if mark.is_some() {
            Extra::None
        } else {
            Extra::Resumes(Journal::new(id, Vec::new()).into())
        };
        let of = Arc::clone(&request.action.source);
        self.parts.records.accept(Accepted { id, of, restart, resumes }).await?;
        drop(self.start(id, request, permit, mark, extra));
        Ok(id)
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

    /// A call that a function waits for stays beside it.
    fn placing(&self, request: &Request) -> Option<&Cluster> {
        self.parts.cluster.as_deref().filter(|_| !request.is_placed && request.lineage.is_none())
    }

    fn admit(&self, request: &Request) -> Result<Permit, Refusal> {
        let admitted = if self.parts.records.is_backlogged() {
            Err(Refusal::RecordsBacklogged)
        } else if self.parts.cluster.as_ref().is_some_and(|it| !it.standing.is_valid()) {
            Err(Refusal::NoLease)
        } else {
            self.admission.admit(request, clock::monotonic())
        };
        admitted.inspect_err(|refusal| self.parts.metrics.count_refusal(refusal.label()))
    }

    fn context_for(&self, request: &Request) -> Context {
        Context {
            namespace: Arc::clone(&request.namespace),
            parent: None,
            depth: request.lineage.map_or(0, |lineage| lineage.depth),
            deadline: request
                .lineage
                .and_then(|lineage| lineage.deadline)
                .unwrap_or_else(|| clock::monotonic() + self.admission.max_queue_time()),
            due: None,
            cancellation: self.stopping.clone(),
            start_mark: None,
            turn: None,
            transaction: self.transaction_of(request),
            trial: request.trial.clone(),
        }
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
        let context = Context { start_mark: mark.clone(), ..self.context_for(&request) };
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

    fn close(&self, activation: Activation, receipt: Option<Receipt>, permit: Permit) {
        // A stored invocation that the node stopped before starting runs after the restart, and a
        // workflow that resumes goes on.
        let mark = receipt.as_ref().and_then(|receipt| receipt.mark.as_ref());
        let resumes = receipt.as_ref().is_some_and(|it| it.resumes)
            && activation.outcome.status == Status::InternalError;
        if !(self.stopping.is_cancelled() && (resumes || mark.is_some_and(|mark| !mark.is_set()))) {
            let key =
                receipt.as_ref().filter(|it| it.resumes).map(|_| CommitKey::whole(activation.id));
            self.parts.records.add(activation, receipt);
            key.iter().for_each(|key| self.commits.release(key));
        }
        drop(permit);
    }
}
