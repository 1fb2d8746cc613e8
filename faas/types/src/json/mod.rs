//! Checks JSON in one pass without building it, so payloads and results travel as they came.

mod merging;
mod nesting;
mod repeats;

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use bytes::Bytes;
use serde::Deserializer;
use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

pub use self::merging::{Defaults, for_each_member, join_disjoint, merge, unquote};
pub(crate) use self::repeats::without_repeats;

/// Well inside what Python's parser, which recurses, can take.
pub const MAX_DEPTH: usize = 256;
/// Reading an integer takes time in proportion to the square of its length. Python's own limit is
/// set to match, in manx_handler/codec.py.
const MAX_DIGITS: usize = 10_000;
pub const EMPTY: Bytes = Bytes::from_static(b"{}");

#[derive(Debug, thiserror::Error)]
pub enum JsonError {
    #[error("it is not UTF-8: {0}")]
    Encoding(#[from] std::str::Utf8Error),
    #[error("{0}")]
    Syntax(#[from] serde_json::Error),
    #[error("it nests deeper than {MAX_DEPTH} levels")]
    TooDeep,
    #[error("it has a number of more than {MAX_DIGITS} digits; send that as a string")]
    LongNumber,
    #[error("it is an array, expected a JSON object")]
    Array,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Shape {
    Object,
    Array,
}

/// Drops a byte order mark and surrounding white space.
pub fn trim(text: &[u8]) -> &[u8] {
    text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text).trim_ascii()
}

/// Checks that `text` is one object or array, and shows each of an object's keys to `see_key`.
pub fn inspect(text: &[u8], see_key: impl FnMut(&str)) -> Result<Shape, JsonError> {
    check_depth(text)?;
    let mut parser = serde_json::Deserializer::from_str(std::str::from_utf8(text)?);
    let shape = parser.deserialize_any(TopLevel(see_key))?;
    parser.end()?;
    Ok(shape)
}

/// A request's body as a checked object with no white space around it. Nothing counts as `{}`.
pub fn object(body: Bytes, see_key: impl FnMut(&str)) -> Result<Bytes, JsonError> {
    let text = trim(&body);
    if text.is_empty() || text == b"null" {
        return Ok(EMPTY);
    }
    check_numbers(text)?;
    if inspect(text, see_key)? == Shape::Array {
        return Err(JsonError::Array);
    }
    Ok(if text.len() == body.len() { body } else { body.slice_ref(text) })
}

/// A request's body as a checked value of any type.
pub fn value(body: &[u8]) -> Result<Box<RawValue>, JsonError> {
    check_depth(body)?;
    check_numbers(body)?;
    Ok(serde_json::from_slice(trim(body))?)
}

/// `None` unless `text` is an object.
pub fn members(text: &[u8]) -> Option<HashMap<String, &RawValue>> {
    serde_json::from_slice(text).ok()
}

/// An object as it is, and any other value as an object's only member.
pub fn boxed(key: &str, value: &[u8]) -> Bytes {
    if value.starts_with(b"{") {
        Bytes::copy_from_slice(value)
    } else {
        [b"{", quote(key).as_bytes(), b":", value, b"}"].concat().into()
    }
}

pub fn check_depth(text: &[u8]) -> Result<(), JsonError> {
    if nesting::exceeds(text, MAX_DEPTH) { Err(JsonError::TooDeep) } else { Ok(()) }
}

fn check_numbers(text: &[u8]) -> Result<(), JsonError> {
    // A number that is too long fills one of these blocks, and most blocks differ at once.
    if !text.chunks_exact(MAX_DIGITS / 2).any(|block| block.iter().all(u8::is_ascii_digit)) {
        return Ok(());
    }
    let mut digits = 0;
    for byte in outside_strings(text) {
        digits = if byte.is_ascii_digit() { digits + 1 } else { 0 };
        if digits > MAX_DIGITS {
            return Err(JsonError::LongNumber);
        }
    }
    Ok(())
}

/// Each string leaves only its closing quote.
fn outside_strings(text: &[u8]) -> impl Iterator<Item = u8> {
    let mut strings = nesting::Strings::default();
    text.iter().copied().filter(move |&byte| strings.is_outside_after(byte))
}

/// Takes a string with its quotes, or else one byte, after any white space.
fn next_token<'a>(text: &mut &'a [u8]) -> &'a [u8] {
    let rest = text.trim_ascii_start();
    let mut length = rest.len().min(1);
    while rest.starts_with(b"\"") && length < rest.len() {
        let found = memchr::memchr2(b'"', b'\\', &rest[length..]);
        let end = found.map_or(rest.len(), |offset| length + offset);
        if rest.get(end) != Some(&b'\\') {
            length = end + 1;
            break;
        }
        length = end + 2;
    }
    let (token, after) = rest.split_at(length.min(rest.len()));
    *text = after;
    token
}

pub fn quote(text: &str) -> String {
    serde_json::to_string(text).expect("any string is JSON")
}

/// `{"error": message}`
pub fn error_object(message: &str) -> Bytes {
    format!("{{\"error\":{}}}", quote(message)).into()
}

pub fn string_array(lines: &[String]) -> Cow<'static, str> {
    match lines {
        [] => Cow::Borrowed("[]"),
        _ => Cow::Owned(serde_json::to_string(lines).expect("any string is JSON")),
    }
}

struct TopLevel<F>(F);

impl<'de, F: FnMut(&str)> Visitor<'de> for TopLevel<F> {
    type Value = Shape;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a JSON object")
    }

    /// The default message would repeat the whole string.
    fn visit_str<E: serde::de::Error>(self, _: &str) -> Result<Shape, E> {
        Err(E::invalid_type(serde::de::Unexpected::Other("a string"), &self))
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Shape, A::Error> {
        // Keys are read raw because one may hold a lone surrogate, which JSON allows and `str`
        // does not. Such a key equals none that the server looks for.
        while let Some((key, IgnoredAny)) = map.next_entry::<&RawValue, _>()? {
            let quoted = key.get();
            if !quoted.contains('\\') {
                self.0(&quoted[1..quoted.len() - 1]);
            } else if let Ok(key) = serde_json::from_str::<String>(quoted) {
                self.0(&key);
            }
        }
        Ok(Shape::Object)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Shape, A::Error> {
        while items.next_element::<IgnoredAny>()?.is_some() {}
        Ok(Shape::Array)
    }
}

/// Whether two texts differ in spacing and escapes at most, as a client's and a handler's do.
pub fn is_same(mut first: &[u8], mut second: &[u8]) -> bool {
    let decoded = |token| serde_json::from_slice::<String>(token).ok();
    let mut has_ended = first == second;
    while !has_ended {
        let (one, other) = (next_token(&mut first), next_token(&mut second));
        if one != other && decoded(one).is_none_or(|one| Some(one) != decoded(other)) {
            return false;
        }
        has_ended = one.is_empty();
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_are_the_same_whatever_their_spacing_and_escapes() {
        let same = |first: &str, second: &str| is_same(first.as_bytes(), second.as_bytes());
        assert!(same("{\"a\": [1, \"\\u00e9\\\" \"]}\n", "{\"a\":[1,\"é\\\" \"]}"));
        assert!(!same(r#"{"a": "\" b"}"#, r#"{"a":"\"b"}"#));
        assert!(!same(r#"{"a":1,"b":1}"#, r#"{"b":1,"a":1}"#));
        assert!(!same("[1]", "[1.0]") && !same("[1]", "[1] 2"));
    }

    fn keys(text: &str) -> Result<Vec<String>, JsonError> {
        let mut keys = Vec::new();
        inspect(text.as_bytes(), |key| keys.push(key.to_owned())).map(|_| keys)
    }

    #[test]
    fn only_top_level_keys_are_seen_and_escapes_do_not_hide_them() {
        let text = r#"{"a": {"b": 1}, "\u0065rror": [1e999], "\ud800": "\udc00"}"#;
        assert_eq!(keys(text).unwrap(), ["a", "error"]);
    }

    #[test]
    fn anything_but_one_object_or_array_is_refused() {
        for text in ["", "1", "\"a\"", "null", "{}{}", "{\"a\":}", "{\"a\":NaN}", "[1,]", "{a:1}"] {
            assert!(keys(text).is_err(), "{text}");
        }
    }

    #[test]
    fn depth_counts_brackets_outside_strings_only() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(keys(&nested(MAX_DEPTH)).is_ok());
        assert!(matches!(keys(&nested(MAX_DEPTH + 1)), Err(JsonError::TooDeep)));
        assert!(keys(&format!(r#"["\"{}"]"#, "[".repeat(1000))).is_ok());
    }

    #[test]
    fn a_long_number_is_found_wherever_it_starts_and_a_string_of_digits_is_none() {
        for indent in [0, 1, MAX_DIGITS / 2 - 1, MAX_DIGITS / 2] {
            let number = |digits| " ".repeat(indent) + &"7".repeat(digits);
            assert!(value(number(MAX_DIGITS).as_bytes()).is_ok());
            assert!(matches!(value(number(MAX_DIGITS + 1).as_bytes()), Err(JsonError::LongNumber)));
            assert!(value(format!(r#""\"{}""#, number(2 * MAX_DIGITS)).as_bytes()).is_ok());
        }
    }
}
