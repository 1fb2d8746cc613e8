//! A transaction: a buffer with one column, which is committed or thrown away whole.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use faas_speculation::{Fate, Phase, TransactionHandle, TransactionId, Turn};
use faas_types::source::Instance;
use parking_lot::Mutex;
use tokio::sync::{RwLock, oneshot};

use super::commands::Blocked;
use super::{Buffer, InDoubt};
use crate::commit_log::{CommitLog, CommitRecord};
use crate::handle::{Reservation, StorageHandle};
use crate::resp::{self, Name, Protocol, Request};

const FIRST_BACK_OFF: Duration = Duration::from_micros(500);
const MAX_DOUBLINGS: u32 = 7;
/// From this attempt on, a transaction reserves its keys before it starts, so that it cannot
/// starve.
const ATTEMPTS_BEFORE_PRIORITY: u32 = 2;
const CAUSES: &str = "it would fail, is not a command that can be buffered, reads all of a key that \
                      the transaction has written, or passes 512 commands or 512 KiB";
const CONFLICT: &str = "CONFLICT the transaction read a key that has since been written";

/// Sent to each follower at the commit. The commit returns once all have dropped theirs.
pub(crate) type Committed = oneshot::Sender<()>;

#[derive(Debug)]
pub struct Transaction {
    id: TransactionId,
    registry: Arc<Transactions>,
    pub(crate) buffer: Arc<Buffer>,
    turn: Arc<Turn>,
    pub attempt: u32,
    /// The keys that earlier attempts used.
    keys: Vec<Bytes>,
    reservation: Mutex<Option<Reservation>>,
    /// Why it cannot commit.
    refusal: Mutex<Option<String>>,
    /// Single commands take it to read. An EXEC takes it to write, and so does [`Self::end`].
    pub(super) commands: RwLock<()>,
    /// Work that starts only if the transaction commits. None once no more may be added.
    followers: Mutex<Option<Vec<oneshot::Sender<Committed>>>>,
}

#[derive(Debug, thiserror::Error)]
pub enum CommitError {
    #[error("{CONFLICT}")]
    Conflict,
    #[error("ERR nothing was written, as {0}")]
    Refused(String),
    #[error("ERR {0}")]
    InDoubt(#[from] InDoubt),
}

/// A transaction's namespace and id.
type Key = (Arc<str>, TransactionId);

/// The node's open transactions.
#[derive(Debug)]
pub struct Transactions {
    storage: Arc<StorageHandle>,
    pub commit_log: CommitLog,
    open: Mutex<HashMap<Key, Weak<Transaction>>>,
}

impl Transactions {
    pub(crate) fn new(storage: Arc<StorageHandle>, commit_log: CommitLog) -> Self {
        Self { storage, commit_log, open: Mutex::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.open.lock().is_empty()
    }

    pub fn begin(self: &Arc<Self>, namespace: &str, id: Option<TransactionId>) -> Arc<Transaction> {
        self.begin_attempt(namespace, id, 0, Vec::new(), None)
    }

    /// For an unknown id, returns a transaction that has ended, and so refuses every command.
    pub fn find(self: &Arc<Self>, namespace: &str, id: TransactionId) -> Arc<Transaction> {
        let found = self.open.lock().get(&(namespace.into(), id)).cloned();
        found.and_then(|found| found.upgrade()).unwrap_or_else(|| {
            let ended = self.begin(namespace, None);
            ended.turn.squash(Fate::Failed);
            ended.take_no_followers();
            ended
        })
    }

    fn begin_attempt(
        self: &Arc<Self>,
        namespace: &str,
        id: Option<TransactionId>,
        attempt: u32,
        keys: Vec<Bytes>,
        reservation: Option<Reservation>,
    ) -> Arc<Transaction> {
        let buffer = Buffer::new(&self.storage, namespace, &Arc::default());
        let transaction = Arc::new(Transaction {
            id: id.unwrap_or_else(TransactionId::random),
            registry: Arc::clone(self),
            turn: buffer.open(Vec::new(), Instance::next(), true, None),
            buffer,
            attempt,
            keys,
            reservation: reservation.into(),
            refusal: Mutex::default(),
            commands: RwLock::default(),
            followers: Some(Vec::new()).into(),
        });
        self.open.lock().insert(transaction.key(), Arc::downgrade(&transaction));
        transaction
    }
}

impl TransactionHandle for Transaction {
    fn id(&self) -> TransactionId {
        self.id
    }

    fn refuse(&self, reason: String) {
        self.refusal.lock().get_or_insert(reason);
    }

    fn into_any(self: Arc<Self>) -> Arc<dyn Any + Send + Sync> {
        self
    }
}

impl Transaction {
    pub(crate) fn of(handle: Arc<dyn TransactionHandle>) -> Arc<Self> {
        handle.into_any().downcast().expect("only storage makes transactions")
    }

    fn key(&self) -> Key {
        (Arc::clone(&self.buffer.namespace), self.id)
    }

    /// Begins the next attempt, after a random pause whose limit doubles each time.
    pub async fn again(&self, id: Option<TransactionId>) -> Arc<Self> {
        let attempt = self.attempt + 1;
        let Buffer { storage, namespace, columns, .. } = &*self.buffer;
        let mut keys =
            columns.lock().of(&self.turn).map(|column| column.keys()).unwrap_or_default();
        keys.extend(self.keys.iter().cloned());
        keys.sort_unstable();
        keys.dedup();
        self.reservation.lock().take();
        let longest_pause = FIRST_BACK_OFF * (1 << attempt.min(MAX_DOUBLINGS));
        tokio::time::sleep(longest_pause.mul_f32(fastrand::f32())).await;
        let reservation = if attempt >= ATTEMPTS_BEFORE_PRIORITY {
            storage.reserve(namespace, keys.clone()).await
        } else {
            None
        };
        self.registry.begin_attempt(namespace, id, attempt, keys, reservation)
    }

    /// Adds a follower. None if the transaction has ended, or takes no followers.
    pub fn follow(&self) -> Option<oneshot::Receiver<Committed>> {
        let (follower, committed) = oneshot::channel();
        self.followers.lock().as_mut()?.push(follower);
        Some(committed)
    }

    pub fn take_no_followers(&self) {
        self.followers.lock().take();
    }

    /// How many of its writes name the key.
    pub(super) fn writes_to(&self, key: &Bytes) -> usize {
        let columns = self.buffer.columns.lock();
        let writes = columns.of(&self.turn).into_iter().flat_map(|column| &column.writes);
        writes.filter(|write| write[1..].contains(key)).count()
    }

    /// Makes the commit fail, and returns the error reply for the command that is the cause.
    pub(crate) fn refuse_command(&self, reason: String) -> Bytes {
        let reply = resp::error(&format!("ERR {reason}"));
        self.refuse(reason);
        reply
    }

    pub(super) async fn serve(self: Arc<Self>, request: Request, protocol: Protocol) -> Bytes {
        let _shared = self.commands.read().await;
        self.run(&request, protocol).await
    }

    /// The cache squashes an attempt as soon as a key that it read is invalidated. That can be a
    /// false alarm, so an attempt with reserved keys relies on the commit's check alone.
    pub(super) async fn run(&self, request: &Request, protocol: Protocol) -> Bytes {
        let (turn, buffer, mut fetched) = (&self.turn, &self.buffer, Vec::new());
        let reader = (self.attempt < ATTEMPTS_BEFORE_PRIORITY).then_some(turn);
        loop {
            match buffer.try_run(turn, request, &fetched) {
                Some(Ok((executed, _))) => return executed.shape.convert(executed.reply, protocol),
                Some(Err(Blocked::Fetch(query))) => {
                    let reply =
                        buffer.storage.read(&buffer.namespace, query.0.clone(), reader).await;
                    let unavailable = || resp::error("ERR storage is unavailable");
                    fetched.push((query, reply.unwrap_or_else(unavailable)));
                }
                Some(Err(Blocked::Wait)) => {
                    let name = Name::of(request.first()).as_str().to_uppercase();
                    let error = fetched.iter().find(|(_, reply)| resp::is_error(reply));
                    return self.refuse_command(error.map_or_else(
                        || format!("this {name} cannot be part of a transaction: {CAUSES}"),
                        |(_, reply)| format!("{name} met {}", resp::line_text(reply)),
                    ));
                }
                None if turn.phase() == Phase::Squashed(Fate::Conflicted) => {
                    return resp::error(CONFLICT);
                }
                None => return resp::error("ERR the transaction has ended"),
            }
        }
    }

    /// Commits, or without `commits` aborts. An abort still checks the reads, because the function
    /// may have failed only for seeing half of another transaction's writes, and should run again.
    pub async fn end(
        &self,
        commits: bool,
        record: Option<&CommitRecord>,
    ) -> Result<(), CommitError> {
        let _alone = self.commands.write().await;
        let followers = self.followers.lock().take().unwrap_or_default();
        let (refusal, reservation) = (self.refusal.lock().clone(), self.reservation.lock().take());
        if !commits || refusal.is_some() {
            self.buffer.columns.lock().drop_writes(&self.turn);
        }
        let record = record.map(|record| self.registry.commit_log.commands(record));
        let is_done = self.buffer.commit_with(&self.turn, reservation, record).await?;
        match refusal.filter(|_| commits) {
            _ if self.turn.phase() == Phase::Squashed(Fate::Conflicted) => {
                Err(CommitError::Conflict)
            }
            Some(reason) => Err(CommitError::Refused(reason)),
            None if !commits => Ok(()),
            None if is_done => {
                futures_util::future::join_all(followers.into_iter().map(release)).await;
                Ok(())
            }
            None => {
                Err(CommitError::Refused("storage is unavailable, or refused the commit".into()))
            }
        }
    }
}

async fn release(follower: oneshot::Sender<Committed>) {
    let (committed, dropped) = oneshot::channel();
    drop(follower.send(committed));
    let _ = dropped.await;
}

/// Closing the column breaks the cycle of references between the buffer and the turn.
impl Drop for Transaction {
    fn drop(&mut self) {
        self.registry.open.lock().remove(&self.key());
        self.buffer.close(&self.turn);
    }
}
