//! Runs a workflow: each stage's result goes straight to the next, and records are written behind.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use faas_dispatch::Context;
use faas_speculation::Fate;
use faas_store::progress::Progress;
use faas_types::activation::{Activation, ActivationId, Outcome, Status, Times};
use faas_types::clock;
use faas_types::deployed::Deployed;
use faas_workflow::answer::Answer;
use faas_workflow::compiled::Workflow;
use faas_workflow::machine::{MAX_PARAMS_BYTES, Machine, Need};
use faas_workflow::task::Task;
use faas_workflow::timeline::{Span, Timeline};
use futures_util::future::BoxFuture;
use futures_util::stream::{self, StreamExt};

use super::run::{Abort, Run, Scope, absorb};
use super::{Executor, Nesting};
use crate::commits::CommitKey;
use crate::journal::{self, Journal};
use crate::relay::Supervisor;
use crate::speculator::pipeline::Pipeline;

const BRANCHES_AT_ONCE: usize = 64;

/// The main line of a workflow's run, or one of its parallel branches.
struct Branch<'a> {
    run: &'a Run<'a>,
    /// The nested workflows that the branch is inside, the innermost last.
    scopes: Vec<Scope>,
    pipeline: Option<Pipeline>,
    supervisor: Supervisor<'a>,
    /// With `count`, this names a step the same way each time that the workflow is run.
    name: String,
    count: usize,
}

impl<'a> Branch<'a> {
    fn new(run: &'a Run<'a>, scope: Scope, name: String) -> Self {
        let supervisor = Supervisor::default();
        Self { run, scopes: vec![scope], pipeline: None, supervisor, name, count: 0 }
    }

    fn scope(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("the outermost stays")
    }

    /// In a workflow that resumes: the next step's journal entry, and whether it was already
    /// stored.
    fn entry(
        &mut self,
        action: &Deployed,
        input: &[u8],
    ) -> Result<Option<(Progress, bool)>, Abort> {
        self.count += 1;
        let Some(journal) = self.run.journal else { return Ok(None) };
        let (position, fingerprint) =
            (format!("{}{}", self.name, self.count), journal::fingerprint(action, input));
        let stored = journal.recall(&position, fingerprint);
        let stored =
            stored.map_err(|error| Answer::error(Status::InternalError, &error.to_string()))?;
        let is_stored = stored.is_some();
        let (id, status, result) =
            (self.run.executor.parts.ids.next(), Status::Success, Bytes::new());
        let blank = || Progress {
            position,
            fingerprint,
            id,
            status,
            result,
            duration: Duration::ZERO,
            is_listed: false,
        };
        Ok(Some((stored.unwrap_or_else(blank), is_stored)))
    }

    fn enter(&mut self, site: usize, workflow: Arc<Workflow>) -> Result<(), Abort> {
        let Run { executor, context, .. } = self.run;
        self.run.count(true, 1, &self.scope().workflow.table.sites[site].place)?;
        let entry = self.entry(&workflow.of, b"")?;
        let id = entry.as_ref().map_or_else(|| executor.parts.ids.next(), |(entry, _)| entry.id);
        self.run.keep(None, entry.filter(|(_, is_stored)| !is_stored).map(|(entry, _)| entry));
        let own_due = workflow.of.target.map(|target| clock::monotonic() + target);
        let context = Context {
            due: self.scope().visit(site).into_iter().chain(own_due).min(),
            ..context.clone()
        };
        self.scopes.push(Scope { own_due, ..Scope::new(executor, id, workflow, &context) });
        Ok(())
    }

    /// Whether the node's stop ended this step. A workflow that will continue gets no record yet.
    fn is_interrupted(&self, status: Status) -> bool {
        let Run { context, journal, .. } = self.run;
        status == Status::InternalError
            && (context.is_withdrawn() || journal.is_some() && context.cancellation.is_cancelled())
    }

    fn leave(&mut self, Answer { status, result }: Answer) {
        let Scope { id, workflow, whole, own_due, .. } = self.scopes.pop().expect("it was entered");
        let met_target = own_due.map(|due| clock::monotonic() <= due);
        let outcome = Outcome { status, result, met_target, ..whole };
        absorb(&mut self.scope().whole, Some(id), &outcome);
        let of = Arc::clone(&workflow.of.source);
        let record = Activation { id, of, cause: Some(self.scope().id), outcome };
        self.run.keep(Some(record).filter(|_| !self.is_interrupted(status)), None);
    }

    async fn perform(
        &mut self,
        machine: &Machine,
        task: &Task,
        context: Context,
        key: Option<&CommitKey>,
    ) -> (ActivationId, Outcome) {
        let (Run { executor, timeline, .. }, context) = (self.run, &context);
        let ordinarily = |id| async move {
            let (start, action) = (clock::monotonic(), Arc::clone(&task.action));
            let (input, context, depth) = (task.input.clone(), context.clone(), task.depth);
            let outcome = if key.is_some() {
                Box::pin(executor.transact(id, action, input, context, depth, key)).await
            } else {
                executor.execute(id, action, input, context, &mut Nesting::at(depth), None).await
            };
            let fate = if outcome.is_memoised { Fate::Skipped } else { Fate::Committed };
            timeline.add(span_until_now(task, start, fate));
            outcome
        };
        if task.speculates && context.transaction.is_none() && executor.parts.can_speculate() {
            let speculator = &executor.speculator;
            let start = || Pipeline::new(speculator.chain(context, timeline));
            let pipeline = self.pipeline.get_or_insert_with(start);
            return Box::pin(pipeline.run(speculator, machine, task, context, ordinarily)).await;
        }
        self.pipeline = None;
        let id = executor.parts.ids.next();
        (id, ordinarily(id).await)
    }

    /// Runs the stage on another node, if it belongs there. A transaction's stages never leave,
    /// since their write buffer is on this node.
    async fn relay(
        &mut self,
        machine: &Machine,
        task: &Task,
        context: &Context,
    ) -> Option<(Option<ActivationId>, Outcome)> {
        let (Run { executor, timeline, .. }, start) = (self.run, clock::monotonic());
        let may_move = context.transaction.is_none() && context.trial.is_none();
        let cluster = executor.parts.cluster.as_ref().filter(|_| may_move)?;
        let (relays, limits) = (&executor.relays, self.run.relay_limits());
        let following = self.supervisor.follow(relays, cluster, (machine, task), context, limits);
        let ended = Box::pin(following).await?;
        timeline.add(span_until_now(task, start, Fate::Committed));
        Some(ended)
    }

    /// For a stage that is a transaction, in a workflow that resumes. The steps before it are stored
    /// first, so that a replay comes to it by the same way and with the same input.
    async fn commit_key(
        &mut self,
        task: &Task,
        entry: Option<&Progress>,
    ) -> Result<Option<CommitKey>, Abort> {
        let found = self.run.journal.zip(entry).filter(|_| task.action.is_transaction);
        let Some((journal, entry)) = found else { return Ok(None) };
        let stored = self.run.executor.parts.records.sync().await;
        stored.map_err(|error| Answer::error(Status::InternalError, &error.to_string()))?;
        let (position, fingerprint) = (entry.position.clone(), entry.fingerprint);
        Ok(Some(CommitKey { invocation: journal.id, position, fingerprint }))
    }

    async fn step(&mut self, machine: &Machine, task: &Task) -> Result<Answer, Abort> {
        self.run.count(task.is_inline(), 1, &task.site().place)?;
        let entry = match self.entry(&task.action, &task.input)? {
            Some((Progress { id, status, result, duration, is_listed, .. }, true)) => {
                let outcome = Outcome { duration, ..Outcome::new(status, result.clone()) };
                absorb(&mut self.scope().whole, is_listed.then_some(id), &outcome);
                return Ok(Answer { status, result });
            }
            blank => blank.map(|(entry, _)| entry),
        };
        let key = self.commit_key(task, entry.as_ref()).await?;
        let own_due = task.action.target.map(|target| clock::monotonic() + target);
        let due = self.scope().visit(task.site).into_iter().chain(own_due).min();
        let cause = Some(self.scope().id);
        let context = Context { parent: cause, due, ..self.run.context.clone() };
        let ((id, mut outcome), is_recorded) = match self.relay(machine, task, &context).await {
            Some((id, outcome)) => {
                ((id.unwrap_or_else(|| self.run.executor.parts.ids.next()), outcome), id.is_some())
            }
            None => (self.perform(machine, task, context, key.as_ref()).await, false),
        };
        outcome.met_target = own_due.map(|due| clock::monotonic() <= due);
        let (status, result, duration) = (outcome.status, outcome.result.clone(), outcome.duration);
        if self.is_interrupted(status) {
            return Err(Answer { status, result });
        }
        // An inline function is part of its composition, and has a record only to keep a log in.
        let is_listed = !(task.is_inline() && outcome.logs.is_empty() && status == Status::Success);
        absorb(&mut self.scope().whole, is_listed.then_some(id), &outcome);
        let record = (is_listed && !is_recorded).then(|| Activation {
            id,
            of: Arc::clone(&task.action.source),
            cause,
            outcome,
        });
        let progress = entry.map(|it| Progress {
            id,
            status,
            result: result.clone(),
            duration,
            is_listed,
            ..it
        });
        self.run.keep(record, progress);
        key.iter().for_each(|key| self.run.executor.commits.release(key));
        Ok(Answer { status, result })
    }

    async fn fork(&mut self, branches: Vec<Machine>, place: &str) -> Result<Vec<Bytes>, Abort> {
        self.pipeline.iter_mut().for_each(Pipeline::clear);
        self.run.count(true, branches.len().max(1), place)?;
        self.count += 1;
        let (run, prefix, mut ends) =
            (self.run, format!("{}{}.", self.name, self.count), Vec::new());
        let outer = &*self.scope();
        let branch = |(index, machine)| -> BoxFuture<'a, _> {
            let (workflow, whole) =
                (Arc::clone(&outer.workflow), Outcome::new(Status::Success, Bytes::new()));
            let (deadlines, visits) = (outer.deadlines.clone(), outer.visits.clone());
            let scope = Scope { workflow, whole, deadlines, visits, ..*outer };
            let branch = Branch::new(run, scope, format!("{prefix}{index}/"));
            Box::pin(async move { (index, branch.follow(machine).await) })
        };
        let futures: Vec<_> = branches.into_iter().enumerate().map(branch).collect();
        let (mut running, mut bytes, mut abort) =
            (stream::iter(futures).buffer_unordered(BRANCHES_AT_ONCE), 0, None);
        while let Some((index, (mut outcome, is_aborted))) = running.next().await {
            bytes += outcome.result.len();
            // A branch's error fails the whole fork only if the node or an inline function failed.
            if is_aborted
                || matches!(outcome.status, Status::DeveloperError | Status::InternalError)
            {
                abort.get_or_insert(Answer {
                    status: outcome.status,
                    result: outcome.result.clone(),
                });
            } else if bytes > MAX_PARAMS_BYTES {
                let message =
                    format!("The branches at {place} gave more than {MAX_PARAMS_BYTES} bytes.");
                abort.get_or_insert(Answer::error(Status::ApplicationError, &message));
                outcome.result.clear();
            }
            ends.push((index, outcome));
        }
        ends.sort_by_key(|(index, _)| *index);
        for (_, outcome) in &mut ends {
            absorb(&mut self.scope().whole, None, outcome);
            self.scope().whole.logs.append(&mut outcome.logs);
        }
        abort.map_or_else(|| Ok(ends.into_iter().map(|(_, outcome)| outcome.result).collect()), Err)
    }

    async fn drive(&mut self, machine: &mut Machine) -> Result<Answer, Abort> {
        loop {
            match machine.advance(self.run.executor.parts.lookup(&self.run.context.namespace.name))
            {
                Need::Run(task) => {
                    let answer = self.step(machine, &task).await?;
                    machine.feed(&task, answer);
                }
                Need::Enter(site, workflow) => self.enter(site, workflow)?,
                Need::Leave(answer) => self.leave(answer),
                Need::Fork(branches, place) => machine.join(&self.fork(branches, &place).await?),
                Need::End(answer) => return Ok(answer),
                Need::Abort(answer) => return Err(answer),
            }
            // Memoised and resumed steps never wait, so give other tasks a chance to run.
            tokio::task::coop::consume_budget().await;
        }
    }

    /// The outcome, and whether it was aborted.
    fn follow(mut self, mut machine: Machine) -> BoxFuture<'a, (Outcome, bool)> {
        Box::pin(async move {
            let ended = self.drive(&mut machine).await;
            let (is_aborted, answer) = (ended.is_err(), ended.unwrap_or_else(|abort| abort));
            self.pipeline = None;
            while self.scopes.len() > 1 {
                self.leave(answer.clone());
            }
            let whole = self.scopes.remove(0).whole;
            (Outcome { status: answer.status, result: answer.result, ..whole }, is_aborted)
        })
    }
}

/// The span of a stage that did not start early, and has just ended.
fn span_until_now(task: &Task, start: Duration, fate: Fate) -> Span {
    let (of, place) = (Arc::clone(&task.action.source), Some(Arc::clone(&task.site().place)));
    Span { of, place, start, end: clock::monotonic(), turn: None, fate }
}

/// Scales the times down to `elapsed`, because stages that overlap add up to more than that.
fn fit(times: &mut Times, elapsed: Duration) {
    let Times { queued, running, blocked } = times;
    let share = elapsed.div_duration_f64(*queued + *running + *blocked);
    if share < 1.0 {
        [queued, running, blocked].into_iter().for_each(|time| *time = time.mul_f64(share));
    }
}

impl Executor {
    /// Every step inherits the workflow's deadline, and therefore its priority in the queues.
    pub(super) async fn run_workflow(
        &self,
        id: ActivationId,
        workflow: Arc<Workflow>,
        payload: Bytes,
        context: Context,
        depth: usize,
        journal: Option<&Journal>,
    ) -> Outcome {
        let speculates = self.parts.workflows.settings.speculate;
        let machine = Machine::new(Arc::clone(&workflow), payload, speculates, depth);
        let _warming = self.prewarmer.warm_stages(&workflow, &context);
        let timeline = Timeline::new(id, &workflow.of.source);
        let scope = Scope::new(self, id, workflow, &context);
        let (steps, small_steps) = Default::default();
        let run = Run { executor: self, context, journal, timeline, steps, small_steps };
        let branch = Branch::new(&run, scope, String::new());
        let start = clock::monotonic();
        let (mut outcome, _) = branch.follow(machine).await;
        fit(&mut outcome.times, clock::monotonic() - start);
        self.parts.timelines.keep(Arc::clone(&run.timeline));
        outcome
    }
}
