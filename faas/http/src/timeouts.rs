//! Finds connections whose client is idle, slow to send a request's head, or not reading.
//!
//! A timer for each request would cost the warm path. So a connection only counts its steps, and a
//! slow timer checks whether the count has moved.

use std::io;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const CHECKS_PER_TIMEOUT: u32 = 4;

const RECEIVING: u8 = 0;
const WORKING: u8 = 1;
const SENDING: u8 = 2;
const IDLE: u8 = 3;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    /// For a whole head, and for each piece of a body or a response.
    pub(crate) stall: Duration,
    /// Between requests.
    pub(crate) idle: Duration,
}

/// What a connection is doing. Only its own task uses this, so relaxed ordering is enough.
#[derive(Debug, Default)]
pub(super) struct Activity {
    phase: AtomicU8,
    steps: AtomicU32,
}

impl Activity {
    fn enter(&self, phase: u8) {
        self.phase.store(phase, Relaxed);
        self.steps.store(self.steps.load(Relaxed).wrapping_add(1), Relaxed);
    }

    fn advance(&self, from: u8, to: u8) {
        if self.phase.load(Relaxed) == from {
            self.enter(to);
        }
    }

    pub(super) fn begin_work(&self) {
        self.enter(WORKING);
    }

    pub(super) fn end_work(&self) {
        self.enter(SENDING);
    }

    /// Returns once the client has used up its time.
    pub(super) async fn stalled(&self, timeouts: Timeouts) {
        let interval = timeouts.stall.min(timeouts.idle) / CHECKS_PER_TIMEOUT;
        let (mut seen, mut still) = (0, Duration::ZERO);
        loop {
            tokio::time::sleep(interval).await;
            let steps = self.steps.load(Relaxed);
            let has_moved = std::mem::replace(&mut seen, steps) != steps;
            still = if has_moved { Duration::ZERO } else { still + interval };
            match self.phase.load(Relaxed) {
                IDLE if still >= timeouts.idle => return,
                RECEIVING | SENDING if still >= timeouts.stall => return,
                _ => {}
            }
        }
    }
}

/// A stream that notes its reads and writes in an [`Activity`].
pub(super) struct TrackedStream<'a, S> {
    pub(super) stream: S,
    pub(super) activity: &'a Activity,
}

impl<S: AsyncRead + Unpin> AsyncRead for TrackedStream<'_, S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        if read.is_ready() {
            self.activity.advance(IDLE, RECEIVING);
        }
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for TrackedStream<'_, S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(context, bytes);
        if written.is_ready() {
            self.activity.advance(SENDING, SENDING);
        }
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.stream).poll_flush(context);
        if flushed.is_ready() {
            self.activity.advance(SENDING, IDLE);
        }
        flushed
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
