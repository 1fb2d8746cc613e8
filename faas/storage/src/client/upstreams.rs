//! A client's two ways to Redis. It has commands under way on its namespace's shared link or on
//! its dedicated connection, never on both, which keeps them in order.

use bytes::Bytes;

use super::conversation::{Conversation, Expect};
use super::dedicated::Dedicated;
use super::downstream::Downstream;
use super::info;
use super::login::Login;
use super::shared::{Answered, SharedCommands};
use crate::resp::{self, Request, Shape};

#[derive(Default)]
pub(super) struct Upstreams {
    pub(super) shared: SharedCommands,
    pub(super) dedicated: Option<Dedicated>,
}

impl Upstreams {
    /// None unless the dedicated connection is open.
    pub(super) fn conversation(&self) -> Option<&Conversation> {
        self.dedicated.as_ref()?.conversation()
    }

    /// Whether no reply is due.
    pub(super) fn is_settled(&self) -> bool {
        self.shared.is_empty() && self.conversation().is_none_or(|it| it.replies_due() == 0)
    }

    /// Whether Redis holds state for the client, as after MULTI, WATCH or SUBSCRIBE.
    pub(super) fn has_state(&self) -> bool {
        self.conversation().is_some_and(Conversation::has_state)
    }

    pub(super) fn may_be_blocked(&self) -> bool {
        self.dedicated.as_ref().is_some_and(Dedicated::may_be_blocked)
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.shared.bytes + self.dedicated.as_ref().map_or(0, Dedicated::held_bytes)
    }

    /// Whether the dedicated connection can take a command now. If there is none, it opens one.
    pub(super) fn has_dedicated_room(&mut self, login: &Login, downstream: &Downstream) -> bool {
        // It waits for the link's replies, because a HELLO among them would change the protocol.
        if let (None, Some(tenant), true) = (&self.dedicated, &login.tenant, self.shared.is_empty())
        {
            let name = downstream.name.clone();
            self.dedicated =
                Some(Dedicated::new(&login.service, tenant, downstream.protocol, name));
        }
        self.dedicated.as_ref().is_some_and(Dedicated::has_room)
    }

    /// Does nothing unless the dedicated connection is open.
    pub(super) fn send_dedicated(&mut self, request: &[Bytes], expect: Expect, is_muted: bool) {
        if let Some(dedicated) = &mut self.dedicated {
            dedicated.send(request, expect, is_muted, None);
        }
    }

    /// Gives `count` channels, from the word at `start` on, the names that Redis knows them by.
    pub(super) fn rename_channels(&self, request: &mut Request, start: usize, count: usize) {
        if let Some(conversation) = self.conversation() {
            conversation.channels.rename(request, start, count);
        }
    }

    /// Gives the client a reply from the link, without what it says of other namespaces.
    pub(super) fn pass_on(&self, answered: Answered, login: &Login, downstream: &mut Downstream) {
        let Answered { mut reply, shape, is_muted } = answered;
        match (shape, self.conversation()) {
            (Shape::Hello(protocol), _) if !resp::is_error(&reply) => {
                downstream.protocol = protocol
            }
            (Shape::Info, _) => {
                reply = info::confine(reply, login.tenant.as_ref().and_then(|it| it.database()));
            }
            (Shape::Channels, Some(open)) => reply = open.channels.confine_list(&reply),
            (Shape::Channels, None) if !resp::is_error(&reply) => {
                reply = resp::error("ERR storage is unavailable: Redis closed the connection");
            }
            _ => {}
        }
        if !is_muted {
            downstream.outbox.push(&shape.convert(reply, downstream.protocol));
        }
    }
}
