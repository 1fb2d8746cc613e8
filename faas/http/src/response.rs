//! Builds responses, and writes their heads.

use std::cell::RefCell;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use faas_types::activation::ActivationId;
use http::header::{self, CONTENT_TYPE, HeaderName, HeaderValue};
use http::{HeaderMap, StatusCode};
use nix::time::ClockId;
use serde::Serialize;

use super::head::Head;

/// OpenWhisk's.
static CORS_HEADERS: [(HeaderName, &str); 3] = [
    (header::ACCESS_CONTROL_ALLOW_ORIGIN, "*"),
    (header::ACCESS_CONTROL_ALLOW_METHODS, "OPTIONS, GET, DELETE, POST, PUT, HEAD, PATCH"),
    (
        header::ACCESS_CONTROL_ALLOW_HEADERS,
        "Authorization, Origin, X-Requested-With, Content-Type, Accept, User-Agent",
    ),
];
const ACTIVATION_ID: &str = "x-openwhisk-activation-id";

/// The shard on which more requests like this one would be served with the least work.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum BestShard {
    #[default]
    Any,
    This(u8),
}

/// The usual headers have fields of their own, so that a call's response needs no map.
#[derive(Debug, Default)]
pub struct Response {
    pub status: StatusCode,
    pub body: Bytes,
    pub activation_id: Option<ActivationId>,
    /// It is an action's own page, which a browser may have asked for.
    pub is_from_action: bool,
    pub best_shard: BestShard,
    content_type: Option<&'static str>,
    allows_any_origin: bool,
    headers: Option<Box<HeaderMap>>,
}

impl Response {
    pub fn headers_mut(&mut self) -> &mut HeaderMap {
        let headers = self.headers.get_or_insert_default();
        headers.extend(
            self.content_type.take().map(|it| (CONTENT_TYPE, HeaderValue::from_static(it))),
        );
        headers
    }

    pub fn best_on(self, best_shard: BestShard) -> Self {
        Self { best_shard, ..self }
    }

    /// Adds the CORS headers that the response lacks. `asked` is a preflight's list of headers.
    pub fn allow_any_origin(&mut self, asked: Option<&[u8]>) {
        self.allows_any_origin = true;
        if let Some(Ok(asked)) = asked.map(HeaderValue::from_bytes) {
            self.headers_mut().entry(header::ACCESS_CONTROL_ALLOW_HEADERS).or_insert(asked);
        }
    }

    pub(crate) fn may_have_body(&self) -> bool {
        ![StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED].contains(&self.status)
    }

    pub(crate) fn write_head(&self, out: &mut Vec<u8>, request: &Head, keeps_alive: bool) {
        out.extend_from_slice(if request.is_http_1_0 { b"HTTP/1.0 " } else { b"HTTP/1.1 " });
        out.extend_from_slice(self.status.as_str().as_bytes());
        out.push(b' ');
        out.extend_from_slice(self.status.canonical_reason().unwrap_or_default().as_bytes());
        let mut field = |name: &str, value: &[u8]| {
            for part in [b"\r\n", name.as_bytes(), b": ", value] {
                out.extend_from_slice(part);
            }
        };
        let headers = self.headers.as_deref();
        let lacks = |name: &HeaderName| headers.is_none_or(|it| !it.contains_key(name));
        self.content_type.inspect(|media| field("content-type", media.as_bytes()));
        self.activation_id.inspect(|id| field(ACTIVATION_ID, &id.to_hex()));
        for (name, value) in headers.into_iter().flatten() {
            if name != ACTIVATION_ID || self.activation_id.is_none() {
                field(name.as_str(), value.as_bytes());
            }
        }
        if self.allows_any_origin {
            let missing = CORS_HEADERS.iter().filter(|(name, _)| lacks(name));
            missing.for_each(|(name, value)| field(name.as_str(), value.as_bytes()));
        }
        if self.may_have_body() {
            field("content-length", itoa::Buffer::new().format(self.body.len()).as_bytes());
        }
        match (keeps_alive, request.is_http_1_0) {
            (false, false) => field("connection", b"close"),
            (true, true) => field("connection", b"keep-alive"),
            _ => {}
        }
        if lacks(&header::DATE) {
            with_date(|date| field("date", date.as_bytes()));
        }
        out.extend_from_slice(b"\r\n\r\n");
    }
}

fn with_date(show: impl FnOnce(&str)) {
    thread_local! {
        static DATE: RefCell<(u64, String)> = const { RefCell::new((u64::MAX, String::new())) };
    }
    let second = ClockId::CLOCK_REALTIME_COARSE.now().map_or(0, |it| Duration::from(it).as_secs());
    DATE.with_borrow_mut(|(written_at, date)| {
        if std::mem::replace(written_at, second) != second {
            *date = httpdate::fmt_http_date(SystemTime::UNIX_EPOCH + Duration::from_secs(second));
        }
        show(date);
    });
}

pub fn typed(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    Response { content_type: Some(content_type), body: body.into(), ..empty(status) }
}

pub fn empty(status: StatusCode) -> Response {
    Response { status, ..Response::default() }
}

pub fn json(status: StatusCode, body: impl Into<Bytes>) -> Response {
    typed(status, "application/json", body)
}

pub fn ok(value: &impl Serialize) -> Response {
    json(StatusCode::OK, serde_json::to_vec(value).expect("the API's own values are JSON"))
}

/// The answer to `GET /healthz`.
pub fn healthy() -> Response {
    json(StatusCode::OK, r#"{"status":"ok"}"#)
}
