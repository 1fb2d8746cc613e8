//! The `__OW_` variables of each call: every field of a `/run` but its `value`.

use std::collections::{BTreeMap, HashMap};

use serde_json::value::RawValue;

const PREFIX: &str = "__OW_";
pub(super) const NAMESPACE_VARIABLE: &str = "__OW_NAMESPACE";
/// OpenWhisk's own fields. A provider of keys may add others.
const FIELDS: [&str; 8] = [
    "namespace",
    "action_name",
    "action_version",
    "activation_id",
    "transaction_id",
    "api_host",
    "api_key",
    "deadline",
];

pub(super) type Fields<'a> = HashMap<String, &'a RawValue>;

/// A string without its quotes, nothing for null, and anything else as it is written.
pub(super) fn text(value: &RawValue) -> String {
    serde_json::from_str::<Option<String>>(value.get())
        .map_or_else(|_| value.get().to_owned(), Option::unwrap_or_default)
}

pub(super) fn given<'a>(fields: &Fields<'a>, name: &str) -> Option<&'a RawValue> {
    fields.get(name).copied().filter(|value| value.get() != "null")
}

struct Variable {
    field: String,
    name: String,
    /// What `/init` or the container gave, for a call that does not.
    fallback: Option<String>,
}

/// A handler needs every call to set or unset the same variables, so the first call settles which.
pub(super) struct Variables(Vec<Variable>);

impl Variables {
    pub(super) fn new(first_call: &Fields<'_>, env: &BTreeMap<String, String>) -> Self {
        let is_other = |field: &&str| {
            *field != "value" && !FIELDS.contains(field) && !field.contains(['=', '\0'])
        };
        let others = first_call.keys().map(String::as_str).filter(is_other);
        let variable = |field: &str| {
            let name = format!("{PREFIX}{}", field.to_ascii_uppercase());
            Variable { field: field.into(), fallback: env.get(&name).cloned(), name }
        };
        Self(FIELDS.into_iter().chain(others).map(variable).collect())
    }

    /// Each is `NAME=VALUE`, or `NAME` to unset it, and ends with a zero.
    pub(super) fn of(&self, call: &Fields<'_>) -> Vec<u8> {
        let mut variables = Vec::new();
        for Variable { field, name, fallback } in &self.0 {
            variables.extend(name.as_bytes());
            if let Some(value) = given(call, field).map(text).or_else(|| fallback.clone()) {
                variables.push(b'=');
                variables.extend(value.bytes().filter(|&byte| byte != 0));
            }
            variables.push(0);
        }
        variables
    }
}
