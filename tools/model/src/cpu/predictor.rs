//! A TAGE-style branch predictor: two-bit counters, and four tagged tables of longer histories.

use wide::u32x4;

use super::{CHUNKS, ChunkMap};

const TABLES: usize = 4;
/// Their histories are of 4, 8, 16 and 32 branches.
const HISTORIES: [u32; TABLES] = [0xf, 0xff, 0xffff, u32::MAX];
const CHUNK_BITS: u32 = CHUNKS.ilog2();

// An entry is a tag, two bits of usefulness, and a counter that predicts "taken" in its upper half.
const COUNTER: u32 = 0b111;
const TAKEN: u32 = 0b100;
const USEFUL: u32 = 0b11 << 3;
const ONCE_USEFUL: u32 = 1 << 3;
const TAG: u32 = 0x7ff << 5;
const IN_USE: u32 = 1 << 16;
const EMPTY: u32 = TAKEN - 1;

/// The next counter, for "not taken" and for "taken". An untagged one has only the middle values.
const TRAINED: [[[u8; 8]; 2]; 2] = [
    [[2, 2, 2, 2, 3, 4, 4, 4], [3, 3, 3, 4, 5, 5, 5, 5]],
    [[0, 0, 1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6, 7, 7]],
];

#[derive(Clone, Debug)]
pub(super) struct Predictor {
    /// A row has an entry of each tagged table, and then four untagged counters.
    rows: Vec<[u32; 2 * TABLES]>,
    row_bits: u32,
    history: u32,
    tile: Option<ChunkMap>,
}

impl Predictor {
    /// A tagged entry counts as two bytes, and the untagged ones are not counted.
    pub(super) fn new(bytes: usize) -> Self {
        let row_bits = (bytes / 2 / TABLES).max(CHUNKS as usize).ilog2();
        Self { rows: vec![[EMPTY; 2 * TABLES]; 1 << row_bits], row_bits, history: 0, tile: None }
    }

    pub(super) fn set_tile(&mut self, chunks: Option<ChunkMap>) {
        self.tile = chunks;
    }

    /// Returns whether it was right, and learns.
    #[inline(always)]
    pub(super) fn predict(&mut self, site: u32, is_taken: bool) -> bool {
        let seed = site.wrapping_mul(0x9e37_79b1);
        let mixed = u32x4::splat(seed) ^ u32x4::splat(self.history) & u32x4::new(HISTORIES);
        let hashes: u32x4 = (mixed ^ (mixed >> 16_u32)) * u32x4::splat(0x85eb_ca6b);
        self.history = (self.history << 1) | u32::from(is_taken);
        let (hashes, all) = (hashes.to_array(), self.rows.as_flattened_mut());
        let (shift, chunk_shift) = (32 - self.row_bits, self.row_bits - CHUNK_BITS);
        let place = |hash: u32, column: usize| {
            let moved = self.tile.as_ref().map_or(0, |chunks| {
                (u32::from(chunks[(hash >> (32 - CHUNK_BITS)) as usize])
                    ^ (hash >> (32 - CHUNK_BITS)))
                    << chunk_shift
            });
            ((hash >> shift) ^ moved) as usize * 2 * TABLES + column
        };
        // The untagged table is 0.
        let (mut places, mut hits) =
            ([place(seed, TABLES + site as usize % TABLES); TABLES + 1], 1_u32);
        for (table, hash) in hashes.into_iter().enumerate() {
            places[table + 1] = place(hash, table);
            hits |= u32::from((all[places[table + 1]] ^ (hash | IN_USE)) & (TAG | IN_USE) == 0)
                << (table + 1);
        }
        let provider = hits.ilog2() as usize;
        let (entry, other) =
            (all[places[provider]], all[places[((hits ^ (1 << provider)) | 1).ilog2() as usize]]);
        let (is_right, other_is_right) =
            ((entry & TAKEN != 0) == is_taken, (other & TAKEN != 0) == is_taken);
        let trained =
            TRAINED[usize::from(provider > 0)][usize::from(is_taken)][(entry & COUNTER) as usize];
        all[places[provider]] = entry & !COUNTER | u32::from(trained);
        if is_right & other_is_right {
            return true;
        }
        let useful = entry & USEFUL;
        let worth = (useful + ONCE_USEFUL * u32::from(is_right))
            .saturating_sub(ONCE_USEFUL * u32::from(other_is_right));
        all[places[provider]] ^= useful ^ worth.min(USEFUL);
        let is_new = useful == 0 && (TAKEN - 1..=TAKEN).contains(&(entry & COUNTER));
        let was_right = if is_new { other_is_right } else { is_right };
        if !was_right && !is_right {
            // It takes the first entry of a longer history that is not useful. Those that it passes age.
            for (&place, hash) in places[1..].iter().zip(hashes).skip(provider) {
                if all[place] & USEFUL == 0 {
                    all[place] = hash & TAG | IN_USE | (EMPTY + u32::from(is_taken));
                    break;
                }
                all[place] -= ONCE_USEFUL;
            }
        }
        was_right
    }

    pub(super) fn clear_chunk(&mut self, chunk: usize) {
        let size = self.rows.len() / CHUNKS as usize;
        self.rows[chunk * size..][..size].fill([EMPTY; 2 * TABLES]);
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
