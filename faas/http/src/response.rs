//! Builds responses.

use bytes::Bytes;
use http_body_util::Full;
use hyper::StatusCode;
use hyper::header::{self, CONTENT_TYPE, HeaderValue};
use serde::Serialize;

pub type Response = hyper::Response<Full<Bytes>>;

/// An extension that marks a response as an action's own page, which a browser may have asked for.
#[derive(Clone, Copy)]
pub struct FromAction;

pub fn typed(status: StatusCode, content_type: HeaderValue, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

pub fn empty(status: StatusCode) -> Response {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}

/// Adds OpenWhisk's CORS headers, except those that the response has. `asked` is a preflight
/// request's list of headers.
pub fn allow_any_origin(response: &mut Response, asked: Option<&HeaderValue>) {
    let usual = "Authorization, Origin, X-Requested-With, Content-Type, Accept, User-Agent";
    let methods = "OPTIONS, GET, DELETE, POST, PUT, HEAD, PATCH";
    let headers = asked.cloned().unwrap_or(HeaderValue::from_static(usual));
    for (name, value) in [
        (header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*")),
        (header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static(methods)),
        (header::ACCESS_CONTROL_ALLOW_HEADERS, headers),
    ] {
        response.headers_mut().entry(name).or_insert(value);
    }
}

pub fn json(status: StatusCode, body: impl Into<Bytes>) -> Response {
    typed(status, HeaderValue::from_static("application/json"), body)
}

pub fn ok(value: &impl Serialize) -> Response {
    json(StatusCode::OK, serde_json::to_vec(value).expect("the API's own values are JSON"))
}

/// The answer to `GET /healthz`.
pub fn healthy() -> Response {
    json(StatusCode::OK, r#"{"status":"ok"}"#)
}
