//! The calls that a concurrent handler has taken from its ring into its event loop.
//!
//! They end in any order, so their logs and results come as frames on a socket. The other side is
//! faas/languages/native/detached.c. Numbers are in the machine's own byte order.
//!
//! ```text
//! frame: activation id [32], kind u32, length u32, bytes
//! ```
//!
//! A kind is a reply's status, or one of those below. A result that is too long has no bytes.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use faas_sandbox::output::Log;
use faas_sandbox::timeout_message;
use faas_types::action::{Limits, MAX_PAYLOAD_BYTES};
use faas_types::activation::Outcome;
use faas_types::clock;
use hashlink::LinkedHashMap;
use nix::sys::socket::{MsgFlags, send};
use tokio::net::UnixStream;

use super::{Failure, reply};
use crate::job::Job;

const STDOUT: u32 = 5;
const STDERR: u32 = 6;
/// The function is not one for an event loop, or blocks it. So calls must not share a handler.
const DECLINED: u32 = 7;
/// The bytes that the server sends: look at the ring, and `DECLINED` has been taken in.
const WAKE: u8 = 0;
const HEARD: u8 = 1;
const ID_BYTES: usize = 32;
const HEADER_BYTES: usize = ID_BYTES + 8;
const READ_BYTES: usize = 1 << 16;

#[derive(Debug)]
struct DetachedCall {
    job: Box<Job>,
    /// The outcome of the part that ran from the ring.
    so_far: Outcome,
    since: Duration,
    log: Log,
}

#[derive(Debug)]
pub(crate) struct DetachedCalls {
    socket: UnixStream,
    unread: BytesMut,
    limits: Limits,
    /// By activation id, oldest first.
    calls: LinkedHashMap<[u8; ID_BYTES], DetachedCall>,
    pub(crate) has_declined: bool,
}

impl DetachedCall {
    fn end(mut self, ending: Outcome, now: Duration, epoch_ms: u64) -> (Box<Job>, Outcome) {
        let Outcome { status, result, timed_out, .. } = ending;
        let mut outcome = Outcome { status, result, timed_out, ..self.so_far };
        // The server cannot see when the event loop runs which call.
        let elapsed = now.saturating_sub(self.since);
        outcome.times.blocked += elapsed;
        outcome.duration += elapsed;
        outcome.start_epoch_ms = epoch_ms.saturating_sub(clock::millis(outcome.duration));
        outcome.logs.append(&mut self.log.finish());
        (self.job, outcome)
    }
}

impl DetachedCalls {
    /// Also returns the handler's end of the socket.
    pub(super) fn new(limits: Limits) -> io::Result<(Self, OwnedFd)> {
        let (socket, far_end) = std::os::unix::net::UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let (socket, calls) = (UnixStream::from_std(socket)?, LinkedHashMap::new());
        let detached = Self { socket, unread: BytesMut::new(), limits, calls, has_declined: false };
        Ok((detached, far_end.into()))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub(super) fn add(&mut self, job: Box<Job>, so_far: Outcome, since: Duration) {
        let log = Log::new(self.limits.log_bytes());
        self.calls.insert(job.call.id.to_hex(), DetachedCall { job, so_far, since, log });
    }

    /// The one that is nested least. Which of them makes a nested call is not known.
    pub(super) fn outermost(&self) -> Option<&Job> {
        self.calls.values().map(|call| &*call.job).min_by_key(|job| job.call.context.depth)
    }

    /// The log for what the handler prints outside any call's context.
    pub(super) fn oldest_log(&mut self) -> Option<&mut Log> {
        self.calls.values_mut().next().map(|call| &mut call.log)
    }

    /// Makes the handler's event loop look at its ring.
    pub(super) fn wake(&self) {
        self.send(WAKE);
    }

    fn send(&self, byte: u8) {
        let _ = send(self.socket.as_raw_fd(), &[byte], MsgFlags::MSG_NOSIGNAL);
    }

    /// Registers for frames, and reads some if there are any. Follow this with the ring's replies,
    /// which say that calls are detached, and then with [`Self::take_ended`].
    pub(super) fn poll(&mut self, context: &mut Context<'_>) {
        let mut budget = 2 * MAX_PAYLOAD_BYTES;
        while let Poll::Ready(Ok(())) = self.socket.poll_read_ready(context) {
            self.unread.reserve(READ_BYTES);
            match self.socket.try_read_buf(&mut self.unread) {
                Ok(length) if length >= budget => return context.waker().wake_by_ref(),
                Ok(length @ 1..) => budget -= length,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => return,
            }
        }
    }

    pub(crate) fn take_ended(&mut self, now: Duration, epoch_ms: u64) -> Vec<(Box<Job>, Outcome)> {
        let mut ended = Vec::new();
        while let Some((&id, mut rest)) =
            self.unread.get(..HEADER_BYTES).and_then(<[u8]>::split_first_chunk)
        {
            let (kind, length) = (rest.get_u32_ne(), rest.get_u32_ne() as usize);
            let sent = if length <= MAX_PAYLOAD_BYTES { length } else { 0 };
            let Some(bytes) = self.unread.get(HEADER_BYTES..HEADER_BYTES + sent) else { break };
            match (kind, self.calls.get_mut(&id)) {
                (DECLINED, _) => {
                    self.has_declined = true;
                    self.send(HEARD);
                }
                (STDOUT | STDERR, Some(call)) => call.log.push(usize::from(kind == STDERR), bytes),
                (_, Some(_)) => {
                    let body = if sent == length { Ok(bytes.to_vec()) } else { Err(length) };
                    let (status, result) = reply::judge(kind, body);
                    let ending = Outcome::at(epoch_ms, status, result);
                    ended
                        .extend(self.calls.remove(&id).map(|call| call.end(ending, now, epoch_ms)));
                }
                (_, None) => {}
            }
            self.unread.advance(HEADER_BYTES + sent);
        }
        ended
    }

    /// Those that are past their time limit, or cancelled.
    pub(crate) fn take_expired(
        &mut self,
        now: Duration,
        epoch_ms: u64,
    ) -> Vec<(Box<Job>, Outcome)> {
        let failure = |(&id, call): (&_, &DetachedCall)| {
            let is_late = now >= call.since + self.limits.timeout();
            let message = is_late.then(|| format!("{}.", timeout_message(&self.limits)));
            let late = message.map(|it| Failure { timed_out: true, ..Failure::of_action(it) });
            Some((
                id,
                late.or_else(|| call.job.call.context.is_cancelled().then(Failure::cancelled))?,
            ))
        };
        let failed = Vec::from_iter(self.calls.iter().filter_map(failure));
        let end = |(id, failure): (_, Failure)| {
            Some(self.calls.remove(&id)?.end(failure.outcome(), now, epoch_ms))
        };
        failed.into_iter().filter_map(end).collect()
    }

    pub(super) fn abort(
        self,
        failure: &Failure,
        now: Duration,
        epoch_ms: u64,
    ) -> impl Iterator<Item = (Box<Job>, Outcome)> {
        self.calls.into_iter().map(move |(_, call)| call.end(failure.outcome(), now, epoch_ms))
    }
}
