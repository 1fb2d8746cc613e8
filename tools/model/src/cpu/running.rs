//! Turns a stretch of a stream into cycles and traffic.

use super::pipeline::{DATA_ACCESSES, FETCHES, L3, MEMORY, Penalties, Pipeline};
use super::{Processor, instructions_per_cycle};
use crate::numbers::whole;
use crate::settings::LINE_BYTES;
use crate::stream::{Cursor, Stream};

/// A long stretch is simulated until it has had this many accesses for each line that it could
/// keep. The rest costs what the last quarter of that did.
const ACCESSES_PER_LINE: usize = 12;
/// How finely the end of a flush or of a loan is timed.
const ACCESSES_PER_LOOK: usize = 32;

pub(crate) struct Work<'a> {
    pub(crate) stream: &'a Stream,
    pub(crate) cursor: &'a mut Cursor,
    pub(crate) instructions: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    pub(crate) cycles: f64,
    pub(crate) l3_bytes: f64,
    pub(crate) memory_bytes: f64,
}

impl Cost {
    /// Of the events so far, and not yet scaled up.
    fn of(pipeline: &Pipeline<'_>, penalties: &Penalties) -> Self {
        let bytes = |place| (pipeline.counts.served_by(place) * LINE_BYTES) as f64;
        Self {
            cycles: penalties.of(&pipeline.counts),
            l3_bytes: bytes(L3),
            memory_bytes: bytes(MEMORY),
        }
    }

    fn plus(self, other: Self, times: f64) -> Self {
        Self {
            cycles: self.cycles + other.cycles * times,
            l3_bytes: self.l3_bytes + other.l3_bytes * times,
            memory_bytes: self.memory_bytes + other.memory_bytes * times,
        }
    }
}

impl Processor<'_> {
    /// For the first `flushing_cycles`, the harvest region is not to be had.
    pub(crate) fn run(&mut self, core: usize, work: Work<'_>, flushing_cycles: f64) -> Cost {
        let Work { stream, cursor, instructions } = work;
        let (sampling, speed) =
            (f64::from(self.settings.run.sampling), instructions_per_cycle(&self.settings.machine));
        let unstalled = Cost { cycles: instructions / speed, ..Cost::default() };
        let Some(per_step) = stream.instructions_per_step() else { return unstalled };
        let reach = self.l2[0].entries() + self.l3.first().map_or(0, |l3| l3.entries());
        let most = stream.detailed_steps(ACCESSES_PER_LINE, reach);
        let wanted = instructions / per_step;
        let steps = usize::try_from(whole(wanted)).unwrap_or(most).clamp(1, most);
        let (head, slice) = (steps - steps / 4, stream.steps_for(ACCESSES_PER_LOOK));

        let (mut pipeline, penalties) = self.pipeline(core, false);
        let mut done = 0;
        if flushing_cycles > 0.0 {
            pipeline.confine(|harvest| !harvest);
            while done < head
                && done as f64 * per_step / speed + penalties.of(&pipeline.counts) * sampling
                    < flushing_cycles
            {
                let more = slice.min(head - done);
                stream.feed(&mut pipeline, cursor, more);
                done += more;
            }
            pipeline.confine(|_| u32::MAX);
        }
        stream.feed(&mut pipeline, cursor, head - done);
        let early = Cost::of(&pipeline, penalties);
        stream.feed(&mut pipeline, cursor, steps - head);
        let (all, counts) = (Cost::of(&pipeline, penalties), pipeline.counts);
        self.counts += &counts;
        self.accesses += counts[FETCHES] + counts[DATA_ACCESSES];

        let stalls = match steps == most && steps > head {
            true => {
                all.plus(all.plus(early, -1.0), (wanted - steps as f64) / (steps - head) as f64)
            }
            false => Cost::default().plus(all, wanted / steps as f64),
        };
        stream.skip(cursor, wanted - steps as f64);
        unstalled.plus(stalls, sampling)
    }

    /// Runs the batch job until it has warmed the core, and then at `steady_speed`, in instructions
    /// a cycle. Returns its instructions.
    pub(crate) fn run_batch(
        &mut self,
        core: usize,
        stream: &Stream,
        cursor: &mut Cursor,
        cycles: f64,
        steady_speed: f64,
    ) -> f64 {
        let (sampling, speed) =
            (f64::from(self.settings.run.sampling), instructions_per_cycle(&self.settings.machine));
        let Some(per_step) = stream.instructions_per_step() else { return cycles * speed };
        let (most, slice) =
            (stream.steps_for(2 * self.l2[0].entries()), stream.steps_for(ACCESSES_PER_LOOK));
        let (mut pipeline, penalties) = self.pipeline(core, true);
        let (mut done, mut used) = (0, 0.0);
        while done < most && used < cycles {
            stream.feed(&mut pipeline, cursor, slice);
            done += slice;
            used = done as f64 * per_step / speed + penalties.of(&pipeline.counts) * sampling;
        }
        let counts = pipeline.counts;
        self.accesses += counts[FETCHES] + counts[DATA_ACCESSES];
        let instructions = done as f64 * per_step;
        if used > cycles {
            instructions * cycles / used
        } else {
            instructions + (cycles - used) * steady_speed
        }
    }
}
