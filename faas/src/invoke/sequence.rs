//! Sequences: each step's result is the next step's payload.

use std::sync::Arc;

use bytes::Bytes;

use super::Invoker;
use super::conductor::Score;
use crate::dispatch::Context;
use crate::entity::action::{Exec, MAX_SEQUENCE_ACTIONS};
use crate::entity::activation::{Activation, Outcome, Status};
use crate::entity::deployed::Deployed;
use crate::entity::name::FullName;
use crate::json;
use crate::store::catalog::{Catalog, Unresolved};

#[derive(Debug, thiserror::Error)]
pub enum SequenceError {
    #[error("No component specified for the sequence.")]
    Empty,
    #[error(
        "Too many actions in the sequence. The limit is {MAX_SEQUENCE_ACTIONS}, nested ones \
         included."
    )]
    TooLong,
    #[error("Sequence may not refer to itself.")]
    Cyclic,
    #[error("Sequence component does not exist: {0}.")]
    Missing(FullName),
    #[error("The supplied authentication is not authorized to access '{0}'.")]
    Forbidden(FullName),
}

/// What a sequence has used of its length. A component can change after a sequence is checked, so
/// this is counted again as it runs.
#[derive(Debug, Default)]
pub(super) struct Steps {
    programs: usize,
    depth: usize,
    pub(super) score: Score,
}

impl Steps {
    fn enter(&mut self, exec: &Exec) -> Result<(), SequenceError> {
        self.programs += usize::from(matches!(exec, Exec::Program(_)));
        if self.programs > MAX_SEQUENCE_ACTIONS {
            return Err(SequenceError::TooLong);
        }
        self.descend()
    }

    pub(super) fn descend(&mut self) -> Result<(), SequenceError> {
        if self.depth == MAX_SEQUENCE_ACTIONS {
            return Err(SequenceError::TooLong);
        }
        self.depth += 1;
        Ok(())
    }

    pub(super) fn leave(&mut self) {
        self.depth -= 1;
    }

    /// A sequence in a conductor, and a conductor in a sequence, count their own length.
    pub(super) fn afresh(&self) -> Self {
        Self { depth: self.depth, ..Self::default() }
    }
}

fn find(catalog: &Catalog, caller: &str, name: &FullName) -> Result<Arc<Deployed>, SequenceError> {
    catalog.resolve(caller, name).map_err(|error| match error {
        Unresolved::Forbidden(_) => SequenceError::Forbidden(name.clone()),
        _ => SequenceError::Missing(name.clone()),
    })
}

pub fn check_sequence(
    catalog: &Catalog,
    name: &FullName,
    components: &[FullName],
) -> Result<(), SequenceError> {
    if components.is_empty() {
        return Err(SequenceError::Empty);
    }
    check_components(catalog, name, components, &mut Steps::default())
}

fn check_components(
    catalog: &Catalog,
    sequence: &FullName,
    components: &[FullName],
    steps: &mut Steps,
) -> Result<(), SequenceError> {
    for component in components {
        if component == sequence {
            return Err(SequenceError::Cyclic);
        }
        let action = &find(catalog, &sequence.namespace, component)?.action;
        // A binding gives it another name.
        if action.full_name() == *sequence {
            return Err(SequenceError::Cyclic);
        }
        steps.enter(&action.exec)?;
        if let Exec::Sequence(nested) = &action.exec {
            check_components(catalog, sequence, nested, steps)?;
        }
        steps.leave();
    }
    Ok(())
}

impl Invoker {
    /// Every step keeps the sequence's deadline, and so its place in line.
    pub(super) async fn run_sequence(
        &self,
        sequence: &Arc<Deployed>,
        components: &[FullName],
        payload: Bytes,
        context: Context,
        steps: &mut Steps,
    ) -> Outcome {
        let mut whole = Outcome::new(Status::Success, payload);
        let timetable = self.timetable(sequence, &context);
        for (position, component) in components.iter().enumerate() {
            let found = find(&self.parts.catalog, &context.namespace.name, component);
            let action = match found.and_then(|it| steps.enter(&it.action.exec).map(|()| it)) {
                Ok(action) => action,
                Err(error) => {
                    let result = json::error_object(&error.to_string());
                    return Outcome { status: Status::ApplicationError, result, ..whole };
                }
            };
            let (id, input) = (self.parts.ids.next(), whole.result.clone());
            let own = if action.conducting.is_some() { &mut steps.afresh() } else { &mut *steps };
            let due = timetable.as_ref().map(|timetable| timetable.due(position));
            let step = self.run(id, action, input, Context { due, ..context.clone() }, own).await;
            steps.leave();
            self.add_step(&mut whole, step);
            if whole.status != Status::Success {
                break;
            }
        }
        whole
    }

    /// As in OpenWhisk, the log lists the steps' activation ids and the duration is their sum.
    pub(super) fn add_step(&self, whole: &mut Outcome, step: Activation) {
        whole.logs.push(step.id.to_string());
        (whole.status, whole.result) = (step.outcome.status, step.outcome.result.clone());
        whole.duration += step.outcome.duration;
        whole.times.queued += step.outcome.times.queued;
        whole.times.running += step.outcome.times.running;
        whole.times.blocked += step.outcome.times.blocked;
        whole.joules = whole.joules.into_iter().chain(step.outcome.joules).reduce(|a, b| a + b);
        self.parts.records.add(step, None);
    }
}
