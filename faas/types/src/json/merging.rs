//! Merges objects by copying their members' text. No value is built, and no key is repeated.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use bytes::Bytes;
use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;

/// One member of an object, as it is written.
pub struct Member<'a> {
    quoted_key: &'a [u8],
    pub value: &'a [u8],
}

impl<'a> Member<'a> {
    pub fn key(&self) -> Cow<'a, [u8]> {
        unquote(self.quoted_key)
    }
}

/// The content of a checked string. It is bytes because JSON allows a lone surrogate.
pub fn unquote(quoted: &[u8]) -> Cow<'_, [u8]> {
    let decoded = quoted.contains(&b'\\').then(|| serde_json::from_slice::<Bytes>(quoted).ok());
    decoded.flatten().map_or(Cow::Borrowed(&quoted[1..quoted.len() - 1]), |it| it.to_vec().into())
}

/// Shows an object's members to `see`, in order. Any other value has none.
pub fn for_each_member<'a>(text: &'a [u8], see: impl FnMut(Member<'a>)) {
    let _ = serde_json::Deserializer::from_slice(text).deserialize_map(EachMember(see));
}

struct EachMember<F>(F);

impl<'de, F: FnMut(Member<'de>)> Visitor<'de> for EachMember<F> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<(), A::Error> {
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            self.0(Member { quoted_key: key.get().as_bytes(), value: value.get().as_bytes() });
        }
        Ok(())
    }
}

/// An object's members, indexed once so that they can be added to many payloads.
#[derive(Debug)]
pub struct Defaults {
    /// Each is `"key":value`.
    members: Vec<Bytes>,
    index_by_key: HashMap<Vec<u8>, usize>,
    size_bytes: usize,
}

impl Defaults {
    pub fn new(object: &[u8]) -> Self {
        let mut members = Vec::new();
        let mut index_by_key = HashMap::new();
        for_each_member(object, |member| {
            let text = [member.quoted_key, b":", member.value].concat().into();
            let index = *index_by_key.entry(member.key().into_owned()).or_insert(members.len());
            match members.get_mut(index) {
                Some(earlier) => *earlier = text,
                None => members.push(text),
            }
        });
        Self { members, index_by_key, size_bytes: object.len() }
    }

    /// The most that [`Self::apply`] adds to a payload.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// Adds the members that `payload` lacks. A payload that is no object is returned as it is.
    pub fn apply(&self, payload: Bytes) -> Bytes {
        if self.members.is_empty() || !payload.starts_with(b"{") {
            return payload;
        }
        let mut is_needed = vec![true; self.members.len()];
        for_each_member(&payload, |member| {
            if let Some(&index) = self.index_by_key.get(&*member.key()) {
                is_needed[index] = false;
            }
        });
        let needed = self.members.iter().zip(is_needed).filter(|(_, is_needed)| *is_needed);
        prepend(needed.map(|(member, _)| &member[..]), self.size_bytes, payload)
    }
}

/// `over`, with the members of `under` that it lacks.
pub fn merge(under: &[u8], over: Bytes) -> Bytes {
    Defaults::new(under).apply(over)
}

/// Joins two objects that the caller knows to have no key in common, without reading either.
pub fn join_disjoint(first: &[u8], second: Bytes) -> Bytes {
    let members = Some(first[1..first.len() - 1].trim_ascii()).filter(|it| !it.is_empty());
    prepend(members.into_iter(), first.len(), second)
}

fn prepend<'a>(members: impl Iterator<Item = &'a [u8]>, most_bytes: usize, object: Bytes) -> Bytes {
    let mut members = members.peekable();
    if members.peek().is_none() {
        return object;
    }
    let mut text = Vec::with_capacity(most_bytes + object.len());
    text.push(b'{');
    for member in members {
        text.extend_from_slice(member);
        text.push(b',');
    }
    let rest = &object[1..];
    if rest.trim_ascii_start().starts_with(b"}") {
        text.pop();
    }
    text.extend_from_slice(rest);
    text.into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::object;

    #[test]
    fn a_key_is_the_same_however_it_is_escaped() {
        let under = br#"{"a":1, "\u00e9":2, "\ud800":3, "b":4, "b":5}"#;
        let merged = merge(under, r#"{"\u0061":{"b":0},"é":7,"\uD800":8}"#.into());
        assert_eq!(merged, r#"{"b":5,"\u0061":{"b":0},"é":7,"\uD800":8}"#);
    }

    #[test]
    fn fuzzed_objects_merge_as_maps_do_and_repeat_no_key() {
        let seeds =
            ["\u{feff} {\"a\": [1, {\"b\": \"\\\"[\"}], \"\\u0063\": null}\r\n", "{ }", "null"];
        let other = Bytes::from_static(br#"{"c":1,"z":2}"#);
        let list = |text: &[u8]| {
            let mut members = Vec::new();
            for_each_member(text, |it| members.push((it.key().into_owned(), it.value.to_vec())));
            members
        };
        manx_mutate::bytes(&seeds, |input| {
            let Ok(text) = object(Bytes::copy_from_slice(input), |_| ()) else { return false };
            let merged = object(merge(&text, other.clone()), |_| ()).unwrap();
            let expected: HashMap<_, _> = list(&text).into_iter().chain(list(&other)).collect();
            assert_eq!(list(&merged).len(), expected.len());
            assert_eq!(HashMap::from_iter(list(&merged)), expected);
            assert!(object(merge(&other, text), |_| ()).is_ok());
            true
        });
    }
}
