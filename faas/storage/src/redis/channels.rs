//! Channels are common to all of Redis's databases, so namespaces are kept apart by their names.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::resp::{self, Request};

/// Starts every channel of every namespace but the first.
const MARK: char = '\x01';
const NOTIFICATIONS: [&str; 2] = ["__keyspace@", "__keyevent@"];
/// Stands for the pattern `*`, but matches no channel that starts with [`MARK`].
const ANY_UNMARKED: &[u8] = b"[^\x01-\x01]*";

/// PUBLISH counts every subscription that matches. So the first namespace's `*`, the only one that
/// reaches Redis without a prefix, would be counted in the other namespaces.
pub(crate) fn narrow_pattern(pattern: &mut Bytes) {
    if pattern == "*" {
        *pattern = ANY_UNMARKED.into();
    }
}

/// ACL rules for every channel that starts with none of `prefixes`. One pattern cannot say that, so
/// there is one for each position at which a name can first differ from them.
fn rules_excluding(prefixes: &[&str]) -> String {
    let mut continuations: BTreeMap<&str, String> = BTreeMap::new();
    for prefix in prefixes {
        for (index, next) in prefix.char_indices() {
            continuations.entry(&prefix[..index]).or_default().push(next);
        }
    }
    continuations.iter().map(|(start, next)| format!("&{start} &{start}[^{next}]* ")).collect()
}

/// Translates between the names that a namespace uses and those that Redis does.
#[derive(Clone, Debug)]
pub(crate) struct Channels {
    is_first: bool,
    prefix: String,
    /// How notifications about database 0 start, and how those about the namespace's own do.
    notifications: [(String, String); 2],
}

impl Channels {
    pub(crate) fn new(database: u32, is_first: bool) -> Self {
        let notifications =
            NOTIFICATIONS.map(|kind| (format!("{kind}0__:"), format!("{kind}{database}__:")));
        Self { is_first, prefix: format!("{MARK}{database}:"), notifications }
    }

    /// The ACL rules for where the namespace may publish.
    pub(crate) fn rules(&self) -> String {
        if !self.is_first {
            return format!("&{}*", self.prefix);
        }
        let [(_, keyspace), (_, keyevent)] = &self.notifications;
        let others = rules_excluding(&[&MARK.to_string(), NOTIFICATIONS[0], NOTIFICATIONS[1]]);
        format!("{others} &{keyspace}* &{keyevent}*")
    }

    /// Redis's name for a channel or a pattern.
    fn outward(&self, name: &Bytes) -> Bytes {
        if self.is_first {
            return name.clone();
        }
        let mut known = self.notifications.iter();
        let notification = known
            .find_map(|(seen, real)| Some([real.as_bytes(), name.strip_prefix(seen.as_bytes())?]));
        notification.unwrap_or([self.prefix.as_bytes(), name]).concat().into()
    }

    /// The namespace's name for a channel or a pattern in a reply.
    pub(crate) fn inward(&self, frame: &Bytes) -> Bytes {
        let name = match resp::bulk_text(frame) {
            Some(ANY_UNMARKED) => return resp::bulk(b"*"),
            Some(name) if !self.is_first => name,
            _ => return frame.clone(),
        };
        let mut known = self.notifications.iter();
        match known
            .find_map(|(seen, real)| Some([seen.as_bytes(), name.strip_prefix(real.as_bytes())?]))
        {
            Some(parts) => resp::bulk(&parts.concat()),
            None => resp::bulk(name.strip_prefix(self.prefix.as_bytes()).unwrap_or(name)),
        }
    }

    /// Whether the channel in a reply is the namespace's to see.
    pub(crate) fn owns(&self, frame: &[u8]) -> bool {
        let name = resp::bulk_text(frame).unwrap_or_default();
        let starts = |start: &str| name.starts_with(start.as_bytes());
        if NOTIFICATIONS.into_iter().any(starts) {
            self.notifications.iter().any(|(_, real)| starts(real))
        } else if self.is_first {
            name.first().is_none_or(|&byte| char::from(byte) != MARK)
        } else {
            starts(&self.prefix)
        }
    }

    /// Renames `count` words from the one at `start` on.
    pub(crate) fn rename(&self, request: &mut Request, start: usize, count: usize) {
        for name in request.iter_mut().skip(start).take(count) {
            *name = self.outward(name);
        }
    }

    /// Confines the reply to PUBSUB, which lists channels, perhaps each with a count.
    pub(crate) fn confine_list(&self, reply: &Bytes) -> Bytes {
        let items = resp::elements(reply);
        if items.is_empty() {
            return reply.clone();
        }
        let confined: Vec<Bytes> = if items.get(1).is_some_and(|item| item.starts_with(b":")) {
            let count = |pair: &[Bytes]| match pair {
                [name, count] if self.owns(name) => count.clone(),
                _ => Bytes::from_static(b":0\r\n"),
            };
            items.chunks(2).flat_map(|pair| [self.inward(&pair[0]), count(pair)]).collect()
        } else {
            items.iter().filter(|name| self.owns(name)).map(|name| self.inward(name)).collect()
        };
        resp::aggregate(b'*', &confined)
    }
}
