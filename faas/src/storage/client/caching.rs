//! Answers a client's reads from the cache, and gets leave for its writes.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use manx_policy::placement::{hash, window_at};

use super::routing::Next;
use super::{Client, Slot};
use crate::clock;
use crate::storage::cache::{Footprint, Found, Permit};
use crate::storage::commands::{Name, Route};
use crate::storage::conversation::Expect;
use crate::storage::upstream::Fault;

pub(super) type Permitting = Pin<Box<dyn Future<Output = Result<Option<Permit>, Fault>>>>;

impl Client {
    /// True if the cache has answered, or will. Only a client that waits for nothing can be answered
    /// there, as its commands must take effect in their order.
    pub(super) fn try_cache(&mut self, next: &mut Next) -> bool {
        if std::mem::replace(&mut next.has_been_seen, true) {
            return false;
        }
        self.note_traffic(next);
        let Some((cache, space)) = self.tenant.as_ref().and_then(|tenant| tenant.cache.as_ref())
        else {
            return false;
        };
        if self.conversation().is_some_and(|talk| talk.has_state()) {
            return false;
        } else if !self.is_settled() {
            cache.prefetch(space, &next.request);
            return false;
        }
        // A pipeline's other commands would wait for this one.
        let is_alone = self.requests.inbox.len() == 0;
        match cache.read(space, &next.request, is_alone, None) {
            Found::Nothing => return false,
            Found::Hit(..) if next.is_muted => {}
            Found::Hit(reply, shape) => self.outbox.push(&shape.convert(reply, self.protocol)),
            Found::Coming(answer, shape) => {
                self.slots.push_back(Slot {
                    answer,
                    shape,
                    is_muted: next.is_muted,
                    request_bytes: 0,
                    is_fill: true,
                });
            }
        }
        true
    }

    pub(super) fn awaits_fill(&self) -> bool {
        self.slots.front().is_some_and(|slot| slot.is_fill)
    }

    fn note_traffic(&self, next: &Next) {
        let (Some(action), Some(tenant), Some(key)) =
            (self.action, &self.tenant, next.request.get(1))
        else {
            return;
        };
        let is_write = match (&next.route, Name::of(next.request.first()).as_str()) {
            (Route::Set | Route::Shared { keys: 1.., .. }, _) => true,
            (
                _,
                "get" | "mget" | "hget" | "hmget" | "hgetall" | "lrange" | "lpop" | "rpop"
                | "smembers",
            ) => false,
            _ => return,
        };
        let key = hash(hash(0, tenant.namespace.as_bytes()), key);
        self.service.storage.traffic.lock().note(window_at(clock::epoch()), action, key, is_write);
    }

    /// For a request that can be sent now, and must be as soon as this is ready. Inside MULTI, it
    /// is EXEC that writes.
    pub(super) fn poll_permit(
        &mut self,
        next: &Next,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<Permit>, Fault>> {
        let Some(tenant) = self.tenant.as_ref().filter(|tenant| tenant.cache.is_some()) else {
            return Poll::Ready(Ok(None));
        };
        if self.permitting.is_none() {
            let footprint = match (&next.route, &self.queued) {
                (Route::Dedicated(Expect::EndOfMulti), Some(queued)) => queued.clone(),
                (Route::Get, _) | (_, Some(_)) => Footprint::Nothing,
                (_, None) => Footprint::of(&next.request),
            };
            if matches!(footprint, Footprint::Nothing) {
                return Poll::Ready(Ok(None));
            } else if self.conversation().is_some_and(|talk| talk.has_blocking_due()) {
                // Its tokens would be held for as long as that waits.
                return Poll::Pending;
            }
            let tenant = Rc::clone(tenant);
            self.permitting = Some(Box::pin(async move { tenant.permit(footprint, false).await }));
        }
        let Some(permitting) = &mut self.permitting else { return Poll::Ready(Ok(None)) };
        let permit = ready!(permitting.as_mut().poll(context));
        self.permitting = None;
        Poll::Ready(permit)
    }

    /// For a request that is being sent on the client's own connection.
    pub(super) fn follow_multi(&mut self, next: &Next) {
        self.queued = match (&next.route, self.queued.take()) {
            (Route::Dedicated(Expect::Multi), None) if next.request.len() == 1 => {
                Some(Footprint::Nothing)
            }
            (Route::Dedicated(Expect::EndOfMulti), _) | (_, None) => None,
            (_, Some(queued)) => Some(queued.and(Footprint::of(&next.request))),
        };
    }
}
