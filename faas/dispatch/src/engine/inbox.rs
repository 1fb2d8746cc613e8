//! The queue through which everything reaches a shard's engine.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use parking_lot::Mutex;

use super::Engine;
use crate::job::Job;
use crate::policy::HandlerId;

pub(crate) enum Message {
    Call(Box<Job>),
    Rang(HandlerId),
    /// A handler has printed something, has sent a frame, or has died.
    ProcessEvent(HandlerId),
    /// A stage's turn has come, or it has been squashed.
    TurnChanged,
    /// Another shard wants cores or room for a handler, or has given some up.
    Trade,
    /// Anything that is too rare to need a message of its own.
    Run(Box<dyn FnOnce(&mut Engine) + Send>),
}

/// Admission bounds the calls in it, and a handler's descriptor queues one message at most. Only
/// the shard's own thread takes its lock, unless a call comes from another shard.
#[derive(Default)]
pub(crate) struct Inbox(Mutex<(Vec<Message>, Option<Waker>)>);

/// Turns a wake into a message, so that no handler needs a task of its own.
struct MessageWaker<F>(Arc<Inbox>, F);

impl<F: Fn() -> Message> Wake for MessageWaker<F> {
    fn wake(self: Arc<Self>) {
        self.0.send(self.1());
    }
}

impl Inbox {
    pub(crate) fn send(&self, message: Message) {
        let mut queue = self.0.lock();
        queue.0.push(message);
        let sleeper = queue.1.take();
        drop(queue);
        sleeper.into_iter().for_each(Waker::wake);
    }

    pub(crate) fn run(&self, work: impl FnOnce(&mut Engine) + Send + 'static) {
        self.send(Message::Run(Box::new(work)));
    }

    /// The answer is `None` if the engine has ended.
    pub(crate) fn ask<T: Send + 'static, F: FnOnce(&mut Engine) -> T + Send + 'static>(
        &self,
        question: F,
    ) -> impl Future<Output = Option<T>> + use<T, F> {
        let (answer, answered) = tokio::sync::oneshot::channel();
        self.run(move |engine| drop(answer.send(question(engine))));
        async { answered.await.ok() }
    }

    pub(crate) fn waker(
        self: &Arc<Self>,
        message: impl Fn() -> Message + Send + Sync + 'static,
    ) -> Waker {
        Arc::new(MessageWaker(Arc::clone(self), message)).into()
    }

    /// Moves every message into `batch`, which must be empty.
    pub(super) fn poll_take(&self, batch: &mut Vec<Message>, context: &Context<'_>) -> Poll<()> {
        let (messages, sleeper) = &mut *self.0.lock();
        if messages.is_empty() {
            sleeper.get_or_insert_with(|| context.waker().clone());
            return Poll::Pending;
        }
        std::mem::swap(messages, batch);
        Poll::Ready(())
    }
}
