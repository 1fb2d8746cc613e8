//! What every part of the server reads and changes: the time, the events, the tasks and the caches.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rand::SeedableRng;

use super::measuring::Meter;
use super::task::{Part, Task, TaskId};
use crate::cpu::Processor;
use crate::numbers::{Clock, Picos, Random};
use crate::scenario::Scenario;
use crate::scenario::path::Step;
use crate::settings::Settings;

/// Past this the run ends as unstable. Each takes about 300 bytes.
const MAX_TASKS: usize = 200_000;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Event {
    Arrival,
    /// Its time since its last event was spent on this.
    Resume(TaskId, Part),
    /// A lent core is its owner's again.
    Reclaimed(usize),
    /// Idle cores look at this queue.
    Steal(usize),
    AtAccelerator(TaskId),
    StageDone(TaskId),
}

pub(super) struct State<'a> {
    pub(super) scenario: &'a Scenario,
    pub(super) settings: &'a Settings,
    pub(super) clock: Clock,
    pub(super) now: Picos,
    /// The number keeps simultaneous events in order.
    events: BinaryHeap<Reverse<(Picos, u64, Event)>>,
    scheduled: u64,
    /// For the machine's own choices. Requests have their own, so all variants get the same ones.
    pub(super) random: Random,
    pub(super) tasks: Vec<Task>,
    pub(super) free_tasks: Vec<TaskId>,
    pub(super) processor: Processor<'a>,
    pub(super) meter: Meter<'a>,
}

impl<'a> State<'a> {
    pub(super) fn new(scenario: &'a Scenario, meter: Meter<'a>, seed: u64) -> Self {
        let settings = &scenario.settings;
        Self {
            scenario,
            settings,
            clock: Clock { ghz: settings.machine.ghz },
            now: 0,
            events: BinaryHeap::new(),
            scheduled: 0,
            random: Random::seed_from_u64(!seed),
            tasks: Vec::new(),
            free_tasks: Vec::new(),
            processor: Processor::new(settings, settings.machine.cores),
            meter,
        }
    }

    /// Moves the time on to the next event.
    pub(super) fn next_event(&mut self) -> Option<Event> {
        let Reverse((time, _, event)) = self.events.pop()?;
        self.meter.pass(time - self.now);
        self.now = time;
        Some(event)
    }

    pub(super) fn is_full(&self) -> bool {
        self.tasks.len() > MAX_TASKS
    }

    pub(super) fn schedule(&mut self, time: Picos, event: Event) {
        self.scheduled += 1;
        self.events.push(Reverse((time, self.scheduled, event)));
    }

    pub(super) fn after(&mut self, span: Picos, event: Event) {
        self.schedule(self.now.saturating_add(span), event);
    }

    pub(super) fn sleep(&mut self, task: TaskId, span: Picos, part: Part) {
        self.after(span, Event::Resume(task, part));
    }

    pub(super) fn add(&mut self, task: Task) -> TaskId {
        let Some(free) = self.free_tasks.pop() else {
            self.tasks.push(task);
            return self.tasks.len() - 1;
        };
        self.tasks[free] = task;
        free
    }

    pub(super) fn step_of(&self, task: TaskId) -> Option<Step> {
        let Task { service, step, end, .. } = self.tasks[task];
        self.scenario.programs[service].steps[..end].get(step).copied()
    }
}
