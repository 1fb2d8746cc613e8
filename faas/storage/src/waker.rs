//! Wakes a task on the storage thread.

use std::cell::RefCell;
use std::future::poll_fn;
use std::task::{Poll, Waker};

/// Wakes one task, which must then check for itself what has changed.
#[derive(Default)]
pub(crate) struct TaskWaker(RefCell<Option<Waker>>);

impl TaskWaker {
    pub(crate) fn register(&self, waker: &Waker) {
        self.0.borrow_mut().get_or_insert_with(|| waker.clone());
    }

    /// Waits until `is_ready` holds. It is checked after each wake.
    pub(crate) async fn until(&self, is_ready: impl Fn() -> bool) {
        poll_fn(|context| {
            self.register(context.waker());
            if is_ready() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    pub(crate) fn wake(&self) {
        if let Some(waker) = self.0.take() {
            waker.wake();
        }
    }
}
