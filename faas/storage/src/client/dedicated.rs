//! A client's own connection to Redis, for whatever keeps state, blocks, or is not known here.

use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;

use super::conversation::{Conversation, Expect};
use super::downstream::Downstream;
use crate::cache::Permit;
use crate::redis::isolation::Grant;
use crate::redis::upstream::{Fault, Upstream};
use crate::resp::Protocol;
use crate::service::Service;
use crate::tenant::Tenant;

/// How far the client's commands may run ahead of Redis.
const MAX_UNSENT_BYTES: usize = 1 << 20;
const MAX_REPLIES_DUE: usize = 1 << 16;

struct Open {
    upstream: Upstream,
    conversation: Conversation,
    sent: usize,
    /// Each with how many commands had been sent, its own included.
    permits: VecDeque<(usize, Permit)>,
}

enum State {
    Opening(Pin<Box<dyn Future<Output = Result<Open, Fault>>>>),
    Open(Box<Open>),
}

pub(super) struct Dedicated {
    service: Rc<Service>,
    tenant: Rc<Tenant>,
    state: State,
}

impl Dedicated {
    pub(super) fn new(
        service: &Rc<Service>,
        tenant: &Rc<Tenant>,
        protocol: Protocol,
        name: Bytes,
    ) -> Self {
        tenant.dedicated.set(tenant.dedicated.get() + 1);
        tenant.link_waker.wake();
        service.counters.dedicated.inc();
        let opening = Box::pin(open(Rc::clone(service), Rc::clone(tenant), protocol, name));
        Self { service: service.clone(), tenant: tenant.clone(), state: State::Opening(opening) }
    }

    fn open(&self) -> Option<&Open> {
        if let State::Open(open) = &self.state { Some(open) } else { None }
    }

    pub(super) fn conversation(&self) -> Option<&Conversation> {
        self.open().map(|open| &open.conversation)
    }

    pub(super) fn may_be_blocked(&self) -> bool {
        self.conversation().is_some_and(Conversation::may_be_blocked)
    }

    pub(super) fn held_bytes(&self) -> usize {
        let Some(Open { upstream, conversation, .. }) = self.open() else { return 0 };
        upstream.outbox.len() + upstream.replies.inbox.len() + conversation.held_bytes()
    }

    pub(super) fn has_room(&self) -> bool {
        self.open().is_some_and(|open| {
            open.upstream.outbox.len() < MAX_UNSENT_BYTES
                && open.conversation.replies_due() < MAX_REPLIES_DUE
        })
    }

    /// `permit` is held until Redis has answered.
    pub(super) fn send(
        &mut self,
        request: &[Bytes],
        expect: Expect,
        is_muted: bool,
        permit: Option<Permit>,
    ) {
        let State::Open(open) = &mut self.state else { return };
        open.upstream.outbox.push_request(request);
        open.conversation.expect(expect, is_muted);
        open.sent += 1;
        if let Some(mut permit) = permit {
            permit.begin();
            open.permits.push_back((open.sent, permit));
        }
    }

    /// Writes what is waiting for Redis, and passes its replies to the client.
    pub(super) fn exchange(
        &mut self,
        downstream: &mut Downstream,
        context: &mut Context<'_>,
    ) -> Result<(), Fault> {
        let Self { state, tenant, .. } = self;
        if let State::Opening(opening) = state {
            if let Poll::Ready(open) = opening.as_mut().poll(context)? {
                *state = State::Open(Box::new(open));
            }
        }
        let State::Open(open) = state else { return Ok(()) };
        let Open { upstream, conversation, sent: count, permits } = open.as_mut();
        let sent = upstream.send(context);
        while let Poll::Ready(frame) = upstream.poll_reply(context)? {
            tenant.combiner.borrow_mut().fence();
            if let Some(reply) = conversation.receive(frame, &mut downstream.protocol) {
                downstream.outbox.push(&reply);
            }
            let answered = count.saturating_sub(conversation.replies_due());
            if permits.front().is_some_and(|&(number, _)| number <= answered) {
                permits.pop_front().into_iter().for_each(|(_, permit)| permit.settle());
            }
        }
        Ok(sent?)
    }

    pub(super) fn hang_up(&mut self, context: &mut Context<'_>) {
        if let State::Open(open) = &mut self.state {
            open.upstream.hang_up(context);
        }
    }
}

impl Drop for Dedicated {
    fn drop(&mut self) {
        self.tenant.dedicated.set(self.tenant.dedicated.get() - 1);
        self.service.counters.dedicated.dec();
    }
}

async fn open(
    service: Rc<Service>,
    tenant: Rc<Tenant>,
    protocol: Protocol,
    name: Bytes,
) -> Result<Open, Fault> {
    let grant = Grant::when_given(&mut tenant.grant.subscribe()).await?;
    let opened = service.backend.open_dedicated(&grant, protocol, &name).await;
    if opened.as_ref().is_err_and(|fault| fault.is_refusal("WRONGPASS")) {
        tenant.is_grant_stale.set(true);
        tenant.link_waker.wake();
    }
    let conversation = Conversation::new(grant.channels);
    Ok(Open { upstream: opened?, conversation, sent: 0, permits: VecDeque::new() })
}
