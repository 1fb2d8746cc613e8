//! What a program does to a core: its fetches, data accesses and branches.

mod recorded;
mod synthetic;
mod trace_file;
pub mod valgrind;

use std::sync::Arc;

use rand::SeedableRng;

pub(crate) use self::recorded::Recorded;
pub(crate) use self::synthetic::Synthetic;
use crate::numbers::{Random, scramble, whole};

const LEAST_DETAILED_ACCESSES: usize = 512;
pub(crate) const BATCH: usize = 255;

// The marks of an access.
/// Code, and data that outlives a request.
pub(crate) const SHARED: u8 = 1 << 5;
pub(crate) const DIRTY: u8 = 1 << 6;

/// The core that a stream runs on. It queues up to [`BATCH`] lines, pages and branches, and
/// simulates them when it is drained.
pub(crate) trait Sink {
    fn fetch(&mut self, line: u32);
    fn touch(&mut self, line: u32, marks: u8);
    fn translate(&mut self, page: u32, marks: u8, is_code: bool);
    fn branch(&mut self, site: u32, is_taken: bool);
    fn drain(&mut self);
}

#[derive(Clone, Debug)]
pub(crate) enum Stream {
    Synthetic(Synthetic),
    Recorded(Arc<Recorded>),
}

/// One request's place in a stream.
#[derive(Clone, Debug)]
pub(crate) struct Cursor {
    /// Added to addresses, so that functions share none.
    space: u32,
    request: u64,
    position: usize,
    random: Random,
}

impl Cursor {
    pub(crate) fn new(function: usize, request: u64, seed: u64) -> Self {
        Self {
            space: scramble(function as u64 + 1),
            request,
            position: 0,
            random: Random::seed_from_u64(seed),
        }
    }

    /// With a recorded program's own addresses.
    pub(crate) fn unmoved() -> Self {
        Self { space: 0, ..Self::new(0, 0, 0) }
    }
}

impl Stream {
    /// `None` for a stream that touches nothing.
    pub(crate) fn instructions_per_step(&self) -> Option<f64> {
        match self {
            Self::Synthetic(synthetic) => synthetic.instructions_per_step(),
            Self::Recorded(recorded) => {
                Some(recorded.instructions as f64 / recorded.steps() as f64)
            }
        }
    }

    pub(crate) fn recorded_instructions(&self) -> f64 {
        match self {
            Self::Synthetic(_) => 0.0,
            Self::Recorded(recorded) => recorded.instructions as f64,
        }
    }

    pub(crate) fn steps_for(&self, accesses: usize) -> usize {
        match self {
            Self::Synthetic(_) => accesses.div_ceil(synthetic::ACCESSES_PER_STEP),
            Self::Recorded(_) => accesses,
        }
    }

    /// How much of a stretch shows its cost. A recording has phases, so all of it is needed.
    pub(crate) fn detailed_steps(&self, accesses_per_line: usize, cache_lines: usize) -> usize {
        match self {
            Self::Synthetic(synthetic) => {
                let accesses = accesses_per_line * synthetic.reused_lines().min(cache_lines);
                self.steps_for(accesses.max(LEAST_DETAILED_ACCESSES))
            }
            Self::Recorded(recorded) => 2 * recorded.steps(),
        }
    }

    pub(crate) fn feed(&self, core: &mut impl Sink, cursor: &mut Cursor, steps: usize) {
        let most = match self {
            Self::Synthetic(_) => BATCH / synthetic::ACCESSES_PER_STEP,
            Self::Recorded(_) => BATCH,
        };
        for count in (0..steps).step_by(most).map(|done| most.min(steps - done)) {
            match self {
                Self::Synthetic(synthetic) => synthetic.feed(core, cursor, count),
                Self::Recorded(recorded) => recorded.feed(core, cursor, count),
            }
            core.drain();
        }
    }

    pub(crate) fn skip(&self, cursor: &mut Cursor, steps: f64) {
        if let Self::Recorded(recorded) = self {
            let skipped = usize::try_from(whole(steps % recorded.steps() as f64)).unwrap_or(0);
            cursor.position = (cursor.position + skipped) % recorded.steps();
        }
    }
}
