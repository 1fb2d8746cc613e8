//! Sequences: each step's result is the next step's payload.

use bytes::Bytes;

use super::Invoker;
use crate::dispatch::Context;
use crate::entity::action::{Exec, MAX_SEQUENCE_ACTIONS};
use crate::entity::activation::{Outcome, Status};
use crate::entity::name::FullName;
use crate::json;
use crate::store::catalog::Catalog;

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
}

/// What a sequence has used of its length. A component can change after a sequence is checked, so
/// this is counted again as it runs.
#[derive(Debug, Default)]
pub(super) struct Steps {
    programs: usize,
    depth: usize,
}

impl Steps {
    fn enter(&mut self, exec: &Exec) -> Result<(), SequenceError> {
        self.programs += usize::from(matches!(exec, Exec::Program(_)));
        self.depth += 1;
        if self.programs.max(self.depth) > MAX_SEQUENCE_ACTIONS {
            Err(SequenceError::TooLong)
        } else {
            Ok(())
        }
    }

    fn leave(&mut self) {
        self.depth -= 1;
    }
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
        let found = catalog.action(&component.namespace, &component.name);
        let found = found.ok_or_else(|| SequenceError::Missing(component.clone()))?;
        steps.enter(&found.action.exec)?;
        if let Exec::Sequence(nested) = &found.action.exec {
            check_components(catalog, sequence, nested, steps)?;
        }
        steps.leave();
    }
    Ok(())
}

impl Invoker {
    /// As in OpenWhisk, the log lists the steps' activation ids and the duration is their sum.
    /// Every step keeps the sequence's deadline, and so its place in line.
    pub(super) async fn run_sequence(
        &self,
        components: &[FullName],
        payload: Bytes,
        context: Context,
        steps: &mut Steps,
    ) -> Outcome {
        let mut outcome = Outcome::new(Status::Success, payload);
        for component in components {
            let found = self.parts.catalog.action(&component.namespace, &component.name);
            let found = found.ok_or_else(|| SequenceError::Missing(component.clone()));
            let action =
                match found.and_then(|action| steps.enter(&action.action.exec).map(|()| action)) {
                    Ok(action) => action,
                    Err(error) => {
                        let result = json::error_object(&error.to_string());
                        return Outcome { status: Status::ApplicationError, result, ..outcome };
                    }
                };
            let input = outcome.result.clone();
            let step = self.run(self.parts.ids.next(), action, input, context.clone(), steps).await;
            steps.leave();
            outcome.logs.push(step.id.to_string());
            (outcome.status, outcome.result) = (step.outcome.status, step.outcome.result.clone());
            outcome.duration += step.outcome.duration;
            outcome.times.queued += step.outcome.times.queued;
            outcome.times.running += step.outcome.times.running;
            outcome.times.blocked += step.outcome.times.blocked;
            self.parts.records.add(step, None);
            if outcome.status != Status::Success {
                break;
            }
        }
        outcome
    }
}
