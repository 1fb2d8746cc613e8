//! One namespace's cached values, on a shelf for each of its applications. It does no I/O.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Weak;
use std::time::Duration;

use bytes::Bytes;
use hashlink::LinkedHashMap;
use tokio::sync::oneshot;

use super::footprint::Read;
use crate::speculation::{Fate, Turn};
use crate::storage::combiner::Answer;

/// An entry, its token, and its listing at its home.
const ENTRY_BYTES: usize = 640;
const VALUE_BYTES: usize = 96;
/// How many of a key's reads are made again after a write.
const MAX_WANTED: usize = 8;
/// One value may have this share of its shelf.
const LARGEST_SHARE: usize = 8;

/// A read that is on its way to Redis.
pub(super) struct Fill {
    pub(super) key: Bytes,
    pub(super) read: Read,
    pub(super) waiters: RefCell<Vec<oneshot::Sender<Answer>>>,
    /// Redis has answered the first of its commands.
    pub(super) has_begun: Cell<bool>,
}

#[derive(Default)]
pub(super) struct Entry {
    /// Each reply, in RESP2, and when its key or one of its fields expires.
    values: HashMap<Read, (Bytes, Duration)>,
    /// Those whose replies will still be current when they come.
    pub(super) fills: Vec<Rc<Fill>>,
    /// To be fetched as soon as that is allowed.
    pub(super) wanted: Vec<Read>,
    /// Transactions that have read it.
    pub(super) readers: Vec<Weak<Turn>>,
    bytes: usize,
}

impl Entry {
    pub(super) fn value(&self, read: &Read, now: Duration) -> Option<Bytes> {
        self.values.get(read).filter(|(_, expiry)| now < *expiry).map(|(reply, _)| reply.clone())
    }

    pub(super) fn want(&mut self, read: Read) {
        if self.wanted.len() < MAX_WANTED && !self.wanted.contains(&read) {
            self.wanted.push(read);
        }
    }
}

#[derive(Default)]
struct Shelf {
    prefix: Bytes,
    /// Unset for the namespace's own.
    fixed_bytes: Option<usize>,
    /// The least recently used first.
    entries: LinkedHashMap<Bytes, Entry>,
    bytes: usize,
}

/// How a key's values come to be dropped.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    /// This node writes it, and will read them again.
    OwnWrite,
    Recall,
    /// Redis says that it has changed. A fill that Redis has not begun will see that.
    Notice,
}

pub(super) struct Contents {
    /// The longest prefix first, and so the namespace's own last.
    shelves: Vec<Shelf>,
    pub(super) spare_bytes: usize,
}

impl Contents {
    pub(super) fn new(
        applications: impl Iterator<Item = (Bytes, usize)>,
        spare_bytes: usize,
    ) -> Self {
        let own = applications.map(|(prefix, bytes)| Shelf {
            prefix,
            fixed_bytes: Some(bytes),
            ..Shelf::default()
        });
        let mut shelves: Vec<_> = own.chain([Shelf::default()]).collect();
        shelves.sort_by_key(|shelf| std::cmp::Reverse(shelf.prefix.len()));
        Self { shelves, spare_bytes }
    }

    /// With its budget.
    fn shelf(&mut self, key: &[u8]) -> (&mut Shelf, usize) {
        let shelf = self
            .shelves
            .iter_mut()
            .find(|it| key.starts_with(&it.prefix))
            .expect("the last takes any");
        let budget = shelf.fixed_bytes.unwrap_or(self.spare_bytes);
        (shelf, budget)
    }

    pub(super) fn bytes(&self) -> usize {
        self.shelves.iter().map(|shelf| shelf.bytes).sum()
    }

    pub(super) fn find(&mut self, key: &[u8]) -> Option<&mut Entry> {
        self.shelf(key).0.entries.get_mut(key)
    }

    /// Makes it the most recently used. None if its application has no room for any.
    pub(super) fn touch(&mut self, key: &[u8]) -> Option<&mut Entry> {
        let (shelf, budget) = self.shelf(key);
        if !shelf.entries.contains_key(key) && ENTRY_BYTES + key.len() <= budget / LARGEST_SHARE {
            shelf.bytes += ENTRY_BYTES + key.len();
            shelf.entries.insert(Bytes::copy_from_slice(key), Entry::default());
        }
        shelf.entries.to_back(key)
    }

    /// `value` is None if the reply is not to be kept.
    pub(super) fn complete(&mut self, fill: &Rc<Fill>, value: Option<(Bytes, Duration)>) {
        let (shelf, budget) = self.shelf(&fill.key);
        let Some(entry) = shelf.entries.get_mut(&fill.key) else { return };
        let Some(index) = entry.fills.iter().position(|it| Rc::ptr_eq(it, fill)) else { return };
        entry.fills.swap_remove(index);
        let size = |(reply, _): &(Bytes, _)| VALUE_BYTES + fill.read.bytes() + reply.len();
        if let Some(value) = value.filter(|value| size(value) <= budget / LARGEST_SHARE) {
            let added = size(&value);
            let removed = entry.values.insert(fill.read.clone(), value).map_or(0, |old| size(&old));
            (entry.bytes, shelf.bytes) =
                (entry.bytes + added - removed, shelf.bytes + added - removed);
        }
    }

    pub(super) fn invalidate(&mut self, key: &[u8], cause: Cause) {
        let (shelf, _) = self.shelf(key);
        let Some(entry) = shelf.entries.get_mut(key) else { return };
        shelf.bytes -= std::mem::take(&mut entry.bytes);
        let reads = std::mem::take(&mut entry.values).into_keys();
        reads.filter(|_| cause == Cause::OwnWrite).for_each(|read| entry.want(read));
        entry.fills.retain(|fill| cause == Cause::Notice && !fill.has_begun.get());
        let readers = entry.readers.drain(..).filter_map(|reader| reader.upgrade());
        readers.for_each(|reader| reader.squash(Fate::Conflicted));
    }

    /// Returns the keys that have gone to bring every shelf within its budget.
    pub(super) fn trim(&mut self) -> Vec<Bytes> {
        let mut gone = Vec::new();
        for shelf in &mut self.shelves {
            while shelf.bytes > shelf.fixed_bytes.unwrap_or(self.spare_bytes) {
                let Some((key, entry)) = shelf.entries.pop_front() else { break };
                shelf.bytes -= ENTRY_BYTES + key.len() + entry.bytes;
                gone.push(key);
            }
        }
        gone
    }

    /// Returns the keys.
    pub(super) fn clear(&mut self) -> Vec<Bytes> {
        let empty = |shelf: &mut Shelf| {
            shelf.bytes = 0;
            std::mem::take(&mut shelf.entries).into_iter().map(|(key, _)| key)
        };
        self.shelves.iter_mut().flat_map(empty).collect()
    }
}
