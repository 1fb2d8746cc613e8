//! Takes a task through a trace: who moves it from one stage to the next, and where each runs.

use super::ensemble::{Admission, Job};
use super::task::{Part, TaskId};
use super::{Event, Server};
use crate::numbers::from_ns;
use crate::scenario::path::{Accelerator, Step};
use crate::scenario::settings::Orchestration;

// An output dispatcher's instructions, from §6.6.4.
const PLAIN: f64 = 15.0;
const BRANCH: f64 = 7.0;
const TRANSFORM: f64 = 12.0;
const END_OF_TRACE: f64 = 16.0;
/// `accelerators.cycles` are for a message of this size, and half of them do not depend on it.
const USUAL_MESSAGE_BYTES: f64 = 2048.0;

/// Where a task is among the accelerators.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Passage {
    /// Whose output queue holds its data.
    at: Option<Accelerator>,
    /// It counts towards its tenant's limit.
    is_counted: bool,
    /// A core must make its next move, or run its next stage.
    needs_core: bool,
    falls_back: bool,
    interrupt_cycles: f64,
    /// What lies between its last stage and its next.
    branches: f64,
    transforms: bool,
    loads_trace: bool,
}

impl Passage {
    pub(super) fn note(&mut self, step: Step) {
        self.branches += f64::from(step == Step::Branch);
        self.transforms |= step == Step::Transform;
        self.loads_trace |= step == Step::NextTrace;
    }

    pub(super) fn take_interrupt_cycles(&mut self) -> f64 {
        std::mem::take(&mut self.interrupt_cycles)
    }
}

impl Server<'_> {
    /// On a core.
    fn stage_cycles(&self, task: TaskId, accelerator: Accelerator) -> f64 {
        let size = self.tasks[task].message_bytes / USUAL_MESSAGE_BYTES;
        self.settings.accelerators.cycles[&accelerator] * (1.0 + size) / 2.0
    }

    /// Whether the hardware can bring it to `next` with no core.
    fn can_chain(&self, task: TaskId, next: Accelerator) -> bool {
        let (flow, task) = (&self.settings.accelerators, &self.tasks[task]);
        let Passage { at, branches, transforms, .. } = task.passage;
        let is_large = at.is_some() && task.message_bytes > flow.entry_kib * 1024.0;
        let can_glue = (flow.branches || branches == 0.0) && (flow.transforms || !transforms);
        match flow.orchestration {
            Orchestration::None | Orchestration::Cpu => false,
            Orchestration::Pairs => {
                at.is_some_and(|at| flow.pairs.contains(&[at, next]))
                    && branches == 0.0
                    && !transforms
            }
            Orchestration::Manager => can_glue,
            Orchestration::Direct => can_glue && (flow.transforms || !is_large),
        }
    }

    /// Returns whether the task can take another step at once.
    pub(super) fn stage(&mut self, id: TaskId, next: Accelerator) -> bool {
        let (flow, now) = (&self.settings.accelerators, self.now);
        let passage = self.tasks[id].passage;
        let is_software = flow.orchestration == Orchestration::None || passage.falls_back;
        let needs_core = is_software || passage.needs_core || !self.can_chain(id, next);
        if needs_core && !self.bring_to_core(id) {
            return false;
        }
        let (tenant, bytes) = (self.tasks[id].function, self.tasks[id].message_bytes);
        let is_over_limit =
            !passage.is_counted && (1..=self.ensemble.traces[tenant]).contains(&flow.tenant_limit);
        if is_software || is_over_limit {
            self.tasks[id].passage.falls_back = true;
            if self.hold_core(id) {
                self.meter.window.fallbacks += u64::from(flow.orchestration != Orchestration::None);
                (self.tasks[id].passage, self.tasks[id].step) =
                    (Passage::default(), self.tasks[id].step + 1);
                self.sleep(id, self.clock.span(self.stage_cycles(id, next)), Part::Tax);
            }
            return false;
        }
        self.ensemble.traces[tenant] += u32::from(!passage.is_counted);
        let glue = passage.branches * BRANCH
            + f64::from(passage.transforms) * TRANSFORM * (bytes / USUAL_MESSAGE_BYTES).ceil();
        let loading = self.clock.span(f64::from(passage.loads_trace) * flow.trace_memory_cycles);
        let mut arrival = match passage.at {
            Some(source) => self.ensemble.send_on(source, PLAIN + glue, bytes, now),
            None => self.ensemble.copy(bytes, now),
        };
        if flow.orchestration == Orchestration::Manager && passage.at.is_some() {
            // The result went to memory, and is fetched again on the manager's word.
            arrival = self
                .ensemble
                .manage(now)
                .saturating_add(arrival - now)
                .max(self.ensemble.copy(bytes, arrival));
        }
        self.tasks[id].passage = Passage { is_counted: true, ..Passage::default() };
        self.release_core(id);
        self.schedule(arrival.saturating_add(loading), Event::AtAccelerator(id));
        false
    }

    /// Returns true once the task is on a core, with its data in memory.
    pub(super) fn bring_to_core(&mut self, id: TaskId) -> bool {
        let (flow, now) = (&self.settings.accelerators, self.now);
        let Some(source) = self.tasks[id].passage.at else { return self.hold_core(id) };
        let mut arrival =
            self.ensemble.send_on(source, PLAIN + END_OF_TRACE, self.tasks[id].message_bytes, now);
        if flow.orchestration == Orchestration::Manager {
            arrival = arrival.max(self.ensemble.manage(now));
        }
        // A trace that ends, and a queue that is polled, need no interrupt.
        let is_polled = match flow.orchestration {
            Orchestration::Direct => self.step_of(id) == Some(Step::Cpu),
            other => other == Orchestration::Pairs,
        };
        let interrupt_cycles = if is_polled { 0.0 } else { flow.interrupt_cycles };
        self.uncount(id);
        self.tasks[id].passage =
            Passage { needs_core: true, interrupt_cycles, ..Passage::default() };
        self.schedule(
            arrival.saturating_add(self.clock.span(flow.notify_cycles)),
            Event::Resume(id, Part::Orchestration),
        );
        false
    }

    fn uncount(&mut self, id: TaskId) {
        let task = &mut self.tasks[id];
        self.ensemble.traces[task.function] -= u32::from(task.passage.is_counted);
        task.passage = Passage::default();
    }

    /// Its message has been sent, so nothing waits for the last stage's completion.
    pub(super) fn leave_accelerators(&mut self, id: TaskId) {
        if self.tasks[id].passage.at.is_some()
            && self.settings.accelerators.orchestration == Orchestration::Manager
        {
            self.ensemble.manage(self.now);
        }
        self.uncount(id);
    }

    fn accelerator_of(&self, task: TaskId) -> Accelerator {
        match self.step_of(task) {
            Some(
                Step::Stage(accelerator)
                | Step::IfCompressed(accelerator)
                | Step::IfPlain(accelerator),
            ) => accelerator,
            _ => unreachable!("it stays at its stage until that is done"),
        }
    }

    pub(super) fn reach_accelerator(&mut self, task: TaskId) {
        self.tasks[task].charge(Part::Orchestration, self.now);
        let (accelerator, tenant, deadline) =
            (self.accelerator_of(task), self.tasks[task].function, self.tasks[task].deadline);
        match self.ensemble.offer(Job { task, accelerator, tenant, deadline }) {
            Admission::Queued => {}
            Admission::Overflowed => self.meter.window.accelerator_overflows += 1,
            Admission::Full => {
                self.uncount(task);
                self.tasks[task].passage.falls_back = true;
                self.tasks[task].passage.interrupt_cycles =
                    self.settings.accelerators.interrupt_cycles;
                self.sleep(task, 0, Part::Orchestration);
            }
        }
        self.feed_elements(accelerator);
    }

    fn feed_elements(&mut self, queue: Accelerator) {
        let flow = &self.settings.accelerators;
        while let Some((Job { task, accelerator, .. }, must_clear)) = self.ensemble.next_job(queue)
        {
            self.tasks[task].charge(Part::AcceleratorQueue, self.now);
            let loading =
                from_ns(flow.load_ns + self.tasks[task].message_bytes / flow.load_gb_per_second);
            let cycles = self.stage_cycles(task, accelerator) / flow.speedup[&accelerator];
            let span = self.clock.span(cycles + f64::from(must_clear) * flow.clear_cycles);
            self.after(loading.saturating_add(span), Event::StageDone(task));
        }
    }

    pub(super) fn finish_stage(&mut self, task: TaskId) {
        let accelerator = self.accelerator_of(task);
        if let Err(later) = self.ensemble.complete(accelerator, self.tasks[task].function, self.now)
        {
            return self.schedule(later, Event::StageDone(task));
        }
        self.tasks[task].step += 1;
        self.tasks[task].passage.at = Some(accelerator);
        self.feed_elements(accelerator);
        self.resume(task, Part::Accelerator);
    }
}
