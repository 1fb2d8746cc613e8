//! Every annotation that Manx adds to OpenWhisk's, and the values that it may have.

use std::num::NonZeroU16;

use manx_policy::tiles::Tile;

use super::action::{Isolation, Sharing, target_of};
use super::allocator::Allocator;
use super::annotation_keys::*;
use super::pairs::Pairs;

/// The values of one kind of annotation.
struct Values {
    description: &'static str,
    /// Reads the annotation with this key as the rest of the server does.
    is_understood: fn(&Pairs, &str) -> bool,
}

const FLAG: Values =
    Values { description: "true or false", is_understood: |all, key| all.flag(key).is_some() };
const CAP: Values = Values {
    description: "a whole number from 1 to 65535",
    is_understood: |all, key| all.number::<NonZeroU16>(key).is_some(),
};
const SHARING: Values = Values {
    description: r#""auto", "always" or "never""#,
    is_understood: |all, key| all.get::<Sharing>(key).is_some(),
};
const ISOLATION: Values = Values {
    description: r#""reuse" or "fresh""#,
    is_understood: |all, key| all.get::<Isolation>(key).is_some(),
};
const ALLOCATOR: Values = Values {
    description: r#""glibc", "tcmalloc", "jemalloc" or "mimalloc""#,
    is_understood: |all, key| all.get::<Allocator>(key).is_some(),
};
const TARGET: Values = Values {
    description: "a number of milliseconds, above 0 and up to 86400000",
    is_understood: |all, _| target_of(all).is_some(),
};
const TILE: Values = Values {
    description: r#"like {"l2": 4, "l3": 2}, with up to 32 ways each, and optionally "l2-code" and "l3-code", which must be fewer"#,
    is_understood: |all, key| is_object(all, key) && all.get(key).is_some_and(Tile::is_valid),
};
const NODE: Values = Values {
    description: r#"a string: a node's name, or "*""#,
    is_understood: |all, key| all.get::<String>(key).is_some_and(|name| !name.is_empty()),
};
/// `faas_workflow::check` reads the tree.
const DEFINITION: Values =
    Values { description: r#"like {"version": 2, "body": TREE}"#, is_understood: is_object };

const ANNOTATIONS: &[(&str, Values)] = &[
    (ALLOCATOR_ANNOTATION, ALLOCATOR),
    (CORES_ANNOTATION, CAP),
    (DEFINITION_ANNOTATION, DEFINITION),
    (HANDLERS_ANNOTATION, CAP),
    (ISOLATION_ANNOTATION, ISOLATION),
    (NATIVE_ANNOTATION, FLAG),
    (NODE_ANNOTATION, NODE),
    (PURE_ANNOTATION, FLAG),
    (RESUME_ANNOTATION, FLAG),
    (SHARING_ANNOTATION, SHARING),
    (SPECULATE_ANNOTATION, FLAG),
    (TARGET_ANNOTATION, TARGET),
    (TILE_ANNOTATION, TILE),
    (TRANSACTION_ANNOTATION, FLAG),
    (NON_SPECULATIVE_ANNOTATION, FLAG),
];

fn is_object(all: &Pairs, key: &str) -> bool {
    all.raw(key).is_some_and(|value| value.get().starts_with('{'))
}

#[derive(Debug, thiserror::Error)]
pub enum AnnotationError {
    #[error("The annotation {key} must be {valid}, not {value}.")]
    Value { key: &'static str, valid: &'static str, value: String },
    #[error("The annotation {0} needs a node; the proxy cannot honour it.")]
    NeedsNode(&'static str),
    #[error("The annotation {0} has no effect here, and is not inherited; set it on each action.")]
    NeedsAction(&'static str),
}

/// Keys that are not Manx's may have any value.
pub fn check(annotations: &Pairs) -> Result<(), AnnotationError> {
    for (key, values) in ANNOTATIONS {
        let Some(value) = annotations.raw(key) else { continue };
        if !(values.is_understood)(annotations, key) {
            let value = format!("{:.80}", value.get());
            return Err(AnnotationError::Value { key, valid: values.description, value });
        }
    }
    Ok(())
}

/// For a package, a trigger or a rule. Refuses the annotations that promise something of an
/// action's effects, since their writer would rely on a promise that nothing keeps.
pub fn check_beside_actions(annotations: &Pairs) -> Result<(), AnnotationError> {
    let promises = [
        ISOLATION_ANNOTATION,
        RESUME_ANNOTATION,
        TRANSACTION_ANNOTATION,
        NON_SPECULATIVE_ANNOTATION,
    ];
    let found = promises.into_iter().find(|key| annotations.is_set(key));
    found.map_or(Ok(()), |key| Err(AnnotationError::NeedsAction(key)))
}

/// A sequence has no handlers, and its steps keep their own isolation.
pub fn check_for_sequence(annotations: &Pairs) -> Result<(), AnnotationError> {
    match annotations.get(ISOLATION_ANNOTATION) {
        Some(Isolation::Fresh) => Err(AnnotationError::NeedsAction(ISOLATION_ANNOTATION)),
        _ => Ok(()),
    }
}

/// Also refuses those that would change a call's effects, since the proxy does not apply them.
pub fn check_for_proxy(annotations: &Pairs) -> Result<(), AnnotationError> {
    check(annotations)?;
    if annotations.is_true(TRANSACTION_ANNOTATION) {
        return Err(AnnotationError::NeedsNode(TRANSACTION_ANNOTATION));
    }
    match annotations.raw(DEFINITION_ANNOTATION) {
        Some(_) => Err(AnnotationError::NeedsNode(DEFINITION_ANNOTATION)),
        None => Ok(()),
    }
}
