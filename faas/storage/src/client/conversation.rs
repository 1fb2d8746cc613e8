//! Follows a dedicated connection: which replies are due, and what state Redis holds for it.
//!
//! State changes when Redis confirms it, so it is exact whenever no reply is due. There is no I/O.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::redis::channels::Channels;
use crate::resp::{self, OK, Protocol};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Topic {
    Channel,
    Pattern,
    Shard,
}

/// What a command's reply will mean for the connection.
#[derive(Debug, Eq, PartialEq)]
pub(super) enum Expect {
    Plain,
    Blocking,
    Multi,
    EndOfMulti,
    Watch,
    Unwatch,
    /// Changes how the connection behaves for good.
    Lasting,
    Hello(Protocol),
    /// One confirmation for each name. With no names, one for each subscription that ends.
    Confirmations {
        topic: Topic,
        names: usize,
    },
    /// The client gets this in place of Redis's reply.
    Instead(Bytes),
}

impl Expect {
    /// Whether later commands would mean something else without this one.
    pub(super) fn sets_state(&self) -> bool {
        matches!(self, Self::Multi | Self::Watch | Self::Lasting | Self::Confirmations { .. })
    }
}

#[derive(Debug)]
struct Due {
    expect: Expect,
    is_muted: bool,
}

#[derive(Debug)]
pub(super) struct Conversation {
    pub(super) channels: Channels,
    due: VecDeque<Due>,
    blocking_due: usize,
    is_in_multi: bool,
    is_watching: bool,
    /// A command that has a lasting effect has succeeded.
    is_changed: bool,
    /// How many there are, by topic.
    subscriptions: [i64; 3],
}

impl Conversation {
    pub(super) fn new(channels: Channels) -> Self {
        Self {
            channels,
            due: VecDeque::new(),
            blocking_due: 0,
            is_in_multi: false,
            is_watching: false,
            is_changed: false,
            subscriptions: [0; 3],
        }
    }

    pub(super) fn expect(&mut self, expect: Expect, is_muted: bool) {
        self.blocking_due += usize::from(expect == Expect::Blocking);
        self.due.push_back(Due { expect, is_muted });
    }

    pub(super) fn replies_due(&self) -> usize {
        self.due.len()
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.due.len() * size_of::<Due>()
    }

    /// How many of the replies that are due the client waits for.
    pub(super) fn waiters(&self) -> usize {
        self.due.iter().filter(|due| !due.is_muted).count()
    }

    pub(super) fn may_be_blocked(&self) -> bool {
        !self.is_in_multi && self.due.front().is_some_and(|due| due.expect == Expect::Blocking)
    }

    pub(super) fn has_blocking_due(&self) -> bool {
        self.blocking_due > 0
    }

    pub(super) fn is_in_multi(&self) -> bool {
        self.is_in_multi
    }

    pub(super) fn is_subscribed(&self) -> bool {
        self.subscriptions != [0; 3]
    }

    /// Whether Redis holds state for this connection, or is about to, so that no other would do.
    pub(super) fn has_state(&self) -> bool {
        self.is_in_multi
            || self.is_watching
            || self.is_changed
            || self.is_subscribed()
            || self.due.iter().any(|due| due.expect.sets_state())
    }

    /// Takes Redis's next frame, and returns what the client gets.
    pub(super) fn receive(&mut self, frame: Bytes, protocol: &mut Protocol) -> Option<Bytes> {
        let is_confirming =
            matches!(self.due.front(), Some(Due { expect: Expect::Confirmations { .. }, .. }));
        let may_be_push = match protocol {
            Protocol::Resp2 => frame.starts_with(b"*") && (is_confirming || self.is_subscribed()),
            Protocol::Resp3 => frame.starts_with(b">"),
        };
        if may_be_push {
            let items = resp::elements(&frame);
            match items.first().and_then(|kind| resp::bulk_text(kind)).unwrap_or_default() {
                b"message" | b"smessage" => return self.message(frame[0], items, 1),
                b"pmessage" => return self.message(frame[0], items, 2),
                kind if kind.ends_with(b"subscribe") => return Some(self.confirm(frame[0], items)),
                _ if *protocol == Protocol::Resp3 => return Some(frame),
                _ => {}
            }
        }
        let Some(Due { expect, is_muted }) = self.due.pop_front() else { return Some(frame) };
        let is_ok = frame == OK;
        match expect {
            Expect::Blocking => self.blocking_due -= 1,
            Expect::Multi if is_ok => self.is_in_multi = true,
            Expect::EndOfMulti if self.is_in_multi => {
                (self.is_in_multi, self.is_watching) = (false, false);
            }
            Expect::Watch if is_ok => self.is_watching = true,
            Expect::Unwatch if is_ok => self.is_watching = false,
            Expect::Lasting if !resp::is_error(&frame) => self.is_changed = true,
            Expect::Hello(chosen) if !resp::is_error(&frame) => *protocol = chosen,
            Expect::Instead(reply) => return (!is_muted).then_some(reply),
            _ => {}
        }
        (!is_muted).then_some(frame)
    }

    /// The channel is the item at `channel`, and any pattern is before it.
    fn message(&self, kind: u8, mut items: Vec<Bytes>, channel: usize) -> Option<Bytes> {
        items.get(channel).filter(|name| self.channels.owns(name))?;
        for name in &mut items[1..=channel] {
            *name = self.channels.inward(name);
        }
        Some(resp::aggregate(kind, &items))
    }

    fn confirm(&mut self, kind: u8, mut items: Vec<Bytes>) -> Bytes {
        let [_, name, count] = items.as_mut_slice() else { return resp::aggregate(kind, &items) };
        *name = self.channels.inward(name);
        if let Some(Due { expect: Expect::Confirmations { topic, names }, .. }) =
            self.due.front_mut()
        {
            // Redis counts channels and patterns together.
            let others = match topic {
                Topic::Channel => self.subscriptions[Topic::Pattern as usize],
                Topic::Pattern => self.subscriptions[Topic::Channel as usize],
                Topic::Shard => 0,
            };
            let left = resp::integer(count).unwrap_or_default().saturating_sub(others);
            self.subscriptions[*topic as usize] = left;
            match *names {
                0 if left > 0 => {}
                0 | 1 => drop(self.due.pop_front()),
                _ => *names -= 1,
            }
        }
        resp::aggregate(kind, &items)
    }
}
