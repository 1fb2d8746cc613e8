//! Lending idle cores to the batch job, and taking them back.

use super::queue::Queue;
use super::state::{Event, State};
use crate::cpu::probes;
use crate::numbers::{Picos, from_us};
use crate::scenario::Scenario;
use crate::settings::{Flush, Lend};
use crate::stream::Cursor;

/// No service has this address space.
const BATCH_FUNCTION: usize = 1 << 20;

/// The services' requests to memory still get through.
const MOST_BANDWIDTH: f64 = 0.95;

/// A core's latest loan.
#[derive(Clone, Debug, Default)]
struct Loan {
    /// When the batch job began, or will begin, to run on the core.
    lent_from: Picos,
    /// When the reclaim began, and when it ended.
    wanted_at: Picos,
    reclaimed_at: Picos,
    /// When the core's harvest region is the owner's again.
    flushed_at: Picos,
}

pub(super) struct Lender {
    /// By core.
    loans: Vec<Loan>,
    /// By queue: the cores that are lent, and how many more are on their way back.
    lent: Vec<Vec<usize>>,
    returning: Vec<usize>,
    /// Of the batch job, which always has work.
    cursor: Cursor,
    /// Its instructions a cycle, once warm.
    pub(super) own_speed: f64,
    lent_speed: f64,
    /// The share of the memory's bandwidth that it wants for each core.
    bandwidth_per_core: f64,
}

/// Moving a core from one virtual machine to another, without the flush.
fn reassignment(state: &State<'_>) -> Picos {
    let (scheduler, harvest) = (&state.settings.scheduler, &state.settings.harvest);
    let hypervisor = if scheduler.hardware { 0 } else { from_us(harvest.hypervisor_us) };
    let switch = match scheduler.hardware_switch {
        true => state.clock.span(scheduler.hardware_switch_cycles),
        false => from_us(harvest.vm_switch_us),
    };
    hypervisor.saturating_add(switch)
}

/// Always the worst case, so that its length tells nothing.
fn flush_time(state: &State<'_>) -> Picos {
    let harvest = &state.settings.harvest;
    let share = if harvest.regions { harvest.region_share } else { 1.0 };
    match harvest.flush {
        Flush::None => 0,
        Flush::Software => from_us(harvest.software_flush_us * share),
        Flush::Hardware => state.clock.span(2.0 * share * harvest.hardware_flush_cycles),
    }
}

impl Lender {
    pub(super) fn new(scenario: &Scenario, seed: u64) -> Self {
        let (settings, memory) = (&scenario.settings, &scenario.settings.memory);
        let rates = |is_lent| match settings.has_batch_job() {
            true => probes::batch_rates(scenario, is_lent),
            false => (0.0, 0.0),
        };
        let ((own_speed, _), (lent_speed, bytes)) = (rates(false), rates(true));
        Self {
            loans: vec![Loan::default(); settings.primary_cores() as usize],
            lent: vec![Vec::new(); settings.queues() as usize],
            returning: vec![0; settings.queues() as usize],
            cursor: Cursor::new(BATCH_FUNCTION, 0, seed),
            own_speed,
            lent_speed,
            bandwidth_per_core: bytes * settings.machine.ghz
                / memory.gb_per_second
                / f64::from(memory.controllers),
        }
    }

    /// The share of the memory's bandwidth that the batch job takes on this many cores.
    pub(super) fn memory_load(&self, cores: f64) -> f64 {
        (cores * self.bandwidth_per_core).min(MOST_BANDWIDTH)
    }

    /// On more cores than this, the batch job waits for memory.
    pub(super) fn fed_cores(&self) -> f64 {
        MOST_BANDWIDTH / self.bandwidth_per_core
    }

    /// When the core's reclaim began, if that has just ended. Otherwise `now`.
    pub(super) fn reclaim_start(&self, core: usize, now: Picos) -> Picos {
        let loan = &self.loans[core];
        if loan.reclaimed_at == now { loan.wanted_at } else { now }
    }

    pub(super) fn flush_left(&self, core: usize, now: Picos) -> Picos {
        self.loans[core].flushed_at.saturating_sub(now)
    }

    /// Keeps enough cores for the tasks that are ready, and for the buffer, and lends the rest.
    pub(super) fn balance(&mut self, state: &mut State<'_>, number: usize, queue: &mut Queue) {
        let harvest = &state.settings.harvest;
        let blocked = match harvest.lend {
            Lend::Never => return,
            Lend::Completion => queue.residents.saturating_sub(queue.load()),
            Lend::Blocking => 0,
        };
        let (wanted, idle) = (queue.ready.len() + harvest.buffer_cores as usize, queue.idle.len());
        for _ in (idle + self.returning[number]..wanted).take(self.lent[number].len()) {
            self.reclaim(state, number);
        }
        for core in queue.idle.drain(..idle.saturating_sub(wanted + blocked)) {
            self.lend(state, number, core);
        }
    }

    fn lend(&mut self, state: &mut State<'_>, queue: usize, core: usize) {
        self.lent[queue].push(core);
        state.processor.flush(core);
        self.loans[core].lent_from =
            state.now.saturating_add(reassignment(state)).saturating_add(flush_time(state));
        state.meter.window.loans += 1;
        state.meter.batch_cores += 1.0;
    }

    /// The latest loan has most of the owner's state left, if it has begun. Otherwise the oldest
    /// is soonest back.
    fn reclaim(&mut self, state: &mut State<'_>, queue: usize) {
        let lent = &mut self.lent[queue];
        let begun = lent.iter().rposition(|&core| self.loans[core].lent_from <= state.now);
        let core = lent.remove(begun.unwrap_or(0));
        self.returning[queue] += 1;
        state.meter.batch_cores -= 1.0;
        self.settle(state, core);
        state.processor.flush(core);
        let (loan, has_regions) = (&mut self.loans[core], state.settings.harvest.regions);
        // A loan that has not begun must first be completed, except for a flush of its region.
        let skipped = if has_regions { flush_time(state) } else { 0 };
        let free = state.now.max(loan.lent_from.saturating_sub(skipped));
        let switched = free.saturating_add(reassignment(state));
        loan.wanted_at = state.now;
        loan.flushed_at = switched.saturating_add(flush_time(state));
        // With regions, the owner starts at once in the rest of each structure.
        let usable = if has_regions { switched } else { loan.flushed_at };
        state.schedule(usable, Event::Reclaimed(core));
    }

    pub(super) fn finish_reclaim(&mut self, queue: usize, core: usize, now: Picos) {
        self.loans[core].reclaimed_at = now;
        self.returning[queue] -= 1;
    }

    /// Runs the batch job's time on a lent core, up to now.
    fn settle(&mut self, state: &mut State<'_>, core: usize) {
        let span = state.now.saturating_sub(self.loans[core].lent_from);
        self.loans[core].lent_from += span;
        let (job, cycles) = (&state.scenario.batch_job, state.clock.cycles(span));
        state.meter.window.batch_instructions +=
            state.processor.as_batch(core, true, |processor| {
                processor.run_batch(core, job, &mut self.cursor, cycles, self.lent_speed)
            });
        state.meter.window.lent += span as f64;
    }

    pub(super) fn settle_loans(&mut self, state: &mut State<'_>) {
        self.lent.concat().into_iter().for_each(|core| self.settle(state, core));
    }
}
