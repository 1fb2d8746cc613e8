//! Actions annotated `transaction`, whose storage commands take effect together or not at all.

use std::sync::Arc;

use bytes::Bytes;
use faas_dispatch::Context;
use faas_speculation::TransactionHandle;
use faas_storage::buffer::CommitError;
use faas_types::activation::{ActivationId, Outcome, Status};
use faas_types::deployed::Deployed;

use super::{Executor, Nesting};
use crate::commits::{CommitKey, CommitRecords};

const MAX_ATTEMPTS: u32 = 32;

impl Executor {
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
            // No journal is passed: after a crash, the stored steps' uncommitted writes would be
            // gone.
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
        let earlier_commit =
            || self.commits.earlier_commit(key, &context, self.admission.max_queue_time());
        loop {
            if let Some(earlier) = earlier_commit().await {
                return earlier;
            }
            if key.is_some() {
                // Calls that are put off until the commit would be lost in a crash just after it.
                transaction.take_no_followers();
            }
            let outcome = run(transaction.clone()).await;
            // The last server's commit may have reached Redis during this run. If it arrives later
            // still, one of the two commits finds that what it read has changed.
            if let Some(earlier) = earlier_commit().await {
                return earlier;
            }
            let commits = outcome.status == Status::Success;
            let record = key.filter(|_| commits).map(|key| {
                let stages = if of.is_function() { Vec::new() } else { outcome.logs.clone() };
                CommitRecords::record(key, &outcome, stages)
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
            return Outcome { status, result: faas_types::json::error_object(&problem), ..outcome };
        }
    }
}
