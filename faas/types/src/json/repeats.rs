//! Removes repeated keys for readers of JSON text, which may take the first or the last of them.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;

use super::{next_token, unquote};

/// A member's key, and its text up to the next member's key.
type Member<'a> = (Cow<'a, [u8]>, Range<usize>);

/// Keeps only the last member with each key, in every object of a checked text.
pub fn without_repeats(text: Bytes) -> Bytes {
    let mut cuts = superseded(&text);
    if cuts.is_empty() {
        return text;
    }
    cuts.sort_unstable_by_key(|cut| cut.start);
    let mut kept = Vec::with_capacity(text.len());
    let mut done = 0;
    for cut in cuts {
        // One that starts earlier is inside the last cut.
        if cut.start >= done {
            kept.extend_from_slice(&text[done..cut.start]);
            done = cut.end;
        }
    }
    kept.extend_from_slice(&text[done..]);
    kept.into()
}

/// The members that are followed, in their own object, by another with the same key.
fn superseded(text: &[u8]) -> Vec<Range<usize>> {
    let mut cuts = Vec::new();
    if memchr::memchr(b',', text).is_none() {
        return cuts;
    }
    // The members of the objects that are open, and where each of those objects' begin.
    let mut members: Vec<Member<'_>> = Vec::new();
    let mut firsts = Vec::new();
    let mut rest = text;
    while let Some(skipped) = memchr::memchr3(b'"', b'{', b'}', rest) {
        rest = &rest[skipped..];
        let start = text.len() - rest.len();
        match next_token(&mut rest) {
            b"{" => firsts.push(members.len()),
            b"}" => {
                let first = firsts.pop().unwrap_or(0);
                let own = &mut members[first..];
                // The sort is stable, so the last of each key stays last.
                own.sort_by(|(one, _), (other, _)| one.cmp(other));
                let repeats = own.windows(2).filter(|pair| pair[0].0 == pair[1].0);
                cuts.extend(repeats.map(|pair| pair[0].1.clone()));
                members.truncate(first);
            }
            key if rest.trim_ascii_start().starts_with(b":") => {
                let first = firsts.last().copied().unwrap_or(0);
                if let Some((_, earlier)) = members[first..].last_mut() {
                    earlier.end = start;
                }
                members.push((unquote(key), start..start));
            }
            _ => {}
        }
    }
    cuts
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn the_last_of_a_key_stays_at_every_depth() {
        let text = r#"{"a": {"x":1,"x":2}, "b": [{"c":"}\":", "\u0063" :2}, {"c":3}], "a": 4}"#;
        assert_eq!(without_repeats(text.into()), r#"{"b": [{"\u0063" :2}, {"c":3}], "a": 4}"#);
    }

    #[test]
    fn fuzzed_texts_keep_their_value_and_have_one_member_for_each_key() {
        let seeds = [r#"{"a":{"a":1,"b":[{"a":"{","a":2}],"b":3},"b":"\\","a":{"c":{},"c":[]}}"#];
        let colons =
            |text: &[u8]| crate::json::outside_strings(text).filter(|&it| it == b':').count();
        manx_mutate::bytes(&seeds, |input| {
            let Ok(value) = serde_json::from_slice::<Value>(input) else { return false };
            let text = without_repeats(Bytes::copy_from_slice(input));
            assert_eq!(serde_json::from_slice::<Value>(&text).unwrap(), value);
            assert_eq!(colons(&text), colons(value.to_string().as_bytes()));
            true
        });
    }
}
