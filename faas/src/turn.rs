//! Whether a stage is still speculative, as the workflow, the dispatcher, its guard and the
//! storage service all see it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::clock;
use crate::dispatch::Herald;
use crate::entity::activation::Status;
use crate::entity::source::Instance;
use crate::storage::buffer::{Buffer, Lesson, Transaction};
use crate::workflow::report::Fate;

const UNGUARDED_CHILD: &str = "an action's import left a process running, whose writes could not \
                               be part of it; start the process inside the function";

/// A stage's place in program order: its step, and then which call of which call it is.
pub(crate) type Order = Vec<u32>;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Phase {
    Ahead,
    /// Its buffered commands are being checked and applied.
    Committing,
    /// It is an ordinary call, since this time on the monotonic clock.
    Due(Duration),
    Squashed(Fate),
}

#[derive(Debug)]
pub struct Turn {
    pub(crate) order: Order,
    pub(crate) action: Instance,
    pub(crate) buffer: Arc<Buffer>,
    /// What it read too early, if that is why it was squashed.
    pub(crate) lesson: OnceLock<Lesson>,
    pub(crate) finished_at: OnceLock<Duration>,
    pub(crate) has_started: AtomicBool,
    phase: watch::Sender<Phase>,
    waits: AtomicUsize,
    herald: Option<Herald>,
    /// Set for a call that is part of one.
    pub(crate) transaction: OnceLock<Arc<Transaction>>,
}

impl Turn {
    pub(crate) fn new(
        order: Order,
        action: Instance,
        buffer: &Arc<Buffer>,
        is_ahead: bool,
        herald: Option<Herald>,
    ) -> Arc<Self> {
        let phase = if is_ahead { Phase::Ahead } else { Phase::Due(Duration::ZERO) };
        let turn = Arc::new(Self {
            order,
            action,
            buffer: Arc::clone(buffer),
            lesson: OnceLock::new(),
            finished_at: OnceLock::new(),
            has_started: false.into(),
            phase: watch::Sender::new(phase),
            waits: 0.into(),
            herald,
            transaction: OnceLock::new(),
        });
        buffer.open(&turn);
        turn
    }

    pub(crate) fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    pub(crate) fn is_due(&self) -> bool {
        matches!(self.phase(), Phase::Due(_))
    }

    pub(crate) fn is_squashed(&self) -> bool {
        matches!(self.phase(), Phase::Squashed(_))
    }

    /// False unless it was at `from`.
    pub(crate) fn shift(&self, from: Phase, to: Phase) -> bool {
        let has_shifted = self
            .phase
            .send_if_modified(|phase| *phase == from && std::mem::replace(phase, to) == from);
        if has_shifted && to != Phase::Committing {
            self.herald.iter().for_each(Herald::announce);
            self.buffer.stir();
        }
        has_shifted
    }

    /// It does nothing once the stage's turn has come.
    pub(crate) fn squash(&self, fate: Fate) {
        self.shift(Phase::Ahead, Phase::Squashed(fate));
    }

    /// True when it comes, and false if the stage is squashed.
    pub(crate) async fn comes(&self) -> bool {
        let is_settled = |phase: &Phase| matches!(phase, Phase::Due(_) | Phase::Squashed(_));
        drop(self.phase.subscribe().wait_for(is_settled).await);
        self.is_due()
    }

    /// A function that answers while something of it is held back has seen that it ran early.
    pub(crate) fn finish(&self) {
        if self.waits.load(Ordering::SeqCst) > 0 {
            self.squash(Fate::Failed);
        }
        let _ = self.finished_at.set(clock::monotonic());
    }
}

/// Something that a speculative stage is kept waiting for. To drop it unserved squashes the stage.
#[derive(Debug)]
pub(crate) struct Wait {
    pub(crate) turn: Arc<Turn>,
    is_served: bool,
}

impl Wait {
    pub(crate) fn new(turn: Arc<Turn>) -> Self {
        turn.waits.fetch_add(1, Ordering::SeqCst);
        Self { turn, is_served: false }
    }

    pub(crate) fn served(mut self) {
        self.is_served = true;
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        if !self.is_served {
            self.turn.squash(Fate::Failed);
        }
        self.turn.waits.fetch_sub(1, Ordering::SeqCst);
    }
}

/// The stage that a guarded handler runs, or last ran.
#[derive(Debug)]
pub(crate) struct Seat {
    turn: Mutex<Option<Arc<Turn>>>,
    /// Its import left a process running, which the guard cannot see.
    has_unguarded_child: bool,
    /// A process has been started in a transaction.
    has_forked: AtomicBool,
    /// It has had a second thread or an event loop.
    is_concurrent: AtomicBool,
}

impl Seat {
    pub(crate) fn new(has_unguarded_child: bool) -> Self {
        let (turn, has_forked, is_concurrent) = Default::default();
        Self { turn, has_unguarded_child, has_forked, is_concurrent }
    }

    pub(crate) fn take(&self, turn: Option<Arc<Turn>>) {
        *self.turn.lock() = turn;
        if let Some(transaction) = self.transaction().filter(|_| self.has_unguarded_child) {
            transaction.refuse(UNGUARDED_CHILD.into());
        }
    }

    pub(crate) fn turn(&self) -> Option<Arc<Turn>> {
        self.turn.lock().clone()
    }

    pub(crate) fn transaction(&self) -> Option<Arc<Transaction>> {
        self.turn.lock().as_ref()?.transaction.get().cloned()
    }

    pub(crate) fn note_fork(&self) {
        self.has_forked.store(true, Ordering::SeqCst);
    }

    pub(crate) fn note_concurrency(&self) {
        self.is_concurrent.store(true, Ordering::SeqCst);
    }

    /// A call that fails can leave threads, promises or timers half done, and a process can outlive
    /// any call. What those go on to write must not land in the handler's next transaction.
    pub(crate) fn is_spent(&self, status: Status) -> bool {
        let may_be_unfinished =
            status != Status::Success && self.is_concurrent.load(Ordering::SeqCst);
        (may_be_unfinished || self.has_forked.load(Ordering::SeqCst))
            && self.transaction().is_some()
    }
}
