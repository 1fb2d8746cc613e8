//! Which node of a cluster runs an invocation. It does no I/O, and the model runs it too.
//!
//! An action runs on the first few nodes after its place on a hash ring. Each node works that out
//! for itself from the same members and nearly the same loads, so there is no central balancer.

mod pairing;
mod ring;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use self::pairing::Pairing;
pub use self::pairing::Traffic;
pub use self::ring::{Ring, hash};

/// A load is the calls that are running or ready per core. At this load, each waits as long as it
/// runs.
pub const OVERLOADED: f32 = 2.0;
/// How often a node asks others for their loads, and how many it asks each time.
pub const REPORT_INTERVAL: Duration = Duration::from_millis(100);
pub const REPORTS_PER_ROUND: usize = 16;
/// An overloaded node refuses a forwarded call, unless this many nodes have been tried.
pub const MAX_TRIES: u32 = 4;
/// An action gives up one node after this long without needing it.
const CALM: Duration = Duration::from_secs(30);
/// How many nodes past its own on the ring an overloaded action examines for one more.
const REACH: usize = 4;
const WINDOW_SECONDS: u64 = 2;

/// The number of the window in which storage traffic is sampled. Windows follow the wall clock, so
/// that all nodes sample the same seconds.
pub fn window_at(epoch: Duration) -> u64 {
    epoch.as_secs() / WINDOW_SECONDS
}

#[derive(Debug)]
struct Spread {
    width: usize,
    /// When it last grew, shrank, or needed all its nodes.
    since: Duration,
}

#[derive(Debug, Default)]
pub struct Placer {
    ring: Arc<Ring>,
    /// Each node's name as a hash, and its load unless it takes no work.
    nodes: Vec<(u64, Option<f32>)>,
    /// Only for actions that have more than one node.
    spreads: HashMap<u64, Spread>,
    pairing: Pairing,
}

impl Placer {
    /// `ring` is of these names. A new node takes no work until it has a load.
    pub fn set_nodes<'a>(&mut self, ring: Arc<Ring>, names: impl Iterator<Item = &'a str>) {
        let loads: HashMap<_, _> = self.nodes.drain(..).collect();
        let ids = names.map(|name| hash(0, name.as_bytes()));
        self.nodes = ids.map(|id| (id, loads.get(&id).copied().flatten())).collect();
        self.ring = ring;
    }

    pub fn set_load(&mut self, node: usize, load: Option<f32>) {
        self.nodes[node].1 = load;
    }

    pub fn load(&self, node: usize) -> Option<f32> {
        self.nodes.get(node)?.1
    }

    /// Whether a node is to take a call however busy it is, as no better one is known.
    pub fn must_insist(&self, node: usize, refusals: u32) -> bool {
        refusals + 1 >= MAX_TRIES || self.load(node).is_some_and(|load| load >= OVERLOADED)
    }

    /// `window` has every node's samples for the same few seconds, by action.
    pub fn learn(&mut self, window: &HashMap<u64, Traffic>, now: Duration) {
        self.pairing.learn(window, now);
    }

    /// Takes one node from each action that has not needed all its nodes lately.
    pub fn relax(&mut self, now: Duration) {
        self.spreads.retain(|_, spread| {
            if now >= spread.since + CALM {
                *spread = Spread { width: spread.width - 1, since: now };
            }
            spread.width > 1
        });
    }

    /// Chooses a call's node, or `None` if no node takes work. `input` returns a hash of the call's
    /// input, and is called only if the action has several nodes.
    pub fn choose(
        &mut self,
        action: u64,
        input: impl FnOnce() -> u64,
        now: Duration,
    ) -> Option<usize> {
        let anchor = self.pairing.anchor(action);
        let width = self.spreads.get(&anchor).map_or(1, |spread| spread.width);
        let mut usable =
            self.ring.walk(anchor).filter_map(|node| Some((node, self.nodes[node].1?)));
        let own: Vec<_> = usable.by_ref().take(width).collect();
        // Rendezvous hashing: an input keeps its node as others come and go, and has the same
        // second choice wherever it arrives.
        let input = if own.len() > 1 { input() } else { 0 };
        let rank = |&(node, _): &(usize, f32)| hash(input, &self.nodes[node].0.to_le_bytes());
        let calm = own.iter().copied().filter(|&(_, load)| load < OVERLOADED);
        if let Some((node, _)) = calm.max_by_key(rank) {
            let total: f32 = own.iter().map(|&(_, load)| load).sum();
            if let Some(spread) =
                self.spreads.get_mut(&anchor).filter(|_| total >= (width - 1) as f32)
            {
                spread.since = now;
            }
            return Some(node);
        }
        let further = usable.take(REACH).enumerate().find(|&(_, (_, load))| load < OVERLOADED);
        let width = own.len() + further.map_or(0, |(skipped, _)| skipped + 1);
        if width > 1 {
            self.spreads.insert(anchor, Spread { width, since: now });
        }
        // If all are overloaded, choose by input: the least loaded would be swamped before its next
        // report.
        further.map(|(_, it)| it).or_else(|| own.into_iter().max_by_key(rank)).map(|(node, _)| node)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn placer() -> Placer {
        let (names, mut placer) = (["a", "b", "c", "d"], Placer::default());
        placer.set_nodes(Ring::new(names.into_iter()).into(), names.into_iter());
        (0..4).for_each(|node| placer.set_load(node, Some(0.0)));
        placer
    }

    fn choices(placer: &mut Placer) -> Vec<usize> {
        (0..64).map(|input| placer.choose(7, || input, Duration::ZERO).unwrap()).collect()
    }

    #[test]
    fn an_action_spreads_under_overload_by_input_and_shrinks_in_calm() {
        let mut placer = placer();
        let first = choices(&mut placer)[0];
        assert_eq!(choices(&mut placer), [first; 64]);
        placer.set_load(first, Some(OVERLOADED));
        let second = choices(&mut placer)[0];
        assert!(second != first && choices(&mut placer) == [second; 64]);
        placer.set_load(first, Some(0.0));
        let shared = choices(&mut placer);
        assert_eq!(BTreeSet::from_iter(shared.clone()), [first, second].into());
        assert_eq!(choices(&mut placer), shared);
        placer.relax(CALM);
        assert_eq!(choices(&mut placer), [first; 64]);
    }

    #[test]
    fn a_node_without_a_load_gets_nothing() {
        let mut placer = placer();
        let first = choices(&mut placer)[0];
        placer.set_load(first, None);
        assert!(!choices(&mut placer).contains(&first));
        (0..4).for_each(|node| placer.set_load(node, None));
        assert_eq!(placer.choose(7, || 0, Duration::ZERO), None);
    }
}
