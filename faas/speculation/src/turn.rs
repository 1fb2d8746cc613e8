//! Whether a stage is still speculative.

use std::any::Any;
use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;

use faas_types::clock;
use faas_types::source::Instance;
use tokio::sync::watch;

use super::fate::Fate;
use super::transaction::TransactionHandle;

/// A stage's place in program order: its step in the workflow, and then its index among its
/// caller's calls at each level of nesting.
pub type Order = Vec<u32>;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Phase {
    /// The stage is speculative: it runs ahead of its turn.
    Ahead,
    /// Its buffered reads are being checked and its writes applied.
    Committing,
    /// Its turn came at this time on the monotonic clock, and it is now an ordinary call.
    Due(Duration),
    Squashed(Fate),
}

/// A read that a stage made too early.
#[derive(Clone, Copy, Debug)]
pub struct ReadConflict {
    /// The read's index among its function's reads. Keys differ from run to run, so they would not
    /// identify it.
    pub read: usize,
    /// None if the writer was not one of the workflow's stages.
    pub writer: Option<Instance>,
}

/// Holds the writes of one workflow run's stages. Storage implements it.
pub trait WriteBuffer: Debug + Send + Sync {
    /// Wakes whatever waits for a stage to write, finish, get its turn or be squashed.
    fn notify_change(&self);

    /// Lets storage get its own type back.
    fn as_any(&self) -> &dyn Any;
}

/// One run of a stage, shared by the workflow, the dispatcher and storage.
#[derive(Debug)]
pub struct Turn {
    pub order: Order,
    pub action: Instance,
    pub buffer: Arc<dyn WriteBuffer>,
    /// Set if the stage was squashed for reading too early.
    pub conflict: OnceLock<ReadConflict>,
    pub finished_at: OnceLock<Duration>,
    pub has_started: AtomicBool,
    /// Set for a call that is part of a transaction.
    pub transaction: OnceLock<Arc<dyn TransactionHandle>>,
    phase: watch::Sender<Phase>,
    /// How many [`Wait`]s exist.
    waits: AtomicUsize,
    /// Woken when the turn comes or the stage is squashed.
    engine: Option<Waker>,
}

impl Turn {
    pub fn new(
        order: Order,
        action: Instance,
        buffer: Arc<dyn WriteBuffer>,
        is_ahead: bool,
        engine: Option<Waker>,
    ) -> Self {
        let phase = if is_ahead { Phase::Ahead } else { Phase::Due(Duration::ZERO) };
        Self {
            order,
            action,
            buffer,
            conflict: OnceLock::new(),
            finished_at: OnceLock::new(),
            has_started: false.into(),
            transaction: OnceLock::new(),
            phase: watch::Sender::new(phase),
            waits: 0.into(),
            engine,
        }
    }

    pub fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    pub fn is_due(&self) -> bool {
        matches!(self.phase(), Phase::Due(_))
    }

    pub fn is_squashed(&self) -> bool {
        matches!(self.phase(), Phase::Squashed(_))
    }

    /// Changes the phase only if it is `from`, and returns whether it did.
    pub fn change_phase(&self, from: Phase, to: Phase) -> bool {
        let has_changed = self
            .phase
            .send_if_modified(|phase| *phase == from && std::mem::replace(phase, to) == from);
        if has_changed && to != Phase::Committing {
            self.engine.iter().for_each(Waker::wake_by_ref);
            self.buffer.notify_change();
        }
        has_changed
    }

    /// Does nothing once the stage's turn has come.
    pub fn squash(&self, fate: Fate) {
        self.change_phase(Phase::Ahead, Phase::Squashed(fate));
    }

    /// Waits for the stage's turn. Returns false if the stage is squashed instead.
    pub async fn comes(&self) -> bool {
        let is_settled = |phase: &Phase| matches!(phase, Phase::Due(_) | Phase::Squashed(_));
        drop(self.phase.subscribe().wait_for(is_settled).await);
        self.is_due()
    }

    /// Notes that the function has returned. If one of its operations is still held back, its
    /// result may depend on that delay, so the stage is squashed.
    pub fn finish(&self) {
        if self.waits.load(Ordering::SeqCst) > 0 {
            self.squash(Fate::Failed);
        }
        let _ = self.finished_at.set(clock::monotonic());
    }
}

/// A system call or storage command of a speculative stage that is being held back. Dropping it
/// without calling [`Self::served`] squashes the stage.
#[derive(Debug)]
pub struct Wait {
    pub turn: Arc<Turn>,
    is_served: bool,
}

impl Wait {
    pub fn new(turn: Arc<Turn>) -> Self {
        turn.waits.fetch_add(1, Ordering::SeqCst);
        Self { turn, is_served: false }
    }

    pub fn served(mut self) {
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
