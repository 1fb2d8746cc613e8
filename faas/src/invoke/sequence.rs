//! The limits of sequences, which conductors share.

use std::sync::Arc;

use super::conductor::Score;
use crate::entity::action::{Exec, MAX_SEQUENCE_ACTIONS};
use crate::entity::activation::{ActivationId, Outcome};
use crate::entity::deployed::Deployed;
use crate::entity::name::FullName;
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

impl SequenceError {
    pub(crate) fn unresolved(name: &FullName, error: &Unresolved) -> Self {
        match error {
            Unresolved::Forbidden(_) => Self::Forbidden(name.clone()),
            _ => Self::Missing(name.clone()),
        }
    }
}

/// What a sequence has used of its length, or a conductor of its limits.
#[derive(Debug, Default)]
pub(super) struct Steps {
    programs: usize,
    pub(super) depth: usize,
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

    /// A workflow in a conductor, and a conductor in a workflow, count their own length.
    pub(super) fn at(depth: usize) -> Self {
        Self { depth, ..Self::default() }
    }
}

fn find(catalog: &Catalog, caller: &str, name: &FullName) -> Result<Arc<Deployed>, SequenceError> {
    catalog.resolve(caller, name).map_err(|error| SequenceError::unresolved(name, &error))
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

/// As in OpenWhisk, the log lists the steps' activation ids and the duration is their sum.
pub(super) fn absorb(whole: &mut Outcome, id: Option<ActivationId>, step: &Outcome) {
    whole.logs.extend(id.map(|id| id.to_string()));
    (whole.status, whole.result) = (step.status, step.result.clone());
    whole.duration += step.duration;
    whole.times.queued += step.times.queued;
    whole.times.running += step.times.running;
    whole.times.blocked += step.times.blocked;
    whole.joules = whole.joules.into_iter().chain(step.joules).reduce(|a, b| a + b);
}
