//! A request, a call that it makes, or one branch of a fork.

use super::offloading::Passage;
use crate::numbers::{Picos, Random};
use crate::scenario::path::Step;
use crate::stream::Cursor;

pub(super) type TaskId = usize;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Part {
    Queue,
    Reclaim,
    Switch,
    Cpu,
    /// An accelerator's work, done on a core.
    Tax,
    AcceleratorQueue,
    Accelerator,
    Orchestration,
    Network,
    Backend,
}

/// In the order of [`Part`].
pub(crate) const PARTS: [&str; 10] = [
    "queue",
    "reclaim",
    "switch",
    "cpu",
    "tax",
    "accelerator_queue",
    "accelerator",
    "orchestration",
    "network",
    "backend",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Request {
        /// Of the run, if it is measured.
        quarter: Option<usize>,
    },
    Call {
        parent: TaskId,
    },
    /// It shares its parent's entry in the queue.
    Branch {
        parent: TaskId,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Arriving,
    Working,
    Replying,
}

#[derive(Clone, Debug)]
pub(super) struct Task {
    pub(super) role: Role,
    pub(super) phase: Phase,
    pub(super) function: usize,
    pub(super) service: usize,
    /// The next step of its service's path, and where it stops.
    pub(super) step: usize,
    pub(super) end: usize,
    pub(super) children: u32,
    /// Where its entry is, and where it waits for a core. They differ after it is stolen.
    pub(super) home: usize,
    pub(super) queue: usize,
    pub(super) is_overflowed: bool,
    pub(super) is_refused: bool,
    pub(super) core: Option<usize>,
    /// Under state-aware placement: its next stretch's length, and when it may be stolen.
    pub(super) expected: Picos,
    pub(super) stealable_at: Picos,
    pub(super) deadline: Picos,
    /// Up to `accounted`.
    pub(super) spent: [Picos; PARTS.len()],
    pub(super) accounted: Picos,
    pub(super) instructions: f64,
    pub(super) message_bytes: f64,
    pub(super) is_compressed: bool,
    pub(super) passage: Passage,
    pub(super) cursor: Cursor,
    pub(super) random: Random,
}

impl Task {
    /// Passes a stage that its message does not need, or a step that a dispatcher does between two
    /// stages. Returns false for any other.
    pub(super) fn pass_if_instant(&mut self, step: Step) -> bool {
        match step {
            Step::IfCompressed(_) if !self.is_compressed => {}
            Step::IfPlain(_) if self.is_compressed => {}
            Step::Branch | Step::Transform | Step::NextTrace => self.passage.note(step),
            _ => return false,
        }
        self.step += 1;
        true
    }

    pub(super) fn charge(&mut self, part: Part, until: Picos) {
        self.spent[part as usize] += until.saturating_sub(self.accounted);
        self.accounted = self.accounted.max(until);
    }
}
