//! One core while it runs: where its accesses go, and what its misses cost.

use std::ops::{AddAssign, Index};

use super::belady::Log;
use super::cache::Cache;
use super::{Core, parallelism};
use crate::settings::Settings;
use crate::stream::{BATCH, DIRTY, SHARED, Sink};

/// Where a miss in L1 was served.
pub(crate) const L2: usize = 0;
pub(crate) const L3: usize = 1;
pub(crate) const POOL: usize = 2;
pub(crate) const MEMORY: usize = 3;

// Indices of counts. The first three are followed by one count for each place above.
const JUMP_MISSES: u8 = 0;
const NEXT_LINE_MISSES: u8 = 4;
const DATA_MISSES: u8 = 8;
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
        [JUMP_MISSES, NEXT_LINE_MISSES, DATA_MISSES]
            .map(|kind| self[usize::from(kind) + place])
            .iter()
            .sum()
    }

    pub(crate) fn fetch_misses(&self) -> u64 {
        self.0[..DATA_MISSES.into()].iter().sum()
    }

    pub(crate) fn data_misses(&self) -> u64 {
        self.0[DATA_MISSES.into()..FETCHES].iter().sum()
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
            cycles[usize::from(JUMP_MISSES) + place] = latency;
            cycles[usize::from(NEXT_LINE_MISSES) + place] = latency / overlap;
            cycles[usize::from(DATA_MISSES) + place] = latency / overlap;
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

/// Accesses to one structure, in order. Taking them in batches keeps its loop tight.
#[derive(Clone, Debug)]
struct Batch {
    /// A tag, and its marks with the index of its kind of miss.
    items: [(u32, u8); BATCH + 1],
    length: usize,
}

const MARKS: u8 = SHARED | DIRTY;

impl Batch {
    /// It writes either way, which costs less than a branch.
    #[inline(always)]
    fn push_if(&mut self, is_wanted: bool, item: (u32, u8)) {
        self.items[self.length & BATCH] = item;
        self.length += usize::from(is_wanted);
    }

    /// Keeps the items that `is_done` does not take, and returns how many there were before.
    #[inline(always)]
    fn sift(&mut self, mut is_done: impl FnMut(u32, u8) -> bool) -> u64 {
        let count = std::mem::take(&mut self.length);
        for index in 0..count {
            let (tag, marks) = self.items[index & BATCH];
            self.push_if(!is_done(tag, marks), (tag, marks));
        }
        count as u64
    }
}

/// What is waiting for the structures. A stream adds at most [`BATCH`] of each before it drains.
#[derive(Clone, Debug)]
pub(super) struct Batches {
    lines: Batch,
    pages: Batch,
    branches: Batch,
}

impl Default for Batches {
    fn default() -> Self {
        let empty = || Batch { items: [(0, 0); BATCH + 1], length: 0 };
        Self { lines: empty(), pages: empty(), branches: empty() }
    }
}

pub(crate) struct Pipeline<'a> {
    pub(super) core: &'a mut Core,
    pub(super) l2: &'a mut Cache,
    pub(super) l3: Option<&'a mut Cache>,
    pub(super) pool: Option<&'a mut Cache>,
    pub(super) log: Option<&'a mut Log>,
    pub(super) batches: &'a mut Batches,
    pub(super) counts: Counts,
    pub(super) last_line: u32,
}

impl Sink for Pipeline<'_> {
    #[inline(always)]
    fn fetch(&mut self, line: u32) {
        let follows = line == std::mem::replace(&mut self.last_line, line).wrapping_add(1);
        let kind = if follows { NEXT_LINE_MISSES } else { JUMP_MISSES };
        self.batches.lines.push_if(true, (line, SHARED | kind));
    }

    #[inline(always)]
    fn touch(&mut self, line: u32, marks: u8) {
        self.batches.lines.push_if(true, (line, marks | DATA_MISSES));
    }

    #[inline(always)]
    fn translate(&mut self, page: u32, marks: u8, is_code: bool) {
        self.batches.pages.push_if(true, (page, marks | u8::from(!is_code)));
    }

    #[inline(always)]
    fn branch(&mut self, site: u32, is_taken: bool) {
        self.batches.branches.push_if(true, (site, is_taken.into()));
    }

    fn drain(&mut self) {
        let (Batches { lines, pages, branches }, core, counts) =
            (&mut *self.batches, &mut *self.core, &mut self.counts.0);
        let mut data = 0;
        let accesses = lines.sift(
            #[inline(always)]
            |line, marks| {
                let is_data = marks & DATA_MISSES != 0;
                data += u64::from(is_data);
                core.l1[usize::from(is_data)].access(line, marks & MARKS)
            },
        );
        (counts[FETCHES], counts[DATA_ACCESSES]) =
            (counts[FETCHES] + accesses - data, counts[DATA_ACCESSES] + data);
        if let Some(log) = &mut self.log {
            lines.items[..lines.length].iter().for_each(|&(line, _)| log.reference(line));
        }
        let levels = [Some(&mut *self.l2), self.l3.as_deref_mut(), self.pool.as_deref_mut()];
        for (place, cache) in levels.into_iter().enumerate() {
            let Some(cache) = cache else { continue };
            lines.sift(
                #[inline(always)]
                |line, marks| {
                    let is_hit = (place != POOL || marks & MARKS == SHARED)
                        && cache.access(line, marks & MARKS);
                    counts[(marks & !MARKS) as usize + place] += u64::from(is_hit);
                    is_hit
                },
            );
        }
        lines.sift(|_, marks| {
            counts[(marks & !MARKS) as usize + MEMORY] += 1;
            true
        });

        counts[TRANSLATIONS] += pages.sift(
            #[inline(always)]
            |page, marks| core.l1_tlbs[marks as usize & 1].access(page, marks & MARKS),
        );
        counts[TLB_MISSES] += pages.length as u64;
        if let Some(tlb) = &mut core.l2_tlb {
            pages.sift(
                #[inline(always)]
                |page, marks| tlb.access(page, marks & MARKS),
            );
        }
        counts[PAGE_WALKS] += std::mem::take(&mut pages.length) as u64;

        let mut wrong = 0;
        counts[BRANCHES] += branches.sift(
            #[inline(always)]
            |site, is_taken| {
                wrong += u64::from(!core.predictor.predict(site, is_taken != 0));
                is_taken == 0
            },
        );
        counts[MISPREDICTIONS] += wrong;
        counts[TAKEN_BRANCHES] += branches.sift(
            #[inline(always)]
            |site, _| core.btb.access(site, SHARED),
        );
        counts[BTB_MISSES] += std::mem::take(&mut branches.length) as u64;
    }
}
