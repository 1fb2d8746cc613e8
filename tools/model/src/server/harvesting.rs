//! Lending idle cores to the batch job, and taking them back.

use super::{Event, Server};
use crate::cpu::probes;
use crate::numbers::{Picos, from_us};
use crate::scenario::Scenario;
use crate::scenario::settings::{Flush, Lend};
use crate::stream::Cursor;

/// No service has this address space.
const BATCH_FUNCTION: usize = 1 << 20;

/// The services' requests to memory still get through.
const MOST_BANDWIDTH: f64 = 0.95;

/// It always has work.
pub(super) struct Batch {
    cursor: Cursor,
    /// Instructions a cycle, once warm.
    pub(super) own_speed: f64,
    lent_speed: f64,
    /// The share of the memory's bandwidth that it wants for each core.
    appetite: f64,
}

impl Batch {
    pub(super) fn new(scenario: &Scenario, seed: u64) -> Self {
        let (settings, memory) = (&scenario.settings, &scenario.settings.memory);
        let rates = |is_lent| {
            if settings.has_batch_job() {
                probes::batch_rates(scenario, is_lent)
            } else {
                (0.0, 0.0)
            }
        };
        let ((own_speed, _), (lent_speed, bytes)) = (rates(false), rates(true));
        let appetite =
            bytes * settings.machine.ghz / memory.gb_per_second / f64::from(memory.controllers);
        Self { cursor: Cursor::new(BATCH_FUNCTION, 0, seed), own_speed, lent_speed, appetite }
    }

    /// The share of the memory's bandwidth that it takes on this many cores.
    pub(super) fn memory_load(&self, cores: f64) -> f64 {
        (cores * self.appetite).min(MOST_BANDWIDTH)
    }

    /// On more cores than this, it waits for memory.
    pub(super) fn fed_cores(&self) -> f64 {
        MOST_BANDWIDTH / self.appetite
    }
}

impl Server<'_> {
    /// Keeps enough cores for the tasks that are ready, and for the buffer, and lends the rest.
    pub(super) fn balance(&mut self, number: usize) {
        let (harvest, queue) = (&self.settings.harvest, &self.queues[number]);
        let spare = harvest.buffer_cores as usize;
        let blocked = match harvest.lend {
            Lend::Never => return,
            Lend::Completion => queue.residents.saturating_sub(queue.load()),
            Lend::Blocking => 0,
        };
        let (wanted, idle) = (queue.ready.len() + spare, queue.idle.len());
        for _ in (idle + queue.returning..wanted).take(queue.lent.len()) {
            self.reclaim(number);
        }
        for _ in wanted + blocked..idle {
            self.lend(number);
        }
    }

    /// Moving a core from one virtual machine to another, without the flush.
    fn reassignment(&self) -> Picos {
        let (scheduler, harvest) = (&self.settings.scheduler, &self.settings.harvest);
        let hypervisor = if scheduler.hardware { 0 } else { from_us(harvest.hypervisor_us) };
        let switch = match scheduler.hardware_switch {
            true => self.clock.span(scheduler.hardware_switch_cycles),
            false => from_us(harvest.vm_switch_us),
        };
        hypervisor.saturating_add(switch)
    }

    /// Always the worst case, so that its length tells nothing.
    fn flush_time(&self) -> Picos {
        let harvest = &self.settings.harvest;
        let share = if harvest.regions { harvest.region_share } else { 1.0 };
        match harvest.flush {
            Flush::None => 0,
            Flush::Software => from_us(harvest.software_flush_us * share),
            Flush::Hardware => self.clock.span(2.0 * share * harvest.hardware_flush_cycles),
        }
    }

    fn lend(&mut self, queue: usize) {
        let Some(core) = self.queues[queue].idle.pop_front() else { return };
        self.queues[queue].lent.push(core);
        self.processor.flush(core);
        self.cores[core].lent_from =
            self.now.saturating_add(self.reassignment()).saturating_add(self.flush_time());
        self.meter.window.loans += 1;
        self.meter.batch_cores += 1.0;
    }

    /// The latest loan has most of the owner's state left, if it has begun. Otherwise the oldest
    /// is soonest back.
    fn reclaim(&mut self, number: usize) {
        let queue = &mut self.queues[number];
        let begun = queue.lent.iter().rposition(|&core| self.cores[core].lent_from <= self.now);
        let core = queue.lent.remove(begun.unwrap_or(0));
        queue.returning += 1;
        self.meter.batch_cores -= 1.0;
        self.settle(core);
        self.processor.flush(core);
        // A loan that has not begun must first be completed, except for a flush of its region.
        let skipped = if self.settings.harvest.regions { self.flush_time() } else { 0 };
        let free = self.now.max(self.cores[core].lent_from.saturating_sub(skipped));
        let switched = free.saturating_add(self.reassignment());
        let flushed_at = switched.saturating_add(self.flush_time());
        (self.cores[core].wanted_at, self.cores[core].flushed_at) = (self.now, flushed_at);
        // With regions, the owner starts at once in the rest of each structure.
        self.schedule(
            if self.settings.harvest.regions { switched } else { flushed_at },
            Event::Reclaimed(core),
        );
    }

    pub(super) fn finish_reclaim(&mut self, core: usize) {
        let queue = core / self.settings.cores_per_queue() as usize;
        self.cores[core].reclaimed_at = self.now;
        self.queues[queue].returning -= 1;
        self.queues[queue].idle.push_back(core);
        self.dispatch(queue);
    }

    /// Runs the batch job's time on a lent core, up to now.
    fn settle(&mut self, core: usize) {
        let span = self.now.saturating_sub(self.cores[core].lent_from);
        self.cores[core].lent_from += span;
        let (job, Batch { cursor, lent_speed, .. }) = (&self.scenario.batch_job, &mut self.batch);
        let cycles = self.clock.cycles(span);
        let run = |processor: &mut crate::cpu::Processor<'_>| {
            processor.run_batch(core, job, cursor, cycles, *lent_speed)
        };
        self.meter.window.batch_instructions += self.processor.as_batch(core, true, run);
        self.meter.window.lent += span as f64;
    }

    pub(super) fn settle_loans(&mut self) {
        let lent = Vec::from_iter(self.queues.iter().flat_map(|queue| &queue.lent).copied());
        lent.into_iter().for_each(|core| self.settle(core));
    }
}
