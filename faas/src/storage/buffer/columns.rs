//! The buffer's table: a column for each stage under way, in program order. It does no I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};

use super::commands::{self, Done, Snag, View};
use super::effects::{Effects, Finding, Query};
use super::stalls::{Stall, StallTable};
use crate::entity::source::Instance;
use crate::speculation::{Order, Phase, Turn};
use crate::storage::resp::{self, Request};

/// What one stage may have buffered. Past either, it waits for its turn.
pub(super) const MAX_COMMANDS: usize = 512;
pub(super) const MAX_BYTES: usize = 512 << 10;
/// Keys whose writers are remembered, which only makes stalls more exact.
const MAX_WRITTEN_KEYS: usize = 1024;

pub(super) type Fact = (Query, Bytes);

#[derive(Debug)]
pub(super) struct Column {
    pub(super) turn: Arc<Turn>,
    /// What it has read that it had not written itself.
    pub(super) facts: Vec<Fact>,
    pub(super) writes: Vec<Request>,
    effects: FxHashMap<Bytes, Effects>,
    /// Whether in the buffer, or directly once its turn had come.
    written: FxHashSet<Bytes>,
    bytes: usize,
}

impl Column {
    /// Giving a key a lifetime has no effect that a read would see, so the writes are looked at too.
    pub(super) fn written_keys(&self) -> Vec<Bytes> {
        self.effects.keys().chain(self.writes.iter().map(|write| &write[1])).cloned().collect()
    }

    pub(super) fn keys(&self) -> Vec<Bytes> {
        self.facts.iter().map(|(query, _)| query.key().clone()).chain(self.written_keys()).collect()
    }
}

#[derive(Debug, Default)]
pub(super) struct Columns {
    all: BTreeMap<Order, Column>,
    last_writers: FxHashMap<Bytes, Instance>,
}

/// One command's reads and writes, which count only if it gets to its end.
struct Draft<'a> {
    columns: &'a Columns,
    own: &'a Column,
    stalls: &'a StallTable,
    fetched: &'a [Fact],
    facts: Vec<Fact>,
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
        match self.stalls.of(turn.action, self.own.facts.len() + self.facts.len()) {
            Some(Stall::UntilWrittenBy(writer)) => {
                self.columns.before(&turn.order).any(|it| is_writing(it, writer))
            }
            stall => stall.is_some(),
        }
    }
}

fn reply_to(query: &Query, facts: &[Fact]) -> Option<Bytes> {
    facts.iter().find(|(asked, _)| asked == query).map(|(_, reply)| reply.clone())
}

impl View for Draft<'_> {
    fn read(&mut self, query: Query) -> Result<Bytes, Snag> {
        let own = self.effects.get(query.key()).or_else(|| self.own.effects.get(query.key()));
        match own.map_or(Finding::Unchanged, |effects| effects.find(&query)) {
            Finding::Known(reply) => return Ok(reply),
            Finding::Unknown => return Err(Snag::Wait),
            Finding::Unchanged => {}
        }
        if let Some(reply) =
            reply_to(&query, &self.own.facts).or_else(|| reply_to(&query, &self.facts))
        {
            return Ok(reply);
        }
        let reply = match self.columns.find(&self.own.turn.order, &query) {
            _ if self.must_stall(query.key()) => return Err(Snag::Wait),
            Finding::Known(reply) => reply,
            Finding::Unknown => return Err(Snag::Wait),
            Finding::Unchanged => {
                reply_to(&query, self.fetched).ok_or_else(|| Snag::Fetch(query.clone()))?
            }
        };
        if resp::is_error(&reply) {
            return Err(Snag::Wait);
        }
        self.facts.push((query, reply.clone()));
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
    /// The nearest first.
    fn before<'a>(&'a self, order: &Order) -> impl Iterator<Item = &'a Column> + use<'a> {
        self.all
            .range::<Order, _>(..order)
            .rev()
            .map(|(_, it)| it)
            .filter(|it| !it.turn.is_squashed())
    }

    /// What the stages before this one have made of it.
    pub(super) fn find(&self, order: &Order, query: &Query) -> Finding {
        let findings = self.before(order).filter_map(|it| it.effects.get(query.key()));
        let mut findings = findings.map(|effects| effects.find(query));
        findings.find(|it| !matches!(it, Finding::Unchanged)).unwrap_or(Finding::Unchanged)
    }

    pub(super) fn open(&mut self, turn: &Arc<Turn>) {
        let (facts, writes, effects, written) = Default::default();
        self.all.insert(
            turn.order.clone(),
            Column { turn: Arc::clone(turn), facts, writes, effects, written, bytes: 0 },
        );
    }

    /// None once another run has taken its place.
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
    pub(super) fn empty(&mut self, turn: &Turn) {
        if let Some(column) = self.of_mut(turn) {
            (column.facts, column.writes, column.effects) = Default::default();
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

    /// Returns the later stages' reads of these keys, each with its place among that stage's reads.
    pub(super) fn note_writes(
        &mut self,
        turn: &Turn,
        keys: &[Bytes],
    ) -> Vec<(Arc<Turn>, usize, Fact)> {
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
            .flat_map(|column| column.facts.iter().enumerate().map(move |read| (column, read)));
        let suspects = reads.filter(|(_, (_, (query, _)))| keys.contains(query.key()));
        suspects
            .map(|(column, (read, fact))| (Arc::clone(&column.turn), read, fact.clone()))
            .collect()
    }

    /// Also returns the keys that it changed.
    pub(super) fn run(
        &mut self,
        turn: &Turn,
        request: &Request,
        fetched: &[Fact],
        stalls: &StallTable,
    ) -> Result<(Done, Vec<Bytes>), Snag> {
        let own = self.of(turn).ok_or(Snag::Wait)?;
        let (facts, effects) = Default::default();
        let mut draft = Draft { columns: self, own, stalls, fetched, facts, effects };
        let done = commands::run(&mut draft, request)?;
        let Draft { facts, effects, .. } = draft;
        let read_bytes: usize =
            facts.iter().map(|(query, reply)| size_of_words(&query.0) + reply.len()).sum();
        let bytes = own.bytes + read_bytes + usize::from(done.is_write) * size_of_words(request);
        if bytes > MAX_BYTES || own.facts.len() + facts.len() + own.writes.len() >= MAX_COMMANDS {
            return Err(Snag::Wait);
        }
        let (column, keys) =
            (self.of_mut(turn).ok_or(Snag::Wait)?, effects.keys().cloned().collect());
        column.bytes = bytes;
        column.facts.extend(facts);
        column.effects.extend(effects);
        column.writes.extend(done.is_write.then(|| Query::whole(request).0));
        Ok((done, keys))
    }
}
