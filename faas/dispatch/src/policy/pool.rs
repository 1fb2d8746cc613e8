//! One pool's queue, handlers and recent load.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use super::fairness::Delays;
use super::profile::Profile;
use super::warmth::Footprint;
use super::{HandlerId, PoolCounts, Ticket};

/// What is fixed for the life of a pool.
#[derive(Debug, Default)]
pub struct PoolRules {
    /// Each of its handlers runs one call and is retired.
    pub is_single_use: bool,
    /// None of its calls is queued behind another, which might be waiting for it.
    pub is_exclusive: bool,
    pub max_cores: Option<usize>,
    pub max_handlers: Option<usize>,
    /// Set if a handler may have several calls in progress: the most that it may have.
    pub concurrency: Option<usize>,
    /// Counts the action's handlers on every shard.
    pub handlers_on_node: Arc<AtomicUsize>,
}

/// Call-time spent in each state since shares were last set.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Usage {
    pub(super) running: Duration,
    pub(super) blocked: Duration,
    pub(super) ready: Duration,
}

#[derive(Debug, Default)]
pub(super) struct Share {
    pub(super) owned: usize,
    pub(super) was_overloaded: bool,
    pub(super) usage: Usage,
    accrued_at: Duration,
}

/// What decides whether a pool gets another handler.
#[derive(Debug, Default)]
pub(super) struct Growth {
    pub(super) starting: usize,
    /// How many handlers it keeps though they are idle, and until when.
    pub(super) kept: (usize, Duration),
    /// The most calls that have been in progress at once.
    pub(super) peak: usize,
    /// How many handlers it was given beyond the limits.
    pub(super) overdraft: usize,
    pub(super) no_spawn_until: Duration,
    /// Since when the admission bound has been leaving a core without real work.
    pub(super) stalled_since: Option<Duration>,
    /// How often a stall has doubled the bound since the pool last had calls held.
    pub(super) bound_doublings: u32,
}

/// A pool's handlers, by state.
#[derive(Debug, Default)]
pub(super) struct Members {
    /// Most recently used last. Taking from the end keeps one handler warm and lets the rest age.
    pub(super) idle: Vec<HandlerId>,
    pub(super) running: usize,
    /// The running handlers that have long work, each with the ticket of its call.
    pub(super) long: BTreeSet<(Ticket, HandlerId)>,
    /// Handlers that may be running with room for followers.
    pub(super) feedable: Vec<HandlerId>,
    /// Each with the ticket of its call in progress.
    pub(super) held: BTreeSet<(Ticket, HandlerId)>,
    pub(super) blocked: usize,
    /// The calls that go on in their handlers' event loops.
    pub(super) detached: usize,
}

#[derive(Debug, Default)]
pub(super) struct Pool {
    pub(super) rules: PoolRules,
    /// Calls that no handler has yet, least ticket first.
    pub(super) waiting: VecDeque<Ticket>,
    pub(super) members: Members,
    pub(super) delays: Delays,
    pub(super) share: Share,
    pub(super) growth: Growth,
    pub(super) profile: Profile,
    pub(super) footprint: Footprint,
    pub(super) standing: Standing,
    /// Whether the pool is in `Roster::changed`.
    pub(super) has_changed: bool,
}

/// How a pool stands in the [`super::backlog::Backlog`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Standing {
    pub(super) is_backlogged: bool,
    pub(super) is_in_rotation: bool,
    pub(super) is_stalled: bool,
    /// It was offered a core, and had no handler for it. It is not offered another until it has
    /// one, gets a new call, or has its turn in the rotation.
    pub(super) is_stuck: bool,
    /// It has an idle handler and no call waiting.
    pub(super) has_spare: bool,
    pub(super) wanted_cores: usize,
    pub(super) as_contender: Option<Ticket>,
    pub(super) as_borrower: Option<Ticket>,
    pub(super) as_starved: Option<Ticket>,
}

impl Pool {
    /// A pool with work may always run one call, so none waits for another pool's to end.
    pub(super) fn entitled(&self) -> usize {
        self.capped(self.share.owned.max(1))
    }

    pub(super) fn capped(&self, cores: usize) -> usize {
        self.rules.max_cores.map_or(cores, |most| cores.min(most))
    }

    /// How many more of its calls could run, on a node with cores to spare.
    pub(super) fn headroom(&self) -> usize {
        self.capped(usize::MAX).saturating_sub(self.members.running)
    }

    /// The cores that it could use now. Of the calls that no handler can take, one counts, since
    /// a pool grows only while a core is free.
    pub(super) fn wanted_cores(&self) -> usize {
        let startable = self.waiting.len().min(self.members.idle.len() + self.growth.starting + 1);
        self.capped(self.members.running + self.members.held.len() + startable)
    }

    pub(super) fn kept_at(&self, now: Duration) -> usize {
        if now < self.growth.kept.1 { self.growth.kept.0 } else { 0 }
    }

    /// Handlers that can take no call now.
    pub(super) fn admitted(&self) -> usize {
        self.members.running + self.members.held.len() + self.members.blocked
    }

    pub(super) fn size(&self) -> usize {
        self.admitted() + self.members.idle.len() + self.growth.starting
    }

    /// How many waiting calls were made by other functions.
    pub(super) fn nested(&self) -> usize {
        let is_nested = |ticket: &Ticket| ticket.depth.0 > 0;
        if self.waiting.front().is_some_and(is_nested) {
            self.waiting.partition_point(is_nested)
        } else {
            0
        }
    }

    /// The oldest call that is waiting or held.
    pub(super) fn next_ticket(&self) -> Option<Ticket> {
        let held = self.members.held.first().map(|&(ticket, _)| ticket);
        held.into_iter().chain(self.waiting.front().copied()).min()
    }

    /// How many calls one of its handlers is given at once.
    pub(super) fn depth(&self) -> usize {
        if self.rules.is_exclusive { 1 } else { self.profile.depth() }
    }

    pub(super) fn enqueue(&mut self, ticket: Ticket) {
        if self.waiting.back().is_none_or(|&last| last < ticket) {
            self.waiting.push_back(ticket);
        } else {
            let index = self.waiting.partition_point(|&other| other < ticket);
            self.waiting.insert(index, ticket);
        }
    }

    /// Brings its usage and its delays up to `now`. Call it before any count changes.
    pub(super) fn accrue(&mut self, now: Duration) {
        if now <= self.share.accrued_at {
            return;
        }
        let elapsed = now - std::mem::replace(&mut self.share.accrued_at, now);
        let times = |count: usize| elapsed.saturating_mul(count.try_into().unwrap_or(u32::MAX));
        let (usage, members) = (&mut self.share.usage, &self.members);
        usage.running += times(members.running);
        usage.blocked += times(members.blocked);
        usage.ready += times(self.waiting.len() + members.held.len());
        self.delays.accrue(elapsed, members.running);
    }

    pub(super) fn counts(&self) -> PoolCounts {
        PoolCounts {
            waiting: self.waiting.len(),
            running: self.members.running,
            blocked: self.members.blocked,
            held: self.members.held.len(),
            idle: self.members.idle.len(),
            starting: self.growth.starting,
            owned_cores: self.share.owned,
        }
    }
}
