//! One core while it runs: where its accesses go, and what its misses cost.

use std::ops::{AddAssign, Index};

use super::belady::Log;
use super::cache::{Cache, SHARED};
use super::{Core, parallelism};
use crate::scenario::settings::Settings;

/// Where a miss in L1 was served.
pub(crate) const L2: usize = 0;
pub(crate) const L3: usize = 1;
pub(crate) const POOL: usize = 2;
pub(crate) const MEMORY: usize = 3;

// Indices of counts. The first three are followed by one count for each place above.
const JUMP_MISSES: usize = 0;
const NEXT_LINE_MISSES: usize = 4;
const DATA_MISSES: usize = 8;
pub(crate) const FETCHES: usize = 12;
pub(crate) const DATA_ACCESSES: usize = 13;
pub(crate) const TRANSLATIONS: usize = 14;
pub(crate) const TLB_MISSES: usize = 15;
pub(crate) const PAGE_WALKS: usize = 16;
pub(crate) const BRANCHES: usize = 17;
pub(crate) const MISPREDICTIONS: usize = 18;
pub(crate) const TAKEN_BRANCHES: usize = 19;
pub(crate) const BTB_MISSES: usize = 20;
const KINDS: usize = 21;

/// Of events that were simulated.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts([u64; KINDS]);

impl Index<usize> for Counts {
    type Output = u64;

    fn index(&self, kind: usize) -> &u64 {
        &self.0[kind]
    }
}

impl AddAssign<&Self> for Counts {
    fn add_assign(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, count)| *sum += count);
    }
}

impl Counts {
    pub(crate) fn served_by(&self, place: usize) -> u64 {
        [JUMP_MISSES, NEXT_LINE_MISSES, DATA_MISSES].map(|kind| self[kind + place]).iter().sum()
    }

    pub(crate) fn fetch_misses(&self) -> u64 {
        self.0[JUMP_MISSES..DATA_MISSES].iter().sum()
    }

    pub(crate) fn data_misses(&self) -> u64 {
        self.0[DATA_MISSES..FETCHES].iter().sum()
    }
}

/// The cycles for which each event stalls a core.
#[derive(Clone, Debug)]
pub(crate) struct Penalties([f64; KINDS]);

impl Penalties {
    /// `trip_cycles` is the mean for one way across the network.
    pub(crate) fn new(settings: &Settings, trip_cycles: f64) -> Self {
        let (machine, memory) = (&settings.machine, &settings.memory);
        let has_l3 = machine.l3.kib_per_core > 0;
        let l3 = machine.l3.cycles + 2.0 * trip_cycles;
        // The request goes to the line's home, if it has one, and from there to a controller.
        let home = if has_l3 { machine.l3.cycles } else { 0.0 };
        let trips = if has_l3 || memory.directory { 3.0 } else { 2.0 };
        let dram = home + trips * trip_cycles + memory.latency_ns * machine.ghz;
        let beyond_l2 = [0.0, l3, memory.pool_cycles, dram];
        let (mut cycles, overlap) = ([0.0; KINDS], parallelism(machine));
        for (place, latency) in
            beyond_l2.map(|more| machine.l2.cycles + more).into_iter().enumerate()
        {
            cycles[JUMP_MISSES + place] = latency;
            cycles[NEXT_LINE_MISSES + place] = latency / overlap;
            cycles[DATA_MISSES + place] = latency / overlap;
        }
        cycles[TLB_MISSES] =
            if machine.l2_tlb.entries > 0 { machine.l2_tlb.cycles / overlap } else { 0.0 };
        cycles[PAGE_WALKS] = machine.page_walk_cycles;
        cycles[MISPREDICTIONS] = machine.mispredict_cycles;
        cycles[BTB_MISSES] = machine.btb.cycles;
        Self(cycles)
    }

    pub(super) fn of(&self, counts: &Counts) -> f64 {
        self.0.iter().zip(counts.0).map(|(cycles, count)| cycles * count as f64).sum()
    }
}

pub(crate) struct Pipeline<'a> {
    pub(super) core: &'a mut Core,
    pub(super) l2: &'a mut Cache,
    pub(super) l3: Option<&'a mut Cache>,
    pub(super) pool: Option<&'a mut Cache>,
    pub(super) log: Option<&'a mut Log>,
    pub(super) counts: Counts,
    pub(super) last_line: u32,
}

impl Pipeline<'_> {
    #[inline]
    pub(crate) fn fetch(&mut self, line: u32) {
        self.counts.0[FETCHES] += 1;
        let follows = line == std::mem::replace(&mut self.last_line, line).wrapping_add(1);
        if !self.core.l1i.access(line, SHARED) {
            self.serve(line, SHARED, if follows { NEXT_LINE_MISSES } else { JUMP_MISSES });
        }
    }

    #[inline]
    pub(crate) fn touch(&mut self, line: u32, marks: u64) {
        self.counts.0[DATA_ACCESSES] += 1;
        if !self.core.l1d.access(line, marks) {
            self.serve(line, marks, DATA_MISSES);
        }
    }

    fn serve(&mut self, line: u32, marks: u64, kind: usize) {
        let is_in_l2 = self.l2.access(line, marks);
        if let Some(log) = &mut self.log {
            log.reference(line);
        }
        let has = |cache: &mut Option<&mut Cache>| {
            cache.as_mut().is_some_and(|it| it.access(line, marks))
        };
        let place = match is_in_l2 {
            true => L2,
            false if has(&mut self.l3) => L3,
            false if marks == SHARED && has(&mut self.pool) => POOL,
            false => MEMORY,
        };
        self.counts.0[kind + place] += 1;
    }

    #[inline]
    pub(crate) fn translate(&mut self, page: u32, marks: u64, is_code: bool) {
        self.counts.0[TRANSLATIONS] += 1;
        let first = if is_code { &mut self.core.itlb } else { &mut self.core.dtlb };
        if !first.access(page, marks) {
            let is_known = self.core.l2_tlb.as_mut().is_some_and(|tlb| tlb.access(page, marks));
            self.counts.0[TLB_MISSES] += 1;
            self.counts.0[PAGE_WALKS] += u64::from(!is_known);
        }
    }

    #[inline]
    pub(crate) fn branch(&mut self, site: u32, is_taken: bool) {
        self.counts.0[BRANCHES] += 1;
        self.counts.0[MISPREDICTIONS] += u64::from(!self.core.predictor.predict(site, is_taken));
        if is_taken {
            self.counts.0[TAKEN_BRANCHES] += 1;
            self.counts.0[BTB_MISSES] += u64::from(!self.core.btb.access(site, SHARED));
        }
    }
}
