//! Reads a request's body, within limits on its size and on how slowly it may arrive.

use std::time::Duration;

use bytes::Bytes;
use faas_io::codec::{self, Coding};
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, EXPECT};
use manx_flow::Status;
use tokio::time::Instant;

/// How long an unwanted body is read for.
const DISCARD_TIME: Duration = Duration::from_secs(10);
/// A body times out once it is behind this rate by more than the stall timeout.
const MIN_BYTES_PER_SECOND: usize = 8192;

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

#[derive(Debug)]
pub struct Body {
    incoming: Incoming,
    /// The client sent `Expect: 100-continue`, so it sends nothing until the body is first read.
    is_withheld: bool,
    stall_timeout: Duration,
    coding: Option<Coding>,
}

impl Body {
    pub(crate) fn new(incoming: Incoming, headers: &HeaderMap, stall_timeout: Duration) -> Self {
        Self { incoming, is_withheld: headers.contains_key(EXPECT), stall_timeout, coding: None }
    }

    /// Makes `read` undo the Content-Encoding. Without this, the body is returned as it was sent.
    pub fn expand_as(&mut self, headers: &HeaderMap) {
        let name = headers.get(header::CONTENT_ENCODING).and_then(|name| name.to_str().ok());
        self.coding = name.and_then(Coding::named);
    }

    /// `what` names the body in the error for one past the limit.
    pub async fn read(
        &mut self,
        what: &'static str,
        limit_bytes: usize,
    ) -> Result<Bytes, BodyError> {
        let declared = usize::try_from(self.incoming.size_hint().lower()).unwrap_or(usize::MAX);
        let too_large = |bytes| Err(BodyError::TooLarge { what, bytes, limit_bytes });
        if declared > limit_bytes {
            return too_large(declared);
        }
        self.is_withheld = false;
        // Always a copy: a slice would keep the connection's whole buffer alive while it is queued.
        let mut whole = Vec::with_capacity(declared.min(1 << 20));
        let started = Instant::now();
        while !self.incoming.is_end_stream() {
            let earned = Duration::from_secs((whole.len() / MIN_BYTES_PER_SECOND) as u64);
            let deadline = (started + earned).min(Instant::now()) + self.stall_timeout;
            let Ok(next) = tokio::time::timeout_at(deadline, self.incoming.frame()).await else {
                // The connection then closes, with the rest unread.
                self.is_withheld = true;
                return Err(BodyError::TimedOut);
            };
            let Some(frame) = next else { break };
            let frame = frame.map_err(|error| {
                BodyError::Malformed(format!("its body is incomplete: {error}"))
            })?;
            whole.extend_from_slice(frame.data_ref().map_or(&[][..], |data| data));
            if whole.len() > limit_bytes {
                return too_large(whole.len());
            }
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

    /// Closing a connection with data unread resets it, and a client that is still sending would
    /// then never see its error. So the rest is read beside the response.
    pub(crate) fn discard(mut self) {
        if !self.incoming.is_end_stream() && !self.is_withheld {
            let rest = async move { while let Some(Ok(_)) = self.incoming.frame().await {} };
            tokio::spawn(tokio::time::timeout(DISCARD_TIME, rest));
        }
    }
}
