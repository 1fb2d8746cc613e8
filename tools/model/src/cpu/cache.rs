//! A set-associative structure: a cache, a TLB or a BTB.

use std::ops::Range;

use super::{CHUNKS, ChunkMap};
use crate::numbers::{small, whole};
use crate::scenario::settings::Replacement;

pub(crate) const MAX_WAYS: u32 = 32;
const EMPTY: u32 = u32::MAX;

// An entry's state is one word, so that the least of a set is its LRU entry and names its way.
const WAY: u64 = 0b1_1111;
/// Code, and data that outlives a request.
pub(crate) const SHARED: u64 = 1 << 5;
pub(crate) const DIRTY: u64 = 1 << 6;
/// RRIP's two-bit prediction of the distance to the next use.
const DISTANCE: u64 = 0b11 << 7;
const ONE_FURTHER: u64 = 1 << 7;
const TICK: u64 = 1 << 9;

#[derive(Clone, Debug)]
pub(crate) struct Cache {
    tags: Vec<u32>,
    states: Vec<u64>,
    sets: u32,
    ways: usize,
    clock: u64,
    replacement: Replacement,
    /// How many of a set's most recent entries `shared-first` does not consider.
    spared: usize,
    /// The ways of the harvest region.
    pub(super) harvest: u32,
    /// The ways that a miss may fill. A hit may be in any.
    pub(super) fillable: u32,
    pub(super) tile: Option<ChunkMap>,
}

fn matches<const WAYS: usize>(tags: &[u32], tag: u32) -> u32 {
    let tags: &[u32; WAYS] = tags.first_chunk().expect("a set has that many ways");
    (0..WAYS).fold(0, |found, way| found | u32::from(tags[way] == tag) << way)
}

fn way_of(state: u64) -> usize {
    (state & WAY) as usize
}

pub(super) fn low_ways(count: u32) -> u32 {
    u32::MAX.checked_shr(MAX_WAYS - count).unwrap_or(0)
}

impl Cache {
    pub(crate) fn new(sets: u32, ways: u32) -> Self {
        let entries = sets as usize * ways as usize;
        Self {
            tags: vec![EMPTY; entries],
            states: (0..u64::from(ways)).cycle().take(entries).collect(),
            sets,
            ways: ways as usize,
            clock: 0,
            replacement: Replacement::Lru,
            spared: 0,
            harvest: 0,
            fillable: low_ways(ways),
            tile: None,
        }
    }

    /// Each region keeps at least one way.
    pub(super) fn with_policy(
        self,
        replacement: Replacement,
        candidates: f64,
        region: f64,
    ) -> Self {
        let (ways, share) = (self.ways(), |share: f64| small(whole(share * self.ways as f64)));
        let spared = (ways - share(candidates).max(1)) as usize;
        Self { replacement, spared, harvest: low_ways(share(region).min(ways - 1).max(1)), ..self }
    }

    pub(crate) fn ways(&self) -> u32 {
        small(self.ways)
    }

    pub(crate) fn sets(&self) -> u32 {
        self.sets
    }

    pub(super) fn entries(&self) -> usize {
        self.tags.len()
    }

    #[inline]
    fn set_of(&self, tag: u32) -> usize {
        let set = if self.sets.is_power_of_two() { tag & (self.sets - 1) } else { tag % self.sets };
        let Some(tile) = &self.tile else { return set as usize };
        let per_chunk = self.sets / CHUNKS;
        (u32::from(tile[(set / per_chunk) as usize]) * per_chunk + set % per_chunk) as usize
    }

    /// Returns whether it hit. A miss brings the tag in.
    #[inline]
    pub(crate) fn access(&mut self, tag: u32, marks: u64) -> bool {
        let start = self.set_of(tag) * self.ways;
        let tags = &self.tags[start..start + self.ways];
        // With a constant length, the comparisons become vector instructions.
        let found = match self.ways {
            4 => matches::<4>(tags, tag),
            8 => matches::<8>(tags, tag),
            12 => matches::<12>(tags, tag),
            16 => matches::<16>(tags, tag),
            _ => tags.iter().position(|&each| each == tag).map_or(0, |way| 1 << way),
        };
        self.clock += TICK;
        if found == 0 {
            self.fill(start, tag, marks);
            return false;
        }
        let state = &mut self.states[start + found.trailing_zeros() as usize];
        *state = self.clock | *state & (WAY | DIRTY) | marks;
        true
    }

    fn fill(&mut self, start: usize, tag: u32, marks: u64) {
        let is_open = self.fillable == low_ways(self.ways());
        let (states, fillable) = (&mut self.states[start..start + self.ways], self.fillable);
        let allowed = |state: &u64| fillable >> way_of(*state) & 1 == 1;
        let victim = match self.replacement {
            Replacement::Rrip => most_distant(states, allowed),
            Replacement::SharedFirst if is_open => {
                shared_first(states, marks, self.harvest, self.spared)
            }
            _ if is_open => states.iter().fold(u64::MAX, |least, &state| least.min(state)),
            _ => states.iter().copied().filter(allowed).min().unwrap_or(0),
        };
        states[way_of(victim)] = self.clock | (2 * ONE_FURTHER) | marks | victim & WAY;
        self.tags[start + way_of(victim)] = tag;
    }

    /// Empties some ways of some sets, and returns how many entries had to be written back.
    pub(super) fn invalidate(&mut self, sets: Range<u32>, ways: u32) -> u32 {
        let entries = sets.start as usize * self.ways..sets.end as usize * self.ways;
        let mut dirty = 0;
        for (tag, state) in self.tags[entries.clone()].iter_mut().zip(&mut self.states[entries]) {
            if ways >> way_of(*state) & 1 == 1 {
                dirty += u32::from(*state & DIRTY != 0);
                (*tag, *state) = (EMPTY, *state & WAY);
            }
        }
        dirty
    }
}

/// Static RRIP: the set ages until an entry is predicted to be distant.
fn most_distant(states: &mut [u64], allowed: impl Fn(&u64) -> bool) -> u64 {
    let candidates = || states.iter().copied().filter(&allowed);
    if let Some(empty) = candidates().find(|&state| state < TICK) {
        return empty;
    }
    let victim = candidates().rev().max_by_key(|state| state & DISTANCE).unwrap_or(0);
    let ageing = DISTANCE - (victim & DISTANCE);
    states.iter_mut().filter(|state| allowed(state)).for_each(|state| *state += ageing);
    victim
}

/// HardHarvest's Algorithm 4.1. Shared entries go outside the harvest region, private ones inside
/// it, and a private entry is evicted before a shared one.
fn shared_first(states: &[u64], marks: u64, harvest: u32, spared: usize) -> u64 {
    let mut too_recent = u64::MAX;
    for _ in 0..spared {
        let older = |&state: &u64| if state < too_recent { state } else { 0 };
        too_recent = states.iter().map(older).fold(0, u64::max);
    }
    let preferred = if marks & SHARED == 0 { harvest } else { !harvest };
    let ranked = |&state: &u64| {
        let is_elsewhere = u64::from(preferred >> way_of(state) & 1 == 0);
        let rank = match state {
            ..TICK => is_elsewhere,
            _ if state >= too_recent => 5,
            _ if state & SHARED == 0 => 2 + is_elsewhere,
            _ => 4,
        };
        rank << 60 | state
    };
    states.iter().map(ranked).fold(u64::MAX, u64::min)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One set of four ways. The first two are the harvest region.
    fn after(replacement: Replacement, candidates: f64, accesses: &[(u32, u64)]) -> Vec<u32> {
        let mut cache = Cache::new(1, 4).with_policy(replacement, candidates, 0.5);
        accesses.iter().for_each(|&(tag, marks)| _ = cache.access(tag, marks));
        cache.tags
    }

    #[test]
    fn shared_entries_settle_outside_the_harvest_region_and_outlast_private_ones() {
        let accesses = [(1, SHARED), (2, 0), (3, 0), (4, 0), (5, 0), (6, SHARED), (7, SHARED)];
        let run = |count| after(Replacement::SharedFirst, 1.0, &accesses[..count]);
        assert_eq!([run(4), run(5)], [[2, 3, 1, 4], [5, 3, 1, 4]]);
        assert_eq!([run(6), run(7)], [[5, 3, 1, 6], [5, 7, 1, 6]]);
    }

    #[test]
    fn a_recent_private_entry_is_no_candidate() {
        let accesses = [(1, SHARED), (2, SHARED), (3, SHARED), (4, 0), (5, 0)];
        assert!(!after(Replacement::SharedFirst, 1.0, &accesses).contains(&4));
        assert_eq!(after(Replacement::SharedFirst, 0.75, &accesses), [3, 4, 5, 2]);
    }

    #[test]
    fn rrip_keeps_a_reused_line_through_a_scan_and_lru_does_not() {
        let accesses = [1, 1, 2, 3, 4, 5, 6].map(|tag| (tag, 0));
        let keeps = |policy| after(policy, 1.0, &accesses).contains(&1);
        assert_eq!([Replacement::Rrip, Replacement::Lru].map(keeps), [true, false]);
    }

    #[test]
    fn a_way_mask_limits_fills_and_neither_evicts_nor_limits_hits() {
        let mut cache = Cache::new(1, 4);
        (1..=4).for_each(|tag| _ = cache.access(tag, DIRTY));
        cache.fillable = 0b1000;
        assert_eq!([1, 5, 6, 2].map(|tag| cache.access(tag, 0)), [true, false, false, true]);
        assert_eq!(cache.tags, [1, 2, 3, 6]);
        assert_eq!(cache.invalidate(0..1, 0b1100), 1);
    }
}
