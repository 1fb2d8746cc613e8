//! The kinds of workflow, which differ in how they test a value.

use super::{python, value};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Form {
    Sequence,
    /// Deployed by Composer. Its default parameters join every action's result, as in a conductor.
    Composer,
    /// A definition of version 1, whose tests use JavaScript's truthiness, as Composer's do.
    JavaScript,
    /// A definition of version 2, as the builder writes it. Its tests mean what they do in Python.
    Python,
}

impl Form {
    /// Whether a test with this result holds.
    pub(super) fn holds(self, result: &[u8]) -> bool {
        let value = value::member(result, "value");
        if self == Self::Python { python::is_truthy(value) } else { value::is_truthy(value) }
    }

    pub(super) fn equals(self, found: &[u8], wanted: &[u8]) -> bool {
        let read = |text| serde_json::from_slice::<serde_json::Value>(text).unwrap_or_default();
        if self == Self::Python {
            python::equals(found, wanted)
        } else {
            read(found) == read(wanted)
        }
    }
}
