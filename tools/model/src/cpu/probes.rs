//! Measurements on one core, apart from any queue: steady speeds, and a trace's misses.

use std::path::Path;
use std::time::Instant;

use indexmap::IndexMap;
use serde::Serialize;

use super::pipeline;
use super::{Processor, Work, instructions_per_cycle};
use crate::ModelError;
use crate::scenario::{Program, Scenario};
use crate::settings::Settings;
use crate::stream::{Cursor, Recorded, Stream};

/// A probe runs this many instructions to warm up, and as many again to measure.
const PROBE_INSTRUCTIONS: f64 = 20e6;
const MAX_PROBE_RUNS: u64 = 64;

/// Cycles for an instruction, with the core to itself. The processor is left with their counts.
pub(super) fn warm_cycles(processor: &mut Processor<'_>, program: &Program) -> f64 {
    let (stream, instructions) = (&program.stream, program.instructions);
    let runs = crate::numbers::whole(PROBE_INSTRUCTIONS / instructions).clamp(2, MAX_PROBE_RUNS);
    let run = |number| {
        if number == runs {
            processor.start_measuring();
        }
        let cursor = &mut Cursor::new(0, number, number);
        processor.run(0, Work { stream, cursor, instructions }, 0.0).cycles
    };
    let cycles = Vec::from_iter((0..2 * runs).map(run));
    cycles[cycles.len() / 2..].iter().sum::<f64>() / runs as f64 / instructions
}

/// The first service's instructions a microsecond, when it is warm.
pub fn instructions_per_us(scenario: &Scenario) -> f64 {
    let (settings, program) = (&scenario.settings, &scenario.programs[0]);
    settings.machine.ghz * 1e3 / warm_cycles(&mut Processor::new(settings, 1), program)
}

/// The batch job's instructions, and its bytes from memory, in a cycle of its own core or a lent one.
pub(crate) fn batch_rates(scenario: &Scenario, is_lent: bool) -> (f64, f64) {
    let (stream, instructions) = (&scenario.batch_job, 10.0 * PROBE_INSTRUCTIONS);
    let cursor = &mut Cursor::new(0, 0, 0);
    Processor::new(&scenario.settings, 1).as_batch(0, is_lent, |processor| {
        let mut run = || processor.run(0, Work { stream, cursor, instructions }, 0.0);
        run();
        let cost = run();
        (instructions / cost.cycles, cost.memory_bytes / cost.cycles)
    })
}

#[derive(Debug, Serialize)]
pub struct Misses {
    pub tier: &'static str,
    pub instructions: u64,
    pub instructions_per_cycle: f64,
    pub structures: IndexMap<&'static str, Lookups>,
    pub l2_belady_hit_rate: Option<f64>,
    /// Of the host's time, once the trace is in memory.
    pub accesses_per_second: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Lookups {
    pub accesses: u64,
    pub misses: u64,
}

pub(crate) fn lookups(counts: &pipeline::Counts) -> IndexMap<&'static str, Lookups> {
    use pipeline::*;
    let beyond = |place: usize| (place + 1..=MEMORY).map(|far| counts.served_by(far)).sum();
    let (fetch_misses, data_misses) = (counts.fetch_misses(), counts.data_misses());
    let all = [
        ("l1i", counts[FETCHES], fetch_misses),
        ("l1d", counts[DATA_ACCESSES], data_misses),
        ("l2", fetch_misses + data_misses, beyond(L2)),
        ("l3", beyond(L2), beyond(L3)),
        ("pool", beyond(L3), beyond(POOL)),
        ("l1_tlb", counts[TRANSLATIONS], counts[TLB_MISSES]),
        ("l2_tlb", counts[TLB_MISSES], counts[PAGE_WALKS]),
        ("btb", counts[TAKEN_BRANCHES], counts[BTB_MISSES]),
        ("predictor", counts[BRANCHES], counts[MISPREDICTIONS]),
    ];
    all.into_iter().map(|(name, accesses, misses)| (name, Lookups { accesses, misses })).collect()
}

/// Runs a whole trace on one cold core, with no sampling.
pub fn misses(trace: &Path, settings: &Settings) -> Result<Misses, ModelError> {
    let mut settings = settings.clone();
    settings.run.sampling = 1;
    let recorded = Recorded::load(trace, 1)?;
    let (instructions, steps) = (recorded.instructions, recorded.steps());
    let (stream, mut processor) = (Stream::Recorded(recorded.into()), Processor::new(&settings, 1));
    let (mut pipeline, penalties) = processor.pipeline(0, false);
    let started = Instant::now();
    stream.feed(&mut pipeline, &mut Cursor::unmoved(), steps);
    let (seconds, counts) = (started.elapsed().as_secs_f64(), pipeline.counts);
    let cycles =
        instructions as f64 / instructions_per_cycle(&settings.machine) + penalties.of(&counts);
    let mut structures = lookups(&counts);
    structures.retain(|name, _| settings.has_structure(name));
    Ok(Misses {
        tier: "model",
        instructions,
        instructions_per_cycle: instructions as f64 / cycles,
        accesses_per_second: (structures["l1i"].accesses + structures["l1d"].accesses) as f64
            / seconds,
        structures,
        l2_belady_hit_rate: processor.best_l2_hit_rate(),
    })
}
