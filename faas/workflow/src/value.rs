//! JSON as Composer's JavaScript sees it, without building more of it than one level.

use std::collections::BTreeMap;

use bytes::Bytes;
use faas_types::json;
use serde_json::value::RawValue;

pub(super) type Members<'a> = BTreeMap<String, &'a RawValue>;

const COMPOSER_KEY: &str = "$composer";

pub(super) fn members(text: &[u8]) -> Option<Members<'_>> {
    serde_json::from_slice(text).ok()
}

/// Most payloads lack the key, which a search shows far sooner than parsing.
pub(super) fn member<'a>(object: &'a [u8], key: &str) -> Option<&'a [u8]> {
    let may_have = |part: &[u8]| memchr::memmem::find(object, part).is_some();
    let mut found = None;
    if may_have(key.as_bytes()) || may_have(b"\\") {
        json::for_each_member(object, |member| {
            if *member.key() == *key.as_bytes() {
                found = Some(member.value);
            }
        });
    }
    found
}

pub(super) fn items(array: &[u8]) -> Option<Vec<&RawValue>> {
    serde_json::from_slice(array).ok()
}

pub(super) fn is_truthy(value: Option<&[u8]>) -> bool {
    let number = |text| std::str::from_utf8(text).ok()?.parse::<f64>().ok();
    value.is_some_and(|text| {
        !matches!(text, b"false" | b"null" | b"\"\"") && number(text) != Some(0.0)
    })
}

/// Members that are `None` are left out, as JavaScript leaves out what is undefined.
pub(super) fn object<'a>(members: impl IntoIterator<Item = (&'a str, Option<&'a [u8]>)>) -> Bytes {
    let mut text = vec![b'{'];
    for (key, value) in members.into_iter().filter_map(|(key, value)| Some((key, value?))) {
        let comma: &[u8] = if text.len() > 1 { b"," } else { b"" };
        for part in [comma, json::quote(key).as_bytes(), b":", value] {
            text.extend_from_slice(part);
        }
    }
    text.push(b'}');
    text.into()
}

pub(super) fn boolean(truth: bool) -> Bytes {
    Bytes::from_static(if truth { b"{\"value\":true}" } else { b"{\"value\":false}" })
}

/// An object as it is, and any other value as `{"value": …}`.
pub(super) fn boxed(value: Bytes) -> Bytes {
    if value.starts_with(b"{") { value } else { json::boxed("value", &value) }
}

fn written(members: &Members<'_>) -> Bytes {
    object(members.iter().map(|(key, value)| (key.as_str(), Some(value.get().as_bytes()))))
}

/// As `Object.assign`, with the keys sorted. A workflow that resumes must repeat its stages' inputs
/// exactly, so their order cannot change.
pub(super) fn assign(under: &[u8], over: Bytes) -> Bytes {
    let both = members(under).filter(|all| !all.is_empty()).and_then(|mut all| {
        all.extend(members(&over)?);
        Some(written(&all))
    });
    both.unwrap_or_else(|| json::merge(under, over))
}

pub(super) fn is_continuation(payload: &[u8]) -> bool {
    member(payload, COMPOSER_KEY).is_some_and(|own| member(own, "state").is_some())
}

/// Composer's own settings, such as the Redis that its conductor would need, are not parameters.
pub(super) fn without_settings(payload: Bytes) -> Bytes {
    let all = member(&payload, COMPOSER_KEY).and_then(|_| members(&payload));
    let Some(mut all) = all else { return payload };
    all.remove(COMPOSER_KEY);
    written(&all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_texts_that_are_called_the_same_have_the_same_value() {
        let seed = "{\"a\": [1, 20, \"\\u00e9\\\" \"], \"$composer\": {\"state\": true}}";
        let value = |text: &[u8]| serde_json::from_slice::<serde_json::Value>(text).ok();
        manx_mutate::bytes(&[seed], |input| {
            let is_alike = json::is_same(input, seed.as_bytes());
            let Some(found) = value(input) else { return false };
            assert!(!is_alike || Some(&found) == value(seed.as_bytes()).as_ref());
            assert!(json::is_same(&[b" ", input].concat(), input));
            assert!(value(&without_settings(Bytes::copy_from_slice(input))).is_some());
            is_alike
        });
    }
}
