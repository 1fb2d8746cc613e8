//! The buffer's table: a column for each stage under way, in program order. It does no I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use faas_speculation::{Order, Phase, Turn};
use faas_types::source::Instance;
use rustc_hash::{FxHashMap, FxHashSet};

use super::commands::{self, Blocked, Executed, View};
use super::effects::{Effects, Lookup, Query};
use super::stalls::{Stall, StallTable};
use crate::resp::{self, Request};

/// The limits on one stage's column. Past either, its next command waits for its turn.
pub(super) const MAX_COMMANDS: usize = 512;
pub(super) const MAX_BYTES: usize = 512 << 10;
/// How many keys have their writers remembered. Forgetting one only makes stalls less exact.
const MAX_WRITTEN_KEYS: usize = 1024;

/// A read and the reply that it got, which the commit checks again.
pub(super) type RecordedRead = (Query, Bytes);
/// A command's reply, and the keys that it changed.
pub(super) type Ran = Result<(Executed, Vec<Bytes>), Blocked>;

#[derive(Debug)]
pub(super) struct Column {
    pub(super) turn: Arc<Turn>,
    /// The stage's reads, except of values that it had written itself.
    pub(super) reads: Vec<RecordedRead>,
    /// The buffered commands, which the commit sends to Redis as they are.
    pub(super) writes: Vec<Request>,
    effects: FxHashMap<Bytes, Effects>,
    /// The keys that the stage has written, in the buffer or directly once its turn had come.
    written: FxHashSet<Bytes>,
    bytes: usize,
}

impl Column {
    /// EXPIRE leaves nothing in `effects`, so the keys of the buffered commands are added.
    pub(super) fn written_keys(&self) -> Vec<Bytes> {
        self.effects.keys().chain(self.writes.iter().map(|write| &write[1])).cloned().collect()
    }

    pub(super) fn keys(&self) -> Vec<Bytes> {
        self.reads.iter().map(|(query, _)| query.key().clone()).chain(self.written_keys()).collect()
    }
}

#[derive(Debug, Default)]
pub(super) struct Columns {
    all: BTreeMap<Order, Column>,
    last_writers: FxHashMap<Bytes, Instance>,
}

/// One command's reads and writes. They join the column only if the whole command can run.
struct Draft<'a> {
    columns: &'a Columns,
    own: &'a Column,
    stalls: &'a StallTable,
    fetched: &'a [RecordedRead],
    reads: Vec<RecordedRead>,
    effects: FxHashMap<Bytes, Effects>,
}

impl Draft<'_> {
    fn effects_on(&mut self, key: &Bytes) -> &mut Effects {
        let earlier = || self.own.effects.get(key).cloned().unwrap_or_default();
        self.effects.entry(Bytes::copy_from_slice(key)).or_insert_with(earlier)
    }

    fn must_stall(&self, key: &Bytes) -> bool {
        let turn = &self.own.turn;
        let is_writing = |column: &Column, writer| {
            let other = &column.turn;
            other.action == writer
                && other.finished_at.get().is_none()
                && !column.written.contains(key)
        };
        match self.stalls.of(turn.action, self.own.reads.len() + self.reads.len()) {
            Some(Stall::UntilWrittenBy(writer)) => {
                self.columns.before(&turn.order).any(|it| is_writing(it, writer))
            }
            stall => stall.is_some(),
        }
    }
}

fn reply_to(query: &Query, reads: &[RecordedRead]) -> Option<Bytes> {
    reads.iter().find(|(asked, _)| asked == query).map(|(_, reply)| reply.clone())
}

impl View for Draft<'_> {
    fn read(&mut self, query: Query) -> Result<Bytes, Blocked> {
        let own = self.effects.get(query.key()).or_else(|| self.own.effects.get(query.key()));
        match own.map_or(Lookup::Unchanged, |effects| effects.find(&query)) {
            Lookup::Known(reply) => return Ok(reply),
            Lookup::Unknown => return Err(Blocked::Wait),
            Lookup::Unchanged => {}
        }
        let repeated = reply_to(&query, &self.own.reads).or_else(|| reply_to(&query, &self.reads));
        if let Some(reply) = repeated {
            return Ok(reply);
        }
        let reply = match self.columns.find(&self.own.turn.order, &query) {
            _ if self.must_stall(query.key()) => return Err(Blocked::Wait),
            Lookup::Known(reply) => reply,
            Lookup::Unknown => return Err(Blocked::Wait),
            Lookup::Unchanged => {
                reply_to(&query, self.fetched).ok_or_else(|| Blocked::Fetch(query.clone()))?
            }
        };
        if resp::is_error(&reply) {
            return Err(Blocked::Wait);
        }
        self.reads.push((query, reply.clone()));
        Ok(reply)
    }

    fn write(&mut self, query: Query, reply: Bytes) {
        self.effects_on(query.key()).write(query.clone(), reply);
    }

    fn delete(&mut self, key: &Bytes) {
        self.effects_on(key).delete();
    }
}

pub(super) fn size_of_words(words: &[Bytes]) -> usize {
    words.iter().map(Bytes::len).sum()
}

impl Columns {
    /// The columns of earlier stages that have not been squashed, the nearest first.
    fn before<'a>(&'a self, order: &Order) -> impl Iterator<Item = &'a Column> + use<'a> {
        let earlier = self.all.range::<Order, _>(..order).map(|(_, column)| column);
        earlier.rev().filter(|column| !column.turn.is_squashed())
    }

    /// Answers a query from the buffered writes of the stages before `order`.
    pub(super) fn find(&self, order: &Order, query: &Query) -> Lookup {
        let lookups = self.before(order).filter_map(|it| it.effects.get(query.key()));
        let mut lookups = lookups.map(|effects| effects.find(query));
        lookups.find(|it| !matches!(it, Lookup::Unchanged)).unwrap_or(Lookup::Unchanged)
    }

    pub(super) fn open(&mut self, turn: &Arc<Turn>) {
        let (reads, writes, effects, written) = Default::default();
        let column = Column { turn: Arc::clone(turn), reads, writes, effects, written, bytes: 0 };
        self.all.insert(turn.order.clone(), column);
    }

    /// None once another run of the stage has replaced this one.
    pub(super) fn of(&self, turn: &Turn) -> Option<&Column> {
        self.all.get(&turn.order).filter(|column| std::ptr::eq(&*column.turn, turn))
    }

    fn of_mut(&mut self, turn: &Turn) -> Option<&mut Column> {
        self.all.get_mut(&turn.order).filter(|column| std::ptr::eq(&*column.turn, turn))
    }

    pub(super) fn close(&mut self, turn: &Turn) {
        if self.of(turn).is_some() {
            self.all.remove(&turn.order);
        }
    }

    /// For a stage whose writes Redis now has.
    pub(super) fn clear(&mut self, turn: &Turn) {
        if let Some(column) = self.of_mut(turn) {
            (column.reads, column.writes, column.effects) = Default::default();
        }
    }

    pub(super) fn drop_writes(&mut self, turn: &Turn) {
        if let Some(column) = self.of_mut(turn) {
            (column.writes, column.effects) = Default::default();
        }
    }

    pub(super) fn last_writer(&self, key: &Bytes) -> Option<Instance> {
        self.last_writers.get(key).copied()
    }

    /// Returns later stages' reads of these keys, each with its index among that stage's reads.
    pub(super) fn note_writes(
        &mut self,
        turn: &Turn,
        keys: &[Bytes],
    ) -> Vec<(Arc<Turn>, usize, RecordedRead)> {
        for key in keys {
            if self.last_writers.len() < MAX_WRITTEN_KEYS || self.last_writers.contains_key(key) {
                let key = Bytes::copy_from_slice(key);
                self.last_writers.insert(key.clone(), turn.action);
                self.of_mut(turn).map(|column| column.written.insert(key));
            }
        }
        let later = self.all.range::<Order, _>(&turn.order..).map(|(_, column)| column);
        let readers =
            later.filter(|it| it.turn.order != turn.order && it.turn.phase() == Phase::Ahead);
        let reads = readers
            .flat_map(|column| column.reads.iter().enumerate().map(move |read| (column, read)));
        let suspects = reads.filter(|(_, (_, (query, _)))| keys.contains(query.key()));
        suspects
            .map(|(column, (read, recorded))| (Arc::clone(&column.turn), read, recorded.clone()))
            .collect()
    }

    /// Runs a command in the stage's column.
    /// `fetched` has Redis's replies to the queries that earlier tries asked for.
    pub(super) fn run(
        &mut self,
        turn: &Turn,
        request: &Request,
        fetched: &[RecordedRead],
        stalls: &StallTable,
    ) -> Ran {
        let own = self.of(turn).ok_or(Blocked::Wait)?;
        let (reads, effects) = Default::default();
        let mut draft = Draft { columns: self, own, stalls, fetched, reads, effects };
        let executed = commands::run(&mut draft, request)?;
        let Draft { reads, effects, .. } = draft;
        let read_bytes: usize =
            reads.iter().map(|(query, reply)| size_of_words(&query.0) + reply.len()).sum();
        let bytes =
            own.bytes + read_bytes + usize::from(executed.is_write) * size_of_words(request);
        if bytes > MAX_BYTES || own.reads.len() + reads.len() + own.writes.len() >= MAX_COMMANDS {
            return Err(Blocked::Wait);
        }
        let (column, keys) =
            (self.of_mut(turn).ok_or(Blocked::Wait)?, effects.keys().cloned().collect());
        column.bytes = bytes;
        column.reads.extend(reads);
        column.effects.extend(effects);
        column.writes.extend(executed.is_write.then(|| Query::whole(request).0));
        Ok((executed, keys))
    }
}
