//! A client's commands that are under way on its namespace's shared link.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::sync::oneshot;

use super::commands::{Command, Route};
use super::login::Login;
use crate::cache::Permit;
use crate::combiner::{Answer, Position};
use crate::resp::{NIL, Shape};

/// One client's share of the link. Redis can be set to drop a connection for a larger request.
pub(super) const MAX_SHARED_BYTES: usize = 1 << 20;
const MAX_COMMANDS: usize = 1024;

struct Pending {
    answer: oneshot::Receiver<Answer>,
    shape: Shape,
    is_muted: bool,
    /// The size of its request.
    bytes: usize,
    /// It is on the cache's connection, so nothing may follow it yet.
    is_fill: bool,
}

/// Redis's reply to a client's oldest command, in RESP2.
pub(super) struct Answered {
    pub(super) reply: Bytes,
    pub(super) shape: Shape,
    pub(super) is_muted: bool,
}

#[derive(Default)]
pub(super) struct SharedCommands {
    pending: VecDeque<Pending>,
    pub(super) bytes: usize,
    /// The last command's place in the combiner's order. The next must not go before it.
    position: Position,
}

impl SharedCommands {
    pub(super) fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub(super) fn has_room(&self) -> bool {
        self.pending.len() < MAX_COMMANDS && self.bytes < MAX_SHARED_BYTES
    }

    pub(super) fn awaits_fill(&self) -> bool {
        self.pending.front().is_some_and(|pending| pending.is_fill)
    }

    /// For a read that the cache is fetching.
    pub(super) fn await_fill(
        &mut self,
        answer: oneshot::Receiver<Answer>,
        shape: Shape,
        is_muted: bool,
    ) {
        self.pending.push_back(Pending { answer, shape, is_muted, bytes: 0, is_fill: true });
    }

    pub(super) fn send(&mut self, command: Command, permit: Option<Permit>, login: &Login) {
        let Some(tenant) = login.tenant.as_deref() else { return };
        let Command { request, route, is_muted, bytes, .. } = command;
        let (waiter, answer) = oneshot::channel();
        let waiter = tenant.waiter(waiter, permit);
        let mut combiner = tenant.combiner.borrow_mut();
        let backend = &login.service.backend;
        // A read in flight may be older than a write that Redis has acknowledged to someone else.
        if backend.is_clustered || !backend.settings.sees_every_write() {
            combiner.fence();
        }
        let (keys, shape) = match route {
            Route::Shared { keys, shape } => (keys, shape),
            _ => (0, Shape::Scalar),
        };
        self.position = match (route, request.as_slice()) {
            (Route::Get, [_, key]) => combiner.get(key.clone(), self.position, waiter),
            (Route::Set, [_, key, value]) => {
                combiner.set(key.clone(), value.clone(), self.position, waiter)
            }
            _ => combiner.other(request, keys, waiter),
        };
        tenant.link_waker.wake();
        self.bytes += bytes;
        self.pending.push_back(Pending { answer, shape, is_muted, bytes, is_fill: false });
    }

    pub(super) fn poll_answer(&mut self, context: &mut Context<'_>) -> Poll<Answered> {
        let answer = self.pending.front_mut().map(|it| Pin::new(&mut it.answer).poll(context));
        // Only an outage drops a waiter, and the tenant tells the client of that itself.
        let Some(Poll::Ready(Ok(answer))) = answer else { return Poll::Pending };
        self.finish(answer).map_or(Poll::Pending, Poll::Ready)
    }

    /// Ends the oldest command now, with `error` unless Redis has answered it.
    pub(super) fn answer_or(&mut self, error: &Bytes) -> Option<Answered> {
        let answer = self.pending.front_mut()?.answer.try_recv();
        self.finish(answer.unwrap_or_else(|_| Answer::Reply(error.clone())))
    }

    fn finish(&mut self, answer: Answer) -> Option<Answered> {
        let Pending { shape, is_muted, bytes, .. } = self.pending.pop_front()?;
        self.bytes -= bytes;
        let reply = match answer {
            Answer::Overtaken(_) if !self.is_empty() => NIL,
            Answer::Reply(reply) | Answer::Overtaken(reply) => reply,
        };
        Some(Answered { reply, shape, is_muted })
    }
}
