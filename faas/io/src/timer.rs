//! A time limit for work that nearly always ends long before it.

use std::cell::RefCell;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use tokio::time::{Instant, Sleep};

const MAX_SPARE_TIMERS: usize = 1024;

thread_local! {
    /// Timers that are still set. Putting one off is a store, whereas setting a new one and
    /// cancelling it take a lock each.
    static SPARE: RefCell<Vec<Pin<Box<Sleep>>>> = const { RefCell::new(Vec::new()) };
}

/// `None` if the time runs out first.
pub async fn within<F: Future + Unpin>(limit: Duration, mut work: F) -> Option<F::Output> {
    let deadline = Instant::now() + limit;
    let spare = SPARE.with_borrow_mut(Vec::pop);
    let mut timer = spare.unwrap_or_else(|| Box::pin(tokio::time::sleep_until(deadline)));
    timer.as_mut().reset(deadline);
    let output = std::future::poll_fn(|context| match Pin::new(&mut work).poll(context) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => timer.as_mut().poll(context).map(|()| None),
    });
    let output = output.await;
    SPARE.with_borrow_mut(|spare| spare.extend((spare.len() < MAX_SPARE_TIMERS).then_some(timer)));
    output
}
