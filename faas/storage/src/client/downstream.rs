//! The socket to the function: commands in, replies out.
//!
//! As Redis does, the service goes on reading a client that does not read its replies.

use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::commands::{self, Command, Local, Route};
use super::conversation::Expect;
use super::login::Login;
use crate::resp::{self, Name, OK, Outbox, Protocol, RequestReader};

/// How far a client is read ahead of the commands that Redis has taken.
const READ_AHEAD_BYTES: usize = 1 << 20;
/// How long input is discarded before closing, as unread input would destroy the last replies.
const LINGER: Duration = Duration::from_secs(1);

/// What CLIENT REPLY has asked for.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
enum ReplyMode {
    #[default]
    On,
    Off,
    SkipNext,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Input {
    Open,
    /// The client sends no more. What it has sent still runs.
    Ended,
    /// Nothing more runs. The connection closes after the replies that are due.
    Refused,
}

pub(super) struct Downstream {
    socket: TcpStream,
    pub(super) input: Input,
    pub(super) requests: RequestReader,
    /// A command that has been read and cannot start yet.
    pub(super) waiting: Option<Command>,
    pub(super) outbox: Outbox,
    pub(super) protocol: Protocol,
    /// Set by CLIENT SETNAME.
    pub(super) name: Bytes,
    reply_mode: ReplyMode,
}

impl Downstream {
    pub(super) fn new(socket: TcpStream) -> Self {
        let _ = socket.set_nodelay(true);
        Self {
            socket,
            input: Input::Open,
            requests: RequestReader::default(),
            waiting: None,
            outbox: Outbox::default(),
            protocol: Protocol::default(),
            name: Bytes::new(),
            reply_mode: ReplyMode::default(),
        }
    }

    pub(super) fn reset(&mut self) {
        (self.protocol, self.name, self.reply_mode) = Default::default();
    }

    pub(super) fn held_bytes(&self) -> usize {
        let waiting = self.waiting.as_ref().map_or(0, |command| command.bytes);
        self.requests.held_bytes() + waiting + self.outbox.len()
    }

    pub(super) fn is_far_ahead(&self) -> bool {
        self.waiting.is_some() && self.requests.inbox.len() >= READ_AHEAD_BYTES
    }

    pub(super) fn is_muted(&self) -> bool {
        self.reply_mode != ReplyMode::On
    }

    /// Whether no command is left to start, and no reply to write.
    pub(super) fn is_drained(&self) -> bool {
        self.input != Input::Open && self.waiting.is_none() && self.outbox.is_empty()
    }

    /// True if anything came. A client that `may_be_blocked` in Redis is read however far ahead it
    /// is, because only reading shows that it has gone.
    pub(super) fn read(&mut self, may_be_blocked: bool, context: &mut Context<'_>) -> bool {
        if self.input != Input::Open || self.is_far_ahead() && !may_be_blocked {
            return false;
        }
        match self.requests.inbox.poll_fill(context, &mut self.socket) {
            Poll::Pending => return false,
            Poll::Ready(Ok(1..)) => {}
            Poll::Ready(_) => self.input = Input::Ended,
        }
        true
    }

    pub(super) fn write(&mut self, context: &mut Context<'_>) {
        if let Poll::Ready(Err(_)) = self.outbox.poll_flush(context, &mut self.socket) {
            self.outbox = Outbox::default();
        }
    }

    pub(super) fn next_command(&mut self, login: &Login) -> Option<Command> {
        if self.waiting.is_some() || self.input == Input::Refused {
            return self.waiting.take();
        }
        let (request, route) = match self.requests.next(login.max_request_bytes()) {
            Ok(request) => {
                let mut request = request?;
                let is_first = login.tenant.as_ref().is_some_and(|tenant| tenant.is_first());
                let route = commands::route(&mut request, is_first);
                if let (Route::Dedicated(Expect::Plain), Some(tenant)) = (&route, &login.tenant) {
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
        let is_muted = self.is_muted();
        if self.reply_mode == ReplyMode::SkipNext {
            self.reply_mode = ReplyMode::On;
        }
        let bytes = request.iter().map(|word| word.len() + size_of::<Bytes>()).sum();
        Some(Command { request, route, is_muted, bytes, has_been_seen: false })
    }

    pub(super) fn reply(&mut self, reply: &Bytes, is_muted: bool) {
        if !is_muted {
            self.outbox.push(reply);
        }
    }

    /// Serves CLIENT REPLY.
    pub(super) fn set_reply_mode(&mut self, mode: &Bytes, is_muted: bool) {
        match Name::of(Some(mode)).as_str() {
            "on" => {
                self.reply_mode = ReplyMode::On;
                self.outbox.push(&OK);
            }
            "off" => self.reply_mode = ReplyMode::Off,
            "skip" if self.reply_mode == ReplyMode::Off => {}
            "skip" => self.reply_mode = ReplyMode::SkipNext,
            _ => self.reply(&resp::error("ERR syntax error"), is_muted),
        }
    }

    pub(super) fn refuse_input(&mut self) {
        self.input = Input::Refused;
        self.waiting = None;
        self.requests = RequestReader::default();
    }

    pub(super) async fn close(&mut self) {
        let _ = self.socket.shutdown().await;
        let _ = timeout(LINGER, tokio::io::copy(&mut self.socket, &mut tokio::io::sink())).await;
    }
}
