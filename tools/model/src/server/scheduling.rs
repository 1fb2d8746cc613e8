//! Puts tasks on cores, and charges them what that costs.

use super::harvesting::Lender;
use super::placement::Placer;
use super::queue::{self, Queue};
use super::state::{Event, State};
use super::task::{Part, Role, TaskId};
use crate::numbers::from_us;
use crate::settings::{Partitioning, Placement, Settings};

pub(super) struct Scheduler {
    pub(super) placer: Placer,
    pub(super) lender: Lender,
    queues: Vec<Queue>,
    /// Queues with work that no core was free to steal.
    starved: Vec<usize>,
    /// What each core adds to the meter's share of bits at full voltage.
    awake: Vec<f64>,
}

impl Scheduler {
    pub(super) fn new(settings: &Settings, placer: Placer, lender: Lender) -> Self {
        let awake = vec![0.0; settings.primary_cores() as usize];
        Self { placer, lender, queues: queue::queues(settings), starved: Vec::new(), awake }
    }

    pub(super) fn lend_idle_cores(&mut self, state: &mut State<'_>) {
        for (number, queue) in self.queues.iter_mut().enumerate() {
            self.lender.balance(state, number, queue);
        }
    }

    pub(super) fn finish_reclaim(&mut self, state: &mut State<'_>, core: usize) {
        let queue = core / state.settings.cores_per_queue() as usize;
        self.lender.finish_reclaim(queue, core, state.now);
        self.queues[queue].idle.push_back(core);
        self.dispatch(state, queue);
    }

    /// Counts a new task of the function, and returns its queue.
    pub(super) fn place(&mut self, state: &mut State<'_>, function: usize) -> usize {
        self.placer.functions[function].started += 1;
        self.placer.place(state, &self.queues, function)
    }

    /// Returns whether its queue had room for the task.
    pub(super) fn admit(&mut self, state: &mut State<'_>, id: TaskId) -> bool {
        let (task, room) = (&mut state.tasks[id], state.settings.scheduler.overflow_entries);
        let is_admitted = self.queues[task.home].admit(id, task, room);
        state.meter.window.overflows += u64::from(task.is_overflowed);
        is_admitted
    }

    /// Gives up its entry and its core.
    pub(super) fn vacate(&mut self, state: &mut State<'_>, task: TaskId) {
        let home = state.tasks[task].home;
        if !matches!(state.tasks[task].role, Role::Branch { .. }) {
            self.queues[home].remove(task, &mut state.tasks);
        }
        self.release_core(state, task);
        self.lender.balance(state, home, &mut self.queues[home]);
    }

    /// Returns true if it has one already. Otherwise it resumes when it gets one.
    pub(super) fn hold_core(&mut self, state: &mut State<'_>, task: TaskId) -> bool {
        if state.tasks[task].core.is_some() {
            return true;
        }
        if state.settings.scheduler.placement == Placement::StateAware {
            self.placer.place_by_state(state, &self.queues, task);
        }
        self.enqueue(state, task);
        false
    }

    fn enqueue(&mut self, state: &mut State<'_>, task: TaskId) {
        let queue = state.tasks[task].queue;
        self.queues[queue].ready.push_back(task);
        self.dispatch(state, queue);
    }

    pub(super) fn release_core(&mut self, state: &mut State<'_>, task: TaskId) {
        let Some(core) = state.tasks[task].core.take() else { return };
        let queue = state.tasks[task].queue;
        state.meter.busy_cores -= 1.0;
        state.meter.awake_cores -= self.awake[core];
        self.queues[queue].busy -= 1;
        self.queues[queue].idle.push_back(core);
        self.dispatch(state, queue);
    }

    pub(super) fn dispatch(&mut self, state: &mut State<'_>, queue: usize) {
        while let Some(&task) = self.queues[queue].ready.front() {
            let (idle, function) = (&mut self.queues[queue].idle, state.tasks[task].function);
            let Some(core) = self.placer.take_idle_core(state, idle, function) else {
                self.watch(state, queue);
                break;
            };
            self.queues[queue].ready.pop_front();
            self.start(state, task, core);
        }
        self.lender.balance(state, queue, &mut self.queues[queue]);
        if !self.queues[queue].idle.is_empty() {
            let mut starved = std::mem::take(&mut self.starved);
            starved.sort_by_key(|&it| Some(state.tasks[*self.queues[it].ready.front()?].accounted));
            for starved in starved {
                self.queues[starved].is_watched = false;
                self.watch(state, starved);
            }
        }
    }

    fn start(&mut self, state: &mut State<'_>, id: TaskId, core: usize) {
        let (scheduler, task) = (&state.settings.scheduler, &mut state.tasks[id]);
        let queue = &mut self.queues[task.queue];
        let function = &mut self.placer.functions[task.function];
        (task.core, function.last_core) = (Some(core), Some(core));
        queue.busy += 1;
        queue.expected_free = state.now.saturating_add(task.expected);
        if state.settings.tiles.mode == Partitioning::Chunks {
            self.awake[core] = state.processor.awake_share(&function.tiles);
        }
        state.meter.busy_cores += 1.0;
        state.meter.awake_cores += self.awake[core];

        let has_waited = task.accounted < state.now;
        task.charge(Part::Queue, self.lender.reclaim_start(core, state.now));
        task.charge(Part::Reclaim, state.now);
        let in_hardware = scheduler.hardware_queue && !task.is_overflowed;
        let dequeue = if in_hardware {
            scheduler.hardware_queue_cycles
        } else {
            scheduler.memory_queue_cycles
        };
        // A software scheduler serves its queue's cores one at a time, and an idle one is slow to notice.
        let mut chosen = state.now.saturating_add(state.clock.span(dequeue));
        if !scheduler.hardware {
            let turn = state.now.max(queue.dispatcher_free_at);
            queue.dispatcher_free_at =
                turn.saturating_add(state.clock.span(dequeue + scheduler.dispatch_cycles));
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
        task.charge(Part::Switch, chosen.saturating_add(state.clock.span(switch)));
        let interrupt = state.clock.span(task.passage.take_interrupt_cycles());
        let started = task.accounted.saturating_add(interrupt);
        state.schedule(started, Event::Resume(id, Part::Orchestration));
    }

    fn watch(&mut self, state: &mut State<'_>, queue: usize) {
        let scheduler = &state.settings.scheduler;
        if scheduler.steal_us > 0.0 && !scheduler.dedicated && !self.queues[queue].is_watched {
            self.queues[queue].is_watched = true;
            state.after(from_us(scheduler.steal_us.max(1.0)), Event::Steal(queue));
        }
    }

    /// An idle core takes the task that has waited longest, with a preference for its own state.
    pub(super) fn steal_from(&mut self, state: &mut State<'_>, victim: usize) {
        self.queues[victim].is_watched = false;
        let Some(&task) = self.queues[victim].ready.front() else { return };
        if state.now < state.tasks[task].stealable_at {
            self.queues[victim].is_watched = true;
            return state.schedule(state.tasks[task].stealable_at, Event::Steal(victim));
        }
        let (function, count) =
            (&self.placer.functions[state.tasks[task].function], self.queues.len());
        let idle = (1..count)
            .map(|offset| (victim + offset) % count)
            .filter_map(|queue| Some((queue, *self.queues[queue].idle.back()?)));
        let Some((thief, _)) =
            idle.min_by_key(|&(_, core)| function.rank_if_idle(&state.processor, core))
        else {
            self.queues[victim].is_watched = true;
            return self.starved.push(victim);
        };
        self.queues[victim].ready.pop_front();
        state.tasks[task].queue = thief;
        self.enqueue(state, task);
        self.dispatch(state, victim);
    }
}
