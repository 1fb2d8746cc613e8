//! A connection's bytes, in and out, with a limit on how long the client may take over them.
//!
//! A timer for each request would cost the warm path. So one slow timer ticks for the connection,
//! and each tick that finds it waiting counts against the client.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep};
use tokio_rustls::server::TlsStream;

const READ_BYTES: usize = 4096;
/// How long a closing connection goes on reading, so that its last response is not lost to a reset.
const LINGER: Duration = Duration::from_secs(2);

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {
    fn socket(&mut self) -> &mut TcpStream;
}

impl Stream for TcpStream {
    fn socket(&mut self) -> &mut TcpStream {
        self
    }
}

impl Stream for TlsStream<TcpStream> {
    fn socket(&mut self) -> &mut TcpStream {
        self.get_mut().0
    }
}

/// Has the event loop of this thread watch the socket from now on.
pub(crate) fn adopt(socket: &mut TcpStream) -> io::Result<()> {
    *socket = TcpStream::from_std(socket.as_fd().try_clone_to_owned()?.into())?;
    Ok(())
}

/// A timer that belongs to one task, and costs a load until it is due.
pub(crate) struct Ticker {
    interval: Duration,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Ticker {
    pub(crate) fn new(interval: Duration) -> Self {
        Self { interval, timer: None }
    }

    /// True once for each tick. The task is woken for the next.
    pub(crate) fn has_ticked(&mut self, context: &mut Context<'_>) -> bool {
        if self.timer.as_ref().is_some_and(|timer| !timer.is_elapsed()) {
            return false;
        }
        let mut timer = Box::pin(tokio::time::sleep_until(Instant::now() + self.interval));
        // Out of its budget, a task could not register for the wake.
        let _ = std::pin::pin!(tokio::task::coop::unconstrained(&mut timer)).poll(context);
        self.timer.replace(timer).is_some()
    }
}

pub(crate) struct Wire {
    stream: Box<dyn Stream>,
    /// Read, and not yet used.
    pub(crate) received: BytesMut,
    ticker: Ticker,
    /// For how long the client has kept the server waiting. Callers reset it.
    pub(crate) waited: Duration,
}

impl Wire {
    pub(crate) fn new(stream: Box<dyn Stream>, tick: Duration) -> Self {
        Self {
            stream,
            received: BytesMut::new(),
            ticker: Ticker::new(tick),
            waited: Duration::ZERO,
        }
    }

    /// Call this in the task that a connection has moved to.
    pub(crate) fn adopt(&mut self) -> io::Result<()> {
        self.ticker.timer = None;
        adopt(self.stream.socket())
    }

    pub(crate) fn raw_socket(&mut self) -> RawFd {
        self.stream.socket().as_raw_fd()
    }

    /// The first tick may come at once, so the client has at least `limit`.
    fn poll_timeout<T>(
        &mut self,
        limit: Duration,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<T>> {
        if self.ticker.has_ticked(context) {
            self.waited += self.ticker.interval;
        }
        if self.waited > limit {
            Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
        } else {
            Poll::Pending
        }
    }

    /// Adds to [`Self::received`]. The end of the stream is an error.
    pub(crate) fn poll_fill(
        &mut self,
        limit: Duration,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<usize>> {
        self.received.reserve(READ_BYTES.max(self.received.len()));
        match poll_read(&mut self.stream, &mut self.received, context) {
            Poll::Pending => self.poll_timeout(limit, context),
            read => read,
        }
    }

    pub(crate) async fn fill(&mut self, limit: Duration) -> io::Result<usize> {
        std::future::poll_fn(|context| self.poll_fill(limit, context)).await
    }

    /// Appends from one to `most` bytes. Those of a long body go straight to their place.
    pub(crate) async fn read_into(
        &mut self,
        bytes: &mut Vec<u8>,
        most: usize,
        limit: Duration,
    ) -> io::Result<usize> {
        if !self.received.is_empty() {
            let length = most.min(self.received.len());
            bytes.extend_from_slice(&self.received[..length]);
            self.received.advance(length);
            return Ok(length);
        }
        bytes.reserve(most.min(READ_BYTES));
        let mut room = bytes.limit(most);
        std::future::poll_fn(|context| match poll_read(&mut self.stream, &mut room, context) {
            Poll::Pending => self.poll_timeout(limit, context),
            read => read,
        })
        .await
    }

    /// The client may take `limit` over each piece.
    pub(crate) async fn send(&mut self, parts: [&[u8]; 2], limit: Duration) -> io::Result<()> {
        let mut slices = parts.map(IoSlice::new);
        let mut unsent = &mut slices[..1 + usize::from(!parts[1].is_empty())];
        self.waited = Duration::ZERO;
        std::future::poll_fn(|context| {
            loop {
                let stream = Pin::new(&mut *self.stream);
                let sent = match &*unsent {
                    [] => match stream.poll_flush(context) {
                        Poll::Pending => Poll::Pending,
                        flushed => return flushed,
                    },
                    [only] => stream.poll_write(context, only),
                    several => stream.poll_write_vectored(context, several),
                };
                match sent? {
                    Poll::Pending => return self.poll_timeout(limit, context),
                    Poll::Ready(0) => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                    Poll::Ready(length) => IoSlice::advance_slices(&mut unsent, length),
                }
                self.waited = Duration::ZERO;
            }
        })
        .await
    }

    /// With `lingers`, it first reads whatever the client is still sending.
    pub(crate) async fn close(&mut self, lingers: bool) {
        let closing = async {
            self.stream.shutdown().await?;
            let most = if lingers { u64::MAX } else { 0 };
            tokio::io::copy(&mut (&mut self.stream).take(most), &mut tokio::io::sink()).await
        };
        let _ = tokio::time::timeout(LINGER, closing).await;
    }
}

fn poll_read(
    stream: &mut Box<dyn Stream>,
    room: &mut impl BufMut,
    context: &mut Context<'_>,
) -> Poll<io::Result<usize>> {
    Poll::Ready(match ready!(std::pin::pin!(stream.read_buf(room)).poll(context))? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        length => Ok(length),
    })
}
