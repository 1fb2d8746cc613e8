//! The Redis protocol, read a piece at a time and passed on as bytes.
//!
//! `redis-protocol` decodes the scalars. Its decoder for aggregates recurses and starts again after
//! every short read, so these readers only count an aggregate's items, and keep their place.

mod name;
mod outbox;
mod reply;
mod request;
mod shape;

use std::io;
use std::pin::pin;
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt};

pub use self::name::Name;
pub use self::outbox::Outbox;
pub use self::reply::{ReplyReader, bulk_text, elements, integer};
pub use self::request::{Request, RequestReader, request};
pub use self::shape::Shape;

pub const OK: Bytes = Bytes::from_static(b"+OK\r\n");
pub const NIL: Bytes = Bytes::from_static(b"$-1\r\n");
const NULL: Bytes = Bytes::from_static(b"_\r\n");

/// From this size on, a value is passed by reference and its buffer is not kept.
const LARGE_BYTES: usize = 32 << 10;
const READ_BYTES: usize = 8 << 10;
/// A type, a sign, 19 digits and the line's end fit.
const MAX_HEADER_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Protocol {
    #[default]
    Resp2,
    Resp3,
}

impl Protocol {
    pub fn null(self) -> Bytes {
        if self == Self::Resp2 { NIL } else { NULL }
    }

    pub fn number(self) -> &'static [u8] {
        if self == Self::Resp2 { b"2" } else { b"3" }
    }
}

#[derive(Debug, Eq, PartialEq, thiserror::Error)]
#[error("Protocol error: {0}")]
pub struct Malformed(String);

impl Malformed {
    fn new(problem: &str) -> Self {
        Self(problem.to_owned())
    }
}

/// An error reply. The text starts with its code, such as `ERR`.
pub fn error(text: &str) -> Bytes {
    format!("-{}\r\n", text.replace(['\r', '\n'], " ")).into()
}

pub fn is_error(frame: &[u8]) -> bool {
    matches!(frame.first(), Some(b'-' | b'!'))
}

/// A one-line reply without its type and its end.
pub fn line_text(frame: &[u8]) -> String {
    String::from_utf8_lossy(frame.get(1..).unwrap_or_default()).trim_end().to_owned()
}

pub fn bulk(text: &[u8]) -> Bytes {
    [format!("${}\r\n", text.len()).as_bytes(), text, b"\r\n"].concat().into()
}

/// An array, a push or a map of frames. A map's are its keys and values in turn.
pub fn aggregate(kind: u8, frames: &[Bytes]) -> Bytes {
    let count = if kind == b'%' { frames.len() / 2 } else { frames.len() };
    let mut whole = format!("{}{count}\r\n", char::from(kind)).into_bytes();
    for frame in frames {
        whole.extend_from_slice(frame);
    }
    whole.into()
}

/// The number after a frame's type, and the length of that line. `None` if the line is incomplete.
fn header(bytes: &[u8], problem: &str) -> Result<Option<(i64, usize)>, Malformed> {
    let start = &bytes[..bytes.len().min(MAX_HEADER_BYTES)];
    let Some(end) = start.windows(2).position(|pair| pair == b"\r\n") else {
        let may_end_later = start.len() < MAX_HEADER_BYTES;
        return if may_end_later { Ok(None) } else { Err(Malformed::new(problem)) };
    };
    let digits = start.get(1..end).and_then(|digits| std::str::from_utf8(digits).ok());
    let number = digits.and_then(|digits| digits.parse().ok());
    number.map(|number| Some((number, end + 2))).ok_or_else(|| Malformed::new(problem))
}

/// Bytes that have arrived and are not yet a whole frame.
#[derive(Debug, Default)]
pub struct Inbox(BytesMut);

impl Inbox {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Reads once. Zero means that the stream has ended.
    pub fn poll_fill(
        &mut self,
        context: &mut Context<'_>,
        stream: &mut (impl AsyncRead + Unpin),
    ) -> Poll<io::Result<usize>> {
        if self.0.capacity() - self.0.len() < READ_BYTES / 2 {
            self.0.reserve(READ_BYTES.max(self.0.len()));
        }
        pin!(stream.read_buf(&mut self.0)).poll(context)
    }

    fn take(&mut self, length: usize) -> Bytes {
        let taken = self.0.split_to(length).freeze();
        if length >= LARGE_BYTES && self.0.len() < LARGE_BYTES {
            self.0 = BytesMut::from(&self.0[..]);
        }
        taken
    }
}

#[cfg(test)]
mod tests;
