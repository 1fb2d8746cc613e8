//! Runs one function on the dispatcher, unless its result is already known.

use std::sync::Arc;

use bytes::Bytes;
use faas_dispatch::{Call, Context};
use faas_speculation::TransactionHandle;
use faas_storage::URL_VARIABLE;
use faas_storage::buffer::Buffer;
use faas_types::action::MIB;
use faas_types::activation::{Outcome, Status};
use faas_types::deployed::Deployed;

use super::memo::{self, Memo};
use super::parts::Parts;

pub struct FunctionRunner {
    parts: Arc<Parts>,
    pub memo: Memo,
    /// The operator has set `REDIS_URL` for all functions, so they bypass the storage service.
    has_own_redis_url: bool,
}

impl FunctionRunner {
    pub(super) fn new(parts: Arc<Parts>, settings: &faas_config::Functions) -> Self {
        Self {
            parts,
            memo: Memo::new(settings.memo_mib.saturating_mul(MIB)),
            has_own_redis_url: settings.env.contains_key(URL_VARIABLE),
        }
    }

    pub(super) fn known_result(&self, action: &Deployed, input: &[u8]) -> Option<Bytes> {
        action.is_pure.then(|| self.memo.get(memo::Key::of(action, input)))?
    }

    pub(super) async fn provide_key(
        &self,
        action: &Deployed,
        context: &mut Context,
    ) -> Result<(), Outcome> {
        if action.needs_key {
            let namespace =
                Box::pin(self.parts.catalog.with_function_key(&context.namespace.name)).await;
            context.namespace = namespace
                .map_err(|error| Outcome::error(Status::InternalError, &error.to_string()))?;
        }
        Ok(())
    }

    pub(super) async fn run(&self, mut call: Call) -> Outcome {
        if let Err(failure) = self.provide_key(&call.action, &mut call.context).await {
            return failure;
        }
        let key = (call.action.is_pure && call.context.trial.is_none())
            .then(|| (memo::Key::of(&call.action, &call.payload), Arc::clone(&call.action)));
        if let Some(result) = key.as_ref().and_then(|(key, _)| self.memo.get(*key)) {
            call.context.start_mark.iter().for_each(|mark| _ = mark.set());
            return Outcome { is_memoised: true, ..Outcome::new(Status::Success, result) };
        }
        let outcome = match call.context.transaction.clone() {
            Some(transaction) => Box::pin(self.run_within(transaction, call)).await,
            None => self.parts.dispatcher.run(call).await,
        };
        if let Some((key, action)) = key.filter(|_| outcome.status == Status::Success) {
            self.memo.insert(key, &action, &outcome.result);
        }
        outcome
    }

    /// Runs a call inside a transaction. It needs a filtered handler so that storage can tell which
    /// connections are the call's; none of its effects is delayed.
    async fn run_within(&self, transaction: Arc<dyn TransactionHandle>, mut call: Call) -> Outcome {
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
        (call.action, call.context.turn) =
            (self.parts.workflows.filtered(&call.action), Some(turn));
        self.parts.dispatcher.run(call).await
    }
}
