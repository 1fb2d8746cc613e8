//! Keeps a transaction from committing again when its workflow resumes.
//!
//! Its result goes into Redis with its writes. That record is needed only until the node's own
//! store has the step's result, and is then deleted.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use bytes::Bytes;
use faas_dispatch::Context;
use faas_storage::CommitRecord;
use faas_types::activation::{ActivationId, Outcome, Status};
use faas_types::clock;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::journal::Changed;
use super::parts::Parts;

const VERSION: u32 = 1;
/// Deletions gather for this long, so that they share one sync. It is also the pause after a failure.
const PAUSE: Duration = Duration::from_millis(250);

/// Names a transaction in the same way each time that its invocation is run.
#[derive(Clone, Debug)]
pub(super) struct CommitKey {
    pub(super) invocation: ActivationId,
    /// The step's position in the journal. Empty if the whole invocation is the transaction.
    pub(super) position: String,
    pub(super) fingerprint: i64,
}

#[derive(Deserialize, Serialize)]
struct Stored<'a> {
    version: u32,
    fingerprint: i64,
    duration_ms: u64,
    /// A workflow's log: the ids of its stages' records.
    stages: Vec<String>,
    #[serde(borrow)]
    result: &'a RawValue,
}

impl CommitKey {
    pub(super) fn whole(invocation: ActivationId) -> Self {
        Self { invocation, position: String::new(), fingerprint: 0 }
    }

    fn field(&self) -> String {
        format!("{}/{}", self.invocation, self.position)
    }

    fn outcome_from(&self, value: &[u8]) -> Outcome {
        let failure = |problem: &str| Outcome::error(Status::InternalError, problem);
        match serde_json::from_slice::<Stored<'_>>(value).ok().filter(|it| it.version == VERSION) {
            None => failure("The transaction committed, but its record is in an unknown format."),
            Some(stored) if stored.fingerprint != self.fingerprint => failure(&Changed.to_string()),
            Some(Stored { duration_ms, stages, result, .. }) => Outcome {
                duration: Duration::from_millis(duration_ms),
                logs: stages,
                ..Outcome::new(Status::Success, Bytes::from(result.get().to_owned()))
            },
        }
    }
}

pub(super) struct CommitRecords {
    parts: Arc<Parts>,
    /// The invocations that the last server left unfinished, in hexadecimal.
    resumed: OnceLock<HashSet<String>>,
    /// The fields of Redis's commit hash that this server's invocations may have written.
    held: Mutex<HashSet<String>>,
    /// The fields that can be deleted, because the node's own store has been given their results.
    released: Mutex<Vec<String>>,
    on_release: Arc<Notify>,
}

impl CommitRecords {
    pub(super) fn new(parts: Arc<Parts>) -> Arc<Self> {
        let (resumed, held, released, on_release) = Default::default();
        Arc::new(Self { parts, resumed, held, released, on_release })
    }

    /// What to commit with a transaction's writes. `stages` is empty for a function.
    pub(super) fn record(key: &CommitKey, outcome: &Outcome, stages: Vec<String>) -> CommitRecord {
        let stored = Stored {
            version: VERSION,
            fingerprint: key.fingerprint,
            duration_ms: clock::millis(outcome.duration),
            stages,
            result: serde_json::from_slice(&outcome.result).unwrap_or(RawValue::NULL),
        };
        CommitRecord { field: key.field(), value: serde_json::to_vec(&stored).unwrap_or_default() }
    }

    pub(super) fn hold(&self, key: &CommitKey) {
        self.held.lock().insert(key.field());
    }

    /// Allows the record's deletion. Call this after giving the result to the record store.
    pub(super) fn release(&self, key: &CommitKey) {
        if self.held.lock().contains(&key.field()) {
            self.released.lock().push(key.field());
            self.on_release.notify_one();
        }
    }

    fn is_resumed(&self, invocation: &str) -> bool {
        self.resumed.get().is_some_and(|resumed| resumed.contains(invocation))
    }

    fn is_left_over(&self, field: &str) -> bool {
        let invocation = field.split('/').next().unwrap_or_default();
        !self.is_resumed(invocation) && !self.held.lock().contains(field)
    }

    /// Starts deleting released records. Call this once, before any invocation runs.
    pub(super) fn start(self: &Arc<Self>, resumed: HashSet<String>) {
        self.resumed.get_or_init(|| resumed);
        tokio::spawn(keep_deleting(Arc::downgrade(self), Arc::clone(&self.on_release)));
    }

    /// The outcome to give in place of running the transaction, if it may have committed already.
    pub(super) async fn earlier_commit(
        &self,
        key: Option<&CommitKey>,
        context: &Context,
        max_wait: Duration,
    ) -> Option<Outcome> {
        let key = key.filter(|key| self.is_resumed(&key.invocation.to_string()))?;
        let give_up_at = clock::monotonic() + max_wait;
        loop {
            match self.parts.transactions.commit_log.find(&key.field()).await {
                Ok(value) => return value.map(|value| key.outcome_from(&value)),
                Err(_)
                    if clock::monotonic() < give_up_at && !context.cancellation.is_cancelled() =>
                {
                    sleep(PAUSE).await;
                }
                Err(error) => {
                    let problem = format!(
                        "The transaction was not run again, as it may have committed before the \
                         node stopped, and Redis cannot be asked: {error}."
                    );
                    return Some(Outcome::error(Status::InternalError, &problem));
                }
            }
        }
    }

    /// With `sweeps`, this also deletes what earlier servers left. `None` asks for another try.
    async fn delete_released(&self, sweeps: bool) -> Option<()> {
        let log = &self.parts.transactions.commit_log;
        let mut fields = self.released.lock().clone();
        let released = fields.len();
        self.parts.records.sync().await.ok()?;
        if sweeps {
            let all = log.list().await.ok()?;
            fields.extend(all.into_iter().filter(|field| self.is_left_over(field)));
        }
        log.delete(&fields).await.ok()?;
        self.released.lock().drain(..released);
        let mut held = self.held.lock();
        fields.iter().for_each(|field| _ = held.remove(field));
        Some(())
    }
}

async fn keep_deleting(records: Weak<CommitRecords>, on_release: Arc<Notify>) {
    let mut has_swept = false;
    loop {
        on_release.notified().await;
        sleep(PAUSE).await;
        let Some(records) = records.upgrade() else { return };
        match records.delete_released(!has_swept).await {
            Some(()) => has_swept = true,
            None => on_release.notify_one(),
        }
    }
}
