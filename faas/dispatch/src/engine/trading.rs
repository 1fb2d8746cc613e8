//! Moves cores, and room for handlers, between shards. While no shard is short, it takes no lock.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use manx_host::thread;
use manx_protocol::cores::CoreRequest;
use manx_types::CoreSet;
use nix::unistd::gettid;
use parking_lot::Mutex;

use super::inbox::Message;
use super::node::Node;
use super::shard::Shard;
use crate::ledger::{Ledger, Need};

pub(crate) struct CoreExchange {
    ledger: Mutex<Ledger>,
    /// How often the node's grant has changed.
    grants: AtomicU64,
    granted_count: AtomicUsize,
    short_shards: AtomicUsize,
}

impl CoreExchange {
    pub(super) fn new(shards: usize, sockets: Vec<CoreSet>, granted: CoreSet) -> Self {
        Self {
            ledger: Ledger::new(shards, sockets, granted).into(),
            grants: 1.into(),
            granted_count: granted.len().into(),
            short_shards: 0.into(),
        }
    }

    pub(crate) fn granted_count(&self) -> usize {
        self.granted_count.load(Relaxed)
    }
}

/// Takes the agent's latest grant of cores, and tells every shard if that has changed.
pub(super) fn renew_grant(node: &Node) {
    let request = CoreRequest { at_most: node.config.dispatch.cores.map(usize::from) };
    let mut ledger = node.cores.ledger.lock();
    // Without an answer, the last grant stands.
    let Ok(cores) = node.services.allocator.grant(request) else { return };
    let granted = CoreSet::from_iter(cores.iter().copied());
    if granted != ledger.granted() {
        ledger.set_grant(granted);
        node.services.launcher.set_cores(cores);
        node.cores.granted_count.store(granted.len(), Relaxed);
        node.cores.grants.fetch_add(1, SeqCst);
        node.shards.iter().for_each(|shard| shard.inbox.send(Message::Trade));
    }
}

/// One shard's side of the exchange.
#[derive(Debug, Default)]
pub(super) struct Trader {
    grants_seen: u64,
    held: CoreSet,
    is_short: bool,
    has_claim: bool,
    /// Another shard has asked for the cores that this one can spare.
    pub(super) is_asked: bool,
}

impl Trader {
    /// Gets the cores for the coming plan. True if the node's grant has changed.
    pub(super) fn trade_cores(&mut self, shard: &mut Shard, wants_all: bool) -> bool {
        let Shard { node, policy, own_cores, .. } = shard;
        let (exchange, port) = (&node.cores, &node.shards[shard.number]);
        let grants = exchange.grants.load(SeqCst);
        let is_regranted = std::mem::replace(&mut self.grants_seen, grants) != grants;
        let wanted = if wants_all { usize::MAX } else { policy.wanted_cores() };
        let wanted = wanted.min(exchange.granted_count());
        // With the stores and loads below, a shard that is short either sees these spare cores or
        // is seen to be short.
        if port.has_spare_cores.load(Relaxed) != (*own_cores > wanted) {
            port.has_spare_cores.store(*own_cores > wanted, SeqCst);
        }
        let gives_spares = std::mem::take(&mut self.is_asked);
        let is_balanced = wanted <= *own_cores && exchange.short_shards.load(SeqCst) == 0;
        if is_balanced && !(is_regranted || gives_spares) {
            return false;
        }
        let mut ledger = exchange.ledger.lock();
        let need = Need { cores: wanted, empty: policy.empty_cores(), gives_spares };
        let held = ledger.trade(shard.number, need, shard.now);
        let short = Vec::from_iter(ledger.short_shards());
        exchange.short_shards.store(short.len(), SeqCst);
        let (granted, socket) = (ledger.granted(), ledger.socket_of(shard.number));
        drop(ledger);

        let was_short = std::mem::replace(&mut self.is_short, short.contains(&shard.number));
        let has_given = !held.covers(self.held);
        for (number, other) in node.shards.iter().enumerate().filter(|it| it.0 != shard.number) {
            let is_asked = self.is_short && !was_short && other.has_spare_cores.load(SeqCst);
            if is_asked || has_given && short.contains(&number) {
                other.inbox.send(Message::Trade);
            }
        }
        if std::mem::replace(&mut self.held, held) != held || is_regranted {
            *own_cores = held.len();
            port.has_spare_cores.store(*own_cores > wanted, SeqCst);
            policy.set_cores(granted, held);
        }
        if is_regranted && node.shards.len() > 1 {
            let _ = thread::set_affinity(gettid().as_raw(), socket);
        }
        let before =
            is_regranted.then(|| std::mem::replace(&mut shard.cores, granted.iter().collect()));
        before.is_some_and(|before| before != shard.cores)
    }

    /// After a plan: asks the other shards for room if this one has begun to lack it, and tells
    /// those that lack it when there is some.
    pub(super) fn trade_handlers(&mut self, Shard { node, policy, number, .. }: &Shard) {
        let had_claim = std::mem::replace(&mut self.has_claim, policy.claim().is_some());
        if self.has_claim && !had_claim {
            let others = node.shards.iter().enumerate().filter(|(other, _)| other != number);
            others.for_each(|(_, other)| other.inbox.send(Message::Trade));
        }
        let claims = node.handler_limit.claims_besides(*number);
        for &(_, claimant) in claims.iter().take(node.handler_limit.room()) {
            node.shards[claimant].inbox.send(Message::Trade);
        }
    }
}
