//! The commands that the service answers itself, or passes on only when it knows the state.

use bytes::Bytes;

use super::routing::Next;
use super::{Client, Replies};
use crate::storage::channels;
use crate::storage::commands::{Local, Name, Route};
use crate::storage::conversation::{Conversation, Expect, Topic};
use crate::storage::resp::{self, OK, Protocol, Request};
use crate::storage::shape::Shape;

/// Redis knows no such command, so it marks the transaction as failed.
const SPOIL: &[u8] = b"MANX.REFUSED";
const FAIL_SCRIPT: &[u8] = b"return redis.error_reply(ARGV[1])";

impl Client {
    /// No reply is due when this is called.
    pub(super) fn handle(&mut self, next: Next) {
        let Next { request, route, is_muted, .. } = next;
        let is_in_multi = self.conversation().is_some_and(Conversation::is_in_multi);
        let is_listening = self.protocol == Protocol::Resp2
            && self.conversation().is_some_and(Conversation::is_subscribed);
        let local = match route {
            Route::Local(local @ (Local::Auth | Local::Hello | Local::Reset | Local::Quit)) => {
                local
            }
            // A request that could not be read has no name.
            Route::Local(local) if self.tenant.is_some() || request[0].is_empty() => local,
            _ => Local::Refuse(resp::error("NOAUTH Authentication required.")),
        };
        let reply = match local {
            Local::Quit => {
                self.refuse_input();
                Some(OK)
            }
            Local::Reset => {
                self.become_stranger();
                (self.protocol, self.name, self.replies) = Default::default();
                return self.outbox.push(&Bytes::from_static(b"+RESET\r\n"));
            }
            local if is_in_multi => return self.queue(local, &request, is_muted),
            Local::Subscription { topic, is_leaving } => {
                let names = (request.len() - 1).max(usize::from(!is_leaving));
                let mut request = self.with_channels_renamed(request, 1);
                if topic == Topic::Pattern {
                    request[1..].iter_mut().for_each(channels::narrow_pattern);
                }
                return self.send(&request, Expect::Confirmations { topic, names }, is_muted);
            }
            Local::Refuse(reply) => Some(reply),
            _ if is_listening => Some(resp::error(&format!(
                "ERR Can't execute '{}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / \
                 RESET are allowed in this context",
                Name::of(request.first()).as_str()
            ))),
            Local::Auth => Some(self.auth(&request)),
            Local::Hello => self.hello(&request, is_muted).err(),
            Local::SelectOwn => Some(OK),
            Local::Fail(text) => Some(resp::error(text)),
            Local::SetName => Some(self.set_name(&request[2]).err().unwrap_or(OK)),
            Local::GetName if self.conversation().is_some() => {
                return self.send(&request, Expect::Plain, is_muted);
            }
            Local::GetName if self.name.is_empty() => Some(self.protocol.null()),
            Local::GetName => Some(resp::bulk(&self.name)),
            Local::Reply => return self.choose_replies(&request[2], is_muted),
            Local::Wait => return self.wait(&request, is_muted),
            Local::Info => {
                let route = Route::Shared { keys: 0, shape: Shape::Info };
                return self.share(Next { request, route, ..next }, None);
            }
            Local::ListChannels => {
                let request = self.with_channels_renamed(request, 2);
                let route = Route::Shared { keys: 0, shape: Shape::Channels };
                return self.share(Next { request, route, ..next }, None);
            }
        };
        if let Some(reply) = reply.filter(|_| !is_muted) {
            self.outbox.push(&reply);
        }
    }

    /// Inside MULTI.
    fn queue(&mut self, local: Local, request: &Request, is_muted: bool) {
        let refusal = match local {
            // Like SELECT 0, this answers OK and changes nothing when the transaction runs.
            Local::SelectOwn => {
                return self.send(&resp::request(&[b"UNWATCH"]), Expect::Plain, is_muted);
            }
            Local::SetName | Local::GetName | Local::Wait => {
                return self.send(request, Expect::Plain, is_muted);
            }
            Local::Fail(text) => {
                let request = resp::request(&[b"EVAL", FAIL_SCRIPT, b"0", text.as_bytes()]);
                return self.send(&request, Expect::Plain, is_muted);
            }
            Local::Refuse(reply) => reply,
            _ => resp::error("ERR Command not allowed inside a transaction"),
        };
        self.send(&resp::request(&[SPOIL]), Expect::Instead(refusal), is_muted);
    }

    fn with_channels_renamed(&self, mut request: Request, start: usize) -> Request {
        if let Some(talk) = self.conversation() {
            talk.channels.rename(&mut request, start, usize::MAX);
        }
        request
    }

    fn choose_replies(&mut self, mode: &Bytes, is_muted: bool) {
        match Name::of(Some(mode)).as_str() {
            "on" => {
                self.replies = Replies::On;
                self.outbox.push(&OK);
            }
            "off" => self.replies = Replies::Off,
            "skip" if self.replies == Replies::Off => {}
            "skip" => self.replies = Replies::SkipNext,
            _ if is_muted => {}
            _ => self.outbox.push(&resp::error("ERR syntax error")),
        }
    }

    /// WAIT covers what replicas were sent up to this connection's last write, and the client's
    /// writes may have gone by the link. A message counts as a write, and changes no key.
    fn wait(&mut self, request: &Request, is_muted: bool) {
        let mut marker = resp::request(&[b"PUBLISH", b"manx:wait", b""]);
        if let Some(talk) = self.conversation() {
            talk.channels.rename(&mut marker, 1, 1);
        }
        self.send(&marker, Expect::Plain, true);
        self.send(request, Expect::Blocking, is_muted);
    }
}
