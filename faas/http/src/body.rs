//! Reads a request's body, within limits on its size and on how slowly it may arrive.

use std::io;
use std::time::Duration;

use bytes::{Buf, Bytes};
use faas_io::codec::{self, Coding};
use manx_flow::Status;

use super::head::{Framing, Head};
use super::wire::Wire;

/// How long an unwanted body is read for.
const DISCARD_TIME: Duration = Duration::from_secs(10);
/// A body times out once it is behind this rate by more than the stall timeout.
const MIN_BYTES_PER_SECOND: f64 = 8192.0;
/// The most memory that is set aside for a body before it comes.
const MAX_RESERVED_BYTES: usize = 1 << 20;
/// For the lines of a chunked body that are not its content, beyond a few bytes for each chunk.
const MAX_EXTENSION_BYTES: usize = 16_384;
const BYTES_PER_CHUNK: usize = 20;
const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

/// Why a request's body could not be read.
#[derive(Debug)]
pub enum BodyError {
    /// `what` names the body, such as "request".
    TooLarge {
        what: &'static str,
        bytes: usize,
        limit_bytes: usize,
    },
    ExpandsTooFar {
        what: &'static str,
        limit_bytes: usize,
    },
    /// The text says what is wrong with it.
    Malformed(String),
    TimedOut,
    /// The decompressor has no room for another body.
    Overloaded,
}

impl From<io::Error> for BodyError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::TimedOut => Self::TimedOut,
            _ => Self::Malformed(format!("its body is incomplete: {error}")),
        }
    }
}

/// What comes next on the connection.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Next {
    Content {
        bytes: u64,
        is_chunk: bool,
    },
    ChunkSize,
    ChunkEnd,
    Trailer,
    Request,
    /// The rest of the body cannot be found, so the connection must close.
    Unknown,
}

/// The body of a connection's current request.
pub struct Body {
    pub(crate) wire: Wire,
    next: Next,
    /// The client sent `Expect: 100-continue`, so it sends nothing until the body is first read.
    is_withheld: bool,
    extension_bytes: usize,
    stall_timeout: Duration,
    coding: Option<Coding>,
}

impl Body {
    pub(crate) fn new(wire: Wire, stall_timeout: Duration) -> Self {
        let next = Next::Request;
        Self { wire, next, is_withheld: false, extension_bytes: 0, stall_timeout, coding: None }
    }

    pub(crate) fn begin(&mut self, head: &Head, framing: Framing) {
        self.next = match framing {
            Framing::Length(0) => Next::Request,
            Framing::Length(bytes) => Next::Content { bytes, is_chunk: false },
            Framing::Chunked => Next::ChunkSize,
        };
        let expects =
            head.value("expect").is_some_and(|it| it.eq_ignore_ascii_case(b"100-continue"));
        self.is_withheld = expects && !head.is_http_1_0 && self.next != Next::Request;
        (self.extension_bytes, self.coding) = (0, None);
    }

    /// Makes `read` undo the Content-Encoding. Without this, the body is returned as it was sent.
    pub fn expand_as(&mut self, head: &Head) {
        let name = head.value("content-encoding").and_then(|name| std::str::from_utf8(name).ok());
        self.coding = name.and_then(Coding::named);
    }

    /// The whole body, if it came with the head and needs no decoding.
    pub fn take_if_here(&mut self, limit_bytes: usize) -> Option<Bytes> {
        let length = match self.next {
            Next::Request => 0,
            Next::Content { bytes, is_chunk: false } => usize::try_from(bytes).ok()?,
            _ => return None,
        };
        let here = self.wire.received.get(..length);
        // Always a copy: a slice would keep the connection's whole buffer alive while it is queued.
        let whole = here.filter(|_| length <= limit_bytes && self.coding.is_none())?.to_vec();
        self.wire.received.advance(length);
        (self.next, self.is_withheld) = (Next::Request, false);
        Some(whole.into())
    }

    /// `what` names the body in the error for one past the limit.
    pub async fn read(
        &mut self,
        what: &'static str,
        limit_bytes: usize,
    ) -> Result<Bytes, BodyError> {
        match self.take_if_here(limit_bytes) {
            Some(whole) => Ok(whole),
            None => Box::pin(self.await_whole(what, limit_bytes)).await,
        }
    }

    async fn await_whole(
        &mut self,
        what: &'static str,
        limit_bytes: usize,
    ) -> Result<Bytes, BodyError> {
        let mut whole = Vec::new();
        self.wire.waited = Duration::ZERO;
        while self.next != Next::Request {
            if let Next::Content { bytes, .. } = self.next {
                let coming = usize::try_from(bytes).unwrap_or(usize::MAX);
                let bytes = whole.len().saturating_add(coming);
                if bytes > limit_bytes {
                    return Err(BodyError::TooLarge { what, bytes, limit_bytes });
                }
                whole.reserve(coming.min(MAX_RESERVED_BYTES));
            }
            if std::mem::take(&mut self.is_withheld) {
                self.wire.send([CONTINUE, b""], self.stall_timeout).await?;
            }
            self.advance(&mut whole).await?;
        }
        // JSON that is only labelled as compressed is taken as it is.
        let is_plain =
            || whole.trim_ascii_start().first().is_none_or(|first| b"{[\xef".contains(first));
        let Some(coding) = self.coding.filter(|_| !is_plain()) else { return Ok(whole.into()) };
        let expanded = Box::pin(codec::expand(coding, whole.into(), limit_bytes)).await;
        expanded.map_err(|error| match error.status {
            Status::TooLarge => BodyError::ExpandsTooFar { what, limit_bytes },
            Status::Corrupt => {
                let cause = error.text.split_once("`: ").map_or(&*error.text, |(_, cause)| cause);
                BodyError::Malformed(format!("its body is not sound {}: {cause}", coding.name()))
            }
            _ => BodyError::Overloaded,
        })
    }

    /// Reads the next piece, and appends whatever content it has.
    async fn advance(&mut self, content: &mut Vec<u8>) -> Result<(), BodyError> {
        let (next, wire) = (std::mem::replace(&mut self.next, Next::Unknown), &mut self.wire);
        let malformed = || BodyError::Malformed("its chunks are malformed".into());
        if let Next::Content { bytes, is_chunk } = next {
            let most = usize::try_from(bytes).unwrap_or(usize::MAX);
            let length = wire.read_into(content, most, self.stall_timeout).await?;
            let earned = Duration::from_secs_f64(length as f64 / MIN_BYTES_PER_SECOND);
            wire.waited = wire.waited.saturating_sub(earned);
            self.next = match (bytes - length as u64, is_chunk) {
                (0, true) => Next::ChunkEnd,
                (0, false) => Next::Request,
                (bytes, _) => Next::Content { bytes, is_chunk },
            };
            return Ok(());
        }
        let line = loop {
            match memchr::memchr(b'\n', &wire.received) {
                Some(end) => break wire.received.split_to(end + 1),
                None if wire.received.len() > MAX_EXTENSION_BYTES => return Err(malformed()),
                None => _ = wire.fill(self.stall_timeout).await?,
            }
        };
        let allowance = if next == Next::Trailer { 0 } else { BYTES_PER_CHUNK };
        self.extension_bytes += line.len().saturating_sub(allowance);
        let is_sound = self.extension_bytes <= MAX_EXTENSION_BYTES;
        self.next = match (next, line.strip_suffix(b"\r\n").filter(|_| is_sound)) {
            (Next::ChunkSize, Some([first, ..])) if first.is_ascii_hexdigit() => {
                match httparse::parse_chunk_size(&line) {
                    Ok(httparse::Status::Complete((_, 0))) => Next::Trailer,
                    Ok(httparse::Status::Complete((_, bytes))) => {
                        Next::Content { bytes, is_chunk: true }
                    }
                    _ => return Err(malformed()),
                }
            }
            (Next::ChunkEnd, Some([])) => Next::ChunkSize,
            (Next::Trailer, Some([])) => Next::Request,
            (Next::Trailer, Some(_)) => Next::Trailer,
            _ => return Err(malformed()),
        };
        Ok(())
    }

    pub(crate) fn is_read(&self) -> bool {
        self.next == Next::Request
    }

    /// Whether the next request could be found, after [`Self::discard`].
    pub(crate) fn has_known_end(&self) -> bool {
        !self.is_withheld && self.next != Next::Unknown
    }

    /// Closing a connection with data unread resets it, and a client that is still sending would
    /// then never see its error. So the rest is read after the response.
    pub(crate) async fn discard(&mut self) {
        let mut piece = Vec::with_capacity(1 << 16);
        let rest = async {
            while self.has_known_end() && !self.is_read() && self.advance(&mut piece).await.is_ok()
            {
                piece.clear();
            }
        };
        let _ = tokio::time::timeout(DISCARD_TIME, rest).await;
    }
}
