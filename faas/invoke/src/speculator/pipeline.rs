//! The stages that a workflow is expected to come to, in order, and are already running.
//!
//! After every event a copy of the machine is given each stage's answer, or the guess at it, and
//! says what comes next. A stage stays for as long as that is still the same action on the same
//! input. So a wrong guess squashes only what it would really have changed.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;

use faas_dispatch::Context;
use faas_speculation::ReadConflict;
use faas_types::activation::{ActivationId, Outcome, Status};
use faas_types::json::is_same;
use faas_workflow::answer::Answer;
use faas_workflow::machine::{Machine, Need};
use faas_workflow::predictor::{BRIEF, Guess};
use faas_workflow::task::Task;
use tokio::time::timeout;

use super::{HeadStage, Speculator, Stage, StageChain, StageSpec};
use crate::memo;

/// A stage that is less likely than this to be wanted is not started.
const WORTHWHILE_CHANCE: f32 = 0.3;
/// After this many early runs, a stage waits for its turn.
const MAX_EARLY_RUNS: u8 = 2;
/// Bounds a look ahead through nested workflows that run nothing.
const MAX_IDLE_NEEDS: usize = 128;

#[derive(Debug)]
struct Slot {
    task: Task,
    number: u32,
    key: memo::Key,
    /// The predicted answer, replaced by the real one when the early run ends.
    guess: Option<Guess>,
    stage: Option<Stage>,
    runs: u8,
    conflict: Option<ReadConflict>,
}

impl Slot {
    fn is_for(&self, task: &Task) -> bool {
        self.task.action.instance() == task.action.instance()
            && is_same(&self.task.input, &task.input)
    }

    fn spec(&self, chain: &StageChain) -> StageSpec {
        let (action, input) = (Arc::clone(&self.task.action), self.task.input.clone());
        let place = Some(Arc::clone(&self.task.site().place));
        StageSpec { action, input, chain: chain.clone(), order: vec![self.number], place }
    }

    /// Takes the early run's answer, or notes that the run was squashed.
    fn review(&mut self) {
        if let Some(outcome) = self.stage.as_mut().and_then(Stage::early_outcome) {
            let answer = Answer { status: outcome.status, result: outcome.result.clone() };
            self.guess = Some(Guess { answer, chance: 1.0 });
        }
        if let Some(squashed) = self.stage.take_if(|stage| stage.turn.is_squashed()) {
            let conflict = squashed.turn.conflict.get().copied();
            self.runs = if conflict.is_some() { self.runs } else { MAX_EARLY_RUNS };
            self.conflict = conflict.or(self.conflict);
        }
    }
}

#[derive(Debug)]
pub(crate) struct Pipeline {
    chain: StageChain,
    slots: VecDeque<Slot>,
    last_number: u32,
}

fn next_task(machine: &mut Machine, speculator: &Speculator, context: &Context) -> Option<Task> {
    for _ in 0..MAX_IDLE_NEEDS {
        match machine.advance(speculator.parts.lookup(&context.namespace.name)) {
            Need::Run(task) => return task.speculates.then_some(task),
            Need::Enter(..) | Need::Leave(_) => {}
            _ => break,
        }
    }
    None
}

impl Pipeline {
    pub(crate) fn new(chain: StageChain) -> Self {
        Self { chain, slots: VecDeque::new(), last_number: 0 }
    }

    pub(crate) fn clear(&mut self) {
        self.slots.clear();
    }

    fn slot(&mut self, speculator: &Speculator, task: Task) -> Slot {
        let key = memo::Key::of(&task.action, &task.input);
        let known = speculator.functions.known_result(&task.action, &task.input);
        let known = known.map(|result| Guess {
            answer: Answer { status: Status::Success, result },
            chance: 1.0,
        });
        let guess = known.or_else(|| {
            let recalled = speculator.recent_calls.answer(key);
            task.guess(recalled.as_ref())
        });
        self.last_number += 1;
        Slot { task, number: self.last_number, key, guess, stage: None, runs: 0, conflict: None }
    }

    /// Predicts the stages after `head`, whose answer `machine` waits for, and starts them.
    fn look_ahead(
        &mut self,
        speculator: &Speculator,
        machine: &Machine,
        head: &Slot,
        context: &Context,
    ) {
        let Some(mut guess) = head.guess.clone() else { return };
        let (mut machine, mut task, mut chance) = (machine.clone(), head.task.clone(), 1.0);
        let depth = speculator.depth_allowed();
        for index in 0.. {
            chance *= guess.chance;
            machine.feed(&task, guess.answer);
            let Some(next) = next_task(&mut machine, speculator, context) else {
                return self.slots.truncate(index);
            };
            task = next;
            match self.slots.get_mut(index).filter(|slot| slot.is_for(&task)) {
                Some(slot) => slot.task = task.clone(),
                None if index < depth && chance >= WORTHWHILE_CHANCE => {
                    self.slots.truncate(index);
                    let slot = self.slot(speculator, task.clone());
                    self.slots.push_back(slot);
                }
                None => return self.slots.truncate(index),
            }
            let slot = &mut self.slots[index];
            slot.review();
            if slot.stage.is_none() && slot.runs < MAX_EARLY_RUNS {
                let allowance = &mut depth.saturating_sub(index);
                slot.stage = speculator.launch_ahead(slot.spec(&self.chain), context, allowance);
                slot.runs += u8::from(slot.stage.is_some());
            }
            let Some(next) = slot.guess.clone() else { return };
            guess = next;
        }
    }

    /// Runs the task that `machine` waits for, and meanwhile what may follow it. `ordinarily` runs
    /// it if it is not a function that could have run early.
    pub(crate) async fn run<F: Future<Output = Outcome>>(
        &mut self,
        speculator: &Speculator,
        machine: &Machine,
        task: &Task,
        context: &Context,
        ordinarily: impl FnOnce(ActivationId) -> F,
    ) -> (ActivationId, Outcome) {
        let mut head =
            self.slots.pop_front().filter(|slot| slot.is_for(task)).unwrap_or_else(|| {
                self.slots.clear();
                self.slot(speculator, task.clone())
            });
        head.task = task.clone();
        head.review();
        let id = head.stage.as_ref().map_or_else(|| speculator.parts.ids.next(), |stage| stage.id);
        let spec = head.spec(&self.chain);
        let own = HeadStage { id, spec, stage: head.stage.take(), conflict: head.conflict };
        let is_brief = own.stage.is_none()
            && self.slots.is_empty()
            && task.workflow.predictor.lock().is_brief(task.site);
        let is_filtered =
            own.stage.is_some() || speculator.parts.may_run_ahead(&task.action) && !is_brief;
        // This comes first, so that the stage is submitted before those that follow it.
        if is_filtered {
            speculator.check_files(&own).await;
        }
        let mut running = pin!(async {
            if is_filtered {
                speculator.run_checked_head(own, context.clone()).await
            } else {
                ordinarily(id).await
            }
        });
        // Nothing starts beside a brief stage, unless it takes longer this time.
        let mut ended = if is_brief { timeout(BRIEF, &mut running).await.ok() } else { None };
        let mut changes = self.chain.buffer.changes();
        changes.mark_changed();
        let outcome = loop {
            if let Some(outcome) = ended {
                break outcome;
            }
            tokio::select! {
                biased;
                outcome = &mut running => ended = Some(outcome),
                _ = changes.changed() => self.look_ahead(speculator, machine, &head, context),
            }
        };
        if outcome.status != Status::InternalError {
            let answer = Answer { status: outcome.status, result: outcome.result.clone() };
            let recalled = speculator.recent_calls.note_answer(head.key, answer.clone());
            task.learn(recalled.as_ref(), &answer, outcome.times.running + outcome.times.blocked);
        }
        (id, outcome)
    }
}
