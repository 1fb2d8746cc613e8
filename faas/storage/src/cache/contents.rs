//! One namespace's cached values, in a partition for each of its applications. It does no I/O.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Weak;
use std::time::Duration;

use bytes::Bytes;
use faas_speculation::{Fate, Turn};
use hashlink::LinkedHashMap;
use tokio::sync::oneshot;

use super::write_set::Read;
use crate::combiner::Answer;

/// The memory of an entry, its token, and its directory entry on its home node.
const ENTRY_BYTES: usize = 640;
const VALUE_BYTES: usize = 96;
/// How many of a key's reads are made again after a write.
const MAX_WANTED: usize = 8;
/// One value may take at most its partition's budget divided by this.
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
    /// The fills whose replies will still be current when they come.
    pub(super) fills: Vec<Rc<Fill>>,
    /// Reads to fetch as soon as this node may cache the key.
    pub(super) wanted: Vec<Read>,
    /// Transactions that have read the key, and are squashed when it changes.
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
struct Partition {
    prefix: Bytes,
    /// None for the default partition, whose budget is `spare_bytes`.
    fixed_bytes: Option<usize>,
    /// The least recently used first.
    entries: LinkedHashMap<Bytes, Entry>,
    bytes: usize,
}

/// Why a key's values are dropped.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    /// This node writes the key, and will fetch its values again.
    OwnWrite,
    /// The key's token has been given back.
    Recall,
    /// Redis reports a change. A fill that Redis has not begun will see the new value, and stays.
    Invalidation,
}

#[derive(Default)]
pub(super) struct Contents {
    /// The longest prefix first, and so the default partition last.
    partitions: Vec<Partition>,
    pub(super) spare_bytes: usize,
}

impl Contents {
    pub(super) fn new(
        applications: impl Iterator<Item = (Bytes, usize)>,
        spare_bytes: usize,
    ) -> Self {
        let own = applications.map(|(prefix, bytes)| Partition {
            prefix,
            fixed_bytes: Some(bytes),
            ..Partition::default()
        });
        let mut partitions: Vec<_> = own.chain([Partition::default()]).collect();
        partitions.sort_by_key(|partition| std::cmp::Reverse(partition.prefix.len()));
        Self { partitions, spare_bytes }
    }

    /// The key's partition, and that partition's budget.
    fn partition(&mut self, key: &[u8]) -> (&mut Partition, usize) {
        let found = self.partitions.iter_mut().find(|it| key.starts_with(&it.prefix));
        let partition = found.expect("the last takes any");
        let budget = partition.fixed_bytes.unwrap_or(self.spare_bytes);
        (partition, budget)
    }

    pub(super) fn bytes(&self) -> usize {
        self.partitions.iter().map(|partition| partition.bytes).sum()
    }

    pub(super) fn find(&mut self, key: &[u8]) -> Option<&mut Entry> {
        self.partition(key).0.entries.get_mut(key)
    }

    /// Finds or adds the key's entry, as the most recently used. None if its partition is too
    /// small.
    pub(super) fn touch(&mut self, key: &[u8]) -> Option<&mut Entry> {
        let (partition, budget) = self.partition(key);
        if !partition.entries.contains_key(key) && ENTRY_BYTES + key.len() <= budget / LARGEST_SHARE
        {
            partition.bytes += ENTRY_BYTES + key.len();
            partition.entries.insert(Bytes::copy_from_slice(key), Entry::default());
        }
        partition.entries.to_back(key)
    }

    /// `value` is None if the reply is not to be kept.
    pub(super) fn complete(&mut self, fill: &Rc<Fill>, value: Option<(Bytes, Duration)>) {
        let (partition, budget) = self.partition(&fill.key);
        let Some(entry) = partition.entries.get_mut(&fill.key) else { return };
        let Some(index) = entry.fills.iter().position(|it| Rc::ptr_eq(it, fill)) else { return };
        entry.fills.swap_remove(index);
        let size = |(reply, _): &(Bytes, _)| VALUE_BYTES + fill.read.bytes() + reply.len();
        if let Some(value) = value.filter(|value| size(value) <= budget / LARGEST_SHARE) {
            let added = size(&value);
            let removed = entry.values.insert(fill.read.clone(), value).map_or(0, |old| size(&old));
            (entry.bytes, partition.bytes) =
                (entry.bytes + added - removed, partition.bytes + added - removed);
        }
    }

    pub(super) fn invalidate(&mut self, key: &[u8], cause: Cause) {
        let (partition, _) = self.partition(key);
        let Some(entry) = partition.entries.get_mut(key) else { return };
        partition.bytes -= std::mem::take(&mut entry.bytes);
        let reads = std::mem::take(&mut entry.values).into_keys();
        reads.filter(|_| cause == Cause::OwnWrite).for_each(|read| entry.want(read));
        entry.fills.retain(|fill| cause == Cause::Invalidation && !fill.has_begun.get());
        let readers = entry.readers.drain(..).filter_map(|reader| reader.upgrade());
        readers.for_each(|reader| reader.squash(Fate::Conflicted));
    }

    /// Evicts entries until every partition is within its budget, and returns their keys.
    pub(super) fn trim(&mut self) -> Vec<Bytes> {
        let mut gone = Vec::new();
        for partition in &mut self.partitions {
            while partition.bytes > partition.fixed_bytes.unwrap_or(self.spare_bytes) {
                let Some((key, entry)) = partition.entries.pop_front() else { break };
                partition.bytes -= ENTRY_BYTES + key.len() + entry.bytes;
                gone.push(key);
            }
        }
        gone
    }

    /// Returns the keys that it held.
    pub(super) fn clear(&mut self) -> Vec<Bytes> {
        let empty = |partition: &mut Partition| {
            partition.bytes = 0;
            std::mem::take(&mut partition.entries).into_iter().map(|(key, _)| key)
        };
        self.partitions.iter_mut().flat_map(empty).collect()
    }
}
