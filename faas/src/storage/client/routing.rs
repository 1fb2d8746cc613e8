//! Starts a client's requests, each when its turn has come.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::sync::oneshot;

use super::{Client, Input, MAX_STRANGER_BYTES, Replies, Slot};
use crate::storage::cache::Permit;
use crate::storage::commands::{self, Local, Route};
use crate::storage::conversation::Expect;
use crate::storage::resp::{self, Request};
use crate::storage::shape::Shape;

/// One client's share of the link. Redis can be set to drop a connection for a larger request.
const MAX_SHARED_BYTES: usize = 1 << 20;
const MAX_SLOTS: usize = 1024;

pub(super) struct Next {
    pub(super) request: Request,
    pub(super) route: Route,
    pub(super) is_muted: bool,
    pub(super) bytes: usize,
    /// By the cache.
    pub(super) has_been_seen: bool,
}

impl Next {
    pub(super) fn sets_state(&self) -> bool {
        match &self.route {
            Route::Dedicated(expect) => expect.sets_state(),
            Route::Transaction(_) => true,
            Route::Local(local) => {
                !matches!(local, Local::Refuse(_) | Local::Fail(_) | Local::Wait | Local::Info)
            }
            _ => false,
        }
    }
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Way {
    Answered,
    Shared,
    Dedicated,
    Local,
}

impl Client {
    /// True if any started, or if a connection began to open for one.
    pub(super) fn start_requests(&mut self, context: &mut Context<'_>) -> bool {
        let had_connection = self.dedicated.is_some();
        let mut has_started = false;
        while let Some(mut next) = self.next_request() {
            match self.poll_way(&mut next, context) {
                Poll::Ready((Way::Answered, _)) => {}
                Poll::Ready((Way::Shared, permit)) => {
                    let keys = self.watched_keys(&next);
                    self.share(next, permit);
                    self.note_writes(&keys);
                }
                Poll::Ready((Way::Dedicated, permit)) => self.dedicate(next, permit),
                Poll::Ready((Way::Local, _)) => self.handle(next),
                Poll::Pending => {
                    self.next = Some(next);
                    break;
                }
            }
            has_started = true;
        }
        has_started || had_connection != self.dedicated.is_some()
    }

    fn poll_way(
        &mut self,
        next: &mut Next,
        context: &mut Context<'_>,
    ) -> Poll<(Way, Option<Permit>)> {
        if self.awaits_fill() {
            return Poll::Pending;
        }
        if ready!(self.poll_buffer(next, context))
            || ready!(self.poll_transaction(next, context))
            || self.try_cache(next)
        {
            return Poll::Ready((Way::Answered, None));
        }
        match self.way_for(next) {
            None => Poll::Pending,
            Some(Way::Local) => Poll::Ready((Way::Local, None)),
            Some(way) => Poll::Ready(match ready!(self.poll_permit(next, context)) {
                Ok(permit) => (way, permit),
                // Closing the connection is what discards a queued transaction.
                Err(fault) if self.queued.is_some() => {
                    self.requests = Default::default();
                    self.fail(&fault.reply());
                    self.outbox.push(&fault.reply());
                    (Way::Answered, None)
                }
                Err(fault) => {
                    next.route = Route::Local(Local::Refuse(fault.reply()));
                    return self.poll_way(next, context);
                }
            }),
        }
    }

    pub(super) fn next_request(&mut self) -> Option<Next> {
        loop {
            match self.read_request()? {
                Next { route: Route::Join(id), .. } => self.membership.joined = id,
                next => return Some(next),
            }
        }
    }

    fn read_request(&mut self) -> Option<Next> {
        if self.next.is_some() || self.input == Input::Refused {
            return self.next.take();
        }
        let max_bytes = match self.tenant {
            Some(_) => self.service.settings.max_request_bytes(),
            None => MAX_STRANGER_BYTES,
        };
        let (request, route) = match self.requests.next(max_bytes) {
            Ok(request) => {
                let mut request = request?;
                let is_first = self.tenant.as_ref().is_some_and(|tenant| tenant.is_first());
                let route = commands::route(&mut request, is_first);
                if let (Route::Dedicated(Expect::Plain), Some(tenant)) = (&route, &self.tenant) {
                    tenant.scripts.borrow_mut().confine(&mut request);
                }
                (request, route)
            }
            Err(malformed) => {
                self.refuse_input();
                let reply = resp::error(&format!("ERR {malformed}"));
                (vec![Bytes::new()], Route::Local(Local::Refuse(reply)))
            }
        };
        let is_muted = self.replies != Replies::On;
        if self.replies == Replies::SkipNext {
            self.replies = Replies::On;
        }
        let bytes = request.iter().map(|word| word.len() + size_of::<Bytes>()).sum();
        Some(Next { request, route, is_muted, bytes, has_been_seen: false })
    }

    /// `None` if the request must wait.
    fn way_for(&mut self, next: &Next) -> Option<Way> {
        if self.tenant.is_none() {
            return Some(Way::Local);
        }
        let is_bound =
            self.conversation().is_some_and(|talk| talk.replies_due() > 0 || talk.has_state());
        match &next.route {
            Route::Get | Route::Set | Route::Shared { .. }
                if !is_bound && next.bytes <= MAX_SHARED_BYTES =>
            {
                let has_room = self.slots.len() < MAX_SLOTS && self.slot_bytes < MAX_SHARED_BYTES;
                has_room.then_some(Way::Shared)
            }
            Route::Local(Local::Subscription { .. } | Local::ListChannels | Local::Wait) => {
                (self.has_dedicated_room() && self.is_settled()).then_some(Way::Local)
            }
            Route::Local(_) => self.is_settled().then_some(Way::Local),
            _ => (self.has_dedicated_room() && self.slots.is_empty()).then_some(Way::Dedicated),
        }
    }

    pub(super) fn share(&mut self, next: Next, permit: Option<Permit>) {
        let Some(tenant) = self.tenant.as_deref() else { return };
        let Next { request, route, is_muted, bytes, .. } = next;
        let (waiter, answer) = oneshot::channel();
        let waiter = tenant.waiter(waiter, permit);
        let mut combiner = tenant.combiner.borrow_mut();
        // A read in flight may be older than a write that Redis has acknowledged to someone else.
        if self.service.backend.is_clustered || !self.service.settings.sees_every_write() {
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
        tenant.link_bell.ring();
        self.slot_bytes += bytes;
        self.slots.push_back(Slot {
            answer,
            shape,
            is_muted,
            request_bytes: bytes,
            is_fill: false,
        });
    }

    fn dedicate(&mut self, next: Next, permit: Option<Permit>) {
        self.follow_multi(&next);
        let Next { mut request, route, is_muted, .. } = next;
        if let (Route::Publish, Some(talk)) = (&route, self.conversation()) {
            talk.channels.rename(&mut request, 1, 1);
        }
        let expect = if let Route::Dedicated(expect) = route { expect } else { Expect::Plain };
        self.send(&request, expect, is_muted);
        permit.into_iter().for_each(|permit| self.hold_until_answered(permit));
    }
}
