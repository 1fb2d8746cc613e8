//! The accelerators' hardware: queues, processing elements, dispatchers, DMA engines and a manager.

use std::collections::{BTreeMap, VecDeque};

use super::task::TaskId;
use crate::numbers::{Clock, Picos, from_us};
use crate::settings::{Accelerator, Accelerators, Settings};

/// One for each kind of accelerator.
const UNITS: usize = Accelerator::Ldb as usize + 1;

#[derive(Clone, Copy, Debug)]
pub(super) struct Job {
    pub(super) task: TaskId,
    pub(super) accelerator: Accelerator,
    pub(super) tenant: usize,
    pub(super) deadline: Picos,
}

#[derive(Clone, Debug, Default)]
struct Unit {
    /// By deadline, if those are used, and then by arrival.
    input: BTreeMap<(Picos, u64), Job>,
    overflow: VecDeque<Job>,
    /// The tenant whose state each free element holds.
    free_elements: Vec<Option<usize>>,
    /// When each entry of the output queue will have left.
    output: VecDeque<Picos>,
    dispatcher_free_at: Picos,
}

pub(super) enum Admission {
    Queued,
    Overflowed,
    Full,
}

pub(super) struct Ensemble<'a> {
    settings: &'a Accelerators,
    clock: Clock,
    units: Vec<Unit>,
    arrivals: u64,
    engines_free_at: Vec<Picos>,
    manager_free_at: Picos,
}

impl<'a> Ensemble<'a> {
    pub(super) fn new(all: &'a Settings) -> Self {
        let settings = &all.accelerators;
        let unit =
            Unit { free_elements: vec![None; settings.elements as usize], ..Unit::default() };
        Self {
            settings,
            clock: Clock { ghz: all.machine.ghz },
            units: vec![unit; UNITS],
            arrivals: 0,
            engines_free_at: vec![0; settings.dma_engines as usize],
            manager_free_at: 0,
        }
    }

    /// With one queue, the first unit's has the room of all nine.
    fn queue_of(&self, accelerator: Accelerator) -> (usize, usize) {
        if self.settings.one_queue { (0, UNITS) } else { (accelerator as usize, 1) }
    }

    fn insert(&mut self, queue: usize, job: Job) {
        self.arrivals += 1;
        let urgency = if self.settings.deadlines { job.deadline } else { 0 };
        self.units[queue].input.insert((urgency, self.arrivals), job);
    }

    pub(super) fn offer(&mut self, job: Job) -> Admission {
        let (queue, size) = self.queue_of(job.accelerator);
        let unit = &mut self.units[queue];
        if unit.input.len() < size * self.settings.queue_entries as usize {
            self.insert(queue, job);
            Admission::Queued
        } else if unit.overflow.len() < size * self.settings.overflow_entries as usize {
            unit.overflow.push_back(job);
            Admission::Overflowed
        } else {
            Admission::Full
        }
    }

    /// The head of this accelerator's queue, if it has an element, and whether that needs clearing.
    pub(super) fn next_job(&mut self, accelerator: Accelerator) -> Option<(Job, bool)> {
        let (queue, _) = self.queue_of(accelerator);
        let job = *self.units[queue].input.first_key_value()?.1;
        let elements = &mut self.units[job.accelerator as usize].free_elements;
        let own = elements.iter().position(|&tenant| tenant == Some(job.tenant));
        let last = elements.swap_remove(own.or(elements.len().checked_sub(1))?);
        self.units[queue].input.pop_first();
        if let Some(moved) = self.units[queue].overflow.pop_front() {
            self.insert(queue, moved);
        }
        Some((job, last.is_some_and(|tenant| tenant != job.tenant)))
    }

    /// Frees the job's element, or says when the output queue will have room for its result.
    pub(super) fn complete(
        &mut self,
        accelerator: Accelerator,
        tenant: usize,
        now: Picos,
    ) -> Result<(), Picos> {
        let unit = &mut self.units[accelerator as usize];
        while unit.output.front().is_some_and(|&gone| gone <= now) {
            unit.output.pop_front();
        }
        if unit.output.len() >= self.settings.queue_entries as usize {
            return Err(unit.output[0]);
        }
        unit.free_elements.push(Some(tenant));
        Ok(())
    }

    /// Returns when the data has arrived.
    pub(super) fn copy(&mut self, bytes: f64, from: Picos) -> Picos {
        let engine = self.engines_free_at.iter_mut().min().expect("there is one");
        let cycles = self.settings.dma_cycles + bytes / self.settings.dma_bytes;
        *engine = from.max(*engine).saturating_add(self.clock.span(cycles));
        *engine
    }

    /// The output dispatcher runs an instruction a cycle, and then has the result copied on.
    pub(super) fn send_on(
        &mut self,
        source: Accelerator,
        cycles: f64,
        bytes: f64,
        now: Picos,
    ) -> Picos {
        let free_at = &mut self.units[source as usize].dispatcher_free_at;
        *free_at = now.max(*free_at).saturating_add(self.clock.span(cycles));
        let decided = *free_at;
        let gone = self.copy(bytes, decided);
        self.units[source as usize].output.push_back(gone);
        gone
    }

    /// Returns when the manager has dealt with an interrupt that is raised now.
    pub(super) fn manage(&mut self, now: Picos) -> Picos {
        self.manager_free_at =
            now.max(self.manager_free_at).saturating_add(from_us(self.settings.manager_us));
        self.manager_free_at
    }
}
