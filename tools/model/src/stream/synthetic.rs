//! A stream made from stated footprints. tools/model/docs/parameters.md gives its shape.
//!
//! A step runs one routine of four code lines. Each line is visited with one data line and two
//! branches. Further accesses to the same lines, to the stack, and a loop's own branch would all
//! hit, so they are left out.

use rand::RngCore;

use super::{Cursor, DIRTY, SHARED, Sink};
use crate::numbers::{scramble, small};
use crate::settings::{Footprint, LINES_PER_KIB};

const LINES_PER_ROUTINE: u32 = 4;
const INSTRUCTIONS_PER_LINE: u32 = 32;
pub(super) const ACCESSES_PER_STEP: usize = 2 * LINES_PER_ROUTINE as usize;
const USED_LINES_PER_PAGE: u32 = 16;
const DATA_OFFSET: u32 = 1 << 30;
const RARE_OFFSET: u32 = 1 << 31;

// Shares of 256.
const RARE_ACCESSES: u8 = 1;
const PRIVATE_ACCESSES: u8 = 64;
const PRIVATE_WRITES: u8 = 128;
const CORRELATED_BRANCHES: u8 = 128;
const SURPRISES: u8 = 3;

/// Sizes are in lines, routines and branches, after sampling.
#[derive(Clone, Debug)]
pub(crate) struct Synthetic {
    routines: u32,
    data: u32,
    private: u32,
    /// An allocator hands the same memory out again after this many requests.
    private_copies: u32,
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
            private_copies: footprint.private_copies,
            rare: lines(footprint.rare_kib),
            branches: footprint.branches.div_ceil(sampling).min(DATA_OFFSET).next_multiple_of(2),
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
        pick(count, skewed)
    }

    pub(super) fn feed(&self, core: &mut impl Sink, cursor: &mut Cursor, steps: usize) {
        let Cursor { space, request, random, .. } = cursor;
        let private_space =
            scramble((u64::from(*space) << 16) | (*request % u64::from(self.private_copies)));
        let page = |line: u32| line / USED_LINES_PER_PAGE;
        // Shared, private and rare data. A table spares the host a branch that it could not predict.
        let shared = (space.wrapping_add(DATA_OFFSET), self.data, SHARED);
        let private = (private_space, self.private, 0);
        let (shared, private) = (
            if self.data > 0 { shared } else { private },
            if self.private > 0 { private } else { shared },
        );
        let regions = [
            shared,
            shared,
            private,
            (private.0, private.1, if private.2 == 0 { DIRTY } else { SHARED }),
        ];
        for _ in 0..steps {
            let first = self.popular(self.routines, random.next_u64()) * LINES_PER_ROUTINE;
            if self.routines > 0 {
                core.translate(page(space.wrapping_add(first)), SHARED, true);
            }
            let mut site = (2 * first).checked_rem(self.branches).unwrap_or(0);
            for line in first..first + LINES_PER_ROUTINE {
                if self.routines > 0 {
                    core.fetch(space.wrapping_add(line));
                }
                let dice = random.next_u64();
                let [kind, writes, surprises @ .., _, _, _, _] = dice.to_le_bytes();
                let (base, count, marks) = regions[2 * usize::from(kind > !PRIVATE_ACCESSES)
                    + usize::from(writes < PRIVATE_WRITES)];
                let touched = match kind < RARE_ACCESSES && self.rare > 0 {
                    true => Some((
                        space.wrapping_add(RARE_OFFSET + pick(self.rare, dice >> 32)),
                        SHARED,
                    )),
                    false => {
                        (count > 0).then(|| (base.wrapping_add(self.popular(count, dice)), marks))
                    }
                };
                if let Some((line, marks)) = touched {
                    core.translate(page(line), marks, false);
                    core.touch(line, marks);
                }
                if self.branches > 0 {
                    let [one, other, follows, _] = scramble(site.into()).to_le_bytes();
                    let is_taken = (one & 1 == 1) ^ (surprises[0] < SURPRISES);
                    core.branch(space.wrapping_add(site), is_taken);
                    let echo = is_taken & (follows < CORRELATED_BRANCHES);
                    core.branch(
                        space.wrapping_add(site + 1),
                        (other & 1 == 1) ^ echo ^ (surprises[1] < SURPRISES),
                    );
                    site = if site + 2 == self.branches { 0 } else { site + 2 };
                }
            }
        }
    }
}

/// `fraction` has 32 bits.
fn pick(count: u32, fraction: u64) -> u32 {
    ((fraction * u64::from(count)) >> 32) as u32
}
