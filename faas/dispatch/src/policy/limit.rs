//! The node's limit on handlers, which its shards share.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use super::Ticket;

#[derive(Debug)]
pub struct HandlerLimit {
    most: usize,
    /// Handlers that exist or are starting.
    used: AtomicUsize,
    /// For each shard that cannot find room for a pool's first handler, the call that waits.
    claims: Mutex<BTreeMap<usize, Ticket>>,
    claim_count: AtomicUsize,
}

impl HandlerLimit {
    pub fn new(most: usize) -> Self {
        Self { most, used: 0.into(), claims: Mutex::default(), claim_count: 0.into() }
    }

    /// How many more handlers there is room for.
    pub fn room(&self) -> usize {
        self.most.saturating_sub(self.used.load(SeqCst))
    }

    /// Takes a place, unless that would leave fewer than `reserved`.
    pub(super) fn try_take(&self, reserved: usize) -> bool {
        let taken = |used: usize| (used + reserved < self.most).then_some(used + 1);
        self.used.fetch_update(SeqCst, SeqCst, taken).is_ok()
    }

    pub(super) fn overdraw(&self) {
        self.used.fetch_add(1, SeqCst);
    }

    pub(super) fn give_back(&self) {
        self.used.fetch_sub(1, SeqCst);
    }

    pub(super) fn has_claims(&self) -> bool {
        self.claim_count.load(SeqCst) > 0
    }

    pub(super) fn set_claim(&self, shard: usize, waiting: Option<Ticket>) {
        let mut claims = self.claims.lock();
        match waiting {
            Some(ticket) => claims.insert(shard, ticket),
            None => claims.remove(&shard),
        };
        self.claim_count.store(claims.len(), SeqCst);
    }

    /// The claims of the shards other than this one, oldest first, each with its shard.
    pub fn claims_besides(&self, shard: usize) -> Vec<(Ticket, usize)> {
        if !self.has_claims() {
            return Vec::new();
        }
        let mut others = Vec::from_iter(self.claims.lock().iter().map(|(&by, &it)| (it, by)));
        others.retain(|&(_, by)| by != shard);
        others.sort_unstable();
        others
    }
}
