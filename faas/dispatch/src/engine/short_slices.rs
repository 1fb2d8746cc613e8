//! Whether the dispatcher's thread takes a core from a running task as soon as it wakes.
//!
//! Beside calls that compute it must, or every decision would wait for a time slice to end. When
//! all calls are brief it should not: letting work gather is then about a tenth faster.

use std::thread::{self, ThreadId};
use std::time::Duration;

use manx_host::scheduling;

/// How long after the last long call the thread keeps its short time slices.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct ShortSlices {
    /// The threads that have short slices. The engine's task can move between the server's threads.
    threads: Vec<ThreadId>,
    last_needed: Duration,
}

impl ShortSlices {
    pub(super) fn raise(&mut self, now: Duration) {
        self.last_needed = now;
        let thread = thread::current().id();
        if !self.threads.contains(&thread) {
            self.threads.push(thread);
            scheduling::prefer_short_slices();
        }
    }

    pub(super) fn relax(&mut self, now: Duration) {
        let thread = thread::current().id();
        if now >= self.last_needed + LINGER && self.threads.contains(&thread) {
            self.threads.retain(|&other| other != thread);
            scheduling::restore_slices();
        }
    }
}
