//! Runs an admitted action in whichever way it needs: as a function, a workflow or a conductor.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::commits::CommitKey;
use super::conductor::Nesting;
use super::journal::Journal;
use super::{Extra, Invoker, memo};
use crate::clock;
use crate::dispatch::{Call, Context};
use crate::entity::activation::{Activation, ActivationId, Outcome, Status};
use crate::entity::deployed::Deployed;

impl Invoker {
    /// `nesting` counts the actions that the outermost conductor has run.
    pub(super) async fn run(
        &self,
        id: ActivationId,
        of: Arc<Deployed>,
        payload: Bytes,
        mut context: Context,
        nesting: &mut Nesting,
        extra: Extra,
    ) -> Activation {
        let own_due = of.target.map(|target| clock::monotonic() + target);
        context.due = context.due.into_iter().chain(own_due).min();
        let (cause, source) = (context.parent, Arc::clone(&of.source));
        let payload = of.with_defaults(payload);
        let mut outcome = match extra {
            Extra::None => self.execute(id, of, payload, context, nesting, None).await,
            Extra::Resumes(journal) => {
                Box::pin(self.execute(id, of, payload, context, nesting, Some(&journal))).await
            }
            Extra::Called(head) => Box::pin(self.run_head(*head, context)).await,
        };
        outcome.met_target = own_due.map(|due| clock::monotonic() <= due);
        Activation { id, of: source, cause, outcome }
    }

    /// `payload` has the action's default parameters.
    pub(super) async fn execute(
        &self,
        id: ActivationId,
        of: Arc<Deployed>,
        payload: Bytes,
        context: Context,
        nesting: &mut Nesting,
        journal: Option<&Journal>,
    ) -> Outcome {
        if !of.is_transaction {
            return self.execute_body(id, of, payload, context, nesting, journal).await;
        }
        let key = journal.map(|_| CommitKey::whole(id));
        Box::pin(self.transact(id, of, payload, context, nesting.depth, key.as_ref())).await
    }

    /// As [`Self::execute`], without regard to the annotation `transaction`.
    pub(super) async fn execute_body(
        &self,
        id: ActivationId,
        of: Arc<Deployed>,
        payload: Bytes,
        context: Context,
        nesting: &mut Nesting,
        journal: Option<&Journal>,
    ) -> Outcome {
        if let Some(workflow) = self.workflows.for_payload(&of, &payload) {
            return Box::pin(self.run_workflow(
                id,
                workflow,
                payload,
                context,
                nesting.depth,
                journal,
            ))
            .await;
        }
        let Some(own_runs) = &of.conducting else {
            let speculates = of.speculates == Some(true)
                && context.transaction.is_none()
                && self.can_speculate()
                && self.parts.filters.reaches(&of);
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
        Box::pin(self.conduct(&of, own_runs, payload, context, nesting)).await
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

    pub(super) async fn run_program(&self, mut call: Call) -> Outcome {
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
}
