//! Takes a task through a trace: who moves it from one stage to the next, and where each runs.

use super::ensemble::{Admission, Ensemble, Job};
use super::scheduling::Scheduler;
use super::state::{Event, State};
use super::task::{Part, Task, TaskId};
use crate::numbers::from_ns;
use crate::scenario::path::Step;
use crate::settings::{Accelerator, Accelerators, Orchestration, Settings};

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

fn accelerator_of(state: &State<'_>, task: TaskId) -> Accelerator {
    match state.step_of(task) {
        Some(
            Step::Stage(accelerator) | Step::IfCompressed(accelerator) | Step::IfPlain(accelerator),
        ) => accelerator,
        _ => unreachable!("it stays at its stage until that is done"),
    }
}

pub(super) struct Offloader<'a> {
    settings: &'a Accelerators,
    ensemble: Ensemble<'a>,
    /// How many traces each tenant has in the accelerators.
    traces: Vec<u32>,
}

impl<'a> Offloader<'a> {
    pub(super) fn new(all: &'a Settings, tenants: usize) -> Self {
        Self { settings: &all.accelerators, ensemble: Ensemble::new(all), traces: vec![0; tenants] }
    }

    /// On a core.
    fn stage_cycles(&self, task: &Task, accelerator: Accelerator) -> f64 {
        let size = task.message_bytes / USUAL_MESSAGE_BYTES;
        self.settings.cycles[&accelerator] * (1.0 + size) / 2.0
    }

    /// Whether the hardware can bring it to `next` with no core.
    fn can_chain(&self, task: &Task, next: Accelerator) -> bool {
        let flow = self.settings;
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

    /// Starts the task towards its next stage. An event takes it on from there.
    pub(super) fn stage(
        &mut self,
        state: &mut State<'_>,
        scheduler: &mut Scheduler,
        id: TaskId,
        next: Accelerator,
    ) {
        let (flow, now) = (self.settings, state.now);
        let passage = state.tasks[id].passage;
        let is_software = flow.orchestration == Orchestration::None || passage.falls_back;
        let needs_core =
            is_software || passage.needs_core || !self.can_chain(&state.tasks[id], next);
        if needs_core && !self.bring_to_core(state, scheduler, id) {
            return;
        }
        let (tenant, bytes) = (state.tasks[id].function, state.tasks[id].message_bytes);
        let is_over_limit =
            !passage.is_counted && (1..=self.traces[tenant]).contains(&flow.tenant_limit);
        if is_software || is_over_limit {
            state.tasks[id].passage.falls_back = true;
            if scheduler.hold_core(state, id) {
                state.meter.window.fallbacks +=
                    u64::from(flow.orchestration != Orchestration::None);
                (state.tasks[id].passage, state.tasks[id].step) =
                    (Passage::default(), state.tasks[id].step + 1);
                state.sleep(
                    id,
                    state.clock.span(self.stage_cycles(&state.tasks[id], next)),
                    Part::Tax,
                );
            }
            return;
        }
        self.traces[tenant] += u32::from(!passage.is_counted);
        let glue = passage.branches * BRANCH
            + f64::from(passage.transforms) * TRANSFORM * (bytes / USUAL_MESSAGE_BYTES).ceil();
        let loading = state.clock.span(f64::from(passage.loads_trace) * flow.trace_memory_cycles);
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
        state.tasks[id].passage = Passage { is_counted: true, ..Passage::default() };
        scheduler.release_core(state, id);
        state.schedule(arrival.saturating_add(loading), Event::AtAccelerator(id));
    }

    /// Returns true once the task is on a core, with its data in memory.
    pub(super) fn bring_to_core(
        &mut self,
        state: &mut State<'_>,
        scheduler: &mut Scheduler,
        id: TaskId,
    ) -> bool {
        let (flow, now) = (self.settings, state.now);
        let Some(source) = state.tasks[id].passage.at else {
            return scheduler.hold_core(state, id);
        };
        let mut arrival =
            self.ensemble.send_on(source, PLAIN + END_OF_TRACE, state.tasks[id].message_bytes, now);
        if flow.orchestration == Orchestration::Manager {
            arrival = arrival.max(self.ensemble.manage(now));
        }
        // A trace that ends, and a queue that is polled, need no interrupt.
        let is_polled = match flow.orchestration {
            Orchestration::Direct => state.step_of(id) == Some(Step::Cpu),
            other => other == Orchestration::Pairs,
        };
        let interrupt_cycles = if is_polled { 0.0 } else { flow.interrupt_cycles };
        self.uncount(&mut state.tasks[id]);
        state.tasks[id].passage =
            Passage { needs_core: true, interrupt_cycles, ..Passage::default() };
        state.schedule(
            arrival.saturating_add(state.clock.span(flow.notify_cycles)),
            Event::Resume(id, Part::Orchestration),
        );
        false
    }

    fn uncount(&mut self, task: &mut Task) {
        self.traces[task.function] -= u32::from(task.passage.is_counted);
        task.passage = Passage::default();
    }

    /// Its message has been sent, so nothing waits for the last stage's completion.
    pub(super) fn leave_accelerators(&mut self, state: &mut State<'_>, id: TaskId) {
        if state.tasks[id].passage.at.is_some()
            && self.settings.orchestration == Orchestration::Manager
        {
            self.ensemble.manage(state.now);
        }
        self.uncount(&mut state.tasks[id]);
    }

    pub(super) fn reach_accelerator(&mut self, state: &mut State<'_>, task: TaskId) {
        state.tasks[task].charge(Part::Orchestration, state.now);
        let (accelerator, tenant, deadline) =
            (accelerator_of(state, task), state.tasks[task].function, state.tasks[task].deadline);
        match self.ensemble.offer(Job { task, accelerator, tenant, deadline }) {
            Admission::Queued => {}
            Admission::Overflowed => state.meter.window.accelerator_overflows += 1,
            Admission::Full => {
                self.uncount(&mut state.tasks[task]);
                state.tasks[task].passage.falls_back = true;
                state.tasks[task].passage.interrupt_cycles = self.settings.interrupt_cycles;
                state.sleep(task, 0, Part::Orchestration);
            }
        }
        self.feed_elements(state, accelerator);
    }

    fn feed_elements(&mut self, state: &mut State<'_>, queue: Accelerator) {
        let flow = self.settings;
        while let Some((Job { task, accelerator, .. }, must_clear)) = self.ensemble.next_job(queue)
        {
            state.tasks[task].charge(Part::AcceleratorQueue, state.now);
            let loading =
                from_ns(flow.load_ns + state.tasks[task].message_bytes / flow.load_gb_per_second);
            let cycles =
                self.stage_cycles(&state.tasks[task], accelerator) / flow.speedup[&accelerator];
            let span = state.clock.span(cycles + f64::from(must_clear) * flow.clear_cycles);
            state.after(loading.saturating_add(span), Event::StageDone(task));
        }
    }

    /// Returns false if the task must wait for room in the output queue.
    pub(super) fn finish_stage(&mut self, state: &mut State<'_>, task: TaskId) -> bool {
        let accelerator = accelerator_of(state, task);
        if let Err(later) =
            self.ensemble.complete(accelerator, state.tasks[task].function, state.now)
        {
            state.schedule(later, Event::StageDone(task));
            return false;
        }
        state.tasks[task].step += 1;
        state.tasks[task].passage.at = Some(accelerator);
        self.feed_elements(state, accelerator);
        true
    }
}
