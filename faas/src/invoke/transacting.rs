//! Actions annotated `transaction`, whose storage commands take effect together or not at all.

use std::sync::Arc;

use bytes::Bytes;

use super::commits::{CommitKey, Commits};
use super::conductor::Nesting;
use super::{InvokeError, Invoker, Refusal, Request};
use crate::dispatch::{Call, Context};
use crate::entity::activation::{ActivationId, Outcome, Status};
use crate::entity::deployed::Deployed;
use crate::speculation::TransactionHandle;
use crate::storage::URL_VARIABLE;
use crate::storage::buffer::{Buffer, CommitError, Transaction};

const MAX_ATTEMPTS: u32 = 32;

impl Invoker {
    /// `key` is set in an invocation that resumes, where it must not commit a second time.
    pub(super) async fn transact(
        &self,
        id: ActivationId,
        of: Arc<Deployed>,
        payload: Bytes,
        context: Context,
        depth: usize,
        key: Option<&CommitKey>,
    ) -> Outcome {
        let run = async |transaction: Arc<dyn TransactionHandle>| {
            let context = Context { transaction: Some(transaction), ..context.clone() };
            let (of, nesting) = (Arc::clone(&of), &mut Nesting::at(depth));
            // Stored steps would be no use after a crash, as their writes would be gone.
            Box::pin(self.execute_body(id, of, payload.clone(), context, nesting, None)).await
        };
        if let Some(outer) = &context.transaction {
            let outcome = run(Arc::clone(outer)).await;
            if outcome.status != Status::Success {
                outer.refuse(format!("the transaction {} inside it failed", of.source.name));
            }
            return outcome;
        }
        key.into_iter().for_each(|key| self.commits.hold(key));
        let mut transaction = self.parts.transactions.begin(&context.namespace.name, None);
        loop {
            if let Some(earlier) = self.earlier_commit(key, &context).await {
                return earlier;
            }
            if key.is_some() {
                // A crash just after the commit would lose them.
                transaction.take_no_followers();
            }
            let outcome = run(transaction.clone()).await;
            // The last server's commit may have been on its way until now. If it lands later still,
            // one of the two finds that what it read has changed.
            if let Some(earlier) = self.earlier_commit(key, &context).await {
                return earlier;
            }
            let commits = outcome.status == Status::Success;
            let record = key.filter(|_| commits).map(|key| {
                let stages = if of.is_function() { Vec::new() } else { outcome.logs.clone() };
                Commits::record(key, &outcome, stages)
            });
            let (status, problem) = match transaction.end(commits, record.as_ref()).await {
                Ok(()) => return outcome,
                Err(CommitError::Conflict) if outcome.status == Status::InternalError => {
                    return outcome;
                }
                Err(CommitError::Conflict) if transaction.attempt + 1 < MAX_ATTEMPTS => {
                    self.parts.metrics.conflicts.inc();
                    transaction = transaction.again(None).await;
                    continue;
                }
                Err(CommitError::Conflict) => (
                    Status::ApplicationError,
                    format!(
                        "The transaction met a conflict {MAX_ATTEMPTS} times, and wrote nothing."
                    ),
                ),
                Err(CommitError::Refused(reason)) => (
                    Status::ApplicationError,
                    format!("The transaction wrote nothing, as {reason}."),
                ),
                Err(CommitError::InDoubt(doubt)) => (Status::InternalError, doubt.to_string()),
            };
            return Outcome { status, result: crate::json::error_object(&problem), ..outcome };
        }
    }

    /// A filtered handler's connections to storage are known as its own. Nothing of it is held back.
    pub(super) async fn run_within(
        &self,
        transaction: Arc<dyn TransactionHandle>,
        mut call: Call,
    ) -> Outcome {
        if !self.parts.filters.reaches(&call.action) {
            let problem = "A `fresh` action can be part of a transaction only if the server is \
                           root. Use `manx.transaction` inside it, or `isolation: reuse`.";
            return Outcome::error(Status::DeveloperError, problem);
        }
        if self.has_own_redis_url
            || call.action.action.parameters.iter().any(|it| it.init && it.key == URL_VARIABLE)
        {
            let problem = "An action whose REDIS_URL is replaced, by an `init` parameter or by \
                           [functions.env], cannot be part of a transaction.";
            return Outcome::error(Status::DeveloperError, problem);
        }
        let buffer =
            Buffer::new(&self.parts.storage, &call.context.namespace.name, &Arc::default());
        let turn = buffer.open(Vec::new(), call.action.instance(), false, None);
        buffer.close(&turn);
        turn.transaction.get_or_init(|| transaction);
        (call.action, call.context.turn) = (self.workflows.filtered(&call.action), Some(turn));
        self.parts.dispatcher.run(call).await
    }

    /// A call that a function makes is part of that function's.
    pub(super) fn transaction_of(&self, request: &Request) -> Option<Arc<Transaction>> {
        let id = request.lineage?.transaction?;
        Some(self.parts.transactions.find(&request.namespace.name, id))
    }

    /// A call that a transaction does not wait for is admitted now, and stored when that commits.
    pub(super) fn invoke_after(
        self: &Arc<Self>,
        transaction: &Transaction,
        request: Request,
    ) -> Result<ActivationId, InvokeError> {
        let committed = transaction.follow().ok_or(Refusal::Irrevocable)?;
        let request = Request { lineage: None, ..request };
        let (permit, id, invoker) =
            (self.admit(&request)?, self.parts.ids.next(), Arc::clone(self));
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
}
