//! A transaction: one column of the data buffer, which is committed or thrown away whole.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use super::commands::Snag;
use super::{Buffer, Desk, InDoubt};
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
const CONFLICT: &str = "CONFLICT the transaction read a key that has since been written";

#[derive(Debug)]
pub struct Transaction {
    turn: Arc<Turn>,
    pub(crate) attempt: u32,
    /// Those that earlier attempts used.
    keys: Vec<Bytes>,
    reservation: Mutex<Option<Reservation>>,
    /// Why it cannot commit.
    refusal: Mutex<Option<String>>,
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
        Self { turn, attempt, keys, reservation: reservation.into(), refusal: Mutex::default() }
            .into()
    }

    pub(crate) fn begin(desk: &Arc<Desk>, namespace: &str) -> Arc<Self> {
        Self::open(desk, namespace, 0, Vec::new(), None)
    }

    /// The next attempt, after a pause that doubles.
    pub(crate) async fn again(&self) -> Arc<Self> {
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
        Self::open(desk, namespace, attempt, keys, reservation)
    }

    pub(crate) fn buffer(&self) -> &Arc<Buffer> {
        &self.turn.buffer
    }

    pub(in crate::storage) fn refuse(&self, reason: String) -> Bytes {
        let reply = resp::error(&format!("ERR {reason}"));
        self.refusal.lock().get_or_insert(reason);
        reply
    }

    /// One with priority is not told of conflicts early, as some of those would not have been real.
    pub(in crate::storage) async fn serve(
        self: Arc<Self>,
        request: Request,
        protocol: Protocol,
    ) -> Bytes {
        let (turn, buffer, mut fetched) = (&self.turn, self.buffer(), Vec::new());
        let reader = (self.attempt < ATTEMPTS_BEFORE_PRIORITY).then_some(turn);
        loop {
            let ran = {
                let mut columns = buffer.columns.lock();
                (turn.phase() == Phase::Ahead)
                    .then(|| columns.run(turn, &request, &fetched, &buffer.stalls))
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
                        || format!("this {name} cannot be part of a transaction"),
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
    pub(crate) async fn end(&self, commits: bool) -> Result<(), Undone> {
        let (refusal, reservation) = (self.refusal.lock().clone(), self.reservation.lock().take());
        if !commits || refusal.is_some() {
            self.buffer().columns.lock().drop_writes(&self.turn);
        }
        let is_done = self.buffer().commit_with(&self.turn, reservation).await?;
        match refusal.filter(|_| commits) {
            _ if self.turn.phase() == Phase::Squashed(Fate::Conflicted) => Err(Undone::Conflict),
            Some(reason) => Err(Undone::Refused(reason)),
            None if is_done || !commits => Ok(()),
            None => Err(Undone::Refused("storage is unavailable, or refused the commit".into())),
        }
    }
}

/// The column and the turn refer to each other.
impl Drop for Transaction {
    fn drop(&mut self) {
        self.buffer().close(&self.turn);
    }
}
