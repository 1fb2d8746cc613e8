//! One client's connection, from request to request.

use std::io;
use std::os::fd::RawFd;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Buf;
use http::{Method, StatusCode};

use super::body::Body;
use super::compression;
use super::head::Head;
use super::response::{self, BestShard, Response};
use super::service::{HttpService, Peer};
use super::wire::{Stream, Ticker, Wire};

const CHECKS_PER_TIMEOUT: u32 = 4;
/// A request whose client has hung up is dropped after one to two of these.
const HANG_UP_INTERVAL: Duration = Duration::from_secs(1);
/// A longer body is sent from where it lies, and not copied behind the head.
const MAX_COPIED_BYTES: usize = 4096;
/// A connection moves after this many requests in a row that another shard would serve better.
const REQUESTS_BEFORE_MOVE: u8 = 16;

#[derive(Debug)]
pub(crate) struct Settings {
    /// For a whole head, and for each piece of a body or a response.
    pub(crate) stall: Duration,
    /// Between requests.
    pub(crate) idle: Duration,
    pub(crate) compress_bytes: usize,
    pub(crate) is_closing: AtomicBool,
}

/// Which shard a connection is on, and which it should be on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placement {
    pub(crate) shard: usize,
    /// The shard that it was first given to, where it returns unless its requests favour another.
    first: usize,
    /// The shard that the latest requests favour, and how many of them have not favoured this one.
    streak: (usize, u8),
}

impl Placement {
    pub(crate) fn new(shard: usize) -> Self {
        Self { shard, first: shard, streak: (shard, 0) }
    }

    /// True if the connection is to move, to the new `shard`.
    fn note(&mut self, best: BestShard) -> bool {
        let favoured = match best {
            BestShard::Any => self.first,
            BestShard::This(shard) => shard.into(),
        };
        self.streak = match self.streak {
            _ if favoured == self.shard => (favoured, 0),
            (_, 0) => (favoured, 1),
            (earlier, count) => {
                (if earlier == favoured { favoured } else { self.first }, count + 1)
            }
        };
        if self.streak.1 < REQUESTS_BEFORE_MOVE {
            return false;
        }
        self.streak.1 = 0;
        std::mem::replace(&mut self.shard, self.streak.0) != self.shard
    }
}

pub(crate) struct Client<S: HttpService> {
    pub(crate) placement: Placement,
    peer: Peer,
    head: Head,
    body: Body,
    session: S::Session,
    /// The response's head, and its body if that is short.
    out: Vec<u8>,
}

impl<S: HttpService> Client<S> {
    pub(crate) fn new(stream: Box<dyn Stream>, peer: Peer, at: Placement, of: &Settings) -> Self {
        let wire = Wire::new(stream, of.stall.min(of.idle) / CHECKS_PER_TIMEOUT);
        let (head, session, out) = Default::default();
        Self { placement: at, peer, head, body: Body::new(wire, of.stall), session, out }
    }

    /// Call this in the task that the connection has moved to.
    pub(crate) fn adopt(&mut self) -> io::Result<()> {
        self.body.wire.adopt()
    }

    /// True if the connection is to go on with another shard. An error is the client's doing.
    pub(crate) async fn serve(&mut self, service: &S, settings: &Settings) -> io::Result<bool> {
        let (socket, mut ticker) = (self.body.wire.raw_socket(), Ticker::new(HANG_UP_INTERVAL));
        loop {
            let framing = match self.read_head(settings).await {
                Ok(Ok(())) => self.head.framing().ok_or(StatusCode::BAD_REQUEST),
                Ok(Err(status)) => Err(status),
                Err(_) => break,
            };
            match framing {
                Ok(framing) => self.body.begin(&self.head, framing),
                Err(status) => {
                    return Box::pin(self.refuse(status, settings)).await.map(|()| false);
                }
            }
            let mut response = {
                let Self { head, body, peer, session, .. } = self;
                let mut answer = pin!(service.answer(head, body, peer, session));
                let mut ticks = 0_u32;
                std::future::poll_fn(|context| {
                    let answered = answer.as_mut().poll(context).map(Ok);
                    let has_ticked = answered.is_pending() && ticker.has_ticked(context);
                    ticks += u32::from(has_ticked);
                    let is_dropped = has_ticked && ticks > 1 && has_hung_up(socket);
                    if is_dropped { Poll::Ready(Err(io::ErrorKind::BrokenPipe)) } else { answered }
                })
                .await?
            };
            if compression::is_large(&response, settings.compress_bytes) {
                Box::pin(compression::compress(&self.head, &mut response)).await;
            }
            let keeps_alive = self.head.wants_keep_alive()
                && self.body.has_known_end()
                && !settings.is_closing.load(Ordering::Relaxed);
            self.send(&response, keeps_alive, settings).await?;
            if !self.body.is_read() {
                Box::pin(self.body.discard()).await;
            }
            if !(keeps_alive && self.body.is_read()) {
                break;
            } else if self.placement.note(response.best_shard) {
                return Ok(true);
            }
        }
        let lingers = !(self.body.is_read() && self.body.wire.received.is_empty());
        Box::pin(self.body.wire.close(lingers)).await;
        Ok(false)
    }

    /// The inner error is the status for a head that cannot be read.
    async fn read_head(&mut self, settings: &Settings) -> io::Result<Result<(), StatusCode>> {
        let (head, wire) = (&mut self.head, &mut self.body.wire);
        // A new connection owes its first request at once.
        let idle = if self.out.is_empty() { settings.stall } else { settings.idle };
        wire.waited = Duration::ZERO;
        let mut searched = 0;
        std::future::poll_fn(|context| {
            loop {
                let is_idle = wire.received.is_empty();
                // A head can end only with a line, so one that trickles in is not parsed each time.
                let has_news = wire.received[searched..].contains(&b'\n');
                if has_news || wire.received.len() >= super::head::MAX_HEAD_BYTES {
                    match head.parse(&wire.received) {
                        Ok(None) => {}
                        Ok(Some(length)) => {
                            wire.received.advance(length);
                            return Poll::Ready(Ok(Ok(())));
                        }
                        Err(status) => return Poll::Ready(Ok(Err(status))),
                    }
                }
                searched = wire.received.len();
                match wire.poll_fill(if is_idle { idle } else { settings.stall }, context)? {
                    Poll::Ready(_) if is_idle => {
                        wire.waited = Duration::ZERO;
                        return let_others_go_first(context);
                    }
                    Poll::Ready(_) => {}
                    Poll::Pending if is_idle && settings.is_closing.load(Ordering::Relaxed) => {
                        return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
                    }
                    Poll::Pending => return Poll::Pending,
                }
            }
        })
        .await
    }

    async fn send(
        &mut self,
        response: &Response,
        keeps_alive: bool,
        of: &Settings,
    ) -> io::Result<()> {
        self.out.clear();
        response.write_head(&mut self.out, &self.head, keeps_alive);
        let has_body = response.may_have_body() && self.head.method != Method::HEAD;
        let mut body = if has_body { &response.body[..] } else { b"" };
        if body.len() <= MAX_COPIED_BYTES {
            self.out.extend_from_slice(std::mem::take(&mut body));
        }
        let mut has_waited = false;
        std::future::poll_fn(|context| match std::mem::replace(&mut has_waited, true) {
            false => let_others_go_first(context),
            true => Poll::Ready(()),
        })
        .await;
        self.body.wire.send([&self.out, body], of.stall).await
    }

    async fn refuse(&mut self, status: StatusCode, settings: &Settings) -> io::Result<()> {
        self.send(&response::empty(status), false, settings).await?;
        self.body.wire.close(true).await;
        Ok(())
    }
}

/// Puts the task behind the others that are ready. A shard then reads all of its sockets, handles
/// all of those requests, and later sends all of the responses. Each system call evicts the
/// server's code from the CPU's caches, so code that runs between two of them runs slowly.
fn let_others_go_first<T>(context: &Context<'_>) -> Poll<T> {
    context.waker().wake_by_ref();
    Poll::Pending
}

fn has_hung_up(socket: RawFd) -> bool {
    let mut watched = libc::pollfd { fd: socket, events: libc::POLLRDHUP, revents: 0 };
    // SAFETY: the pointer is to one live pollfd.
    unsafe { libc::poll(&raw mut watched, 1, 0) > 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_follows_one_action_and_returns_when_its_calls_differ_or_spill() {
        let mut placement = Placement::new(0);
        let mut after = |requests: &[BestShard]| {
            requests.iter().cycle().take(100).for_each(|&best| _ = placement.note(best));
            placement.shard
        };
        let [second, third, fourth] = [1, 2, 3].map(BestShard::This);
        assert_eq!(after(&[second, third]), 0);
        assert_eq!(after(&[second]), 1);
        assert_eq!(after(&[second, third]), 1);
        assert_eq!(after(&[third, fourth]), 0);
        assert_eq!((after(&[fourth]), after(&[BestShard::Any])), (3, 0));
    }
}
