//! An admitted invocation, until it has a record or is left stored for the next server.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use faas_dispatch::answered;
use faas_io::timer;
use faas_store::StoreError;
use faas_store::records::{Accepted, Receipt};
use faas_store::start_marks::StartMark;
use faas_types::activation::{Activation, ActivationId, Outcome, Status};
use faas_types::source::Source;
use tokio::sync::oneshot;

use super::Invoker;
use crate::admission::Permit;
use crate::commits::CommitKey;

pub(super) enum Work {
    /// The warm path, which needs no future of its own.
    Call(Arc<Source>, oneshot::Receiver<Outcome>),
    Other(Pin<Box<dyn Future<Output = Activation> + Send>>),
}

impl Work {
    fn end(&mut self, id: ActivationId) -> impl Future<Output = Activation> + Unpin {
        std::future::poll_fn(move |context| match self {
            Self::Call(of, outcome) => Pin::new(outcome).poll(context).map(|outcome| Activation {
                id,
                of: Arc::clone(of),
                cause: None,
                outcome: answered(outcome),
            }),
            Self::Other(work) => work.as_mut().poll(context),
        })
    }
}

/// The invocation continues in a task if this is dropped, as happens when a client hangs up.
pub(super) struct Running {
    invoker: Arc<Invoker>,
    id: ActivationId,
    work: Option<(Work, Permit)>,
    mark: Arc<StartMark>,
    resumes: bool,
    /// Whether the record store holds the invocation as accepted.
    is_stored: bool,
}

impl Running {
    /// An invocation that resumes has been stored before it starts.
    pub(super) fn new(
        invoker: Arc<Invoker>,
        id: ActivationId,
        work: (Work, Permit),
        mark: Arc<StartMark>,
        resumes: bool,
    ) -> Self {
        Self { invoker, id, work: Some(work), mark, resumes, is_stored: resumes }
    }

    /// Notes that the invocation was stored before it started.
    pub(super) fn stored(mut self) -> Self {
        self.is_stored = true;
        self
    }

    /// `None` if the invocation does not end in time, or is left for the next server.
    pub(super) async fn finish<T>(
        &mut self,
        max_wait: Duration,
        show: impl FnOnce(&Activation) -> T,
    ) -> Option<T> {
        let activation = timer::within(max_wait, self.work.as_mut()?.0.end(self.id)).await?;
        let (_, permit) = self.work.take()?;
        if self.is_left_for_later(&activation) {
            self.work = Some((Work::Other(Box::pin(std::future::ready(activation))), permit));
            return None;
        }
        let shown = show(&activation);
        self.close(&activation, permit);
        if self.resumes {
            // Otherwise a crash could rerun the stages of a workflow whose caller has had its
            // answer.
            Box::pin(self.invoker.parts.records.flush()).await;
        }
        Some(shown)
    }

    /// Stores the invocation as accepted. With `payload`, the next server can start it.
    pub(super) async fn store(
        mut self,
        of: Arc<Source>,
        payload: Option<Bytes>,
    ) -> Result<(), StoreError> {
        let (id, parts) = (self.id, &self.invoker.parts);
        let restart = payload
            .filter(|_| !self.resumes)
            .and_then(|payload| Some((parts.marks.claim(&self.mark, id.serial)?, payload)));
        self.is_stored = true;
        parts.records.accept(Accepted { id, of, restart, resumes: None }).await
    }

    /// Whether the next server will run the invocation: it never started, or it resumes.
    fn is_left_for_later(&self, activation: &Activation) -> bool {
        let was_cut_short = || {
            activation.outcome.status == Status::InternalError
                && self.invoker.admission.stopping.is_cancelled()
        };
        self.mark.is_withdrawn() || self.resumes && was_cut_short()
    }

    fn close(&self, activation: &Activation, permit: Permit) {
        if !(self.is_stored && self.is_left_for_later(activation)) {
            let receipt = || Receipt { _mark: Arc::clone(&self.mark) };
            self.invoker.parts.records.add(activation, self.is_stored.then(receipt));
            if self.resumes {
                self.invoker.executor.commits.release(&CommitKey::whole(self.id));
            }
        }
        drop(permit);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some((mut work, permit)) = self.work.take() {
            let (invoker, mark) = (Arc::clone(&self.invoker), Arc::clone(&self.mark));
            let rest = Self { invoker, mark, work: None, ..*self };
            tokio::spawn(async move {
                let activation = work.end(rest.id).await;
                rest.close(&activation, permit);
            });
        }
    }
}
