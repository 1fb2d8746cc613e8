//! Ranks the pools that want something, so that a plan finds the neediest without a scan.
//!
//! A pool's rank is its oldest call's ticket. A share for each namespace belongs in that rank.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::pool::Pool;
use super::roster::Roster;
use super::{PoolId, Ticket};

/// Time alone can change what a pool needs. So this often, a plan looks at some that have not
/// changed, and at more of them the longer that it has been.
const ROTATION_INTERVAL: Duration = Duration::from_micros(100);
const POOLS_PER_INTERVAL: usize = 8;
const MAX_POOLS_PER_PLAN: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Ranking(BTreeSet<(Ticket, PoolId)>);

impl Ranking {
    fn update(&mut self, pool: PoolId, listed: &mut Option<Ticket>, rank: Option<Ticket>) {
        if *listed != rank {
            std::mem::replace(listed, rank).map(|ticket| self.0.remove(&(ticket, pool)));
            self.0.extend(rank.map(|ticket| (ticket, pool)));
        }
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = (Ticket, PoolId)> {
        self.0.iter().copied()
    }
}

#[derive(Debug, Default)]
pub(super) struct Backlog {
    /// Pools that could use an idle core.
    pub(super) contenders: Ranking,
    /// Pools with more long calls running than they are entitled to, by the youngest of those.
    pub(super) borrowers: Ranking,
    /// Pools with a call and no handler.
    pub(super) starved: Ranking,
    /// How many pools have calls waiting or held.
    pub(super) pools: usize,
    /// How many of those the admission bound is stalling.
    pub(super) stalled: usize,
    pub(super) wanted_cores: usize,
    rotation: VecDeque<PoolId>,
    rotated_at: Duration,
    /// How many pools have not been looked at since the last event.
    pub(super) unvisited: usize,
}

impl Backlog {
    /// Ranks a pool afresh.
    pub(super) fn update(&mut self, id: PoolId, pool: &mut Pool) {
        pool.standing.is_stuck &= pool.members.idle.is_empty() && pool.members.held.is_empty();
        let (next, wanted_cores) = (pool.next_ticket(), pool.wanted_cores());
        let contends = next.filter(|_| !pool.standing.is_stuck && pool.headroom() > 0);
        let borrows = pool.members.long.len() > pool.entitled();
        let youngest = borrows.then(|| pool.members.long.last().map(|it| it.0)).flatten();
        let starves = next.filter(|_| pool.size() == 0);
        let (is_stalled, standing) = (pool.growth.stalled_since.is_some(), &mut pool.standing);
        self.contenders.update(id, &mut standing.as_contender, contends);
        self.borrowers.update(id, &mut standing.as_borrower, youngest);
        self.starved.update(id, &mut standing.as_starved, starves);
        self.pools = self.pools + usize::from(next.is_some()) - usize::from(standing.is_backlogged);
        self.stalled = self.stalled + usize::from(is_stalled) - usize::from(standing.is_stalled);
        self.wanted_cores = self.wanted_cores + wanted_cores - standing.wanted_cores;
        (standing.is_backlogged, standing.is_stalled) = (next.is_some(), is_stalled);
        standing.wanted_cores = wanted_cores;
        if next.is_some() && !std::mem::replace(&mut standing.is_in_rotation, true) {
            self.rotation.push_back(id);
        }
    }

    pub(super) fn update_changed(&mut self, roster: &mut Roster) {
        for &id in &roster.changed {
            self.update(id, roster.pools.get_mut(&id).expect("it is listed"));
        }
    }

    /// Has the coming plan look at the backlogged pools that have gone longest without.
    pub(super) fn rotate(&mut self, roster: &mut Roster) {
        if !roster.changed.is_empty() {
            self.unvisited = self.rotation.len();
        }
        if self.rotation.is_empty() || roster.now < self.rotated_at + ROTATION_INTERVAL {
            return;
        }
        let elapsed = roster.now - std::mem::replace(&mut self.rotated_at, roster.now);
        let intervals = (elapsed.as_micros() / ROTATION_INTERVAL.as_micros()).try_into();
        let most = intervals.unwrap_or(usize::MAX).saturating_mul(POOLS_PER_INTERVAL);
        let count = most.min(MAX_POOLS_PER_PLAN).min(self.rotation.len());
        for id in self.rotation.drain(..count) {
            if roster.pools.contains_key(&id) {
                let standing = &mut roster.change(id).standing;
                (standing.is_in_rotation, standing.is_stuck) = (false, false);
            }
        }
        self.unvisited = self.unvisited.saturating_sub(count);
    }
}
