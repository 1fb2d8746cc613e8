//! Activation records, written in batches by a thread of their own, off the path of any call.

use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bytes::Bytes;
use faas_types::action::MIB;
use faas_types::activation::{Activation, ActivationId};
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::oneshot;

use super::StoreError;
use super::progress::Progress;
use super::record_query::RecordReader;
pub use super::record_table::{Accepted, Receipt, Unfinished};
use super::record_table::{RecordTable, Write};

/// A batch this large is written without waiting for its window to close.
const EAGER_BYTES: usize = 4 * MIB;
/// With this much unwritten, new invocations are refused.
const BACKLOG_BYTES: usize = 128 * MIB;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub type Observer = Box<dyn Fn(&Activation) + Send>;

#[derive(Debug, Default)]
struct Queue {
    writes: Vec<Write>,
    /// Counts the batch being written too.
    bytes: usize,
    /// Who waits for the writes so far to be stored.
    waiters: Vec<oneshot::Sender<Result<(), StoreError>>>,
    is_closing: bool,
}

#[derive(Debug, Default)]
struct Shared {
    queue: Mutex<Queue>,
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
        observe: Observer,
    ) -> Result<(Self, Recovered), StoreError> {
        let table = RecordTable::open(path, settings.clone())?;
        let recovered =
            Recovered { last_serial: table.last_serial()?, unfinished: table.unfinished()? };
        let reader = RecordReader::open(path)?;
        let shared = Arc::new(Shared::default());
        let window = Duration::from_millis(settings.batch_ms.into());
        let writer =
            Writer { shared: Arc::clone(&shared), table, window, observe, is_failing: false };
        let writer = thread::Builder::new()
            .name("records".into())
            .spawn(|| writer.run())
            .map_err(|error| StoreError::Failed(error.to_string()))?;
        Ok((Self { shared, reader, writer: Mutex::new(Some(writer)) }, recovered))
    }

    /// Stores the record within the batch window.
    pub fn add(&self, activation: Activation, closes: Option<Receipt>) {
        self.store_soon(activation.size_bytes(), [Write::Record { activation, closes }]);
    }

    /// Stores a workflow's step and its record together. `progress` has the workflow's serial.
    pub fn add_step(&self, record: Option<Activation>, progress: Option<(i64, Progress)>) {
        let step_bytes =
            progress.as_ref().map_or(0, |(_, step)| size_of::<Progress>() + step.result.len());
        let size = record.as_ref().map_or(0, Activation::size_bytes) + step_bytes;
        let record = record.map(|activation| Write::Record { activation, closes: None });
        let progress = progress.map(|(serial, step)| Write::Progress(serial, step));
        self.store_soon(size, record.into_iter().chain(progress));
    }

    /// Stores a resumable workflow without waiting: its caller is still connected, and has no 202.
    pub fn begin(&self, accepted: Accepted) {
        let size = size_of::<Accepted>() + accepted.resumes.as_ref().map_or(0, Bytes::len);
        self.store_soon(size, [Write::Begin(accepted)]);
    }

    fn store_soon(&self, size: usize, writes: impl IntoIterator<Item = Write>) {
        let mut queue = self.shared.queue.lock();
        let was_empty = queue.writes.is_empty();
        queue.writes.extend(writes);
        queue.bytes += size;
        if size > 0 && (was_empty || queue.bytes >= EAGER_BYTES) {
            self.shared.changed.notify_one();
        }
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
        self.store_now(ended.into_iter().map(|(id, reason)| Write::Abandon { id, reason })).await
    }

    pub fn is_backlogged(&self) -> bool {
        self.shared.queue.lock().bytes > BACKLOG_BYTES
    }

    /// Returns once every record added so far has been observed and, if the disk allows, stored.
    pub async fn flush(&self) {
        if self.shared.queue.lock().bytes > 0 {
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
        self.shared.queue.lock().is_closing = true;
        self.shared.changed.notify_one();
        if let Some(writer) = self.writer.lock().take() {
            let _ = writer.join();
        }
    }

    async fn store_now(&self, writes: impl IntoIterator<Item = Write>) -> Result<(), StoreError> {
        let closed = || StoreError::Failed("it is closing".into());
        let (waiter, stored) = oneshot::channel();
        {
            let mut queue = self.shared.queue.lock();
            if queue.is_closing {
                return Err(closed());
            }
            queue.writes.extend(writes);
            queue.waiters.push(waiter);
        }
        self.shared.changed.notify_one();
        stored.await.map_err(|_| closed())?
    }
}

struct Writer {
    shared: Arc<Shared>,
    table: RecordTable,
    window: Duration,
    observe: Observer,
    is_failing: bool,
}

impl Writer {
    fn run(mut self) {
        let mut batch = Vec::new();
        let mut next_expiry = Instant::now();
        loop {
            if Instant::now() >= next_expiry {
                if let Err(error) = self.table.expire() {
                    tracing::warn!("cannot remove old activation records: {error}");
                }
                next_expiry = Instant::now() + EXPIRY_INTERVAL;
            }
            let shared = Arc::clone(&self.shared);
            let mut queue = self.await_batch(&shared, next_expiry);
            let retried = batch.len();
            batch.append(&mut queue.writes);
            let (waiters, bytes) = (std::mem::take(&mut queue.waiters), queue.bytes);
            let is_last = queue.is_closing;
            drop(queue);
            for write in &batch[retried..] {
                if let Write::Record { activation, .. } = write {
                    (self.observe)(activation);
                }
            }
            let stored = self.write(&mut batch);
            if stored.is_ok() {
                shared.queue.lock().bytes -= bytes;
            }
            waiters.into_iter().for_each(|waiter| drop(waiter.send(stored.clone())));
            if is_last {
                return;
            }
        }
    }

    fn await_batch<'a>(&self, shared: &'a Shared, until: Instant) -> MutexGuard<'a, Queue> {
        let is_urgent = |queue: &Queue| {
            let is_large = queue.bytes >= EAGER_BYTES && !self.is_failing;
            queue.is_closing || !queue.waiters.is_empty() || is_large
        };
        let mut queue = shared.queue.lock();
        let is_quiet = |queue: &mut Queue| queue.bytes == 0 && !is_urgent(queue);
        shared.changed.wait_while_until(&mut queue, is_quiet, until);
        let window = if self.is_failing { RETRY_INTERVAL } else { self.window };
        shared.changed.wait_while_for(&mut queue, |queue| !is_urgent(queue), window);
        queue
    }

    /// After a failure, writes stay in `batch` for the next try, except those whose callers are
    /// waiting and get the error.
    fn write(&mut self, batch: &mut Vec<Write>) -> Result<(), StoreError> {
        if batch.is_empty() {
            return Ok(());
        }
        let stored = self.table.commit(batch);
        match (&stored, std::mem::replace(&mut self.is_failing, stored.is_err())) {
            (Err(error), false) => {
                tracing::error!("cannot store activation records, will retry: {error}")
            }
            (Ok(()), true) => tracing::info!("activation records are being stored again"),
            _ => {}
        }
        batch.retain(|write| {
            stored.is_err() && !matches!(write, Write::Accept(_) | Write::Abandon { .. })
        });
        Ok(stored?)
    }
}
