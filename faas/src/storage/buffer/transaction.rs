//! A transaction: one column of the data buffer, which is committed or thrown away whole.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{RwLock, oneshot};
use uuid::Uuid;

use super::commands::Snag;
use super::{Buffer, CommitRecord, Desk, InDoubt};
use crate::entity::source::Instance;
use crate::storage::commands::Name;
use crate::storage::errands::Reservation;
use crate::storage::resp::{self, Protocol, Request};
use crate::turn::{Phase, Turn};
use crate::workflow::report::Fate;

const FIRST_BACK_OFF: Duration = Duration::from_micros(500);
const MAX_DOUBLINGS: u32 = 7;
/// From this attempt on, its keys are closed to other writers before it starts.
const ATTEMPTS_BEFORE_PRIORITY: u32 = 2;
const CAUSES: &str = "it would fail, is not a command that can be buffered, reads all of a key that \
                      the transaction has written, or passes 512 commands or 512 KiB";
const CONFLICT: &str = "CONFLICT the transaction read a key that has since been written";

/// Names one attempt. A client may choose it, so that it need not wait to be told.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct TransactionId(Uuid);

impl TransactionId {
    pub(crate) fn random() -> Self {
        Self(Uuid::new_v4())
    }

    pub(crate) fn parse(digits: &[u8]) -> Option<Self> {
        Uuid::try_parse_ascii(digits).ok().map(Self)
    }
}

/// It is sent to each follower at the commit, which then waits until it is dropped.
pub(crate) type Committed = oneshot::Sender<()>;

#[derive(Debug)]
pub struct Transaction {
    pub(crate) id: TransactionId,
    turn: Arc<Turn>,
    pub(crate) attempt: u32,
    /// Those that earlier attempts used.
    keys: Vec<Bytes>,
    reservation: Mutex<Option<Reservation>>,
    /// Why it cannot commit.
    refusal: Mutex<Option<String>>,
    /// Single commands share it. An EXEC has it alone, and so does the end.
    pub(super) commands: RwLock<()>,
    /// Work that is to start only if it commits. None if it takes no more.
    followers: Mutex<Option<Vec<oneshot::Sender<Committed>>>>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Undone {
    #[error("{CONFLICT}")]
    Conflict,
    #[error("ERR nothing was written, as {0}")]
    Refused(String),
    #[error("ERR {0}")]
    InDoubt(#[from] InDoubt),
}

impl Transaction {
    fn open(
        desk: &Arc<Desk>,
        namespace: &str,
        id: Option<TransactionId>,
        attempt: u32,
        keys: Vec<Bytes>,
        reservation: Option<Reservation>,
    ) -> Arc<Self> {
        let turn = Turn::new(
            Vec::new(),
            Instance::next(),
            &Buffer::new(desk, namespace, &Arc::default()),
            true,
            None,
        );
        let transaction = Arc::new(Self {
            id: id.unwrap_or_else(TransactionId::random),
            turn,
            attempt,
            keys,
            reservation: reservation.into(),
            refusal: Mutex::default(),
            commands: RwLock::default(),
            followers: Some(Vec::new()).into(),
        });
        let key = (Arc::clone(&transaction.buffer().namespace), transaction.id);
        desk.transactions.lock().insert(key, Arc::downgrade(&transaction));
        transaction
    }

    pub(crate) fn begin(desk: &Arc<Desk>, namespace: &str, id: Option<TransactionId>) -> Arc<Self> {
        Self::open(desk, namespace, id, 0, Vec::new(), None)
    }

    /// If it is gone, this gives one that has ended, and so refuses everything.
    pub(crate) fn find(desk: &Arc<Desk>, namespace: &str, id: TransactionId) -> Arc<Self> {
        let found = desk.transactions.lock().get(&(namespace.into(), id)).cloned();
        found.and_then(|found| found.upgrade()).unwrap_or_else(|| {
            let ended = Self::begin(desk, namespace, None);
            ended.turn.squash(Fate::Failed);
            ended.take_no_followers();
            ended
        })
    }

    /// The next attempt, after a pause that doubles.
    pub(crate) async fn again(&self, id: Option<TransactionId>) -> Arc<Self> {
        let (attempt, Buffer { desk, namespace, columns, .. }) =
            (self.attempt + 1, &*self.turn.buffer);
        let mut keys =
            columns.lock().of(&self.turn).map(|column| column.keys()).unwrap_or_default();
        keys.extend(self.keys.iter().cloned());
        keys.sort_unstable();
        keys.dedup();
        self.reservation.lock().take();
        tokio::time::sleep(
            (FIRST_BACK_OFF * (1 << attempt.min(MAX_DOUBLINGS))).mul_f32(fastrand::f32()),
        )
        .await;
        let reservation = if attempt >= ATTEMPTS_BEFORE_PRIORITY {
            desk.reserve(namespace, keys.clone()).await
        } else {
            None
        };
        Self::open(desk, namespace, id, attempt, keys, reservation)
    }

    pub(crate) fn buffer(&self) -> &Arc<Buffer> {
        &self.turn.buffer
    }

    /// None if it has ended, or takes no followers.
    pub(crate) fn follow(&self) -> Option<oneshot::Receiver<Committed>> {
        let (follower, committed) = oneshot::channel();
        self.followers.lock().as_mut()?.push(follower);
        Some(committed)
    }

    pub(crate) fn take_no_followers(&self) {
        self.followers.lock().take();
    }

    /// How many of its writes name the key.
    pub(super) fn writes_to(&self, key: &Bytes) -> usize {
        let columns = self.buffer().columns.lock();
        let writes = columns.of(&self.turn).into_iter().flat_map(|column| &column.writes);
        writes.filter(|write| write[1..].contains(key)).count()
    }

    /// It can no longer commit. Returns the error for the client that caused that.
    pub(crate) fn refuse(&self, reason: String) -> Bytes {
        let reply = resp::error(&format!("ERR {reason}"));
        self.refusal.lock().get_or_insert(reason);
        reply
    }

    pub(super) async fn serve(self: Arc<Self>, request: Request, protocol: Protocol) -> Bytes {
        let _shared = self.commands.read().await;
        self.run(&request, protocol).await
    }

    /// One with priority is not told of conflicts early, as some of those would not have been real.
    pub(super) async fn run(&self, request: &Request, protocol: Protocol) -> Bytes {
        let (turn, buffer, mut fetched) = (&self.turn, self.buffer(), Vec::new());
        let reader = (self.attempt < ATTEMPTS_BEFORE_PRIORITY).then_some(turn);
        loop {
            let ran = {
                let mut columns = buffer.columns.lock();
                (turn.phase() == Phase::Ahead)
                    .then(|| columns.run(turn, request, &fetched, &buffer.stalls))
            };
            match ran {
                Some(Ok((done, _))) => return done.shape.convert(done.reply, protocol),
                Some(Err(Snag::Fetch(query))) => {
                    let reply = buffer.desk.read(&buffer.namespace, query.0.clone(), reader).await;
                    fetched.push((
                        query,
                        reply.unwrap_or_else(|| resp::error("ERR storage is unavailable")),
                    ));
                }
                Some(Err(Snag::Wait)) => {
                    let name = Name::of(request.first()).as_str().to_uppercase();
                    let error = fetched.iter().find(|(_, reply)| resp::is_error(reply));
                    return self.refuse(error.map_or_else(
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

    /// Unless it `commits`, this only checks that what it read is still so, and so that its failure
    /// was not for having seen half of another's work.
    pub(crate) async fn end(
        &self,
        commits: bool,
        record: Option<&CommitRecord>,
    ) -> Result<(), Undone> {
        let _alone = self.commands.write().await;
        let followers = self.followers.lock().take().unwrap_or_default();
        let (refusal, reservation) = (self.refusal.lock().clone(), self.reservation.lock().take());
        if !commits || refusal.is_some() {
            self.buffer().columns.lock().drop_writes(&self.turn);
        }
        let is_done = self.buffer().commit_with(&self.turn, reservation, record).await?;
        match refusal.filter(|_| commits) {
            _ if self.turn.phase() == Phase::Squashed(Fate::Conflicted) => Err(Undone::Conflict),
            Some(reason) => Err(Undone::Refused(reason)),
            None if !commits => Ok(()),
            None if is_done => {
                futures_util::future::join_all(followers.into_iter().map(release)).await;
                Ok(())
            }
            None => Err(Undone::Refused("storage is unavailable, or refused the commit".into())),
        }
    }
}

async fn release(follower: oneshot::Sender<Committed>) {
    let (committed, dropped) = oneshot::channel();
    drop(follower.send(committed));
    let _ = dropped.await;
}

/// The column and the turn refer to each other.
impl Drop for Transaction {
    fn drop(&mut self) {
        let Buffer { desk, namespace, .. } = &**self.buffer();
        desk.transactions.lock().remove(&(Arc::clone(namespace), self.id));
        self.buffer().close(&self.turn);
    }
}
