//! A queue of requests, and the cores that serve it.

use std::collections::VecDeque;

use super::task::{Task, TaskId};
use crate::numbers::Picos;
use crate::settings::Settings;

/// A village's, a cluster's, a virtual machine's or one core's.
#[derive(Clone, Debug, Default)]
pub(super) struct Queue {
    pub(super) ready: VecDeque<TaskId>,
    /// The longest idle first.
    pub(super) idle: VecDeque<usize>,
    pub(super) busy: usize,
    /// Requests that are ready, running or blocked.
    pub(super) residents: usize,
    /// The room for those in hardware. The rest overflow to memory.
    entries: usize,
    overflowed: VecDeque<TaskId>,
    pub(super) dispatcher_free_at: Picos,
    pub(super) expected_free: Picos,
    /// Idle cores of other queues are due to look at this one.
    pub(super) is_watched: bool,
}

impl Queue {
    pub(super) fn load(&self) -> usize {
        self.busy + self.ready.len()
    }

    /// Gives the task an entry, unless both the queue and its overflow are full.
    pub(super) fn admit(&mut self, id: TaskId, task: &mut Task, overflow_entries: u32) -> bool {
        if self.residents >= self.entries {
            if self.overflowed.len() >= overflow_entries as usize {
                return false;
            }
            self.overflowed.push_back(id);
            task.is_overflowed = true;
        }
        self.residents += 1;
        true
    }

    /// Takes back the task's entry, which the oldest overflowed task then gets.
    pub(super) fn remove(&mut self, id: TaskId, tasks: &mut [Task]) {
        self.residents -= 1;
        let leaving = match tasks[id].is_overflowed {
            true => self.overflowed.iter().position(|&other| other == id),
            false => Some(0),
        };
        if let Some(moved) = leaving.and_then(|place| self.overflowed.remove(place)) {
            tasks[moved].is_overflowed = false;
        }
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
