//! Wakes a task on the storage thread.

use std::cell::RefCell;
use std::task::Waker;

/// Wakes one task, which must then check for itself what has changed.
#[derive(Default)]
pub(crate) struct TaskWaker(RefCell<Option<Waker>>);

impl TaskWaker {
    pub(crate) fn register(&self, waker: &Waker) {
        self.0.borrow_mut().get_or_insert_with(|| waker.clone());
    }

    pub(crate) fn wake(&self) {
        if let Some(waker) = self.0.take() {
            waker.wake();
        }
    }
}
