//! Checks a sequence before it is stored: its components exist, and it is finite and not too long.

use faas_types::action::{Exec, MAX_SEQUENCE_ACTIONS};
use faas_types::name::FullName;
use faas_types::resolver::{Resolver, Unresolved};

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
    pub(super) fn unresolved(name: &FullName, error: &Unresolved) -> Self {
        match error {
            Unresolved::Forbidden(_) => Self::Forbidden(name.clone()),
            _ => Self::Missing(name.clone()),
        }
    }
}

pub fn check_sequence(
    catalog: &dyn Resolver,
    name: &FullName,
    components: &[FullName],
) -> Result<(), SequenceError> {
    if components.is_empty() {
        return Err(SequenceError::Empty);
    }
    check_components(catalog, name, components, 0, &mut 0)
}

/// `programs` counts the functions found so far, in nested sequences too.
fn check_components(
    catalog: &dyn Resolver,
    sequence: &FullName,
    components: &[FullName],
    depth: usize,
    programs: &mut usize,
) -> Result<(), SequenceError> {
    for component in components {
        if component == sequence {
            return Err(SequenceError::Cyclic);
        }
        let found = catalog.resolve(&sequence.namespace, component);
        let action = &found.map_err(|error| SequenceError::unresolved(component, &error))?.action;
        // Through a binding, the sequence can have another name.
        if action.full_name() == *sequence {
            return Err(SequenceError::Cyclic);
        }
        *programs += usize::from(matches!(action.exec, Exec::Program(_)));
        if *programs > MAX_SEQUENCE_ACTIONS || depth == MAX_SEQUENCE_ACTIONS {
            return Err(SequenceError::TooLong);
        }
        if let Exec::Sequence(nested) = &action.exec {
            check_components(catalog, sequence, nested, depth + 1, programs)?;
        }
    }
    Ok(())
}
