//! A stream made from stated footprints. docs/model-parameters.md gives its shape.
//!
//! A step runs one routine of four code lines. Each line is visited with one data line and two
//! branches. Further accesses to the same lines, to the stack, and a loop's own branch would all
//! hit, so they are left out.

use rand::RngCore;

use super::Cursor;
use crate::cpu::LINES_PER_KIB;
use crate::cpu::cache::{DIRTY, SHARED};
use crate::cpu::pipeline::Pipeline;
use crate::numbers::{scramble, small};
use crate::scenario::settings::Footprint;

const LINES_PER_ROUTINE: u32 = 4;
const INSTRUCTIONS_PER_LINE: u32 = 32;
pub(super) const ACCESSES_PER_STEP: usize = 2 * LINES_PER_ROUTINE as usize;
const USED_LINES_PER_PAGE: u32 = 16;
const DATA_OFFSET: u32 = 1 << 30;
const RARE_OFFSET: u32 = 1 << 31;

// Shares of 256.
const RARE_ACCESSES: u64 = 5;
const PRIVATE_ACCESSES: u64 = 64;
const PRIVATE_WRITES: u64 = 128;
const CORRELATED_BRANCHES: u32 = 64;
const SURPRISES: u64 = 3;

/// Sizes are in lines, routines and branches, after sampling.
#[derive(Clone, Debug)]
pub(crate) struct Synthetic {
    routines: u32,
    data: u32,
    private: u32,
    rare: u32,
    branches: u32,
    skew: u32,
    sampling: u32,
}

impl Synthetic {
    pub(crate) fn new(footprint: &Footprint, sampling: u32) -> Self {
        let lines = |kib: u32| {
            small((u64::from(kib) * LINES_PER_KIB).div_ceil(sampling.into())).min(DATA_OFFSET)
        };
        Self {
            routines: lines(footprint.code_kib).div_ceil(LINES_PER_ROUTINE),
            data: lines(footprint.data_kib),
            private: lines(footprint.private_kib),
            rare: lines(footprint.rare_kib),
            branches: footprint.branches.div_ceil(sampling),
            skew: footprint.skew,
            sampling,
        }
    }

    pub(super) fn reused_lines(&self) -> usize {
        [self.routines * LINES_PER_ROUTINE, self.data, self.private]
            .map(|it| it as usize)
            .iter()
            .sum()
    }

    pub(super) fn instructions_per_step(&self) -> Option<f64> {
        let is_empty = self.reused_lines() == 0 && self.rare == 0 && self.branches == 0;
        (!is_empty).then_some((LINES_PER_ROUTINE * INSTRUCTIONS_PER_LINE * self.sampling).into())
    }

    /// The first share x of `count` gets the share x^(1/skew) of the picks.
    #[inline]
    fn popular(&self, count: u32, random: u64) -> u32 {
        let uniform = random >> 32;
        let skewed = (1..self.skew).fold(uniform, |product, _| (product * uniform) >> 32);
        ((skewed * u64::from(count)) >> 32) as u32
    }

    pub(super) fn feed(&self, pipeline: &mut Pipeline<'_>, cursor: &mut Cursor, steps: usize) {
        let Cursor { space, private_space, random, .. } = cursor;
        let page = |line: u32| line / USED_LINES_PER_PAGE;
        for _ in 0..steps {
            let first = self.popular(self.routines, random.next_u64()) * LINES_PER_ROUTINE;
            if self.routines > 0 {
                pipeline.translate(page(space.wrapping_add(first)), SHARED, true);
            }
            let mut site = (2 * first).checked_rem(self.branches).unwrap_or(0);
            for line in first..first + LINES_PER_ROUTINE {
                if self.routines > 0 {
                    pipeline.fetch(space.wrapping_add(line));
                }
                let dice = random.next_u64();
                if let Some((line, marks)) = self.data_line(dice, *space, *private_space) {
                    pipeline.translate(page(line), marks, false);
                    pipeline.touch(line, marks);
                }
                let mut was_taken = false;
                for surprise in [dice >> 16, dice >> 24].into_iter().filter(|_| self.branches > 0) {
                    let habit = scramble(site.into());
                    let follows = habit >> 8 & 0xff < CORRELATED_BRANCHES && was_taken;
                    was_taken = (habit & 1 == 1) ^ follows ^ (surprise & 0xff < SURPRISES);
                    pipeline.branch(space.wrapping_add(site), was_taken);
                    site = if site + 1 == self.branches { 0 } else { site + 1 };
                }
            }
        }
    }

    #[inline]
    fn data_line(&self, dice: u64, space: u32, private_space: u32) -> Option<(u32, u64)> {
        let (kind, written) =
            (dice & 0xff, if dice >> 8 & 0xff < PRIVATE_WRITES { DIRTY } else { 0 });
        if kind < RARE_ACCESSES && self.rare > 0 {
            let line = (((dice >> 32) * u64::from(self.rare)) >> 32) as u32;
            return Some((space.wrapping_add(RARE_OFFSET + line), SHARED));
        }
        let is_private = self.private > 0 && (kind >= 256 - PRIVATE_ACCESSES || self.data == 0);
        let (base, count, marks) = match is_private {
            true => (private_space, self.private, written),
            false => (space.wrapping_add(DATA_OFFSET), self.data, SHARED),
        };
        (count > 0).then(|| (base.wrapping_add(self.popular(count, dice)), marks))
    }
}
