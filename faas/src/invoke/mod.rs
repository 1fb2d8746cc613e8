//! An invocation from admission to its record.

mod admission;
mod alarms;
mod commits;
mod conductor;
mod evaluator_code;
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
mod running;
mod stage;
mod targets;
mod transacting;
mod workflow;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

pub use self::admission::Refusal;
use self::admission::{Admission, Permit};
use self::commits::Commits;
use self::conductor::Nesting;
pub(crate) use self::evaluator_code::WithEvaluator;
use self::journal::Journal;
use self::memo::Memo;
pub use self::request::{PayloadError, Request};
use self::running::Running;
use self::stage::{Head, Speculation};
use crate::clock;
use crate::cluster::Cluster;
use crate::config::{Config, Limits, warming};
use crate::dispatch::effect_filter::FilterContext;
use crate::dispatch::{Cancellation, Context, Dispatcher};
use crate::entity::action::MIB;
use crate::entity::activation::{Activation, ActivationId, IdSource};
use crate::exposure::Exposure;
use crate::metrics::Metrics;
use crate::power::Profiles;
use crate::storage::StorageHandle;
use crate::storage::buffer::Transactions;
use crate::store::StoreError;
use crate::store::catalog::Catalog;
use crate::store::records::{Accepted, Records};
use crate::store::start_marks::{StartMark, StartMarks};
use crate::warming::keeper;
use crate::workflow::compiled::Workflows;
use crate::workflow::timeline::Timelines;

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
    pub filters: Arc<FilterContext>,
    pub(crate) storage: Arc<StorageHandle>,
    pub(crate) transactions: Arc<Transactions>,
    pub exposure: Arc<Exposure>,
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

impl Invoker {
    pub fn new(config: &Config, parts: Parts) -> Arc<Self> {
        let fates = parts.metrics.speculated.clone();
        Arc::new(Self {
            workflows: Workflows::new(config.workflows.clone()),
            timelines: Timelines::default(),
            speculation: Speculation::new(config, &parts, fates),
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
        // What a function or a trial waits for is no use after a restart.
        let may_restart = request.lineage.is_none() && request.trial.is_none();
        let payload = may_restart.then(|| request.payload.clone());
        let mut running = self.start(id, request, permit, StartMark::default(), extra);
        if let Some(shown) = running.finish(patience, show).await {
            return Ok(Answer::Finished(shown));
        }
        running.store(of, payload).await?;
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
        self.invoke_admitted(request, permit).await
    }

    async fn invoke_admitted(
        self: &Arc<Self>,
        request: Request,
        permit: Permit,
    ) -> Result<ActivationId, InvokeError> {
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
        let mark = StartMark::default();
        let (restart, extra) = match resumes {
            None => {
                let slot = self.parts.marks.claim(&mark, id.serial);
                (slot.map(|slot| (slot, request.payload.clone())), Extra::None)
            }
            Some(_) => (None, Extra::Resumes(Journal::new(id, Vec::new()).into())),
        };
        let of = Arc::clone(&request.action.source);
        self.parts.records.accept(Accepted { id, of, restart, resumes }).await?;
        drop(self.start(id, request, permit, mark, extra).stored());
        Ok(id)
    }

    /// Starts no more invocations, lets those that have started finish for up to `patience`, and
    /// then cancels them.
    pub async fn drain(&self, patience: impl Future<Output = ()>) {
        self.parts.dispatcher.stop_starting();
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
        } else if self.parts.cluster.as_ref().is_some_and(|it| !it.membership.is_valid()) {
            Err(Refusal::NoLease)
        } else if let Err(gap) = self.parts.exposure.check(&request.action) {
            Err(Refusal::Exposed(gap))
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
            transaction: self.transaction_of(request).map(|it| it as _),
            trial: request.trial.clone(),
        }
    }

    fn start(
        self: &Arc<Self>,
        id: ActivationId,
        request: Request,
        permit: Permit,
        mark: StartMark,
        extra: Extra,
    ) -> Running {
        let (mark, resumes) = (Arc::new(mark), matches!(extra, Extra::Resumes(_)));
        // What a function waits for is part of an invocation that has started.
        let start_mark = request.lineage.is_none().then(|| Arc::clone(&mark));
        let context = Context { start_mark, ..self.context_for(&request) };
        let invoker = Arc::clone(self);
        let work = async move {
            let mut nesting = Nesting::default();
            (
                invoker
                    .run(id, request.action, request.payload, context, &mut nesting, extra)
                    .await,
                permit,
            )
        };
        Running::new(Arc::clone(self), id, Box::pin(work), mark, resumes)
    }
}
