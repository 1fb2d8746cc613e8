//! Which function owns which part of a core: MosaicCPU's States Table, with its chunks.

use super::{CHUNKS, ChunkMap};

/// The structures that have tiles, in the order of a [`TileSizes`].
pub(crate) const TILED: [&str; 5] = ["l2", "l3", "l2_tlb", "btb", "predictor"];

/// Chunks in each structure, each a power of two. Without chunks, ways of the L2 and the L3.
pub(crate) type TileSizes = [u32; TILED.len()];

#[derive(Clone, Debug)]
pub(super) struct ChunkTable {
    /// Functions, the least recently run first.
    entries: Vec<usize>,
    capacity: usize,
    /// For each chunk of each structure, its function and its place in that function's tile.
    owners: [[Option<(usize, u32)>; CHUNKS as usize]; TILED.len()],
}

pub(super) struct Activation {
    pub(super) maps: [ChunkMap; TILED.len()],
    /// Chunks that changed hands, by structure and number.
    pub(super) taken: Vec<(usize, u8)>,
}

impl ChunkTable {
    pub(super) fn new(capacity: u32) -> Self {
        Self { entries: Vec::new(), capacity: capacity as usize, owners: Default::default() }
    }

    /// How many chunks the function lacks, and how many of those others would have to give up.
    pub(super) fn shortfall(&self, function: usize, sizes: &TileSizes) -> (u32, u32) {
        self.owners.iter().zip(sizes).fold((0, 0), |(lacks, evicts), (owners, size)| {
            let held: u32 =
                owners.iter().flatten().map(|owner| u32::from(owner.0 == function)).sum();
            let free: u32 = owners.iter().map(|owner| u32::from(owner.is_none())).sum();
            (lacks + size - held, evicts + (size - held).saturating_sub(free))
        })
    }

    pub(super) fn activate(&mut self, function: usize, sizes: &TileSizes) -> Activation {
        self.entries.retain(|&other| other != function);
        self.entries.push(function);
        if self.entries.len() > self.capacity {
            let oldest = self.entries.remove(0);
            let owners = self.owners.iter_mut().flatten();
            owners.for_each(|owner| *owner = owner.filter(|owner| owner.0 != oldest));
        }
        let mut activation = Activation { maps: Default::default(), taken: Vec::new() };
        for (structure, (owners, &size)) in self.owners.iter_mut().zip(sizes).enumerate() {
            for place in 0..size {
                let wanted = Some((function, place));
                let chunk =
                    (0_u8..).zip(&*owners).find(|(_, owner)| **owner == wanted).map(|it| it.0);
                let chunk = chunk.unwrap_or_else(|| {
                    let age = |owner: &Option<(usize, u32)>| {
                        self.entries.iter().position(|&entry| owner.is_some_and(|it| it.0 == entry))
                    };
                    let victim = (0_u8..).zip(&*owners).min_by_key(|(_, owner)| age(owner));
                    let victim = victim.map_or(0, |(chunk, _)| chunk);
                    owners[usize::from(victim)] = wanted;
                    activation.taken.push((structure, victim));
                    victim
                });
                // The mask drops an address's higher chunk bits.
                let map = activation.maps[structure].iter_mut();
                map.skip(place as usize).step_by(size as usize).for_each(|slot| *slot = chunk);
            }
        }
        activation
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_miss_takes_free_chunks_and_then_those_of_the_least_recent_function() {
        let (mut table, large, small) = (ChunkTable::new(16), [8, 1, 1, 1, 1], [2, 1, 1, 1, 1]);
        let first = table.activate(0, &large).maps;
        table.activate(1, &large);
        assert_eq!(table.activate(0, &large).maps, first);
        assert_eq!(table.shortfall(2, &small), (6, 2));
        assert_eq!(table.activate(2, &small).maps[0], [[8, 9]; 8].as_flattened());
        assert_eq!([0, 1].map(|function| table.shortfall(function, &large).0), [0, 2]);
        assert_eq!(table.activate(1, &large).taken, [(0, 0), (0, 1)]);
    }
}
