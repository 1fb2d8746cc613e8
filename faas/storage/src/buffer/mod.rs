//! Buffers the writes of speculative stages and of transactions, after SpecFaaS's data buffer.
//!
//! One run of a workflow has one [`Buffer`], with a column for each stage. [`Buffer::serve`] puts a
//! speculative stage's writes in its column, and lets it read those of the stages before it. When
//! its turn comes, one script checks in Redis that every value it read is unchanged, and applies
//! its writes. That check alone makes the result correct, whoever else uses Redis. Watching for
//! out-of-order writes only finds a conflict sooner.

mod batch;
mod columns;
mod commands;
mod effects;
mod stalls;
mod transaction;

use std::any::Any;
use std::sync::Arc;
use std::task::Waker;

use bytes::Bytes;
use faas_speculation::{Fate, Order, Phase, ReadConflict, Turn, Wait, WriteBuffer};
use faas_types::clock;
use faas_types::source::Instance;
use parking_lot::Mutex;
use tokio::sync::watch;

pub(super) use self::batch::Batch;
use self::columns::{Columns, Ran, RecordedRead};
use self::commands::Blocked;
use self::effects::Lookup;
pub use self::stalls::StallTable;
pub use self::transaction::{CommitError, Transaction, Transactions};
use crate::handle::{Commit, Reservation, StorageHandle};
use crate::resp::{self, Protocol, Request};

const COMMIT_SCRIPT: Bytes = Bytes::from_static(include_bytes!("commit.lua"));

#[derive(Debug)]
pub struct Buffer {
    storage: Arc<StorageHandle>,
    namespace: Arc<str>,
    stalls: Arc<StallTable>,
    columns: Mutex<Columns>,
    changes: watch::Sender<()>,
}

pub(super) enum Served {
    Reply(Bytes),
    /// The stage is not speculative, so the command goes to Redis like any other.
    Direct,
    /// The stage has been squashed.
    Never,
}

/// Redis was lost with a stage's writes on the way, so they may or may not have been applied.
#[derive(Debug, thiserror::Error)]
#[error("Storage became unavailable while the action's writes were being committed.")]
pub struct InDoubt;

impl WriteBuffer for Buffer {
    fn notify_change(&self) {
        self.changes.send_replace(());
    }

    fn as_any(&self) -> &dyn Any {
        self
    }
}

impl Buffer {
    pub fn new(
        storage: &Arc<StorageHandle>,
        namespace: &str,
        stalls: &Arc<StallTable>,
    ) -> Arc<Self> {
        Arc::new(Self {
            storage: Arc::clone(storage),
            namespace: namespace.into(),
            stalls: Arc::clone(stalls),
            columns: Mutex::default(),
            changes: watch::Sender::new(()),
        })
    }

    pub(super) fn is_for(&self, namespace: &str) -> bool {
        *self.namespace == *namespace
    }

    /// The buffer that opened `turn`.
    pub(super) fn of(turn: &Turn) -> &Self {
        turn.buffer.as_any().downcast_ref().expect("only a buffer opens turns")
    }

    /// Starts a stage, and gives it a column until [`Self::close`].
    pub fn open(
        self: &Arc<Self>,
        order: Order,
        action: Instance,
        is_ahead: bool,
        engine: Option<Waker>,
    ) -> Arc<Turn> {
        let turn = Arc::new(Turn::new(order, action, self.clone(), is_ahead, engine));
        self.columns.lock().open(&turn);
        turn
    }

    pub fn close(&self, turn: &Turn) {
        self.columns.lock().close(turn);
        self.notify_change();
    }

    /// Signals whenever a stage writes, finishes, gets its turn or is squashed.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Runs a speculative stage's command in the buffer. If that is impossible, or `may_buffer` is
    /// false, the command waits for the stage's turn.
    pub(super) async fn serve(
        turn: Arc<Turn>,
        request: Request,
        protocol: Protocol,
        may_buffer: bool,
    ) -> Served {
        let wait = Wait::new(Arc::clone(&turn));
        let buffer = Self::of(&turn);
        let (mut changes, mut fetched) = (buffer.changes(), Vec::new());
        let served = loop {
            match may_buffer.then(|| buffer.try_run(&turn, &request, &fetched)).flatten() {
                Some(Ok((executed, keys))) => {
                    Self::note_writes(&turn, &keys);
                    break Served::Reply(executed.shape.convert(executed.reply, protocol));
                }
                Some(Err(Blocked::Fetch(query))) => {
                    let reply = buffer.storage.read(&buffer.namespace, query.0.clone(), None).await;
                    fetched.push((query, reply.unwrap_or_else(|| resp::error("ERR unavailable"))));
                }
                Some(Err(Blocked::Wait)) => {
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

    /// None unless the stage is still speculative.
    fn try_run(&self, turn: &Turn, request: &Request, fetched: &[RecordedRead]) -> Option<Ran> {
        // The phase is read under the lock, so nothing joins a column that is being committed.
        let mut columns = self.columns.lock();
        (turn.phase() == Phase::Ahead).then(|| columns.run(turn, request, fetched, &self.stalls))
    }

    /// Checks again what later stages have read of these keys. For a write that is not buffered,
    /// call it once that is on its way to Redis, so that the new reads come after it.
    pub(super) fn note_writes(turn: &Arc<Turn>, keys: &[Bytes]) {
        if keys.is_empty() {
            return;
        }
        let suspects = Self::of(turn).columns.lock().note_writes(turn, keys);
        turn.buffer.notify_change();
        for (reader, read, recorded) in suspects {
            let conflict = ReadConflict { read, writer: Some(turn.action) };
            tokio::spawn(Self::recheck(reader, recorded, conflict));
        }
    }

    /// Squashes `reader` if the read would now give another reply.
    async fn recheck(reader: Arc<Turn>, (query, reply): RecordedRead, conflict: ReadConflict) {
        let buffer = Self::of(&reader);
        let lookup = buffer.columns.lock().find(&reader.order, &query);
        let now = match lookup {
            Lookup::Known(now) => Some(now),
            Lookup::Unchanged => buffer.storage.read(&buffer.namespace, query.0, None).await,
            Lookup::Unknown => None,
        };
        if now != Some(reply) && reader.phase() == Phase::Ahead {
            let _ = reader.conflict.set(conflict);
            reader.squash(Fate::Conflicted);
        }
    }

    /// Builds the call of commit.lua, and also returns the key of each read that it checks. None if
    /// the stage has not used storage. `record` is left out if the stage wrote nothing.
    fn commit_request(
        &self,
        turn: &Turn,
        record: Option<[Request; 3]>,
    ) -> Option<(Commit, Vec<Bytes>)> {
        let columns = self.columns.lock();
        let column =
            columns.of(turn).filter(|it| !(it.reads.is_empty() && it.writes.is_empty()))?;
        let count = |count: usize| Bytes::from(count.to_string());
        let mut request = vec!["EVAL".into(), COMMIT_SCRIPT, count(0), count(column.reads.len())];
        let reads = column.reads.iter().map(|(query, reply)| (&query.0, Some(reply)));
        for (words, reply) in reads.chain(column.writes.iter().map(|words| (words, None))) {
            request.push(count(words.len()));
            request.extend(words.iter().chain(reply).cloned());
        }
        if let Some(record) = record.filter(|_| !column.writes.is_empty()) {
            request.push(count(0));
            for words in record {
                request.push(count(words.len()));
                request.extend(words);
            }
        }
        let keys = column.reads.iter().map(|(query, _)| query.key().clone()).collect();
        Some((Commit { request, written: column.written_keys() }, keys))
    }

    /// Gives a speculative stage its turn, and applies its writes. False if the stage has been
    /// squashed, or is now because a value that it read has changed.
    pub async fn commit(&self, turn: &Turn) -> Result<bool, InDoubt> {
        self.commit_with(turn, None, None).await
    }

    async fn commit_with(
        &self,
        turn: &Turn,
        reservation: Option<Reservation>,
        record: Option<[Request; 3]>,
    ) -> Result<bool, InDoubt> {
        if !turn.change_phase(Phase::Ahead, Phase::Committing) {
            return Ok(false);
        }
        let squash = |fate| turn.change_phase(Phase::Committing, Phase::Squashed(fate));
        if let Some((commit, keys)) = self.commit_request(turn, record) {
            let has_writes = !commit.written.is_empty();
            let reply = self.storage.commit(&self.namespace, commit, reservation).await;
            // The script returns 0, or the number from 1 of the first read that has changed.
            match reply.map(|reply| usize::try_from(resp::integer(&reply)?).ok()) {
                Some(Some(0)) => self.columns.lock().clear(turn),
                Some(Some(number)) => {
                    let writer =
                        keys.get(number - 1).and_then(|key| self.columns.lock().last_writer(key));
                    let _ = turn.conflict.set(ReadConflict { read: number - 1, writer });
                    return Ok(!squash(Fate::Conflicted));
                }
                None if has_writes => {
                    squash(Fate::Failed);
                    return Err(InDoubt);
                }
                // If Redis refuses the script, as for lack of memory, it does so before any write.
                _ => return Ok(!squash(Fate::Failed)),
            }
        }
        Ok(turn.change_phase(Phase::Committing, Phase::Due(clock::monotonic())))
    }
}
