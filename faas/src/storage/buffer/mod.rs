//! SpecFaaS's data buffer, for one run of a workflow.
//!
//! A speculative stage's writes stay here, and it reads those of the stages before it. When its
//! turn comes, one script checks that all it read is still so, and applies its writes. That alone
//! makes it correct, whoever else uses Redis. Watching for out-of-order writes only finds a
//! conflict sooner.

mod batch;
mod columns;
mod commands;
mod effects;
mod stalls;
mod transaction;

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch;

pub(super) use self::batch::Batch;
use self::columns::{Columns, Fact};
use self::commands::Snag;
use self::effects::Finding;
pub(crate) use self::stalls::{Lesson, Stalls};
pub(crate) use self::transaction::Undone;
pub use self::transaction::{Transaction, TransactionId};
use super::errands::{Commit, Reservation};
use super::resp::{self, Protocol, Request};
use super::{CommitRecord, Desk};
use crate::clock;
use crate::turn::{Phase, Turn, Wait};
use crate::workflow::report::Fate;

const COMMIT_SCRIPT: &[u8] = include_bytes!("commit.lua");

#[derive(Debug)]
pub(crate) struct Buffer {
    desk: Arc<Desk>,
    namespace: Arc<str>,
    stalls: Arc<Stalls>,
    columns: Mutex<Columns>,
    changes: watch::Sender<()>,
}

pub(super) enum Served {
    Reply(Bytes),
    /// The stage's turn has come, so the command goes to Redis as any other.
    Direct,
    Never,
}

/// Redis was lost with a stage's writes on the way, so they may or may not have been applied.
#[derive(Debug, thiserror::Error)]
#[error("Storage became unavailable while the action's writes were being committed.")]
pub(crate) struct InDoubt;

impl Buffer {
    pub(crate) fn new(desk: &Arc<Desk>, namespace: &str, stalls: &Arc<Stalls>) -> Arc<Self> {
        let (desk, stalls, changes) =
            (Arc::clone(desk), Arc::clone(stalls), watch::Sender::new(()));
        Self { desk, namespace: namespace.into(), stalls, columns: Mutex::default(), changes }
            .into()
    }

    pub(super) fn is_for(&self, namespace: &str) -> bool {
        *self.namespace == *namespace
    }

    pub(crate) fn open(&self, turn: &Arc<Turn>) {
        self.columns.lock().open(turn);
    }

    pub(crate) fn close(&self, turn: &Turn) {
        self.columns.lock().close(turn);
        self.stir();
    }

    /// A stage has written, finished, had its turn or been squashed.
    pub(crate) fn stir(&self) {
        self.changes.send_replace(());
    }

    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub(super) async fn serve(
        turn: Arc<Turn>,
        request: Request,
        protocol: Protocol,
        may_buffer: bool,
    ) -> Served {
        let (wait, buffer) = (Wait::new(Arc::clone(&turn)), &turn.buffer);
        let (mut changes, mut fetched) = (buffer.changes(), Vec::new());
        let served = loop {
            // The phase is read under the lock, so nothing joins a column that is being committed.
            let ran = {
                let mut columns = buffer.columns.lock();
                let is_open = may_buffer && turn.phase() == Phase::Ahead;
                is_open.then(|| columns.run(&turn, &request, &fetched, &buffer.stalls))
            };
            match ran {
                Some(Ok((done, keys))) => {
                    Self::note_writes(&turn, &keys);
                    break Served::Reply(done.shape.convert(done.reply, protocol));
                }
                Some(Err(Snag::Fetch(query))) => {
                    let reply = buffer.desk.read(&buffer.namespace, query.0.clone(), None).await;
                    fetched.push((query, reply.unwrap_or_else(|| resp::error("ERR unavailable"))));
                }
                Some(Err(Snag::Wait)) => {
                    let _ = changes.changed().await;
                    fetched.retain(|(_, reply)| resp::is_error(reply));
                }
                None if turn.comes().await => break Served::Direct,
                None => break Served::Never,
            }
        };
        wait.served();
        served
    }

    /// Call it once a direct write is on its way to Redis, so that these reads come after it.
    pub(super) fn note_writes(turn: &Arc<Turn>, keys: &[Bytes]) {
        if keys.is_empty() {
            return;
        }
        let suspects = turn.buffer.columns.lock().note_writes(turn, keys);
        turn.buffer.stir();
        for (reader, read, fact) in suspects {
            tokio::spawn(Self::recheck(reader, fact, Lesson { read, writer: Some(turn.action) }));
        }
    }

    async fn recheck(reader: Arc<Turn>, (query, reply): Fact, lesson: Lesson) {
        let buffer = &reader.buffer;
        let finding = buffer.columns.lock().find(&reader.order, &query);
        let now = match finding {
            Finding::Known(now) => Some(now),
            Finding::Unchanged => buffer.desk.read(&buffer.namespace, query.0, None).await,
            Finding::Unknown => None,
        };
        if now != Some(reply) && reader.phase() == Phase::Ahead {
            let _ = reader.lesson.set(lesson);
            reader.squash(Fate::Conflicted);
        }
    }

    /// With the keys that it checks. What writes nothing needs no record.
    fn commit_request(
        &self,
        turn: &Turn,
        record: Option<&CommitRecord>,
    ) -> Option<(Commit, Vec<Bytes>)> {
        let columns = self.columns.lock();
        let column =
            columns.of(turn).filter(|it| !(it.facts.is_empty() && it.writes.is_empty()))?;
        let count = |count: usize| Bytes::from(count.to_string());
        let mut request = vec![
            Bytes::from_static(b"EVAL"),
            COMMIT_SCRIPT.into(),
            count(0),
            count(column.facts.len()),
        ];
        let reads = column.facts.iter().map(|(query, reply)| (&query.0, Some(reply)));
        for (words, reply) in reads.chain(column.writes.iter().map(|words| (words, None))) {
            request.push(count(words.len()));
            request.extend(words.iter().chain(reply).cloned());
        }
        if let Some(record) = record.filter(|_| !column.writes.is_empty()) {
            request.push(count(0));
            for words in self.desk.commit_log.commands(record) {
                request.push(count(words.len()));
                request.extend(words);
            }
        }
        let keys = column.facts.iter().map(|(query, _)| query.key().clone()).collect();
        Some((Commit { request, written: column.written_keys() }, keys))
    }

    /// Gives a speculative stage its turn. False if it has been squashed, or must be.
    pub(crate) async fn commit(&self, turn: &Turn) -> Result<bool, InDoubt> {
        self.commit_with(turn, None, None).await
    }

    async fn commit_with(
        &self,
        turn: &Turn,
        reservation: Option<Reservation>,
        record: Option<&CommitRecord>,
    ) -> Result<bool, InDoubt> {
        if !turn.shift(Phase::Ahead, Phase::Committing) {
            return Ok(false);
        }
        let squash = |fate| turn.shift(Phase::Committing, Phase::Squashed(fate));
        if let Some((commit, keys)) = self.commit_request(turn, record) {
            let has_writes = !commit.written.is_empty();
            let reply = self.desk.commit(&self.namespace, commit, reservation).await;
            match reply
                .as_ref()
                .map(|reply| resp::integer(reply).and_then(|it| usize::try_from(it).ok()))
            {
                Some(Some(0)) => self.columns.lock().empty(turn),
                Some(Some(number)) => {
                    let writer =
                        keys.get(number - 1).and_then(|key| self.columns.lock().last_writer(key));
                    let _ = turn.lesson.set(Lesson { read: number - 1, writer });
                    return Ok(!squash(Fate::Conflicted));
                }
                None if has_writes => {
                    squash(Fate::Failed);
                    return Err(InDoubt);
                }
                // A script that Redis refuses, as for lack of memory, is refused before it writes.
                _ => return Ok(!squash(Fate::Failed)),
            }
        }
        Ok(turn.shift(Phase::Committing, Phase::Due(clock::monotonic())))
    }
}
