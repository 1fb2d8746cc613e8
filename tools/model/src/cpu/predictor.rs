//! A TAGE-style branch predictor: two-bit counters, and four tagged tables of longer histories.

use super::{CHUNKS, ChunkMap};

const HISTORY_BITS: [u32; 4] = [4, 10, 24, 60];
const MAX_COUNTER: i8 = 3;
const MAX_USEFUL: u8 = 3;

/// A counter predicts "taken" from 0 up. A tag of 0 is an empty entry.
#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    tag: u16,
    counter: i8,
    useful: u8,
}

#[derive(Clone, Debug)]
pub(super) struct Predictor {
    base: Vec<i8>,
    tables: Vec<[Entry; HISTORY_BITS.len()]>,
    history: u64,
    pub(super) tile: Option<ChunkMap>,
}

fn train(counter: &mut i8, is_taken: bool, most: i8) {
    *counter = (*counter + if is_taken { 1 } else { -1 }).clamp(-most - 1, most);
}

impl Predictor {
    /// A tagged entry counts as two bytes, and the base table is not counted.
    pub(super) fn new(bytes: usize) -> Self {
        let rows = 1 << (bytes / 2 / HISTORY_BITS.len()).max(CHUNKS as usize).ilog2();
        Self {
            base: vec![-1; 2 * rows],
            tables: vec![Default::default(); rows],
            history: 0,
            tile: None,
        }
    }

    #[inline]
    fn row(&self, hash: u64, rows: usize) -> usize {
        let row = (hash >> 40) as usize & (rows - 1);
        let Some(tile) = &self.tile else { return row };
        let shift = rows.trailing_zeros() - CHUNKS.trailing_zeros();
        usize::from(tile[row >> shift]) << shift | row & ((1 << shift) - 1)
    }

    /// Returns whether it was right, and learns.
    #[inline]
    pub(super) fn predict(&mut self, site: u32, is_taken: bool) -> bool {
        let (mut rows, mut tags, mut hits) = ([0; 4], [0; 4], 0_u32);
        let seed = u64::from(site).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        for (table, bits) in HISTORY_BITS.into_iter().enumerate() {
            let hash =
                (seed ^ self.history & ((1 << bits) - 1)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            rows[table] = self.row(hash, self.tables.len());
            tags[table] = (hash >> 29 & 0x7ff) as u16 + 1;
            hits |= u32::from(self.tables[rows[table]][table].tag == tags[table]) << table;
        }
        self.history = self.history << 1 | u64::from(is_taken);
        let base = self.row(seed, self.base.len());
        let base_is_right = (self.base[base] >= 0) == is_taken;
        train(&mut self.base[base], is_taken, 1);
        let Some(provider) = hits.checked_ilog2().map(|table| table as usize) else {
            if !base_is_right {
                self.allocate(0, rows, tags, is_taken);
            }
            return base_is_right;
        };
        let second = (hits ^ 1 << provider).checked_ilog2().map(|table| table as usize);
        let second_is_right = second.map_or(base_is_right, |table| {
            (self.tables[rows[table]][table].counter >= 0) == is_taken
        });
        let entry = &mut self.tables[rows[provider]][provider];
        let is_right = (entry.counter >= 0) == is_taken;
        let is_new = entry.useful == 0 && matches!(entry.counter, -1 | 0);
        train(&mut entry.counter, is_taken, MAX_COUNTER);
        if is_right != second_is_right {
            entry.useful = if is_right {
                MAX_USEFUL.min(entry.useful + 1)
            } else {
                entry.useful.saturating_sub(1)
            };
        }
        let was_right = if is_new { second_is_right } else { is_right };
        if !was_right && !is_right {
            self.allocate(provider + 1, rows, tags, is_taken);
        }
        was_right
    }

    /// Takes the first entry of a longer history that is not useful. Those that it passes age.
    fn allocate(&mut self, first: usize, rows: [usize; 4], tags: [u16; 4], is_taken: bool) {
        for table in first..HISTORY_BITS.len() {
            let entry = &mut self.tables[rows[table]][table];
            if entry.useful == 0 {
                *entry = Entry { tag: tags[table], counter: i8::from(is_taken) - 1, useful: 0 };
                return;
            }
            entry.useful -= 1;
        }
    }

    pub(super) fn clear_chunk(&mut self, chunk: usize) {
        let rows = self.tables.len() / CHUNKS as usize;
        self.tables[chunk * rows..][..rows].fill(Default::default());
        self.base[chunk * 2 * rows..][..2 * rows].fill(-1);
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::numbers::Random;

    fn misses(outcomes: impl Iterator<Item = bool>) -> usize {
        let mut predictor = Predictor::new(32 << 10);
        let results = outcomes.take(4000).map(|is_taken| predictor.predict(7, is_taken));
        results.skip(3000).filter(|is_right| !is_right).count()
    }

    #[test]
    fn it_learns_the_end_of_a_long_loop_and_cannot_learn_a_coin() {
        assert_eq!(misses((0..).map(|turn| turn % 20 != 0)), 0);
        assert!(misses(Random::seed_from_u64(1).random_iter()) > 400);
    }
}
