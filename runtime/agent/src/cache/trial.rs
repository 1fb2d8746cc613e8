//! Profiles a function on its live calls, in one tile after another.

use std::io;

use manx_host::counters::Counters;
use manx_host::thread;
use manx_policy::tiles::sizing::{Profile, SizeSearch, Sizes};
use manx_types::CoreSet;

use super::Function;

const MAX_COUNTED_THREADS: usize = 32;
const LINE_BYTES: usize = 64;

#[derive(Debug)]
pub(super) struct Trial {
    sizer: SizeSearch,
    pub sizes: Sizes,
    l2_kib: u32,
    stage: Stage,
}

#[derive(Debug)]
enum Stage {
    /// The tile has just changed, so this window has calls that began under the old one.
    Entering,
    Warming,
    Counting(Vec<Counters>),
}

fn count(function: &Function) -> io::Result<Vec<Counters>> {
    // The newest are handlers, and the oldest is their template.
    let threads = function.threads.iter().rev().take(MAX_COUNTED_THREADS);
    let started = threads.map(|thread| Counters::start(thread.tid));
    started.filter(|it| !matches!(it, Err(it) if it.raw_os_error() == Some(libc::ESRCH))).collect()
}

fn profile(counters: &[Counters]) -> Option<Profile> {
    let counts = Vec::from_iter(counters.iter().filter_map(|counters| counters.read().ok()));
    let total = |event: usize| counts.iter().map(|counts| counts[event]).sum::<Option<u64>>();
    let instructions = total(1).filter(|&count| count > 0)? as f64;
    let each = |event| Some(total(event)? as f64 / instructions);
    Some(Profile { cycles: each(0)?, misses: vec![each(2), each(3)] })
}

/// Flushes the cores' L2s by reading through them. Changing a mask evicts nothing, so a function
/// would otherwise go on hitting in the ways of its last, larger tile.
fn sweep_l2s(cores: CoreSet, l2_kib: u32) {
    let sweep = move || {
        let lines = vec![1_u8; l2_kib as usize * 2048];
        for core in cores.iter() {
            if thread::set_affinity(0, CoreSet::of(core)).is_ok() {
                let lines = std::hint::black_box(&lines).iter().step_by(LINE_BYTES);
                std::hint::black_box(lines.fold(0, |sum: u8, &byte| sum.wrapping_add(byte)));
            }
        }
    };
    let _ = std::thread::Builder::new().name("agent-sweep".into()).spawn(sweep);
}

impl Trial {
    /// Fails if there are no counters.
    pub fn start(
        function: &Function,
        whole: Sizes,
        slowdown: f64,
        l2_kib: u32,
    ) -> io::Result<Self> {
        count(function)?;
        let sizer = SizeSearch::new(whole.clone(), slowdown);
        Ok(Self { sizer, sizes: whole, l2_kib, stage: Stage::Entering })
    }

    /// Call this after each window of calls. Returns the best sizes once the search has ended.
    pub fn advance(&mut self, function: &Function) -> io::Result<Option<Sizes>> {
        match std::mem::replace(&mut self.stage, Stage::Warming) {
            Stage::Entering => {
                sweep_l2s(function.threads.iter().map(|it| it.last_core).collect(), self.l2_kib);
            }
            Stage::Warming => self.stage = Stage::Counting(count(function)?),
            Stage::Counting(counters) => {
                let profile =
                    profile(&counters).ok_or_else(|| io::Error::other("they count nothing"))?;
                self.sizer.record(self.sizes.clone(), profile);
                let Some(next) = self.sizer.next() else { return Ok(Some(self.sizer.best())) };
                (self.sizes, self.stage) = (next, Stage::Entering);
            }
        }
        Ok(None)
    }
}
