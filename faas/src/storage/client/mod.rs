//! One connection from a function.
//!
//! A client has commands under way on the shared link or on its dedicated connection, never on
//! both, which keeps them in order. It is read even while it does not read, as Redis would.

mod caching;
mod dedicated;
mod greeting;
mod local;
mod routing;
mod speculating;
mod transacting;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::{Sleep, sleep, timeout};

use self::dedicated::Dedicated;
use self::routing::Next;
use super::cache::Footprint;
use super::combiner::{Answer, Position};
use super::info;
use super::resp::{self, NIL, Outbox, Protocol, RequestReader};
use super::service::Service;
use super::shape::Shape;
use super::tenant::{Member, Tenant};
use crate::speculation::CurrentStage;

/// How long a client has to authenticate.
const GREETING_TIME: Duration = Duration::from_secs(10);
/// What it may send in one request until then, and leave unread.
const MAX_STRANGER_BYTES: usize = 4 << 10;
/// How far a client is read ahead of the commands that Redis has taken.
const READ_AHEAD_BYTES: usize = 1 << 20;
/// Closing a socket with unread input would destroy the last replies.
const LINGER: Duration = Duration::from_secs(1);

/// A command under way on the shared link.
struct Slot {
    answer: oneshot::Receiver<Answer>,
    shape: Shape,
    is_muted: bool,
    request_bytes: usize,
    /// It is on the cache's connection, so nothing may follow it yet.
    is_fill: bool,
}

/// What CLIENT REPLY has asked for.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
enum Replies {
    #[default]
    On,
    Off,
    SkipNext,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Input {
    Open,
    /// The client sends no more. What it has sent still runs.
    Ended,
    /// Nothing more runs. The connection closes after the replies that are due.
    Refused,
}

struct Client {
    service: Rc<Service>,
    id: u64,
    member: Rc<Member>,
    /// Set by AUTH.
    tenant: Option<Rc<Tenant>>,
    greeting_end: Option<Pin<Box<Sleep>>>,

    socket: TcpStream,
    input: Input,
    requests: RequestReader,
    /// A request that has to wait.
    next: Option<Next>,
    outbox: Outbox,

    protocol: Protocol,
    name: Bytes,
    replies: Replies,

    slots: VecDeque<Slot>,
    slot_bytes: usize,
    position: Position,
    dedicated: Option<Dedicated>,

    peer: Option<SocketAddr>,
    /// Set for a guarded handler's connection.
    stage: Option<Arc<CurrentStage>>,
    /// The data buffer has `next`.
    serving: Option<speculating::Serving>,
    /// A transaction has `next`.
    transacting: Option<transacting::Transacting>,
    membership: transacting::Membership,
    /// `next` waits for leave to write.
    permitting: Option<caching::Permitting>,
    /// What the commands since MULTI will write.
    queued: Option<Footprint>,
    /// The id of the action that the password named.
    action: Option<u64>,
}

pub(super) async fn serve(service: Rc<Service>, id: u64, socket: TcpStream) {
    let _ = socket.set_nodelay(true);
    let mut client = Client {
        service,
        id,
        member: Rc::default(),
        tenant: None,
        greeting_end: None,
        peer: socket.peer_addr().ok(),
        stage: None,
        serving: None,
        transacting: None,
        membership: Default::default(),
        permitting: None,
        queued: None,
        action: None,
        socket,
        input: Input::Open,
        requests: RequestReader::default(),
        next: None,
        outbox: Outbox::default(),
        protocol: Protocol::default(),
        name: Bytes::new(),
        replies: Replies::default(),
        slots: VecDeque::new(),
        slot_bytes: 0,
        position: Position::default(),
        dedicated: None,
    };
    client.become_stranger();
    poll_fn(|context| client.poll(context)).await;
    if client.input == Input::Refused && !client.member.is_evicted.get() {
        client.dedicated = None;
        let _ = client.socket.shutdown().await;
        let _ = timeout(LINGER, tokio::io::copy(&mut client.socket, &mut tokio::io::sink())).await;
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.service.remove(self.id, self.tenant.as_deref());
    }
}

impl Client {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.member.bell.listen(context.waker());
        if let Some(error) = self.member.outage.take() {
            self.fail(&error);
        }
        loop {
            self.collect_shared(context);
            self.poll_dedicated(context);
            let has_started = self.start_requests(context);
            self.write(context);
            if self.must_close(context) {
                return Poll::Ready(());
            }
            if !has_started && !self.read(context) {
                break;
            }
        }
        let is_done = self.input != Input::Open && self.next.is_none() && self.is_settled();
        if is_done && self.outbox.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    }

    fn become_stranger(&mut self) {
        self.service.remove(self.id, self.tenant.take().as_deref());
        self.service.add_stranger(self.id, &self.member);
        self.greeting_end = Some(Box::pin(sleep(GREETING_TIME)));
        (self.dedicated, self.queued, self.membership) = Default::default();
        self.position = Position::default();
    }

    /// Whether no reply is due.
    fn is_settled(&self) -> bool {
        self.slots.is_empty() && self.conversation().is_none_or(|talk| talk.replies_due() == 0)
    }

    /// True if anything came.
    fn read(&mut self, context: &mut Context<'_>) -> bool {
        // Only reading shows that a blocked client has gone.
        let is_far_ahead = self.next.is_some()
            && self.requests.inbox.len() >= READ_AHEAD_BYTES
            && !self.conversation().is_some_and(|talk| talk.may_be_blocked());
        if self.input != Input::Open || is_far_ahead {
            return false;
        }
        match self.requests.inbox.poll_fill(context, &mut self.socket) {
            Poll::Pending => return false,
            Poll::Ready(Ok(1..)) => {}
            Poll::Ready(_) => self.input = Input::Ended,
        }
        true
    }

    fn write(&mut self, context: &mut Context<'_>) {
        if let Poll::Ready(Err(_)) = self.outbox.poll_flush(context, &mut self.socket) {
            self.outbox = Outbox::default();
        }
    }

    fn must_close(&mut self, context: &mut Context<'_>) -> bool {
        if let Some(tenant) = &self.tenant {
            let held = self.requests.held_bytes()
                + self.next.as_ref().map_or(0, |next| next.bytes)
                + self.slot_bytes
                + self.dedicated.as_ref().map_or(0, Dedicated::held_bytes)
                + self.outbox.len();
            tenant.account(&self.member, held, self.service.settings.max_buffered_bytes());
        } else if self.outbox.len() > MAX_STRANGER_BYTES
            || self.greeting_end.as_mut().is_some_and(|end| end.as_mut().poll(context).is_ready())
        {
            self.member.is_evicted.set(true);
        }
        self.member.is_evicted.get()
    }

    fn collect_shared(&mut self, context: &mut Context<'_>) {
        while let Some(slot) = self.slots.front_mut() {
            // A waiter is dropped only by an outage, which has its own way of telling the client.
            let Poll::Ready(Ok(answer)) = Pin::new(&mut slot.answer).poll(context) else { return };
            self.finish_slot(answer);
        }
    }

    fn finish_slot(&mut self, answer: Answer) {
        let Some(slot) = self.slots.pop_front() else { return };
        self.slot_bytes -= slot.request_bytes;
        let mut reply = match answer {
            Answer::Overtaken(_) if !self.slots.is_empty() => NIL,
            Answer::Reply(reply) | Answer::Overtaken(reply) => reply,
        };
        match (slot.shape, self.conversation()) {
            (Shape::Hello(protocol), _) if !resp::is_error(&reply) => self.protocol = protocol,
            (Shape::Info, _) => {
                reply = info::confine(reply, self.tenant.as_ref().and_then(|it| it.database()));
            }
            (Shape::Channels, Some(talk)) => reply = talk.channels.confine_list(&reply),
            (Shape::Channels, None) if !resp::is_error(&reply) => {
                reply = resp::error("ERR storage is unavailable: Redis closed the connection");
            }
            _ => {}
        }
        if !slot.is_muted {
            self.outbox.push(&slot.shape.convert(reply, self.protocol));
        }
    }

    /// Gives `error` to every command that the client has sent and Redis has not answered.
    fn fail(&mut self, error: &Bytes) {
        // It has nothing else under way, and will get an error of its own.
        if self.transacting.is_some() {
            return;
        }
        while let Some(slot) = self.slots.front_mut() {
            let answer = slot.answer.try_recv().unwrap_or_else(|_| Answer::Reply(error.clone()));
            self.finish_slot(answer);
        }
        let (waiters, mut has_lost_state) =
            self.conversation().map_or((0, false), |talk| (talk.waiters(), talk.has_state()));
        (self.dedicated, self.serving, self.permitting, self.queued) = Default::default();
        // More of a long pipeline may still be in the socket.
        has_lost_state |= self.next.is_some() && self.requests.inbox.len() >= READ_AHEAD_BYTES;
        (0..waiters).for_each(|_| self.outbox.push(error));
        while let Some(next) = self.next_request() {
            has_lost_state |= next.sets_state() || self.transaction().is_some();
            if !next.is_muted {
                self.outbox.push(error);
            }
        }
        // A client that cannot hear the error learns of the loss from the closing.
        if has_lost_state || self.replies != Replies::On {
            self.refuse_input();
        }
    }

    fn refuse_input(&mut self) {
        (self.serving, self.permitting, self.transacting) = Default::default();
        (self.input, self.next, self.requests) = (Input::Refused, None, RequestReader::default());
    }
}
