//! What a job has used, and what it has lost to the guard.

use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use serde::{Deserialize, Serialize};

use super::attributes::{self, Losses};
use super::group::Group;

/// The unit in which getrusage counts reads and writes.
const BLOCK_BYTES: u64 = 512;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Usage {
    pub wall: Duration,
    pub cpu: Duration,
    pub peak_memory_bytes: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub losses: Losses,
}

impl Usage {
    /// An adopted group can go at any time, so the greatest figure seen is kept.
    pub(super) fn read_groups<'a>(&mut self, groups: impl Iterator<Item = &'a Group>) {
        let (mut cpu_us, mut peak_bytes) = (0, 0);
        for group in groups {
            cpu_us += group.cpu_us().unwrap_or(0);
            peak_bytes += group.peak_memory_bytes().unwrap_or(0);
        }
        self.cpu = self.cpu.max(Duration::from_micros(cpu_us));
        self.peak_memory_bytes = self.peak_memory_bytes.max(peak_bytes);
    }

    pub(super) fn read_losses(&mut self, group: &Group) {
        let (known, recorded) = (&mut self.losses, attributes::losses(&group.path));
        known.slowed_seconds = known.slowed_seconds.max(recorded.slowed_seconds);
        known.frozen_seconds = known.frozen_seconds.max(recorded.frozen_seconds);
        known.killed_because = known.killed_because.take().or(recorded.killed_because);
        if known.killed_because.is_none() && group.has_memory_kills() {
            known.killed_because = Some("the kernel found no memory for it".into());
        }
    }

    /// Counts the processes that have ended. This needs no group, and unlike v1's blkio it sees
    /// buffered writes.
    pub(super) fn read_children(&mut self) {
        let Ok(used) = getrusage(UsageWho::RUSAGE_CHILDREN) else { return };
        let cpu_us = (used.user_time() + used.system_time()).num_microseconds();
        self.cpu = self.cpu.max(Duration::from_micros(cpu_us.unsigned_abs()));
        self.peak_memory_bytes = self.peak_memory_bytes.max(used.max_rss().unsigned_abs() * 1024);
        self.read_bytes = used.block_reads().unsigned_abs() * BLOCK_BYTES;
        self.written_bytes = used.block_writes().unsigned_abs() * BLOCK_BYTES;
    }
}
