//! A set-associative structure: a cache, a TLB or a BTB.
//!
//! An access does the same arithmetic on every way of its set, eight at a time and with no branch,
//! so the host never has to guess whether the simulated cache will hit.

use std::ops::Range;

use manx_types::masks;
use wide::{CmpEq, CmpGt, i16x8, i32x8};

use super::{CHUNKS, ChunkMap};
use crate::numbers::{small, whole};
use crate::settings::Replacement;
use crate::stream::{DIRTY, SHARED};

const EMPTY: i32 = -1;

// The fields of an entry's state. Bits 5 and 6 are its marks, `SHARED` and `DIRTY`.
/// How many others of its set have been used since it was.
const AGE: i16 = 0b1_1111;
/// RRIP's two-bit prediction of the distance to the next use.
const DISTANCE: i16 = 0b11 << 7;
const LONG: i16 = 0b10 << 7;
const VACANT: i16 = 1 << 10;

// Each way bids to take an access, and the highest bid wins. Age settles the rest.
const ALLOWED: i16 = 1 << 9;
const HIT: i16 = 1 << 11;

/// Eight ways of a set. Those past its last are never filled.
#[derive(Clone, Copy, Debug)]
struct Ways {
    tags: i32x8,
    states: i16x8,
}

#[derive(Clone, Debug)]
pub(crate) struct Cache {
    groups: Vec<Ways>,
    groups_per_set: usize,
    sets: u32,
    ways: u32,
    replacement: Replacement,
    /// How many of a set's most recent entries `shared-first` does not consider.
    spared: i16,
    /// The ways of the harvest region.
    pub(super) harvest: u32,
    /// The ways that a miss may fill. A hit may be in any.
    pub(super) fillable: u32,
    /// The running function's ways under CAT.
    pub(super) class: u32,
    /// Where each set is, within the running function's tile. Empty if there is none.
    tile: Vec<u32>,
}

#[inline(always)]
fn each(value: impl Into<i16>) -> i16x8 {
    i16x8::splat(value.into())
}

/// All ones in each way of a group whose bit is set.
#[inline(always)]
fn spread(ways: u32, group: usize) -> i16x8 {
    let bits = i16x8::new([1, 2, 4, 8, 16, 32, 64, 128]);
    (each(ways.to_le_bytes()[group]) & bits).cmp_eq(bits)
}

impl Cache {
    pub(crate) fn new(sets: u32, ways: u32) -> Self {
        let groups_per_set = ways.div_ceil(8).next_power_of_two() as usize;
        // The first way starts as the oldest, and those past the last never age.
        let age = |way: usize| i16::try_from((ways as usize).checked_sub(way + 1)?).ok();
        let state = |way| age(way).map_or(AGE, |age| age | VACANT);
        let group = |group| Ways {
            tags: i32x8::splat(EMPTY),
            states: i16x8::new(std::array::from_fn(|lane| state(8 * group + lane))),
        };
        Self {
            groups: Vec::from_iter((0..groups_per_set).map(group)).repeat(sets as usize),
            groups_per_set,
            sets,
            ways,
            replacement: Replacement::Lru,
            spared: 0,
            harvest: 0,
            fillable: masks::low(ways),
            class: u32::MAX,
            tile: Vec::new(),
        }
    }

    /// Each region keeps at least one way.
    pub(super) fn with_policy(
        self,
        replacement: Replacement,
        candidates: f64,
        region: f64,
    ) -> Self {
        let (ways, share) = (self.ways, |share: f64| small(whole(share * f64::from(self.ways))));
        let harvest = masks::low(share(region).min(ways - 1).max(1));
        Self {
            replacement,
            spared: (ways - share(candidates).max(1)).try_into().unwrap_or(0),
            harvest,
            ..self
        }
    }

    pub(crate) fn ways(&self) -> u32 {
        self.ways
    }

    pub(crate) fn sets(&self) -> u32 {
        self.sets
    }

    pub(super) fn entries(&self) -> usize {
        self.sets as usize * self.ways as usize
    }

    /// A class that lies wholly outside `region` gives way.
    pub(super) fn confine(&mut self, region: u32) {
        let region = region & masks::low(self.ways);
        self.fillable = if region & self.class == 0 { region } else { region & self.class };
    }

    pub(super) fn set_tile(&mut self, chunks: Option<ChunkMap>) {
        let size = self.sets / CHUNKS;
        self.tile.clear();
        for first in chunks.into_iter().flatten().map(|chunk| u32::from(chunk) * size) {
            self.tile.extend(first..first + size);
        }
    }

    /// Returns whether it hit. A miss brings the tag in.
    #[inline(always)]
    pub(crate) fn access(&mut self, tag: u32, marks: u8) -> bool {
        match self.groups_per_set {
            1 => self.access_in::<1>(tag, marks),
            2 => self.access_in::<2>(tag, marks),
            _ => self.access_in::<4>(tag, marks),
        }
    }

    /// How readily the policy gives each way up.
    #[inline(always)]
    fn rank(&self, states: i16x8, group: usize, marks: u8) -> i16x8 {
        match self.replacement {
            Replacement::Lru => i16x8::ZERO,
            Replacement::Rrip => states & each(DISTANCE),
            // HardHarvest's Algorithm 4.1. Shared entries go outside the harvest region and private
            // ones inside it. Among the candidates, a private entry is evicted before a shared one.
            Replacement::SharedFirst => {
                let is_preferred =
                    spread(self.harvest, group) ^ (each(marks) & each(SHARED)).cmp_eq(each(SHARED));
                let is_private = (states & each(SHARED)).cmp_eq(i16x8::ZERO);
                let is_candidate = (states & each(VACANT | AGE)).cmp_gt(each(self.spared - 1));
                // A mask is -1.
                ((each(1_u8) - is_private - (is_private & is_preferred)) << 5) & is_candidate
            }
        }
    }

    #[inline(always)]
    fn access_in<const GROUPS: usize>(&mut self, tag: u32, marks: u8) -> bool {
        let set = if self.sets.is_power_of_two() { tag & (self.sets - 1) } else { tag % self.sets };
        let first = self.tile.get(set as usize).copied().unwrap_or(set) as usize * GROUPS;
        let mut set: [Ways; GROUPS] =
            *self.groups[first..].first_chunk().expect("a set has that many");
        let (wanted, mut bids) =
            (i32x8::splat(i32::from_ne_bytes(tag.to_ne_bytes())), [i16x8::ZERO; GROUPS]);
        for (group, Ways { tags, states }) in set.into_iter().enumerate() {
            let keenness = states & each(VACANT) | each(ALLOWED) | self.rank(states, group, marks);
            let hits = i16x8::from_i32x8_saturate(tags.cmp_eq(wanted));
            bids[group] =
                keenness & spread(self.fillable, group) | hits & each(HIT) | states & each(AGE);
        }
        let highest = bids.into_iter().fold(i16x8::ZERO, i16x8::max).reduce_max();
        let (best, is_hit) = (each(highest), each(highest).cmp_gt(each(HIT - 1)));
        for (group, Ways { tags, states }) in set.iter_mut().enumerate() {
            let mut older = *states - (best & each(AGE)).cmp_gt(*states & each(AGE));
            if self.replacement == Replacement::Rrip {
                // The set grows more distant until its victim is as distant as can be.
                let evicts = each(VACANT).cmp_gt(best) & spread(self.fillable, group);
                older += evicts & (each(DISTANCE) - (best & each(DISTANCE)));
            }
            let wins = bids[group].cmp_eq(best);
            *states =
                wins.blend(each(marks) | is_hit.blend(*states & each(DIRTY), each(LONG)), older);
            *tags = i32x8::from_i16x8(wins).blend(wanted, *tags);
        }
        self.groups[first..][..GROUPS].copy_from_slice(&set);
        highest >= HIT
    }

    /// Empties some ways of some sets, and returns how many entries had to be written back.
    pub(super) fn invalidate(&mut self, sets: Range<u32>, ways: u32) -> u32 {
        let (size, mut dirty) = (self.groups_per_set, 0);
        for set in
            self.groups[sets.start as usize * size..sets.end as usize * size].chunks_exact_mut(size)
        {
            for (group, Ways { tags, states }) in set.iter_mut().enumerate() {
                let goes = spread(ways, group);
                dirty +=
                    (*states & goes & each(DIRTY)).cmp_gt(i16x8::ZERO).move_mask().count_ones();
                *states = goes.blend(*states & each(AGE) | each(VACANT), *states);
                *tags |= i32x8::from_i16x8(goes);
            }
        }
        dirty
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One set of four ways. The first two are the harvest region.
    fn after(replacement: Replacement, candidates: f64, accesses: &[(u32, u8)]) -> Vec<i32> {
        let mut cache = Cache::new(1, 4).with_policy(replacement, candidates, 0.5);
        accesses.iter().for_each(|&(tag, marks)| _ = cache.access(tag, marks));
        cache.groups[0].tags.to_array()[..4].into()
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
    fn every_width_is_exactly_lru() {
        for ways in 1..=crate::settings::MAX_WAYS {
            let (mut cache, mut recent) = (Cache::new(1, ways), Vec::new());
            for tag in (0..2000).map(|turn| crate::numbers::scramble(turn) % (2 * ways)) {
                assert_eq!(cache.access(tag, 0), recent.contains(&tag), "{ways}");
                recent.retain(|&other| other != tag);
                recent.insert(0, tag);
                recent.truncate(ways as usize);
            }
        }
    }

    #[test]
    fn a_way_mask_limits_fills_and_neither_evicts_nor_limits_hits() {
        let mut cache = Cache::new(1, 4);
        (1..=4).for_each(|tag| _ = cache.access(tag, DIRTY));
        cache.fillable = 0b1000;
        assert_eq!([1, 5, 6, 2].map(|tag| cache.access(tag, 0)), [true, false, false, true]);
        assert_eq!(cache.groups[0].tags.to_array()[..4], [1, 2, 3, 6]);
        assert_eq!(cache.invalidate(0..1, 0b1100), 1);
    }
}
