//! Finds actions that read what others write, from samples of their keys.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use serde::{Deserialize, Serialize};

const SAMPLE_KEYS: usize = 16;
const MAX_GROUP: usize = 8;
const MAX_PAIRS: usize = 4096;
const MEMORY: Duration = Duration::from_secs(600);

/// The lowest hashes of a set of keys. Two samples of the same keys agree, wherever they were
/// taken.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Sample(BTreeSet<u64>);

impl Sample {
    pub fn add(&mut self, key: u64) {
        if self.0.len() < SAMPLE_KEYS || self.0.last().is_some_and(|&last| key < last) {
            self.0.insert(key);
        }
        if self.0.len() > SAMPLE_KEYS {
            self.0.pop_last();
        }
    }
}

/// What one action did in one window of time.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Traffic {
    pub written: Sample,
    pub read: Sample,
}

impl Traffic {
    pub fn absorb(&mut self, other: &Self) {
        other.written.0.iter().for_each(|&key| self.written.add(key));
        other.read.0.iter().for_each(|&key| self.read.add(key));
    }
}

#[derive(Debug, Default)]
pub(super) struct Pairing {
    /// Each producer and consumer, and when they were last seen.
    pairs: BTreeMap<(u64, u64), Duration>,
    anchors: HashMap<u64, u64>,
}

impl Pairing {
    /// The action whose nodes this one shares.
    pub(super) fn anchor(&self, action: u64) -> u64 {
        self.anchors.get(&action).copied().unwrap_or(action)
    }

    /// Pairs two actions if one reads at least half of the keys that the other writes.
    pub(super) fn learn(&mut self, window: &HashMap<u64, Traffic>, now: Duration) {
        let mut readers: HashMap<u64, Vec<u64>> = HashMap::new();
        for (&action, traffic) in window {
            traffic.read.0.iter().for_each(|&key| readers.entry(key).or_default().push(action));
        }
        self.pairs.retain(|_, seen| now < *seen + MEMORY);
        for (&producer, Traffic { written, .. }) in window {
            let mut shared: BTreeMap<u64, usize> = BTreeMap::new();
            for &consumer in written.0.iter().filter_map(|key| readers.get(key)).flatten() {
                *shared.entry(consumer).or_default() += 1;
            }
            for (consumer, count) in shared.into_iter().filter(|&(it, _)| it != producer) {
                let has_room =
                    self.pairs.len() < MAX_PAIRS || self.pairs.contains_key(&(producer, consumer));
                if 2 * count >= written.0.len() && has_room {
                    self.pairs.insert((producer, consumer), now);
                }
            }
        }
        self.group();
    }

    /// Merges the pairs into groups. Nodes that have seen the same pairs get the same groups.
    fn group(&mut self) {
        self.anchors.clear();
        let mut groups: HashMap<u64, Vec<u64>> = HashMap::new();
        for &(producer, consumer) in self.pairs.keys() {
            let (kept, joining) = (self.anchor(producer), self.anchor(consumer));
            let size = |anchor| groups.get(&anchor).map_or(1, Vec::len);
            if kept != joining && size(kept) + size(joining) <= MAX_GROUP {
                let members = groups.remove(&joining).unwrap_or_else(|| vec![joining]);
                self.anchors.extend(members.iter().map(|&member| (member, kept)));
                groups.entry(kept).or_insert_with(|| vec![kept]).extend(members);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn traffic(written: std::ops::Range<u64>, read: std::ops::Range<u64>) -> Traffic {
        Traffic { written: Sample(written.collect()), read: Sample(read.collect()) }
    }

    #[test]
    fn a_chain_is_grouped_up_to_a_size_and_forgotten_in_time() {
        let link = |action: u64| {
            (action, traffic(4 * action + 4..4 * action + 8, 4 * action..4 * action + 4))
        };
        let mut window: HashMap<_, _> = (0..10).map(link).collect();
        window.insert(99, traffic(0..0, 4..5));
        let mut pairing = Pairing::default();
        pairing.learn(&window, Duration::ZERO);
        assert_eq!([7, 8, 9, 99].map(|action| pairing.anchor(action)), [0, 8, 8, 99]);
        pairing.learn(&HashMap::new(), MEMORY);
        assert_eq!(pairing.anchor(7), 7);
    }
}
