//! What happens to a core's structures when it changes hands: regions and flushes between virtual
//! machines, and tiles or classes between functions.

use manx_policy::tiles::states::WarmthEstimate;
use manx_types::masks;

use super::cache::Cache;
use super::pipeline::Pipeline;
use super::{CHUNKS, ChunkMap, Processor, TILED, TileSizes};
use crate::settings::{Flush, Partitioning};

impl Pipeline<'_> {
    /// Those that have a harvest region. The L2 is last.
    fn regions(&mut self) -> impl Iterator<Item = &mut Cache> {
        let core = &mut *self.core;
        core.l1.iter_mut().chain(&mut core.l1_tlbs).chain(&mut core.l2_tlb).chain([&mut *self.l2])
    }

    /// `ways` turns a structure's harvest region into the ways that may be filled.
    pub(super) fn confine(&mut self, ways: impl Fn(u32) -> u32) {
        self.regions().for_each(|cache| cache.confine(ways(cache.harvest)));
    }

    fn tiled_caches(&mut self) -> [Option<&mut Cache>; TILED.len() - 1] {
        [Some(self.l2), self.l3.as_deref_mut(), self.core.l2_tlb.as_mut(), Some(&mut self.core.btb)]
    }

    pub(super) fn map(&mut self, maps: Option<[ChunkMap; TILED.len()]>) {
        self.core.predictor.set_tile(maps.map(|maps| maps[TILED.len() - 1]));
        for (index, cache) in self.tiled_caches().into_iter().enumerate() {
            cache.into_iter().for_each(|cache| cache.set_tile(maps.map(|maps| maps[index])));
        }
    }
}

impl Processor<'_> {
    /// For either direction. An L2 that neighbours are using is not flushed.
    pub(crate) fn flush(&mut self, core: usize) {
        let (harvest, is_l2_private) =
            (&self.settings.harvest, self.settings.machine.l2.shared_by == 1);
        if harvest.flush == Flush::None {
            return;
        }
        let (mut pipeline, _) = self.pipeline(core, false);
        let (count, mut kept) = (pipeline.regions().count(), 0);
        for cache in pipeline.regions().take(count - usize::from(!is_l2_private)) {
            let ways = if harvest.regions { cache.harvest } else { masks::low(cache.ways()) };
            cache.invalidate(0..cache.sets(), ways);
            kept = cache.ways() - ways.count_ones();
        }
        pipeline.log.into_iter().filter(|_| is_l2_private).for_each(|log| log.flush(kept));
    }

    /// Runs `job` with the core as the batch job sees it: with no tiles, and within its region.
    pub(crate) fn as_batch<T>(
        &mut self,
        core: usize,
        is_lent: bool,
        job: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let is_confined = is_lent && self.settings.harvest.regions;
        let (mut pipeline, _) = self.pipeline(core, false);
        (pipeline.core.function, pipeline.core.l3_ways) = (None, u32::MAX);
        pipeline.l2.class = u32::MAX;
        pipeline.map(None);
        pipeline.confine(|harvest| if is_confined { harvest } else { u32::MAX });
        let result = job(self);
        self.pipeline(core, false).0.confine(|_| u32::MAX);
        result
    }

    /// Makes the function's partitions the active ones, and returns the cycles that this takes.
    pub(crate) fn switch_to(&mut self, core: usize, function: usize, sizes: &TileSizes) -> f64 {
        let (settings, own) = (self.settings, &mut self.cores[core]);
        let is_same = own.function.replace(function) == Some(function);
        if settings.tiles.mode == Partitioning::Chunks {
            return if is_same { 0.0 } else { self.take_chunks(core, function, sizes) };
        }
        let tile = own.states.activate(function as u64, sizes[0]);
        if settings.tiles.mode == Partitioning::None {
            return 0.0;
        }
        let (fixed, l2) = (self.classes.get(function), &mut self.l2[core]);
        let before = l2.class;
        [l2.class, own.l3_ways] = fixed.copied().unwrap_or([tile, u32::MAX]);
        l2.confine(u32::MAX);
        let is_written = fixed.is_none() && l2.class != before;
        if is_written { settings.tiles.class_change_us * 1e3 * settings.machine.ghz } else { 0.0 }
    }

    /// Each structure walks its lost chunks at a set a cycle, and all do so at once.
    fn take_chunks(&mut self, core: usize, function: usize, sizes: &TileSizes) -> f64 {
        let (tiles, sampling) = (&self.settings.tiles, f64::from(self.settings.run.sampling));
        let (mut pipeline, _) = self.pipeline(core, false);
        let activation = pipeline.core.chunks.activate(function, sizes);
        let mut cycles = [0.0; TILED.len()];
        for (structure, chunk) in activation.taken {
            let cache = pipeline.tiled_caches().into_iter().nth(structure);
            match cache {
                Some(Some(cache)) => {
                    let (sets, chunk) = (cache.sets() / CHUNKS, u32::from(chunk));
                    let dirty = cache.invalidate(chunk * sets..(chunk + 1) * sets, u32::MAX);
                    cycles[structure] +=
                        f64::from(sets) + f64::from(dirty) * tiles.write_back_cycles;
                }
                Some(None) => {}
                None => pipeline.core.predictor.clear_chunk(chunk.into()),
            }
        }
        pipeline.map(Some(activation.maps));
        tiles.voltage_cycles + cycles.into_iter().fold(0.0, f64::max) * sampling
    }

    pub(crate) fn estimate(
        &self,
        core: usize,
        function: usize,
        sizes: &TileSizes,
    ) -> WarmthEstimate {
        let core = &self.cores[core];
        if self.settings.tiles.mode != Partitioning::Chunks {
            return core.states.estimate(function as u64, sizes[0]);
        }
        let (lacks, evicts) = core.chunks.shortfall(function, sizes);
        WarmthEstimate {
            warmth: 1.0 - f64::from(lacks) / f64::from(sizes.iter().sum::<u32>()),
            evicts,
        }
    }

    /// The share of the tiled structures' bits that a tile keeps at full voltage.
    pub(crate) fn awake_share(&self, sizes: &TileSizes) -> f64 {
        let machine = &self.settings.machine;
        let table_kib = |entries: u32| f64::from(entries) * 8.0 / 1024.0;
        let kib = [
            machine.l2.kib.into(),
            machine.l3.kib_per_core.into(),
            table_kib(machine.l2_tlb.entries),
            table_kib(machine.btb.entries),
            machine.predictor_kib.into(),
        ];
        let awake: f64 = kib.iter().zip(sizes).map(|(kib, &chunks)| kib * f64::from(chunks)).sum();
        awake / f64::from(CHUNKS) / kib.iter().sum::<f64>()
    }
}
