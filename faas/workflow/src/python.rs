//! JSON as Python sees it, for the tests of the builder's workflows.

use std::borrow::Cow;
use std::collections::HashMap;

use faas_types::json;

use super::value;

/// Python compares integers, floats and booleans by their exact values.
#[derive(Debug, PartialEq)]
enum Number {
    /// Its decimal digits, with any sign.
    Whole(String),
    Other(f64),
}

impl Number {
    fn read(text: &[u8]) -> Option<Self> {
        let text = std::str::from_utf8(text).ok()?;
        let digits = match text {
            "true" => "1".to_owned(),
            "false" => "0".to_owned(),
            _ if text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-') => text.to_owned(),
            _ => match text.parse::<f64>().ok()? {
                float if float.fract() == 0.0 => format!("{float:.0}"),
                float => return Some(Self::Other(float)),
            },
        };
        Some(Self::Whole(if digits == "-0" { "0".to_owned() } else { digits }))
    }
}

/// As JavaScript's truth, except that an empty list or dictionary is false.
pub(super) fn is_truthy(value: Option<&[u8]>) -> bool {
    let is_empty = |text: &[u8]| match text {
        [b'[' | b'{', inside @ .., _] => inside.trim_ascii().is_empty(),
        _ => false,
    };
    value::is_truthy(value) && !value.is_some_and(is_empty)
}

fn dictionary(text: &[u8]) -> HashMap<Cow<'_, [u8]>, &[u8]> {
    let mut members = HashMap::new();
    json::for_each_member(text, |member| {
        members.insert(member.key(), member.value);
    });
    members
}

/// Python's `==`, on checked values with no white space around them.
pub(super) fn equals(first: &[u8], second: &[u8]) -> bool {
    match (first, second) {
        _ if first == second => true,
        ([b'"', ..], [b'"', ..]) => json::unquote(first) == json::unquote(second),
        ([b'[', ..], [b'[', ..]) => {
            let [first, second] = [first, second].map(|it| value::items(it).unwrap_or_default());
            let mut pairs = first.iter().zip(&second);
            first.len() == second.len()
                && pairs.all(|(one, other)| equals(one.get().as_bytes(), other.get().as_bytes()))
        }
        ([b'{', ..], [b'{', ..]) => {
            let [first, second] = [first, second].map(dictionary);
            first.len() == second.len()
                && first.iter().all(|(key, one)| second.get(key).is_some_and(|it| equals(one, it)))
        }
        _ => Number::read(first).is_some_and(|number| Some(number) == Number::read(second)),
    }
}
