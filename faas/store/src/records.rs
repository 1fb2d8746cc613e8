//! Activation records. A call appends its record to its shard's log, and a thread of their own
//! stores the logs in batches.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use faas_io::shards;
use faas_types::action::MIB;
use faas_types::activation::{Activation, ActivationId, Measures};
use faas_types::source::Source;
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::StoreError;
use super::progress::Progress;
pub use super::record_log::{Accepted, Receipt};
use super::record_log::{Log, Write};
use super::record_query::RecordReader;
use super::record_table::RecordTable;
pub use super::record_table::Unfinished;

/// Shards count their unwritten bytes together in blocks of this size, and so seldom.
const BLOCK_BYTES: usize = 64 * 1024;
/// A batch this large is written without waiting for its window to close.
const EAGER_BLOCKS: usize = 2 * MIB / BLOCK_BYTES;
/// With this much unwritten, new invocations are refused.
const BACKLOG_BLOCKS: usize = 128 * MIB / BLOCK_BYTES;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The logs' memory is freed when nothing has been written for this long.
const IDLE_TIME: Duration = Duration::from_secs(1);

/// It is shown records of one source.
pub type Observer = Box<dyn Fn(&Source, &[Measures]) + Send>;
type Waiter = oneshot::Sender<Result<(), StoreError>>;

/// A log, and who waits for it to be stored. It has cache lines of its own.
#[derive(Debug, Default)]
#[repr(align(128))]
struct OpenLog(Mutex<(Log, Vec<Waiter>)>);

#[derive(Debug, Default)]
struct Signals {
    has_writes: bool,
    is_urgent: bool,
    /// A batch has been taken from the logs, and is not yet stored.
    is_writing: bool,
    is_closing: bool,
}

#[derive(Debug, Default)]
struct Shared {
    /// The first is for whatever must be stored in order, and the rest are the shards'.
    logs: Vec<OpenLog>,
    /// It counts the batch being written too.
    unwritten_blocks: AtomicUsize,
    /// Never lock a log while holding this.
    signals: Mutex<Signals>,
    changed: Condvar,
}

/// What the last server left.
#[derive(Debug)]
pub struct Recovered {
    pub last_serial: i64,
    pub unfinished: Vec<Unfinished>,
}

#[derive(Debug)]
pub struct Records {
    shared: Arc<Shared>,
    reader: RecordReader,
    writer: Mutex<Option<JoinHandle<()>>>,
}

impl Records {
    /// `observe` sees each record once, on the writer's thread.
    pub fn open(
        path: &Path,
        settings: &faas_config::Records,
        shards: usize,
        observe: Observer,
    ) -> Result<(Self, Recovered), StoreError> {
        let table = RecordTable::open(path, settings.clone())?;
        let recovered =
            Recovered { last_serial: table.last_serial()?, unfinished: table.unfinished()? };
        let reader = RecordReader::open(path)?;
        let logs = std::iter::repeat_with(OpenLog::default).take(shards + 1).collect();
        let shared = Arc::new(Shared { logs, ..Shared::default() });
        let window = Duration::from_millis(settings.batch_ms.into());
        let (batch, spare) = Default::default();
        let writer = Writer {
            shared: Arc::clone(&shared),
            table,
            window,
            observe,
            batch,
            spare,
            is_failing: false,
        };
        let writer = thread::Builder::new()
            .name("records".into())
            .spawn(|| writer.run())
            .map_err(|error| StoreError::Failed(error.to_string()))?;
        Ok((Self { shared, reader, writer: Mutex::new(Some(writer)) }, recovered))
    }

    /// Stores the record within the batch window.
    pub fn add(&self, activation: &Activation, closes: Option<Receipt>) {
        self.add_with(Some(activation), closes.map(|it| Write::Close(activation.id, it)));
    }

    /// Stores a workflow's step and its record together. `progress` has the workflow's serial.
    pub fn add_step(&self, record: Option<&Activation>, progress: Option<(i64, Progress)>) {
        self.add_with(record, progress.map(|(serial, step)| Write::Progress(serial, step)));
    }

    /// Stores a resumable workflow without waiting: its caller is still connected, and has no 202.
    pub fn begin(&self, accepted: Accepted) {
        self.add_with(None, Some(Write::Begin(accepted)));
    }

    fn add_with(&self, record: Option<&Activation>, write: Option<Write>) {
        let own = shards::current().filter(|_| write.is_none());
        let (log, _) = &mut *self.shared.logs[own.map_or(0, |shard| shard + 1)].0.lock();
        let before = log.bytes;
        record.into_iter().for_each(|record| log.append(record));
        write.into_iter().for_each(|write| log.push(write));
        self.shared.note_growth(before, log.bytes);
    }

    /// Returns once the invocation would survive a crash. Concurrent callers share one sync.
    pub async fn accept(&self, accepted: Accepted) -> Result<(), StoreError> {
        self.store_now([Write::Accept(accepted)]).await
    }

    /// Gives accepted invocations an error record each.
    pub async fn abandon(
        &self,
        ended: Vec<(ActivationId, &'static str)>,
    ) -> Result<(), StoreError> {
        self.store_now(ended.into_iter().map(|(id, reason)| Write::Abandon(id, reason))).await
    }

    pub fn is_backlogged(&self) -> bool {
        self.shared.unwritten_blocks.load(Ordering::Relaxed) > BACKLOG_BLOCKS
    }

    /// Returns once every record added so far has been observed and, if the disk allows, stored.
    pub async fn flush(&self) {
        let is_behind = |signals: &Signals| signals.has_writes || signals.is_writing;
        if is_behind(&self.shared.signals.lock()) {
            let _ = self.store_now([]).await;
        }
    }

    /// As [`Self::flush`], but it fails unless they are stored.
    pub async fn sync(&self) -> Result<(), StoreError> {
        self.store_now([]).await
    }

    pub async fn reader(&self) -> &RecordReader {
        self.flush().await;
        &self.reader
    }

    /// Writes what is left and stops the writer.
    pub fn close(&self) {
        self.shared.signals.lock().is_closing = true;
        self.shared.changed.notify_one();
        if let Some(writer) = self.writer.lock().take() {
            let _ = writer.join();
        }
    }

    async fn store_now(&self, writes: impl IntoIterator<Item = Write>) -> Result<(), StoreError> {
        let closed = || StoreError::Failed("it is closing".into());
        let (waiter, stored) = oneshot::channel();
        {
            let (log, waiters) = &mut *self.shared.logs[0].0.lock();
            let mut signals = self.shared.signals.lock();
            if signals.is_closing {
                return Err(closed());
            }
            signals.is_urgent = true;
            drop(signals);
            let before = log.bytes;
            writes.into_iter().for_each(|write| log.push(write));
            waiters.push(waiter);
            self.shared.note_growth(before, log.bytes);
        }
        self.shared.changed.notify_one();
        stored.await.map_err(|_| closed())?
    }
}

impl Shared {
    /// The caller still has the log locked, so that no flush can miss what it added.
    fn note_growth(&self, before_bytes: usize, bytes: usize) {
        let blocks = bytes / BLOCK_BYTES - before_bytes / BLOCK_BYTES;
        let is_large = blocks > 0
            && self.unwritten_blocks.fetch_add(blocks, Ordering::Relaxed) >= EAGER_BLOCKS;
        if is_large || (before_bytes == 0 && bytes > 0) {
            self.signals.lock().has_writes = true;
            self.changed.notify_one();
        }
    }
}

struct Writer {
    shared: Arc<Shared>,
    table: RecordTable,
    window: Duration,
    observe: Observer,
    batch: Vec<Log>,
    /// Empty logs that still have their memory.
    spare: Vec<Log>,
    is_failing: bool,
}

impl Writer {
    fn run(mut self) {
        let mut next_expiry = Instant::now();
        loop {
            if Instant::now() >= next_expiry {
                if let Err(error) = self.table.expire() {
                    tracing::warn!("cannot remove old activation records: {error}");
                }
                next_expiry = Instant::now() + EXPIRY_INTERVAL;
            }
            let is_last = self.await_batch(next_expiry);
            let waiters = self.take_logs();
            let stored = self.write();
            self.shared.signals.lock().is_writing = stored.is_err();
            waiters.into_iter().for_each(|waiter| drop(waiter.send(stored.clone())));
            if is_last {
                return;
            }
        }
    }

    /// True if the batch is the last.
    fn await_batch(&mut self, until: Instant) -> bool {
        let Shared { signals, changed, unwritten_blocks, logs } = &*self.shared;
        let is_urgent = |it: &Signals| {
            let is_large = unwritten_blocks.load(Ordering::Relaxed) > EAGER_BLOCKS;
            it.is_closing || it.is_urgent || (is_large && !self.is_failing)
        };
        let is_quiet = |it: &mut Signals| !(it.has_writes || it.is_writing || is_urgent(it));
        if changed.wait_while_for(&mut signals.lock(), is_quiet, IDLE_TIME).timed_out() {
            self.spare.clear();
            for open in logs {
                let (log, _) = &mut *open.0.lock();
                (log.bytes == 0).then(|| std::mem::take(log));
            }
        }
        let mut signals = signals.lock();
        changed.wait_while_until(&mut signals, is_quiet, until);
        let window = if self.is_failing { RETRY_INTERVAL } else { self.window };
        changed.wait_while_for(&mut signals, |it| !is_urgent(it), window);
        (signals.has_writes, signals.is_urgent, signals.is_writing) = (false, false, true);
        signals.is_closing
    }

    /// The ordered log goes first, so the batch has every record that was added before its writes.
    fn take_logs(&mut self) -> Vec<Waiter> {
        let (mut waiters, retried) = (Vec::new(), self.batch.len());
        for open in &self.shared.logs {
            let (log, waiting) = &mut *open.0.lock();
            waiters.append(waiting);
            if log.bytes > 0 {
                self.batch.push(std::mem::replace(log, self.spare.pop().unwrap_or_default()));
            }
        }
        for log in &self.batch[retried..] {
            let mut rest = &log.measures[..];
            for alike in log.records.chunk_by(|one, other| one.source == other.source) {
                let measures;
                (measures, rest) = rest.split_at(alike.len());
                (self.observe)(&log.sources[alike[0].source], measures);
            }
        }
        waiters
    }

    /// After a failure, writes stay in the batch for the next try, except those whose callers are
    /// waiting and get the error.
    fn write(&mut self) -> Result<(), StoreError> {
        if self.batch.is_empty() {
            return Ok(());
        }
        let stored = self.table.commit(&self.batch);
        match (&stored, std::mem::replace(&mut self.is_failing, stored.is_err())) {
            (Err(error), false) => {
                tracing::error!("cannot store activation records, will retry: {error}")
            }
            (Ok(()), true) => tracing::info!("activation records are being stored again"),
            _ => {}
        }
        for mut log in std::mem::take(&mut self.batch) {
            log.writes.retain(|write| !matches!(write, Write::Accept(_) | Write::Abandon(..)));
            if stored.is_err() && !(log.records.is_empty() && log.writes.is_empty()) {
                self.batch.push(log);
                continue;
            }
            self.shared.unwritten_blocks.fetch_sub(log.bytes / BLOCK_BYTES, Ordering::Relaxed);
            log.clear();
            self.spare.extend((self.spare.len() < self.shared.logs.len()).then_some(log));
        }
        Ok(stored?)
    }
}
