//! What one stage's buffered writes have done to one key.

use bytes::Bytes;
use rustc_hash::FxHashMap;

use crate::resp::{self, NIL, Request};

pub(super) const ZERO: Bytes = Bytes::from_static(b":0\r\n");
pub(super) const ONE: Bytes = Bytes::from_static(b":1\r\n");

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Kind {
    String,
    Hash,
    List,
    Set,
}

/// A read of one key, which is its second word.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(super) struct Query(pub(super) Request);

impl Query {
    pub(super) fn new(name: &'static str, key: &Bytes, item: Option<&Bytes>) -> Self {
        // Copies, as a slice would keep a connection's buffer alive.
        let words =
            [Some(key), item].into_iter().flatten().map(|word| Bytes::copy_from_slice(word));
        Self([Bytes::from_static(name.as_bytes())].into_iter().chain(words).collect())
    }

    pub(super) fn whole(request: &Request) -> Self {
        Self(resp::request(&Vec::from_iter(request.iter().map(|word| &word[..]))))
    }

    pub(super) fn key(&self) -> &Bytes {
        &self.0[1]
    }

    /// For a query whose reply buffered writes keep up to date: the type of key that it needs, and
    /// its reply for a missing key.
    fn kind_and_absent_reply(&self) -> Option<(Option<Kind>, Bytes)> {
        Some(match &self.0[0][..] {
            b"EXISTS" => (None, ZERO),
            b"GET" => (Some(Kind::String), NIL),
            b"HGET" => (Some(Kind::Hash), NIL),
            b"LLEN" => (Some(Kind::List), ZERO),
            b"SISMEMBER" => (Some(Kind::Set), ZERO),
            _ => return None,
        })
    }
}

/// What buffered writes say about the reply to a query.
pub(super) enum Lookup {
    Known(Bytes),
    /// These writes have not changed the reply.
    Unchanged,
    /// Only Redis could say, once it has had these writes.
    Unknown,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Effects {
    /// Nothing that the key held before is left.
    is_replaced: bool,
    kind: Option<Kind>,
    replies: FxHashMap<Query, Bytes>,
}

impl Effects {
    pub(super) fn delete(&mut self) {
        *self = Self { is_replaced: true, ..Self::default() };
    }

    pub(super) fn write(&mut self, query: Query, reply: Bytes) {
        self.kind = query.kind_and_absent_reply().and_then(|(kind, _)| kind);
        self.replies.insert(Query::new("EXISTS", query.key(), None), ONE);
        self.replies.insert(query, reply);
    }

    pub(super) fn find(&self, query: &Query) -> Lookup {
        if let Some(reply) = self.replies.get(query) {
            return Lookup::Known(reply.clone());
        }
        let is_same_kind = |kind| self.kind.is_none() || self.kind == kind;
        match query.kind_and_absent_reply().filter(|(kind, _)| is_same_kind(*kind)) {
            Some((_, absent)) if self.is_replaced => Lookup::Known(absent),
            Some(_) => Lookup::Unchanged,
            None => Lookup::Unknown,
        }
    }
}
