//! Runs an admitted action in whichever way it needs: as a function, a workflow or a conductor.

mod conductor;
mod run;
mod transacting;
mod workflow;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use faas_config::Config;
use faas_dispatch::{Call, Context};
use faas_types::activation::{Activation, ActivationId, Outcome};
use faas_types::clock;
use faas_types::deployed::Deployed;

pub(super) use self::conductor::Nesting;
use super::admission::Admission;
use super::commits::{CommitKey, CommitRecords};
use super::functions::FunctionRunner;
use super::journal::Journal;
use super::parts::Parts;
use super::prewarming::Prewarmer;
use super::relay::Relays;
use super::speculator::{HeadStage, Speculator};
use super::targets::TargetSplitter;

/// Whether an invocation can be resumed, or was made by a stage of a workflow.
pub(super) enum Origin {
    Plain,
    Resumable(Box<Journal>),
    /// A stage has called this action and waits for it. The call may already have started early.
    Stage(Box<HeadStage>),
}

pub struct Executor {
    parts: Arc<Parts>,
    admission: Arc<Admission>,
    pub functions: Arc<FunctionRunner>,
    pub(super) speculator: Speculator,
    pub(super) commits: Arc<CommitRecords>,
    pub relays: Relays,
    pub targets: TargetSplitter,
    prewarmer: Arc<Prewarmer>,
}

impl Executor {
    pub(super) fn new(config: &Config, parts: Arc<Parts>, admission: Arc<Admission>) -> Self {
        let functions = Arc::new(FunctionRunner::new(Arc::clone(&parts), &config.functions));
        let prewarmer =
            Arc::new(Prewarmer { parts: Arc::clone(&parts), settings: config.warming.clone() });
        Self {
            speculator: Speculator::new(Arc::clone(&parts), Arc::clone(&functions), config),
            commits: CommitRecords::new(Arc::clone(&parts)),
            relays: Relays::new(Arc::clone(&parts), Arc::clone(&admission), Arc::clone(&functions)),
            targets: TargetSplitter::new(Arc::clone(&parts), Arc::clone(&prewarmer)),
            parts,
            admission,
            functions,
            prewarmer,
        }
    }

    /// Whether [`Self::run`] would only add the default parameters and call the dispatcher.
    pub(super) fn is_plain(of: &Deployed, context: &Context, origin: &Origin) -> bool {
        let has_more = of.is_transaction || of.is_pure || of.needs_key || of.target.is_some();
        matches!(origin, Origin::Plain)
            && of.is_function()
            && !(has_more || of.speculates == Some(true) || context.transaction.is_some())
    }

    /// `nesting` counts the actions that the outermost conductor has run.
    pub(super) async fn run(
        &self,
        id: ActivationId,
        of: Arc<Deployed>,
        payload: Bytes,
        mut context: Context,
        nesting: &mut Nesting,
        origin: Origin,
    ) -> Activation {
        let own_due = of.target.map(|target| clock::monotonic() + target);
        context.due = context.due.into_iter().chain(own_due).min();
        let (cause, source) = (context.parent, Arc::clone(&of.source));
        let payload = of.with_defaults(payload);
        let mut outcome = match origin {
            Origin::Plain => self.execute(id, of, payload, context, nesting, None).await,
            Origin::Resumable(journal) => {
                Box::pin(self.execute(id, of, payload, context, nesting, Some(&journal))).await
            }
            Origin::Stage(head) => Box::pin(self.speculator.run_head(*head, context)).await,
        };
        outcome.met_target = own_due.map(|due| clock::monotonic() <= due);
        Activation { id, of: source, cause, outcome }
    }

    /// `payload` has the action's default parameters.
    async fn execute(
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
    async fn execute_body(
        &self,
        id: ActivationId,
        of: Arc<Deployed>,
        payload: Bytes,
        context: Context,
        nesting: &mut Nesting,
        journal: Option<&Journal>,
    ) -> Outcome {
        if let Some(workflow) = self.parts.workflows.for_payload(&of, &payload) {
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
        let Some(own_runs) = &of.conductor_source else {
            let speculates = of.speculates == Some(true)
                && context.transaction.is_none()
                && self.parts.can_speculate()
                && self.parts.filters.reaches(&of);
            let call = Call::new(id, of, payload, context);
            return if speculates {
                Box::pin(self.speculator.run_alone(call)).await
            } else {
                self.functions.run(call).await
            };
        };
        // A conductor's steps are not known in advance, so each is due at once and runs at full
        // speed.
        let context =
            Context { parent: Some(id), due: context.due.map(|_| Duration::ZERO), ..context };
        Box::pin(self.conduct(&of, own_runs, payload, context, nesting)).await
    }
}
