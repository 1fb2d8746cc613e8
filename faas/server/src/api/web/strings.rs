//! Converts between text and JSON values that have not been parsed.

use serde_json::value::{RawValue, to_raw_value};

pub(crate) fn quoted(text: &str) -> Box<RawValue> {
    to_raw_value(text).expect("any string is JSON")
}

/// `None` unless the value is a string.
pub(crate) fn unquoted(value: &RawValue) -> Option<String> {
    serde_json::from_str(value.get()).ok()
}

/// A string without its quotes, and anything else as it is written.
pub(crate) fn text(value: &RawValue) -> String {
    unquoted(value).unwrap_or_else(|| value.get().to_owned())
}
