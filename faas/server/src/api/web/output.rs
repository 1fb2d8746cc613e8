//! Turns a web action's result into an HTTP response.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use faas_http::response;
use faas_types::activation::{Outcome, Status};
use faas_types::json;
use http::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use http::{HeaderMap, StatusCode};
use serde_json::value::RawValue;

use super::media::Media;
use super::strings::{text, unquoted};
use crate::api::error::{ApiError, ApiResult};

const HTML: &str = "text/html; charset=UTF-8";
/// These are the server's. They describe the connection or the message's framing, except that
/// `service-worker-allowed` would let a script answer for the dashboard and for other namespaces.
const IGNORED_HEADERS: [&str; 7] = [
    "connection",
    "content-length",
    "keep-alive",
    "service-worker-allowed",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
const MAX_HEADERS: usize = 200;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Extension {
    Http,
    Json,
    Html,
    Svg,
    Text,
}

impl Extension {
    pub(super) fn named(suffix: &str) -> Option<Self> {
        Some(match suffix {
            "http" => Self::Http,
            "json" => Self::Json,
            "html" => Self::Html,
            "svg" => Self::Svg,
            "text" => Self::Text,
            _ => return None,
        })
    }
}

fn invalid(media: &str, problem: impl std::fmt::Display) -> ApiError {
    ApiError::bad_request(format_args!("Response is not valid '{media}': {problem}."))
}

fn not_http(problem: impl std::fmt::Display) -> ApiError {
    invalid("message/http", problem)
}

pub(crate) fn failure(status: StatusCode) -> ApiError {
    ApiError::new(status, "There was an error processing your request.")
}

/// An application error's `error` is treated as a result is. Other failures' details stay in the
/// record, because anyone may call a web action.
pub(crate) fn response(outcome: &Outcome, extension: Extension) -> ApiResult {
    let mut response = render(outcome, extension)?;
    response.is_from_action = true;
    Ok(response)
}

fn render(outcome: &Outcome, extension: Extension) -> ApiResult {
    let value = match outcome.status {
        Status::Success => serde_json::from_slice(&outcome.result).ok(),
        Status::ApplicationError => {
            json::members(&outcome.result).and_then(|mut it| it.remove("error"))
        }
        Status::DeveloperError => None,
        Status::InternalError => return Err(failure(StatusCode::INTERNAL_SERVER_ERROR)),
    };
    let value: &RawValue = value.ok_or_else(|| failure(StatusCode::BAD_REQUEST))?;
    let content = |key| match json::members(value.get().as_bytes()) {
        Some(members) => members.get("body").or(members.get(key)).copied(),
        None => Some(value),
    };
    let markup = |key, media: &'static str| {
        let problem = || invalid(media, format_args!("it needs a string in 'body' or '{key}'"));
        Ok::<_, ApiError>((media, content(key).and_then(unquoted).ok_or_else(problem)?))
    };
    let (media, body) = match extension {
        Extension::Http => return http(value),
        Extension::Json if value.get().starts_with(['{', '[']) => {
            ("application/json", value.get().to_owned())
        }
        Extension::Json => return Err(invalid("application/json", "it is no object or array")),
        Extension::Html => markup("html", HTML)?,
        Extension::Svg => markup("svg", "image/svg+xml")?,
        Extension::Text => {
            let message = "Response does not include requested property.";
            let found = content("text").ok_or_else(|| ApiError::missing(message));
            ("text/plain; charset=UTF-8", text(found?))
        }
    };
    Ok(response::typed(StatusCode::OK, media, body))
}

fn http(result: &RawValue) -> ApiResult {
    let members = json::members(result.get().as_bytes());
    let members = members.ok_or_else(|| not_http("it is not an object"))?;
    let field = |key: &str| members.get(key).copied().filter(|value| value.get() != "null");
    let mut headers = field("headers").map(headers).transpose()?.unwrap_or_default();
    let status = field("statusCode").map(|code| {
        let code = text(code).parse().ok().filter(|code| (200..600).contains(code));
        code.and_then(|code| StatusCode::from_u16(code).ok())
            .ok_or_else(|| not_http("its statusCode must be from 200 to 599"))
    });
    let mut response = match field("body").filter(|body| body.get() != r#""""#) {
        None => response::empty(StatusCode::NO_CONTENT),
        Some(body) if headers.contains_key(CONTENT_TYPE) => {
            let mut response = response::empty(StatusCode::OK);
            response.body = encode(body, &mut headers)?;
            response
        }
        Some(body) => match unquoted(body) {
            Some(page) => response::typed(StatusCode::OK, HTML, page),
            None => response::json(StatusCode::OK, body.get().to_owned()),
        },
    };
    response.status = status.transpose()?.unwrap_or(response.status);
    if !headers.is_empty() {
        response.headers_mut().extend(headers);
    }
    Ok(response)
}

fn headers(object: &RawValue) -> ApiResult<HeaderMap> {
    let members = json::members(object.get().as_bytes());
    let mut headers = HeaderMap::new();
    for (key, values) in members.ok_or_else(|| not_http("its headers are not an object"))? {
        let bad = || not_http(format_args!("its header {key:?} cannot be sent"));
        let name = HeaderName::try_from(&key).map_err(|_| bad())?;
        let values = serde_json::from_str(values.get()).unwrap_or_else(|_| vec![values]);
        for value in values.into_iter().filter(|_| !IGNORED_HEADERS.contains(&name.as_str())) {
            if value.get().starts_with(['{', '[', 'n']) {
                return Err(bad());
            } else if headers.len() == MAX_HEADERS {
                return Err(not_http(format_args!("it has more than {MAX_HEADERS} headers")));
            }
            headers.append(&name, HeaderValue::try_from(text(value)).map_err(|_| bad())?);
        }
    }
    Ok(headers)
}

/// For a result whose headers have a content type.
fn encode(body: &RawValue, headers: &mut HeaderMap) -> ApiResult<Bytes> {
    let string = unquoted(body);
    let declared = headers.get_mut(CONTENT_TYPE).expect("the caller has found it");
    let written = String::from_utf8_lossy(declared.as_bytes()).into_owned();
    if written.starts_with("text/") && !written.contains(';') {
        *declared = format!("{written}; charset=UTF-8").try_into().map_err(not_http)?;
    }
    let media = Media::named(declared.as_bytes()).filter(Media::is_well_formed);
    let media = media.ok_or_else(|| not_http(format_args!("{written:?} is not a content type")))?;
    let mismatch = |needed| not_http(format_args!("a body of type {written} must be {needed}"));
    let Some(string) = string else {
        return media
            .is_json()
            .then(|| body.get().to_owned().into())
            .ok_or_else(|| mismatch("a string"));
    };
    let is_json = |bytes: &[u8]| serde_json::from_slice::<&RawValue>(bytes).is_ok();
    if media.is_text() && (!media.is_json() || is_json(string.as_bytes())) {
        let unwritable =
            || not_http(format_args!("its body cannot be sent as {written}; use UTF-8"));
        return media.encode(string).map(Bytes::from).ok_or_else(unwritable);
    }
    // Older actions send JSON in base64 too.
    match BASE64_STANDARD.decode(string.replace(['\r', '\n'], "")) {
        Ok(bytes) if !media.is_json() || is_json(&bytes) => Ok(bytes.into()),
        _ if media.is_json() => Ok(string.into()),
        _ => Err(mismatch("in base64")),
    }
}
