//! Request bodies and responses.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, CONTENT_TYPE, EXPECT, HeaderValue};
use hyper::{HeaderMap, StatusCode};
use manx_flow::Status;
use serde::Serialize;
use tokio::time::Instant;

use super::error::ApiError;
use crate::codec::{self, Coding};

/// How long an unwanted body is read for.
const DISCARD_TIME: Duration = Duration::from_secs(10);
/// A body may not fall further behind this rate than a stall may last.
const MIN_BYTES_PER_SECOND: usize = 8192;

pub(crate) type Response = hyper::Response<Full<Bytes>>;

/// An extension that marks a response as an action's own page, which a browser may have asked for.
#[derive(Clone, Copy)]
pub(crate) struct FromAction;

pub(crate) fn typed(
    status: StatusCode,
    content_type: HeaderValue,
    body: impl Into<Bytes>,
) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

pub(crate) fn empty(status: StatusCode) -> Response {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}

/// Adds OpenWhisk's CORS headers, except those that the response has. `asked` is a preflight
/// request's list of headers.
pub(crate) fn allow_any_origin(response: &mut Response, asked: Option<&HeaderValue>) {
    let usual = "Authorization, Origin, X-Requested-With, Content-Type, Accept, User-Agent";
    let methods = "OPTIONS, GET, DELETE, POST, PUT, HEAD, PATCH";
    for (name, value) in [
        (header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*")),
        (header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static(methods)),
        (
            header::ACCESS_CONTROL_ALLOW_HEADERS,
            asked.cloned().unwrap_or(HeaderValue::from_static(usual)),
        ),
    ] {
        response.headers_mut().entry(name).or_insert(value);
    }
}

pub(crate) fn json(status: StatusCode, body: impl Into<Bytes>) -> Response {
    typed(status, HeaderValue::from_static("application/json"), body)
}

pub(crate) fn ok(value: &impl Serialize) -> Response {
    json(StatusCode::OK, serde_json::to_vec(value).expect("the API's own values are JSON"))
}

async fn expand(
    coding: Coding,
    body: Bytes,
    what: &str,
    limit_bytes: usize,
) -> Result<Bytes, ApiError> {
    codec::expand(coding, body, limit_bytes).await.map_err(|error| match error.status {
        Status::TooLarge => ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("{what} expands to more than the limit of {limit_bytes} bytes."),
        ),
        Status::Corrupt => {
            let cause = error.text.split_once("`: ").map_or(&*error.text, |(_, cause)| cause);
            ApiError::malformed(format_args!("its body is not sound {}: {cause}", coding.name()))
        }
        _ => ApiError::new(StatusCode::TOO_MANY_REQUESTS, "Too many bodies are being expanded."),
    })
}

#[derive(Debug)]
pub(crate) struct Body {
    incoming: Incoming,
    /// The client sends nothing until it is asked to.
    is_withheld: bool,
    patience: Duration,
    coding: Option<Coding>,
}

impl Body {
    pub(crate) fn new(incoming: Incoming, headers: &HeaderMap, patience: Duration) -> Self {
        Self { incoming, is_withheld: headers.contains_key(EXPECT), patience, coding: None }
    }

    /// Has `read` undo the Content-Encoding. A web action gets its body as it came.
    pub(crate) fn expand_as(&mut self, headers: &HeaderMap) {
        let name = headers.get(header::CONTENT_ENCODING).and_then(|name| name.to_str().ok());
        self.coding = name.and_then(Coding::named);
    }

    /// `what` names the body in the error for one past the limit.
    pub(crate) async fn read(&mut self, what: &str, limit_bytes: usize) -> Result<Bytes, ApiError> {
        let declared = usize::try_from(self.incoming.size_hint().lower()).unwrap_or(usize::MAX);
        ApiError::check_size(what, declared, limit_bytes)?;
        self.is_withheld = false;
        // Always a copy: a slice would keep the connection's whole buffer alive while it is queued.
        let mut whole = Vec::with_capacity(declared.min(1 << 20));
        let started = Instant::now();
        while !self.incoming.is_end_stream() {
            let earned = Duration::from_secs((whole.len() / MIN_BYTES_PER_SECOND) as u64);
            let deadline = (started + earned).min(Instant::now()) + self.patience;
            let Ok(next) = tokio::time::timeout_at(deadline, self.incoming.frame()).await else {
                // The connection then closes, with the rest unread.
                self.is_withheld = true;
                let message = "The request's body did not arrive in time.";
                return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message));
            };
            let Some(frame) = next else { break };
            let frame = frame.map_err(|error| {
                ApiError::malformed(format_args!("its body is incomplete: {error}"))
            })?;
            whole.extend_from_slice(frame.data_ref().map_or(&[][..], |data| data));
            ApiError::check_size(what, whole.len(), limit_bytes)?;
        }
        // JSON that is only labelled as compressed is taken as it is.
        let is_plain =
            || whole.trim_ascii_start().first().is_none_or(|first| b"{[\xef".contains(first));
        match self.coding.filter(|_| !is_plain()) {
            Some(coding) => Box::pin(expand(coding, whole.into(), what, limit_bytes)).await,
            None => Ok(whole.into()),
        }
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
