//! One connection to Redis.

use std::fs::File;
use std::future::poll_fn;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use faas_config::redis_url::{Endpoint, RedisUrl};
use faas_config::storage::Settings;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWrite;
use tokio::net::{TcpStream, UnixStream};

use crate::resp::{self, Malformed, Outbox, ReplyReader};
use crate::stream::Stream;

/// Finds a connection that a firewall has dropped while the others live.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(15))
    .with_interval(Duration::from_secs(5))
    .with_retries(3);

/// Why a namespace cannot be served now. Its clients are told this.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("Redis closed the connection")]
    Closed,
    #[error("Redis did not answer for {0:?}")]
    Silent(Duration),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("Redis refused {command}: {reply}")]
    Refused { command: String, reply: String },
    #[error("{0}")]
    Private(String),
    /// Redis is healthy, and the problem concerns one namespace.
    #[error("{0}")]
    Namespace(String),
}

impl Fault {
    pub(crate) fn reply(&self) -> Bytes {
        resp::error(&format!("ERR storage is unavailable: {self}"))
    }

    pub(crate) fn is_refusal(&self, code: &str) -> bool {
        matches!(self, Self::Refused { reply, .. } if reply.starts_with(code))
    }
}

pub(crate) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    tokio::time::timeout(limit, work).await.unwrap_or(Err(Fault::Silent(limit)))
}

pub(crate) struct Upstream {
    stream: Box<dyn Stream>,
    pub(crate) outbox: Outbox,
    pub(crate) replies: ReplyReader,
}

impl Upstream {
    pub(crate) async fn connect(endpoint: &Endpoint) -> io::Result<Self> {
        let stream: Box<dyn Stream> = match endpoint {
            Endpoint::Tcp { host, port } => {
                let stream = TcpStream::connect((host.as_str(), *port)).await?;
                stream.set_nodelay(true)?;
                SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
                Box::new(stream)
            }
            Endpoint::Unix(path) => Box::new(connect_unix(path).await?),
        };
        Ok(Self { stream, outbox: Outbox::default(), replies: ReplyReader::default() })
    }

    /// Connects as the operator's user.
    pub(crate) async fn log_in(url: &RedisUrl) -> Result<Self, Fault> {
        let mut upstream = Self::connect(&url.endpoint).await?;
        match (&url.user, &url.password) {
            (None, None) => {}
            (None, Some(password)) => drop(upstream.ask(&[b"AUTH", password]).await?),
            (Some(user), password) => {
                upstream.ask(&[b"AUTH", user, password.as_deref().unwrap_or_default()]).await?;
            }
        }
        Ok(upstream)
    }

    /// Sends one command and waits for its reply. An error reply becomes a [`Fault`].
    pub(crate) async fn ask(&mut self, words: &[&[u8]]) -> Result<Bytes, Fault> {
        self.outbox.push_request(&resp::request(words));
        self.reply_to(words[0]).await
    }

    pub(crate) async fn reply_to(&mut self, command: &[u8]) -> Result<Bytes, Fault> {
        let reply = poll_fn(|context| {
            self.send(context)?;
            self.poll_reply(context)
        })
        .await?;
        if resp::is_error(&reply) {
            let command = String::from_utf8_lossy(command).into_owned();
            return Err(Fault::Refused { command, reply: resp::line_text(&reply) });
        }
        Ok(reply)
    }

    /// Writes what the socket will take. The task is woken when it will take more.
    pub(crate) fn send(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        match self.outbox.poll_flush(context, &mut self.stream) {
            Poll::Ready(flushed) => flushed,
            Poll::Pending => Ok(()),
        }
    }

    pub(crate) fn poll_reply(&mut self, context: &mut Context<'_>) -> Poll<Result<Bytes, Fault>> {
        loop {
            if let Some(reply) = self.replies.next()? {
                return Poll::Ready(Ok(reply));
            }
            if ready!(self.replies.inbox.poll_fill(context, &mut self.stream))? == 0 {
                return Poll::Ready(Err(Fault::Closed));
            }
        }
    }

    /// How much of an incomplete reply has come. It is a fault if that is too much to hold.
    pub(crate) fn partial_bytes(&self, settings: &Settings) -> Result<usize, Fault> {
        if self.replies.inbox.len() > settings.max_buffered_bytes() {
            return Err(Fault::Namespace("a reply is larger than max_buffered_mib".into()));
        }
        Ok(self.replies.inbox.len())
    }

    /// Tells Redis that no more commands will come. A socket does this without waiting.
    pub(crate) fn hang_up(&mut self, context: &mut Context<'_>) {
        let _ = Pin::new(&mut self.stream).poll_shutdown(context);
    }
}

/// A socket's address holds only 107 bytes, so the socket is named by a descriptor.
async fn connect_unix(path: &Path) -> io::Result<UnixStream> {
    let socket = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    loop {
        match UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await {
            // The backlog is full.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            connected => return connected,
        }
    }
}
