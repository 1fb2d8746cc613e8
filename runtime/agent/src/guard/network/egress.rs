//! Measures and caps what one Harvest workload sends.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use manx_host::network::{Limiter, LimiterError};
use manx_policy::guard::{Resource, Restraint};

use crate::guard::board::JobEntry;
use crate::guard::job::Job;

/// A part counts as a sender for this long after it last sent much or was held back.
const SENDER_LIFE: Duration = Duration::from_secs(5);
/// The longest that TCP waits before it offers a refused packet again, and a tick more.
const LONGEST_STALL: Duration = Duration::from_millis(600);
/// Freezing stops a job's threads, but the kernel goes on sending what they have written.
const FROZEN_BYTES_PER_SECOND: u64 = 64 << 10;

#[derive(Debug, Default)]
pub(super) struct Egress {
    /// By their groups in the v2 tree.
    parts: BTreeMap<PathBuf, Part>,
    is_frozen: bool,
}

#[derive(Debug)]
struct Part {
    job: Arc<Job>,
    limiter: Result<Limiter, LimiterError>,
    read_at: Instant,
    sent_bytes: u64,
    busy_at: Option<Instant>,
}

impl Egress {
    pub fn attach(&mut self, entry: &JobEntry, attachments_left: &mut usize) {
        let mut before = std::mem::take(&mut self.parts);
        for job in &entry.parts {
            let group = &job.groups.unified;
            // A unit that has restarted has a new group at the same path.
            let known = before.remove(group).filter(|part| Arc::ptr_eq(&part.job, job));
            let part = known.or_else(|| {
                *attachments_left = attachments_left.checked_sub(1)?;
                Some(Part::new(job))
            });
            self.parts.extend(part.map(|part| (group.clone(), part)));
        }
    }

    /// The bytes a second since the last call, unless it has lately sent next to nothing.
    pub fn read(&mut self) -> Option<f64> {
        let rates = self.parts.values_mut().filter_map(Part::read);
        rates.reduce(|sum, rate| sum + rate).map(|rate| if self.is_frozen { 0.0 } else { rate })
    }

    pub fn restrain(&mut self, wanted: &Restraint) {
        self.is_frozen = wanted.is_frozen;
        let frozen = wanted.is_frozen.then_some(FROZEN_BYTES_PER_SECOND);
        let cap = frozen.or(wanted.caps.get(&Resource::Network).copied());
        let senders = self.parts.values().filter(|part| part.is_sender()).count().max(1);
        for limiter in self.parts.values().flat_map(|part| &part.limiter) {
            limiter.set_cap(cap.map(|cap| cap / senders as u64));
        }
    }

    pub fn refusal(&self) -> Option<&LimiterError> {
        let mut errors = self.parts.values().filter_map(|part| part.limiter.as_ref().err());
        // A job that has just ended has no group.
        errors.find(|error| matches!(error, LimiterError::Refused(_)))
    }
}

impl Part {
    fn new(job: &Arc<Job>) -> Self {
        let limiter = Limiter::attach(&job.groups.unified);
        Self {
            job: Arc::clone(job),
            limiter,
            read_at: Instant::now(),
            sent_bytes: 0,
            busy_at: None,
        }
    }

    fn is_sender(&self) -> bool {
        self.busy_at.is_some_and(|then| then.elapsed() < SENDER_LIFE)
    }

    fn read(&mut self) -> Option<f64> {
        let limiter = self.limiter.as_ref().ok()?;
        let (now, total) = (Instant::now(), limiter.sent_bytes());
        let elapsed = now - std::mem::replace(&mut self.read_at, now);
        let sent = total - std::mem::replace(&mut self.sent_bytes, total);
        // The first reading comes just after the start, and one packet then would be a flood.
        let measured = sent as f64 / elapsed.as_secs_f64().max(0.05);
        // Capped TCP sends in turns with stalls, and a stall must not look like a job that is done.
        let held_to = limiter.cap().filter(|_| limiter.has_refused_within(LONGEST_STALL));
        let rate = measured.max(held_to.unwrap_or(0) as f64);
        if held_to.is_some() || rate >= Resource::Network.harmless_use() {
            self.busy_at = Some(now);
        }
        self.is_sender().then_some(rate)
    }
}
