//! Request queues, and what it costs to put a task on a core.

use std::collections::VecDeque;

use super::task::{Part, Role, TaskId};
use super::{Event, Server};
use crate::numbers::{Picos, from_us};
use crate::scenario::settings::{Partitioning, Placement, Settings};

#[derive(Clone, Debug, Default)]
pub(super) struct Core {
    /// When the batch job began, or will begin, to run on it.
    pub(super) lent_from: Picos,
    /// When its last reclaim began.
    pub(super) wanted_at: Picos,
    pub(super) reclaimed_at: Picos,
    /// When its harvest region is the owner's again.
    pub(super) flushed_at: Picos,
    /// What it adds to the meter's share of bits at full voltage.
    awake: f64,
}

/// A village's, a cluster's, a virtual machine's or one core's.
#[derive(Clone, Debug, Default)]
pub(super) struct Queue {
    pub(super) ready: VecDeque<TaskId>,
    /// The longest idle first.
    pub(super) idle: VecDeque<usize>,
    pub(super) lent: Vec<usize>,
    pub(super) returning: usize,
    pub(super) busy: usize,
    /// Requests that are ready, running or blocked.
    pub(super) residents: usize,
    /// The room for those in hardware. The rest overflow to memory.
    entries: usize,
    overflowed: VecDeque<TaskId>,
    dispatcher_free_at: Picos,
    pub(super) expected_free: Picos,
    is_watched: bool,
}

impl Queue {
    pub(super) fn load(&self) -> usize {
        self.busy + self.ready.len()
    }
}

/// The chunks of the hardware queue are dealt out in proportion to cores.
pub(super) fn queues(settings: &Settings) -> Vec<Queue> {
    let (scheduler, width) = (&settings.scheduler, settings.cores_per_queue() as usize);
    let (count, chunks) = (settings.queues() as usize, scheduler.chunks as usize);
    let for_batch = (chunks * settings.harvest.cores as usize / settings.machine.cores as usize)
        .max(settings.has_batch_job().into());
    let chunks = chunks.saturating_sub(for_batch).max(count);
    let queue = |number: usize| Queue {
        idle: (number * width..(number + 1) * width).collect(),
        entries: match scheduler.hardware_queue {
            true => {
                (chunks / count + usize::from(number < chunks % count))
                    * scheduler.chunk_entries as usize
            }
            false => usize::MAX,
        },
        ..Queue::default()
    };
    (0..count).map(queue).collect()
}

impl Server<'_> {
    /// Gives the task an entry, unless both the queue and its overflow are full.
    pub(super) fn admit(&mut self, task: TaskId) -> bool {
        let queue = &mut self.queues[self.tasks[task].home];
        if queue.residents >= queue.entries {
            if queue.overflowed.len() >= self.settings.scheduler.overflow_entries as usize {
                return false;
            }
            queue.overflowed.push_back(task);
            self.tasks[task].is_overflowed = true;
            self.meter.window.overflows += 1;
        }
        queue.residents += 1;
        true
    }

    /// Gives up its entry, which the oldest overflowed task then takes, and its core.
    pub(super) fn vacate(&mut self, task: TaskId) {
        let home = self.tasks[task].home;
        if !matches!(self.tasks[task].role, Role::Branch { .. }) {
            let queue = &mut self.queues[home];
            queue.residents -= 1;
            let leaving = match self.tasks[task].is_overflowed {
                true => queue.overflowed.iter().position(|&other| other == task),
                false => Some(0),
            };
            if let Some(moved) = leaving.and_then(|place| queue.overflowed.remove(place)) {
                self.tasks[moved].is_overflowed = false;
            }
        }
        self.release_core(task);
        self.balance(home);
    }

    /// Returns true if it has one already. Otherwise it resumes when it gets one.
    pub(super) fn hold_core(&mut self, task: TaskId) -> bool {
        if self.tasks[task].core.is_some() {
            return true;
        }
        if self.settings.scheduler.placement == Placement::StateAware {
            self.place_by_state(task);
        }
        self.enqueue(task);
        false
    }

    fn enqueue(&mut self, task: TaskId) {
        let queue = self.tasks[task].queue;
        self.queues[queue].ready.push_back(task);
        self.dispatch(queue);
    }

    pub(super) fn release_core(&mut self, task: TaskId) {
        let Some(core) = self.tasks[task].core.take() else { return };
        let queue = self.tasks[task].queue;
        self.meter.busy_cores -= 1.0;
        self.meter.awake_cores -= self.cores[core].awake;
        self.queues[queue].busy -= 1;
        self.queues[queue].idle.push_back(core);
        self.dispatch(queue);
    }

    pub(super) fn dispatch(&mut self, queue: usize) {
        while let Some(&task) = self.queues[queue].ready.front() {
            let Some(core) = self.take_idle_core(queue, self.tasks[task].function) else {
                self.watch(queue);
                break;
            };
            self.queues[queue].ready.pop_front();
            self.start(task, core);
        }
        self.balance(queue);
        if !self.queues[queue].idle.is_empty() {
            let mut starved = std::mem::take(&mut self.starved);
            starved.sort_by_key(|&it| Some(self.tasks[*self.queues[it].ready.front()?].accounted));
            for starved in starved {
                self.queues[starved].is_watched = false;
                self.watch(starved);
            }
        }
    }

    fn start(&mut self, id: TaskId, core: usize) {
        let (scheduler, task) = (&self.settings.scheduler, &mut self.tasks[id]);
        let (queue, function, own) = (
            &mut self.queues[task.queue],
            &mut self.functions[task.function],
            &mut self.cores[core],
        );
        (task.core, function.last_core) = (Some(core), Some(core));
        queue.busy += 1;
        queue.expected_free = self.now.saturating_add(task.expected);
        if self.settings.tiles.mode == Partitioning::Chunks {
            own.awake = self.processor.awake_share(&function.tiles);
        }
        self.meter.busy_cores += 1.0;
        self.meter.awake_cores += own.awake;

        let has_waited = task.accounted < self.now;
        task.charge(
            Part::Queue,
            if own.reclaimed_at == self.now { own.wanted_at } else { self.now },
        );
        task.charge(Part::Reclaim, self.now);
        let in_hardware = scheduler.hardware_queue && !task.is_overflowed;
        let dequeue = if in_hardware {
            scheduler.hardware_queue_cycles
        } else {
            scheduler.memory_queue_cycles
        };
        // A software scheduler serves its queue's cores one at a time, and an idle one is slow to notice.
        let mut chosen = self.now.saturating_add(self.clock.span(dequeue));
        if !scheduler.hardware {
            let turn = self.now.max(queue.dispatcher_free_at);
            queue.dispatcher_free_at =
                turn.saturating_add(self.clock.span(dequeue + scheduler.dispatch_cycles));
            chosen = queue.dispatcher_free_at.saturating_add(if has_waited {
                0
            } else {
                from_us(scheduler.wake_us)
            });
        }
        let switch = if scheduler.hardware_switch {
            scheduler.hardware_switch_cycles
        } else {
            scheduler.software_switch_cycles
        };
        task.charge(Part::Switch, chosen.saturating_add(self.clock.span(switch)));
        let interrupt = self.clock.span(task.passage.take_interrupt_cycles());
        let started = task.accounted.saturating_add(interrupt);
        self.schedule(started, Event::Resume(id, Part::Orchestration));
    }

    fn watch(&mut self, queue: usize) {
        let scheduler = &self.settings.scheduler;
        if scheduler.steal_us > 0.0 && !scheduler.dedicated && !self.queues[queue].is_watched {
            self.queues[queue].is_watched = true;
            self.after(from_us(scheduler.steal_us.max(1.0)), Event::Steal(queue));
        }
    }

    /// An idle core takes the task that has waited longest, with a preference for its own state.
    pub(super) fn steal_from(&mut self, victim: usize) {
        self.queues[victim].is_watched = false;
        let Some(&task) = self.queues[victim].ready.front() else { return };
        if self.now < self.tasks[task].patient_until {
            self.queues[victim].is_watched = true;
            return self.schedule(self.tasks[task].patient_until, Event::Steal(victim));
        }
        let (index, count) = (self.tasks[task].function, self.queues.len());
        let idle = (1..count)
            .map(|offset| (victim + offset) % count)
            .filter_map(|queue| Some((queue, *self.queues[queue].idle.back()?)));
        let Some((thief, _)) = idle.min_by_key(|&(_, core)| self.rank_if_idle(index, core)) else {
            self.queues[victim].is_watched = true;
            return self.starved.push(victim);
        };
        self.queues[victim].ready.pop_front();
        self.tasks[task].queue = thief;
        self.enqueue(task);
        self.dispatch(victim);
    }
}
