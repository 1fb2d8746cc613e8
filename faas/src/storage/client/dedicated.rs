//! A client's own connection to Redis, for whatever keeps state, blocks, or is not known here.

use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;

use super::{Client, Input};
use crate::storage::cache::Permit;
use crate::storage::conversation::{Conversation, Expect};
use crate::storage::resp::Protocol;
use crate::storage::service::Service;
use crate::storage::tenant::Tenant;
use crate::storage::upstream::{Fault, Upstream};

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
    fn new(service: &Rc<Service>, tenant: &Rc<Tenant>, protocol: Protocol, name: Bytes) -> Self {
        tenant.dedicated.set(tenant.dedicated.get() + 1);
        tenant.link_bell.ring();
        service.counters.dedicated.inc();
        let opening = Box::pin(open(Rc::clone(service), Rc::clone(tenant), protocol, name));
        Self { service: service.clone(), tenant: tenant.clone(), state: State::Opening(opening) }
    }

    pub(super) fn held_bytes(&self) -> usize {
        let State::Open(open) = &self.state else { return 0 };
        let Open { upstream, conversation, .. } = open.as_ref();
        upstream.outbox.len() + upstream.replies.inbox.len() + conversation.held_bytes()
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
    let mut grants = tenant.grant.subscribe();
    let granted = grants.wait_for(Option::is_some).await.ok().and_then(|grant| grant.clone());
    let grant = granted.ok_or(Fault::Closed)?;
    let opened = service.backend.open_dedicated(&grant, protocol, &name).await;
    if opened.as_ref().is_err_and(|fault| fault.is_refusal("WRONGPASS")) {
        tenant.is_grant_stale.set(true);
        tenant.link_bell.ring();
    }
    Ok(Open {
        upstream: opened?,
        conversation: Conversation::new(grant.channels),
        sent: 0,
        permits: VecDeque::new(),
    })
}

impl Client {
    fn open(&self) -> Option<&Open> {
        match &self.dedicated.as_ref()?.state {
            State::Open(open) => Some(open),
            State::Opening(_) => None,
        }
    }

    pub(super) fn conversation(&self) -> Option<&Conversation> {
        self.open().map(|open| &open.conversation)
    }

    /// Whether the connection can take a command now. If there is none, one begins to open.
    pub(super) fn has_dedicated_room(&mut self) -> bool {
        // A HELLO on the link may be about to change the protocol.
        if let (None, Some(tenant), true) = (&self.dedicated, &self.tenant, self.slots.is_empty()) {
            let name = self.name.clone();
            self.dedicated = Some(Dedicated::new(&self.service, tenant, self.protocol, name));
        }
        self.open().is_some_and(|open| {
            open.upstream.outbox.len() < MAX_UNSENT_BYTES
                && open.conversation.replies_due() < MAX_REPLIES_DUE
        })
    }

    pub(super) fn send(&mut self, request: &[Bytes], expect: Expect, is_muted: bool) {
        if let Some(Dedicated { state: State::Open(open), .. }) = &mut self.dedicated {
            open.upstream.outbox.push_request(request);
            open.conversation.expect(expect, is_muted);
            open.sent += 1;
        }
    }

    /// For the command that has just been sent.
    pub(super) fn hold_until_answered(&mut self, mut permit: Permit) {
        if let Some(Dedicated { state: State::Open(open), .. }) = &mut self.dedicated {
            permit.begin();
            open.permits.push_back((open.sent, permit));
        }
    }

    pub(super) fn poll_dedicated(&mut self, context: &mut Context<'_>) {
        let Err(fault) = self.exchange(context) else { return };
        let is_idle = |talk: &Conversation| talk.replies_due() == 0 && !talk.has_state();
        if self.conversation().is_some_and(is_idle) {
            self.dedicated = None;
        } else if self.input == Input::Refused && matches!(fault, Fault::Closed) {
            (self.dedicated, self.next) = (None, None);
        } else {
            self.fail(&fault.reply());
        }
    }

    fn exchange(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        let Some(Dedicated { state, tenant, .. }) = &mut self.dedicated else { return Ok(()) };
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
            if let Some(reply) = conversation.receive(frame, &mut self.protocol) {
                self.outbox.push(&reply);
            }
            if permits
                .front()
                .is_some_and(|(number, _)| number + conversation.replies_due() <= *count)
            {
                permits.pop_front().into_iter().for_each(|(_, permit)| permit.settle());
            }
        }
        sent?;
        // Redis then abandons the wait, so that it takes nothing for a client that has gone.
        if self.input != Input::Open && conversation.may_be_blocked() {
            upstream.hang_up(context);
            self.refuse_input();
        }
        Ok(())
    }
}
