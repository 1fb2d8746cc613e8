//! Decides when what earlier calls left in a handler may be making later ones fail.
//!
//! A function that leaks files, descriptors or processes, or that trips over its own lock file,
//! would otherwise fail for as long as its handler lived. A new handler costs little, but it loses
//! whatever the old one had cached, so failures alone are not enough.

use std::time::Duration;

use faas_sandbox::files::{Files, Fingerprint, Usage};
use faas_sandbox::procfs;
use manx_host::process;
use nix::unistd::Pid;

/// After this many failures, a handler is replaced if it holds anything that calls left.
const MAX_FAILURES: u32 = 3;
/// After any failure, a handler is replaced if its files take this share of their room.
const SUSPECT_FULLNESS: f32 = 0.5;
/// With this share taken, it is replaced before anything fails.
const MAX_FULLNESS: f32 = 15.0 / 16.0;
/// More open descriptors or threads than this are taken for a leak.
const MAX_HANDLES: usize = 256;
/// A handler adopts its function's orphans, but cannot wait for them without taking exit statuses
/// that the function may want.
const MAX_ZOMBIES: usize = 128;
/// The least time between checks. One takes tens of microseconds, too much for every failure.
const LOOK_INTERVAL: Duration = Duration::from_millis(10);

/// How a call ended.
#[derive(Clone, Copy, Debug)]
pub(super) enum Ending {
    Succeeded,
    /// Many functions answer bad input this way, so only consecutive ones count.
    ReturnedError,
    Raised,
}

#[derive(Debug)]
pub(super) struct Leftovers {
    files: Files,
    /// The fingerprint of the files as the import left them.
    at_start: Option<Fingerprint>,
    raised: u32,
    errors_in_a_row: u32,
    has_new_failure: bool,
    next_look: Duration,
}

impl Leftovers {
    pub(super) fn new(files: Files) -> Self {
        Self {
            at_start: files.fingerprint(),
            files,
            raised: 0,
            errors_in_a_row: 0,
            has_new_failure: false,
            next_look: Duration::ZERO,
        }
    }

    /// Also true if the files cannot be compared.
    pub(super) fn have_files_changed(&self) -> bool {
        self.at_start.is_none() || self.files.fingerprint() != self.at_start
    }

    pub(super) fn note(&mut self, ending: Ending) {
        match ending {
            Ending::Succeeded => return self.errors_in_a_row = 0,
            Ending::ReturnedError => self.errors_in_a_row = self.errors_in_a_row.saturating_add(1),
            Ending::Raised => self.raised = self.raised.saturating_add(1),
        }
        self.has_new_failure = true;
    }

    /// Whether what calls left behind could explain the latest failures.
    pub(super) fn are_suspect(&mut self, pid: Pid, now: Duration) -> bool {
        let failures = self.raised.saturating_add(self.errors_in_a_row);
        if !self.has_new_failure || (failures > MAX_FAILURES && now < self.next_look) {
            return false;
        }
        self.has_new_failure = false;
        self.next_look = now + LOOK_INTERVAL;
        Usage::of(pid).fullness >= SUSPECT_FULLNESS
            || failures >= MAX_FAILURES && (self.have_files_changed() || holds_too_much(pid))
    }
}

/// Whether a handler should go although no call has failed yet.
pub(crate) fn are_excessive(zombies: usize, files: Usage) -> bool {
    zombies > MAX_ZOMBIES || files.fullness >= MAX_FULLNESS
}

fn holds_too_much(pid: Pid) -> bool {
    procfs::has_lost_its_folder(pid)
        || procfs::has_more_handles_than(pid, MAX_HANDLES)
        || process::has_children(pid.as_raw())
}
