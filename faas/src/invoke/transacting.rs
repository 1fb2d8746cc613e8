//! Actions annotated `transaction`, whose storage commands take effect together or not at all.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::sequence::Steps;
use super::{Invoker, Request};
use crate::dispatch::{Call, Context};
use crate::entity::activation::{ActivationId, Outcome, Status};
use crate::entity::deployed::Deployed;
use crate::storage::buffer::{Buffer, Transaction, Undone};
use crate::turn::Turn;

const MAX_ATTEMPTS: u32 = 32;

/// By the serial numbers of the calls that are running in them.
pub(super) type Transactions = Mutex<FxHashMap<i64, Arc<Transaction>>>;

impl Invoker {
    pub(super) async fn transact(
        &self,
        id: ActivationId,
        of: Arc<Deployed>,
        payload: Bytes,
        context: Context,
        depth: usize,
    ) -> Outcome {
        let mut transaction =
            Transaction::begin(&self.parts.guarding.desk, &context.namespace.name);
        loop {
            let context =
                Context { transaction: Some(Arc::clone(&transaction)), ..context.clone() };
            // Stored steps would be no use after a crash, as their writes would be gone.
            let outcome = Box::pin(self.execute(
                id,
                Arc::clone(&of),
                payload.clone(),
                context,
                &mut Steps::at(depth),
                None,
            ))
            .await;
            let (status, problem) = match transaction.end(outcome.status == Status::Success).await {
                Ok(()) => return outcome,
                Err(Undone::Conflict) if outcome.status == Status::InternalError => return outcome,
                Err(Undone::Conflict) if transaction.attempt + 1 < MAX_ATTEMPTS => {
                    self.parts.metrics.conflicts.inc();
                    transaction = transaction.again().await;
                    continue;
                }
                Err(Undone::Conflict) => (
                    Status::ApplicationError,
                    format!(
                        "The transaction met a conflict {MAX_ATTEMPTS} times, and wrote nothing."
                    ),
                ),
                Err(Undone::Refused(reason)) => (
                    Status::ApplicationError,
                    format!("The transaction wrote nothing, as {reason}."),
                ),
                Err(Undone::InDoubt(doubt)) => (Status::InternalError, doubt.to_string()),
            };
            return Outcome { status, result: crate::json::error_object(&problem), ..outcome };
        }
    }

    /// A guarded handler's connections to storage are known as its own. Nothing of it is held back.
    pub(super) async fn run_within(
        &self,
        transaction: Arc<Transaction>,
        mut call: Call,
    ) -> Outcome {
        if !self.parts.guarding.reaches(&call.action) {
            let problem = "A `fresh` action can be part of a transaction only if the server is \
                           root. Use `manx.transaction` inside it, or `isolation: reuse`.";
            return Outcome::error(Status::DeveloperError, problem);
        }
        let (id, buffer) = (
            call.id,
            Buffer::new(&self.parts.guarding.desk, &call.context.namespace.name, &Arc::default()),
        );
        let turn = Turn::new(Vec::new(), call.action.instance(), &buffer, false, None);
        buffer.close(&turn);
        turn.transaction.get_or_init(|| Arc::clone(&transaction));
        (call.action, call.context.turn) = (self.workflows.guarded(&call.action), Some(turn));
        self.transactions.lock().insert(id.serial, transaction);
        let outcome = self.parts.dispatcher.run(call).await;
        self.transactions.lock().remove(&id.serial);
        outcome
    }

    /// A call that a function waits for is part of that function's.
    pub(super) fn transaction_of(&self, request: &Request) -> Option<Arc<Transaction>> {
        let caller = request.lineage?.caller?;
        self.transactions.lock().get(&caller.serial).cloned()
    }
}
