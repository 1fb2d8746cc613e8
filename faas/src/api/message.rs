//! Request bodies and responses.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as _, Incoming};
use hyper::header::{CONTENT_TYPE, EXPECT, HeaderValue};
use hyper::{HeaderMap, StatusCode};
use serde::Serialize;

use super::error::ApiError;

/// How long an unwanted body is read for.
const DISCARD_TIME: Duration = Duration::from_secs(10);

pub(super) type Response = hyper::Response<Full<Bytes>>;

pub(super) fn typed(
    status: StatusCode,
    content_type: HeaderValue,
    body: impl Into<Bytes>,
) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

pub(super) fn json(status: StatusCode, body: impl Into<Bytes>) -> Response {
    typed(status, HeaderValue::from_static("application/json"), body)
}

pub(super) fn ok(value: &impl Serialize) -> Response {
    json(StatusCode::OK, serde_json::to_vec(value).expect("the API's own values are JSON"))
}

#[derive(Debug)]
pub(super) struct Body {
    incoming: Incoming,
    /// The client sends nothing until it is asked to.
    is_withheld: bool,
}

impl Body {
    pub(super) fn new(incoming: Incoming, headers: &HeaderMap) -> Self {
        Self { incoming, is_withheld: headers.contains_key(EXPECT) }
    }

    /// `what` names the body in the error for one past the limit.
    pub(super) async fn read(&mut self, what: &str, limit_bytes: usize) -> Result<Bytes, ApiError> {
        let declared = usize::try_from(self.incoming.size_hint().lower()).unwrap_or(usize::MAX);
        ApiError::check_size(what, declared, limit_bytes)?;
        self.is_withheld = false;
        // Always a copy: a slice would keep the connection's whole buffer alive while it is queued.
        let mut whole = Vec::with_capacity(declared.min(1 << 20));
        while !self.incoming.is_end_stream() {
            let Some(frame) = self.incoming.frame().await else { break };
            let frame = frame.map_err(|error| {
                ApiError::malformed(format_args!("its body is incomplete: {error}"))
            })?;
            whole.extend_from_slice(frame.data_ref().map_or(&[][..], |data| data));
            ApiError::check_size(what, whole.len(), limit_bytes)?;
        }
        Ok(whole.into())
    }

    /// Closing a connection with data unread resets it, and a client that is still sending would
    /// then never see its error. So the rest is read beside the response.
    pub(super) fn discard(mut self) {
        if !self.incoming.is_end_stream() && !self.is_withheld {
            let rest = async move { while let Some(Ok(_)) = self.incoming.frame().await {} };
            tokio::spawn(tokio::time::timeout(DISCARD_TIME, rest));
        }
    }
}
