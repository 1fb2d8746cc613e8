//! An invocation from admission to its record.

mod forwarding;
mod recovery;
mod running;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use faas_cluster::Cluster;
use faas_config::Config;
use faas_dispatch::{Call, Context};
use faas_storage::buffer::Transaction;
use faas_store::StoreError;
use faas_store::records::Accepted;
use faas_store::start_marks::StartMark;
use faas_types::activation::{Activation, ActivationId};
use parking_lot::Mutex;

use self::running::{Running, Work};
use super::admission::{Admission, Permit, Refusal};
use super::executor::{Executor, Nesting, Origin};
use super::journal::Journal;
use super::parts::Parts;
use super::pool_warmer;
use super::request::Request;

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
    /// The invocation is stored, and will end with a record under this id.
    Accepted(ActivationId),
}

pub struct Invoker {
    pub parts: Arc<Parts>,
    pub admission: Arc<Admission>,
    pub executor: Executor,
    /// The pool warmer's latest plan.
    pub warming: Arc<Mutex<pool_warmer::Report>>,
    /// Each invocation that waits for another node holds a clone, so the strong count counts them.
    forwarded: Arc<()>,
}

impl Invoker {
    pub fn new(config: &Config, parts: Parts, shards: usize) -> Arc<Self> {
        let parts = Arc::new(parts);
        let admission = Arc::new(Admission::new(Arc::clone(&parts), &config.limits, shards));
        Arc::new(Self {
            executor: Executor::new(config, Arc::clone(&parts), Arc::clone(&admission)),
            parts,
            admission,
            warming: Arc::new(pool_warmer::Report::new(&config.warming).into()),
            forwarded: Arc::default(),
        })
    }

    /// Loads and unloads pools as `[warming]` says, until the future is dropped.
    pub fn warm_pools(&self, config: Config) -> impl Future<Output = ()> + use<> {
        pool_warmer::run(Arc::clone(&self.parts), Arc::clone(&self.warming), config)
    }

    /// Waits up to `max_wait` for the invocation, and hands its record to `show`.
    pub async fn invoke<T>(
        self: &Arc<Self>,
        request: Request,
        max_wait: Duration,
        show: impl FnOnce(&Activation) -> T,
    ) -> Result<Answer<T>, InvokeError> {
        let permit = self.admission.admit(&request)?;
        if let Some(cluster) = self.placing(&request) {
            match Box::pin(self.forward(cluster, &request, Some(max_wait))).await? {
                Some(Answer::Finished(activation)) => {
                    return Ok(Answer::Finished(show(&activation)));
                }
                Some(Answer::Accepted(id)) => return Ok(Answer::Accepted(id)),
                None => {}
            }
        }
        let called = self.executor.speculator.adopt(&request);
        let id = called.as_ref().map_or_else(|| self.parts.ids.next(), |head| head.id);
        let of = Arc::clone(&request.action.source);
        // A nested call is not resumed by itself: it runs again only if its caller does.
        let origin = match self.resumed_payload(&request).filter(|_| request.lineage.is_none()) {
            None => called.map_or(Origin::Plain, Origin::Stage),
            resumes => {
                let of = Arc::clone(&of);
                self.parts.records.begin(Accepted { id, of, restart: None, resumes });
                Origin::Resumable(Journal::new(id, Vec::new()).into())
            }
        };
        // After a restart nobody would be waiting for a nested call or for a trial's.
        let may_restart = request.lineage.is_none() && request.trial.is_none();
        let payload = may_restart.then(|| request.payload.clone());
        let mut running = self.start(id, request, permit, StartMark::default(), origin);
        if let Some(shown) = running.finish(max_wait, show).await {
            return Ok(Answer::Finished(shown));
        }
        Box::pin(running.store(of, payload)).await?;
        Ok(Answer::Accepted(id))
    }

    /// Returns once the invocation is stored.
    pub async fn invoke_later(
        self: &Arc<Self>,
        request: Request,
    ) -> Result<ActivationId, InvokeError> {
        if let Some(transaction) = self.admission.transaction_of(&request) {
            return self.invoke_after(&transaction, request);
        }
        let permit = self.admission.admit(&request)?;
        self.invoke_admitted(request, permit).await
    }

    /// A call that a transaction does not wait for is admitted now, and stored when that commits.
    fn invoke_after(
        self: &Arc<Self>,
        transaction: &Transaction,
        request: Request,
    ) -> Result<ActivationId, InvokeError> {
        let committed = transaction.follow().ok_or(Refusal::Irrevocable)?;
        let request = Request { lineage: None, ..request };
        let (permit, id, invoker) =
            (self.admission.admit(&request)?, self.parts.ids.next(), Arc::clone(self));
        tokio::spawn(async move {
            let Ok(_awaited) = committed.await else { return };
            if let Err(error) = invoker.accept(id, request, permit).await {
                tracing::error!(
                    "cannot start {id}, which a committed transaction asked for: {error}"
                );
            }
        });
        Ok(id)
    }

    pub(super) async fn invoke_admitted(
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
        let (restart, origin) = match resumes {
            None => {
                let slot = self.parts.marks.claim(&mark, id.serial);
                (slot.map(|slot| (slot, request.payload.clone())), Origin::Plain)
            }
            Some(_) => (None, Origin::Resumable(Journal::new(id, Vec::new()).into())),
        };
        let of = Arc::clone(&request.action.source);
        self.parts.records.accept(Accepted { id, of, restart, resumes }).await?;
        drop(self.start(id, request, permit, mark, origin).stored());
        Ok(id)
    }

    /// The request's payload, if its action is a workflow that resumes after a crash.
    fn resumed_payload(&self, Request { action, payload, .. }: &Request) -> Option<Bytes> {
        (action.resumes && self.parts.workflows.for_payload(action, payload).is_some())
            .then(|| payload.clone())
    }

    /// The cluster, if the request may go to another node. A nested call stays with its caller.
    fn placing(&self, request: &Request) -> Option<&Cluster> {
        self.parts.cluster.as_deref().filter(|_| !request.is_placed && request.lineage.is_none())
    }

    fn start(
        self: &Arc<Self>,
        id: ActivationId,
        request: Request,
        permit: Permit,
        mark: StartMark,
        origin: Origin,
    ) -> Running {
        let (mark, resumes) = (Arc::new(mark), matches!(origin, Origin::Resumable(_)));
        // A nested call needs no mark, since its caller's invocation has already started.
        let start_mark = request.lineage.is_none().then(|| Arc::clone(&mark));
        let context = Context { start_mark, ..self.admission.context_for(&request) };
        let Request { action, payload, .. } = request;
        let work = if Executor::is_plain(&action, &context, &origin) {
            let (of, payload) = (Arc::clone(&action.source), action.with_defaults(payload));
            Work::Call(of, self.parts.dispatcher.submit(Call::new(id, action, payload, context)))
        } else {
            let invoker = Arc::clone(self);
            Work::Other(Box::pin(async move {
                let nesting = &mut Nesting::default();
                invoker.executor.run(id, action, payload, context, nesting, origin).await
            }))
        };
        Running::new(Arc::clone(self), id, (work, permit), mark, resumes)
    }
}
