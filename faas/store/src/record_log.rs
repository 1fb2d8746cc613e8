//! The records and other writes that are waiting to be stored. Each shard appends to its own log.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use faas_types::activation::{Activation, ActivationId, Measures};
use faas_types::source::Source;
use faas_types::{clock, json};

use super::progress::Progress;
use super::runs::Entry;
use super::start_marks::StartMark;

/// An invocation that is about to be acknowledged with a 202.
#[derive(Debug)]
pub struct Accepted {
    pub id: ActivationId,
    pub of: Arc<Source>,
    /// Its start mark's slot and its payload, unless it is already running.
    pub restart: Option<(u32, Bytes)>,
    /// The payload of a workflow that resumes.
    pub resumes: Option<Bytes>,
}

/// Shows that an invocation is stored as accepted, so that its record must replace that entry.
#[derive(Debug)]
pub struct Receipt {
    /// Keeps the start mark's slot from being reused until the record is stored.
    pub _mark: Arc<StartMark>,
}

#[derive(Debug)]
pub(super) enum Write {
    Accept(Accepted),
    /// As `Accept`, with nobody waiting.
    Begin(Accepted),
    Progress(i64, Progress),
    /// The invocation's record is in the same log.
    Close(ActivationId, #[expect(dead_code, reason = "it is kept until it is stored")] Receipt),
    Abandon(ActivationId, &'static str),
}

#[derive(Debug)]
pub(super) struct Logged {
    pub(super) entry: Entry,
    /// On the monotonic clock. It orders the records of different logs.
    pub(super) at: Duration,
    /// Indexes of the log's `sources` and `bodies`.
    pub(super) source: usize,
    pub(super) body_start: usize,
}

#[derive(Debug, Default)]
pub(super) struct Log {
    pub(super) records: Vec<Logged>,
    /// One for each record.
    pub(super) measures: Vec<Measures>,
    pub(super) sources: Vec<Arc<Source>>,
    pub(super) bodies: Vec<u8>,
    pub(super) writes: Vec<Write>,
    /// Roughly the memory that all of that holds.
    pub(super) bytes: usize,
}

impl Log {
    /// Copies the record, so that the thread that made it also frees it.
    pub(super) fn append(&mut self, Activation { id, of, cause, outcome }: &Activation) {
        if self.sources.last().is_none_or(|last| last.instance != of.instance) {
            self.sources.push(Arc::clone(of));
        }
        let (body_start, logs) = (self.bodies.len(), json::string_array(&outcome.logs));
        self.bodies.extend_from_slice(&outcome.result);
        self.bodies.extend_from_slice(logs.as_bytes());
        let entry = Entry {
            position: 0,
            id: *id,
            cause: *cause,
            status: outcome.status,
            start_epoch_ms: outcome.start_epoch_ms,
            duration_ms: clock::millis(outcome.duration),
            wait_ms: clock::millis(outcome.times.queued),
            init_ms: outcome.init.map(clock::millis),
            timed_out: outcome.timed_out,
            result_bytes: outcome.result.len(),
            log_bytes: logs.len(),
        };
        self.bytes += size_of::<(Logged, Measures)>() + entry.body_bytes();
        self.measures.push(Measures::of(outcome));
        self.records.push(Logged {
            entry,
            at: clock::monotonic(),
            source: self.sources.len() - 1,
            body_start,
        });
    }

    pub(super) fn push(&mut self, write: Write) {
        let payload = match &write {
            Write::Begin(accepted) => accepted.resumes.as_ref().map_or(0, Bytes::len),
            Write::Progress(_, step) => step.result.len(),
            // Admission counts the payload of an invocation that has not ended.
            Write::Accept(_) | Write::Close(..) | Write::Abandon(..) => 0,
        };
        self.bytes += size_of::<Write>() + payload;
        self.writes.push(write);
    }

    /// Keeps the memory, for the next batch.
    pub(super) fn clear(&mut self) {
        self.records.clear();
        self.measures.clear();
        self.sources.clear();
        self.bodies.clear();
        self.writes.clear();
        self.bytes = 0;
    }
}
