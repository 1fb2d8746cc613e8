//! Starts a client's requests, each when its turn has come.

use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::sync::oneshot;

use super::{Client, Input, MAX_STRANGER_BYTES, Replies, Slot};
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
}

impl Next {
    pub(super) fn sets_state(&self) -> bool {
        match &self.route {
            Route::Dedicated(expect) => expect.sets_state(),
            Route::Local(local) => {
                !matches!(local, Local::Refuse(_) | Local::Fail(_) | Local::Wait)
            }
            _ => false,
        }
    }
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Way {
    Buffered,
    Shared,
    Dedicated,
    Local,
}

impl Client {
    /// True if any started, or if a connection began to open for one.
    pub(super) fn start_requests(&mut self, context: &mut Context<'_>) -> bool {
        let had_connection = self.dedicated.is_some();
        let mut has_started = false;
        while let Some(next) = self.next_request() {
            let way = match self.poll_buffer(&next, context) {
                Poll::Ready(true) => Some(Way::Buffered),
                Poll::Ready(false) => self.way_for(&next),
                Poll::Pending => None,
            };
            match way {
                Some(Way::Buffered) => {}
                Some(Way::Shared) => {
                    let keys = self.watched_keys(&next);
                    self.share(next);
                    self.note_writes(&keys);
                }
                Some(Way::Dedicated) => self.dedicate(next),
                Some(Way::Local) => self.handle(next),
                None => {
                    self.next = Some(next);
                    break;
                }
            }
            has_started = true;
        }
        has_started || had_connection != self.dedicated.is_some()
    }

    pub(super) fn next_request(&mut self) -> Option<Next> {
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
        Some(Next { request, route, is_muted, bytes })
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

    pub(super) fn share(&mut self, next: Next) {
        let Some(tenant) = self.tenant.as_deref() else { return };
        let Next { request, route, is_muted, bytes } = next;
        let (waiter, answer) = oneshot::channel();
        let mut combiner = tenant.combiner.borrow_mut();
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
        self.slots.push_back(Slot { answer, shape, is_muted, request_bytes: bytes });
    }

    fn dedicate(&mut self, Next { mut request, route, is_muted, .. }: Next) {
        if let (Route::Publish, Some(talk)) = (&route, self.conversation()) {
            talk.channels.rename(&mut request, 1, 1);
        }
        let expect = if let Route::Dedicated(expect) = route { expect } else { Expect::Plain };
        self.send(&request, expect, is_muted);
    }
}
