//! The States Table: which functions still have their lines in one core's L2.
//!
//! kmod/tile/table.c keeps the same table by the same rule. With no partitioning, the masks are
//! only an account of how much each function has pushed out.

use manx_types::caches::TileState;
use manx_types::masks;

pub(crate) const ENTRIES: usize = NEWEST_WEIGHT as usize;
const NEWEST_WEIGHT: u32 = 16;
/// For a function that has not been sized, as a share of the ways.
const UNSIZED_SHARE: u32 = 4;

/// What a function would find on a core.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct WarmthEstimate {
    /// The share of its state that is there, from 0 to 1.
    pub warmth: f64,
    /// The ways that it would take from others, each weighted by how lately it was used.
    pub evicts: u32,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct StatesTable {
    /// The most recently run first. Each holds at least one way.
    entries: Vec<TileState>,
    /// The contiguous mask that tiles are cut from.
    ways: u32,
}

/// The ways to account to a function with no tile, in a cache that has `ways`.
pub fn unsized_ways(ways: u32) -> u32 {
    ways.div_ceil(UNSIZED_SHARE)
}

impl StatesTable {
    pub fn new(ways: u32) -> Self {
        Self { entries: Vec::new(), ways }
    }

    pub fn with_entries(ways: u32, entries: Vec<TileState>) -> Self {
        Self { entries, ways }
    }

    fn held_by(&self, function: u64) -> u32 {
        self.entries.iter().find(|state| state.function == function).map_or(0, |state| state.held)
    }

    /// The mask that evicts least of other functions, and then keeps most of this function's ways.
    /// Returns it with the cost of its evictions.
    fn best_window(&self, function: u64, width: u32) -> (u32, u32) {
        let own = self.held_by(function);
        if own != 0 && own == masks::low(width) << own.trailing_zeros() && own.count_ones() == width
        {
            return (own, 0);
        }
        let cost = |window: u32| {
            let weighted = self.entries.iter().zip((1..=NEWEST_WEIGHT).rev());
            weighted.map(|(state, weight)| (state.held & window & !own).count_ones() * weight).sum()
        };
        let priced = masks::windows(self.ways, width).map(|window| (window, cost(window)));
        priced.min_by_key(|&(window, cost)| (cost, (window & !own).count_ones())).unwrap_or((0, 0))
    }

    fn width(&self, ways: u32) -> u32 {
        ways.min(self.ways.count_ones()).max(1)
    }

    pub fn warmth(&self, function: u64, ways: u32) -> f64 {
        let width = self.width(ways);
        f64::from(self.held_by(function).count_ones().min(width)) / f64::from(width)
    }

    pub fn estimate(&self, function: u64, ways: u32) -> WarmthEstimate {
        let (_, evicts) = self.best_window(function, self.width(ways));
        WarmthEstimate { warmth: self.warmth(function, ways), evicts }
    }

    /// The function is about to run. Returns its ways.
    pub fn activate(&mut self, function: u64, ways: u32) -> u32 {
        let (tile, _) = self.best_window(function, self.width(ways));
        self.entries.retain_mut(|state| {
            state.held &= !tile;
            state.function != function && state.held != 0
        });
        self.entries.truncate(ENTRIES - 1);
        self.entries.insert(0, TileState { function, tile, held: tile });
        tile
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newcomer_takes_free_ways_and_then_the_least_recent_functions() {
        let mut table = StatesTable::new(0xff0);
        let tiles = [(1, 4), (2, 2), (3, 2), (1, 4), (4, 2)].map(|(id, n)| table.activate(id, n));
        assert_eq!(tiles, [0x0f0, 0x300, 0xc00, 0x0f0, 0x300]);
        assert_eq!([1, 2, 3].map(|id| table.estimate(id, 2).warmth), [1.0, 0.0, 1.0]);
    }

    #[test]
    fn a_function_that_lost_part_of_its_tile_is_partly_warm_and_returns_to_the_rest() {
        let mut table = StatesTable::new(0xff);
        [(1, 4), (2, 4), (3, 1)].into_iter().for_each(|(id, ways)| _ = table.activate(id, ways));
        assert_eq!(table.estimate(1, 4).warmth, 0.75);
        assert_eq!(table.activate(1, 4) & 0x0e, 0x0e);
    }

    #[test]
    fn a_held_way_that_is_cut_in_two_gives_no_tile_with_a_hole() {
        let entries = [TileState { function: 1, tile: 0b111, held: 0b101 }];
        assert_eq!(StatesTable::with_entries(0xf, entries.into()).activate(1, 2), 0b011);
    }
}
