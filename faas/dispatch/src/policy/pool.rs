//! One pool's queue, handlers and recent load.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use manx_policy::tiles::placing::RunTimes;

use super::fairness::Delays;
use super::profile::Profile;
use super::{HandlerId, PoolCounts, Ticket};

/// Call-time spent in each state since shares were last set.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Usage {
    pub(super) running: Duration,
    pub(super) blocked: Duration,
    pub(super) ready: Duration,
}

#[derive(Debug, Default)]
pub(super) struct Pool {
    /// Calls that no handler has yet, least ticket first.
    pub(super) waiting: VecDeque<Ticket>,
    /// Most recently used last. Taking from the end keeps one handler warm and lets the rest age.
    pub(super) idle: Vec<HandlerId>,
    pub(super) running: Vec<HandlerId>,
    /// Each with the ticket of its call in progress.
    pub(super) held: BTreeSet<(Ticket, HandlerId)>,
    pub(super) delays: Delays,
    pub(super) blocked: usize,
    pub(super) starting: usize,
    pub(super) owned: usize,
    pub(super) is_single_use: bool,
    pub(super) is_exclusive: bool,
    pub(super) max_cores: Option<usize>,
    pub(super) max_handlers: Option<usize>,
    /// How many handlers it keeps though they are idle, and until when.
    pub(super) kept: (usize, Duration),
    /// The most calls that have been in progress at once.
    pub(super) peak: usize,
    /// How many handlers it was given beyond the limits.
    pub(super) overdraft: usize,
    /// Whether the pool is in `Policy::backlogged`.
    pub(super) is_backlogged: bool,
    pub(super) was_overloaded: bool,
    pub(super) no_spawn_until: Duration,
    pub(super) profile: Profile,
    pub(super) run_times: RunTimes,
    pub(super) l2_ways: Option<u32>,
    /// Since when the admission bound has been leaving a core without real work.
    pub(super) stalled_since: Option<Duration>,
    /// How often a stall has doubled the bound since the pool last had calls held.
    pub(super) bound_doublings: u32,
    pub(super) usage: Usage,
    accrued_at: Duration,
}

impl Pool {
    /// A pool with work may always run one call, so none waits for another pool's to end.
    pub(super) fn entitled(&self) -> usize {
        self.capped(self.owned.max(1))
    }

    pub(super) fn capped(&self, cores: usize) -> usize {
        self.max_cores.map_or(cores, |most| cores.min(most))
    }

    /// How many more of its calls could run, on a node with cores to spare.
    pub(super) fn headroom(&self) -> usize {
        self.capped(usize::MAX).saturating_sub(self.running.len())
    }

    pub(super) fn kept_at(&self, now: Duration) -> usize {
        if now < self.kept.1 { self.kept.0 } else { 0 }
    }

    /// Handlers that have a call.
    pub(super) fn admitted(&self) -> usize {
        self.running.len() + self.held.len() + self.blocked
    }

    pub(super) fn size(&self) -> usize {
        self.admitted() + self.idle.len() + self.starting
    }

    /// How many waiting calls were made by other functions.
    pub(super) fn nested(&self) -> usize {
        self.waiting.partition_point(|ticket| ticket.depth.0 > 0)
    }

    pub(super) fn enqueue(&mut self, ticket: Ticket) {
        if self.waiting.back().is_none_or(|&last| last < ticket) {
            self.waiting.push_back(ticket);
        } else {
            let index = self.waiting.partition_point(|&other| other < ticket);
            self.waiting.insert(index, ticket);
        }
    }

    /// Brings `usage` and `delays` up to `now`. Call it before any count changes.
    pub(super) fn accrue(&mut self, now: Duration) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.accrued_at, now));
        if elapsed.is_zero() {
            return;
        }
        let times = |count: usize| elapsed.saturating_mul(count.try_into().unwrap_or(u32::MAX));
        self.usage.running += times(self.running.len());
        self.usage.blocked += times(self.blocked);
        self.usage.ready += times(self.waiting.len() + self.held.len());
        self.delays.accrue(elapsed, self.running.len());
    }

    pub(super) fn counts(&self) -> PoolCounts {
        PoolCounts {
            waiting: self.waiting.len(),
            running: self.running.len(),
            blocked: self.blocked,
            held: self.held.len(),
            idle: self.idle.len(),
            starting: self.starting,
            owned_cores: self.owned,
        }
    }
}
