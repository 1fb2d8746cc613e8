//! Answers a client's reads from the cache, and gets the permits for its writes.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use faas_types::clock;
use manx_policy::placement::{hash, window_at};

use super::commands::{Command, Route};
use super::conversation::{Conversation, Expect};
use super::downstream::Downstream;
use super::login::Login;
use super::upstreams::Upstreams;
use crate::cache::{Found, Permit, WriteSet};
use crate::redis::upstream::Fault;
use crate::resp::Name;

/// True if the cache has answered the command, or will. It answers only a client with no reply
/// due, because a client's commands must take effect in their order.
pub(super) fn try_cache(
    command: &mut Command,
    login: &Login,
    upstreams: &mut Upstreams,
    downstream: &mut Downstream,
) -> bool {
    if std::mem::replace(&mut command.has_been_seen, true) {
        return false;
    }
    note_traffic(command, login);
    let Some((cache, space)) = login.tenant.as_ref().and_then(|tenant| tenant.cache.as_ref())
    else {
        return false;
    };
    if upstreams.has_state() {
        return false;
    } else if !upstreams.is_settled() {
        cache.prefetch(space, &command.request);
        return false;
    }
    // Waiting for a fill would hold up the rest of a pipeline.
    let is_alone = downstream.requests.inbox.len() == 0;
    match cache.read(space, &command.request, is_alone, None) {
        Found::Nothing => return false,
        Found::Hit(..) if command.is_muted => {}
        Found::Hit(reply, shape) => {
            downstream.outbox.push(&shape.convert(reply, downstream.protocol))
        }
        Found::Coming(answer, shape) => {
            upstreams.shared.await_fill(answer, shape, command.is_muted)
        }
    }
    true
}

fn note_traffic(command: &Command, login: &Login) {
    let (Some(action), Some(tenant)) = (login.action, &login.tenant) else { return };
    let Some(key) = command.request.get(1) else { return };
    let is_write = match (&command.route, Name::of(command.request.first()).as_str()) {
        (Route::Set | Route::Shared { keys: 1.., .. }, _) => true,
        (
            _,
            "get" | "mget" | "hget" | "hmget" | "hgetall" | "lrange" | "lpop" | "rpop" | "smembers",
        ) => false,
        _ => return,
    };
    let key = hash(hash(0, tenant.namespace.as_bytes()), key);
    login.service.handle.traffic.lock().note(window_at(clock::epoch()), action, key, is_write);
}

type Acquiring = Pin<Box<dyn Future<Output = Result<Option<Permit>, Fault>>>>;

#[derive(Default)]
pub(super) struct WritePermits {
    /// Gets the permit for the command that is waiting.
    acquiring: Option<Acquiring>,
    /// Set inside MULTI, to what the queued commands will write.
    queued: Option<WriteSet>,
}

impl WritePermits {
    pub(super) fn is_in_multi(&self) -> bool {
        self.queued.is_some()
    }

    pub(super) fn cancel(&mut self) {
        self.acquiring = None;
    }

    /// Gets the command's permit, if it needs one. The command must be sent as soon as this is
    /// ready. Inside MULTI, EXEC gets one permit for all the queued commands.
    pub(super) fn poll(
        &mut self,
        command: &Command,
        login: &Login,
        upstreams: &Upstreams,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<Permit>, Fault>> {
        let Some(tenant) = login.tenant.as_ref().filter(|tenant| tenant.cache.is_some()) else {
            return Poll::Ready(Ok(None));
        };
        if self.acquiring.is_none() {
            let write_set = match (&command.route, &self.queued) {
                (Route::Dedicated(Expect::EndOfMulti), Some(queued)) => queued.clone(),
                (Route::Get, _) | (_, Some(_)) => WriteSet::Nothing,
                (_, None) => WriteSet::of(&command.request),
            };
            if matches!(write_set, WriteSet::Nothing) {
                return Poll::Ready(Ok(None));
            } else if upstreams.conversation().is_some_and(Conversation::has_blocking_due) {
                // The tokens would be held for as long as the blocking command waits.
                return Poll::Pending;
            }
            let tenant = Rc::clone(tenant);
            self.acquiring = Some(Box::pin(async move { tenant.permit(write_set, false).await }));
        }
        let Some(acquiring) = &mut self.acquiring else { return Poll::Ready(Ok(None)) };
        let permit = ready!(acquiring.as_mut().poll(context));
        self.acquiring = None;
        Poll::Ready(permit)
    }

    /// Call it for each command that is sent on the dedicated connection.
    pub(super) fn follow_multi(&mut self, command: &Command) {
        self.queued = match (&command.route, self.queued.take()) {
            (Route::Dedicated(Expect::Multi), None) if command.request.len() == 1 => {
                Some(WriteSet::Nothing)
            }
            (Route::Dedicated(Expect::EndOfMulti), _) | (_, None) => None,
            (_, Some(queued)) => Some(queued.and(WriteSet::of(&command.request))),
        };
    }
}
