//! Which stage a handler with an effect filter is running.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use faas_types::activation::Status;
use parking_lot::Mutex;

use super::transaction::TransactionHandle;
use super::turn::Turn;

const UNFILTERED_CHILD: &str = "an action's import left a process running, whose writes could not \
                                be part of it; start the process inside the function";

/// The stage that a filtered handler runs, or last ran. The dispatcher sets it, and the filter's
/// supervisor and the handler's connections to storage read it.
#[derive(Debug, Default)]
pub struct CurrentStage {
    turn: Mutex<Option<Arc<Turn>>>,
    /// The action's import left a process running, which started before the filter was installed.
    has_unfiltered_child: bool,
    /// The handler has started a process during a transaction.
    has_forked: AtomicBool,
    /// The handler has had a second thread or an event loop.
    is_concurrent: AtomicBool,
}

impl CurrentStage {
    pub fn new(has_unfiltered_child: bool) -> Self {
        Self { has_unfiltered_child, ..Self::default() }
    }

    pub fn set(&self, turn: Option<Arc<Turn>>) {
        *self.turn.lock() = turn;
        if let Some(transaction) = self.transaction().filter(|_| self.has_unfiltered_child) {
            transaction.refuse(UNFILTERED_CHILD.into());
        }
    }

    pub fn turn(&self) -> Option<Arc<Turn>> {
        self.turn.lock().clone()
    }

    pub fn transaction(&self) -> Option<Arc<dyn TransactionHandle>> {
        self.turn.lock().as_ref()?.transaction.get().cloned()
    }

    pub fn note_fork(&self) {
        self.has_forked.store(true, Ordering::SeqCst);
    }

    pub fn note_concurrency(&self) {
        self.is_concurrent.store(true, Ordering::SeqCst);
    }

    /// Whether the handler must be replaced after a call that ended with `status`.
    ///
    /// A call that fails can leave threads, promises or timers half done, and a process can outlive
    /// any call. What those go on to write must not land in the handler's next transaction.
    pub fn is_spent(&self, status: Status) -> bool {
        let may_be_unfinished =
            status != Status::Success && self.is_concurrent.load(Ordering::SeqCst);
        (may_be_unfinished || self.has_forked.load(Ordering::SeqCst))
            && self.transaction().is_some()
    }
}
