//! Holds a job's buffered writes to its cap on cgroup v1, where the kernel cannot.
//!
//! There the kernel writes the page cache back in its own name, so no cap applies, and it does so
//! in bursts of up to a tenth of memory. A pacer lets the job run in short slices, freezes it
//! whenever it has dirtied more than its cap allows, and has each slice's pages written at once.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use manx_host::open_files::{OpenFiles, start_writeback, storage_bytes};

use super::brakes::Freezer;
use super::job::Job;

const SHORTEST_SLICE: Duration = Duration::from_millis(1);
const LONGEST_SLICE: Duration = Duration::from_millis(16);
/// A job may be this far ahead of its cap, and may save up as much.
const BURST: Duration = Duration::from_millis(20);
/// One write can dirty any amount. What it would take longer than this to pay for is forgiven.
const LONGEST_DEBT: Duration = Duration::from_secs(4);
const LISTING_LIFE: Duration = Duration::from_millis(100);
pub(super) const MAX_PROCESSES: usize = 64;

/// A pacer's thread, which ends when this is dropped.
#[derive(Debug)]
pub(super) struct Pacer {
    bytes_per_second: Arc<AtomicU64>,
}

impl Pacer {
    pub fn start(job: Arc<Job>, cap: u64) -> io::Result<Self> {
        let bytes_per_second = Arc::new(AtomicU64::new(cap));
        let shared = Arc::downgrade(&bytes_per_second);
        let cap = move || Some(shared.upgrade()?.load(Ordering::Relaxed).max(1) as f64);
        std::thread::Builder::new().name("agent-pacer".into()).spawn(move || {
            pace(&job, cap);
            set_frozen(&job, false);
        })?;
        Ok(Self { bytes_per_second })
    }

    pub fn set_cap(&self, cap: u64) {
        self.bytes_per_second.store(cap, Ordering::Relaxed);
    }
}

fn set_frozen(job: &Job, is_frozen: bool) {
    // The watcher reports a refusal, when it next freezes the job itself.
    job.brakes().into_iter().for_each(|mut it| drop(it.set_frozen(Freezer::Pacer, is_frozen)));
}

fn pace(job: &Job, cap: impl Fn() -> Option<f64>) {
    let mut debt_bytes = 0.0;
    let mut slice = SHORTEST_SLICE;
    while cap().is_some() {
        let processes = Vec::from_iter(job.processes().take(MAX_PROCESSES));
        let files = OpenFiles::of(&processes).files;
        let listed_at = Instant::now();
        let mut before = (storage_bytes(&processes)[1], listed_at);
        while let Some(cap) = cap().filter(|_| listed_at.elapsed() < LISTING_LIFE) {
            let [burst, most] = [BURST, LONGEST_DEBT].map(|time| cap * time.as_secs_f64());
            let is_ahead = debt_bytes > burst;
            set_frozen(job, is_ahead);
            if is_ahead {
                files.iter().for_each(|(link, _)| start_writeback(link));
                slice = SHORTEST_SLICE;
                sleep(Duration::from_secs_f64(debt_bytes / cap).min(LISTING_LIFE));
            } else {
                sleep(slice);
                slice = (slice * 2).min(LONGEST_SLICE);
            }
            let now = (storage_bytes(&processes)[1], Instant::now());
            let allowed = cap * (now.1 - before.1).as_secs_f64();
            debt_bytes =
                (debt_bytes + now.0.saturating_sub(before.0) as f64 - allowed).clamp(-burst, most);
            before = now;
        }
        files.iter().for_each(|(link, _)| start_writeback(link));
    }
}
