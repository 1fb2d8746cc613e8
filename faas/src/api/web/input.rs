//! Turns an HTTP request into a web action's parameters.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use hyper::HeaderMap;
use hyper::header::COOKIE;
use hyper::http::request::Parts;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use super::media::Media;
use crate::entity::deployed::Deployed;
use crate::http::error::ApiError;
use crate::json;

const RESERVED: [&str; 6] =
    ["__ow_method", "__ow_headers", "__ow_path", "__ow_user", "__ow_query", "__ow_body"];

#[derive(Serialize)]
struct Envelope<'a> {
    #[serde(rename = "__ow_method")]
    method: String,
    #[serde(rename = "__ow_headers")]
    headers: BTreeMap<&'a str, String>,
    #[serde(rename = "__ow_path")]
    path: &'a str,
    #[serde(rename = "__ow_user", skip_serializing_if = "Option::is_none")]
    user: Option<&'a str>,
    #[serde(rename = "__ow_query", skip_serializing_if = "Option::is_none")]
    query: Option<&'a str>,
    #[serde(rename = "__ow_body", skip_serializing_if = "Option::is_none")]
    body: Option<Box<RawValue>>,
}

fn joined(headers: &HeaderMap) -> BTreeMap<&str, String> {
    let join = |name| {
        let values = headers.get_all(name).iter().map(|it| String::from_utf8_lossy(it.as_bytes()));
        Vec::from_iter(values).join(if name == COOKIE { "; " } else { ", " })
    };
    headers.keys().map(|name| (name.as_str(), join(name))).collect()
}

fn string(text: &str) -> Box<RawValue> {
    to_raw_value(text).expect("any string is JSON")
}

/// As in OpenWhisk, JSON counts as binary here.
fn opaque(media: Option<&Media>, body: &[u8]) -> Box<RawValue> {
    match media.filter(|media| media.is_text() && !media.is("application/json")) {
        Some(media) => string(&media.decode(body)),
        None => string(&BASE64_STANDARD.encode(body)),
    }
}

fn form(encoded: &[u8]) -> Bytes {
    let fields: BTreeMap<_, _> = form_urlencoded::parse(encoded).collect();
    serde_json::to_vec(&fields).expect("strings are JSON").into()
}

/// `path` is what follows the action's name.
pub(crate) fn payload(
    action: &Deployed,
    head: &Parts,
    path: &str,
    user: Option<&str>,
    body: Bytes,
) -> Result<Bytes, ApiError> {
    let (query, media) = (head.uri.query().unwrap_or_default(), Media::of(&head.headers));
    let (method, headers) = (head.method.as_str().to_ascii_lowercase(), joined(&head.headers));
    let mut envelope = Envelope { method, headers, path, user, query: None, body: None };
    let mut parameters = json::EMPTY;
    if action.action.annotations.is_true("raw-http") {
        (envelope.query, envelope.body) = (Some(query), Some(opaque(media.as_ref(), &body)));
    } else {
        let text = json::trim(&body);
        match &media {
            _ if body.is_empty() => {}
            Some(media) if media.is_json() && text.starts_with(b"{") => parameters = body,
            Some(media) if media.is_json() => {
                envelope.body = Some(json::value(text).map_err(ApiError::malformed)?);
            }
            Some(media) if media.is("application/x-www-form-urlencoded") => {
                parameters = form(&body)
            }
            _ => envelope.body = Some(opaque(media.as_ref(), &body)),
        }
        let (from_query, from_body) = (form(query.as_bytes()), parameters);
        parameters = json::merge(&allowed(action, from_query)?, allowed(action, from_body)?);
    }
    // The envelope's keys are reserved, so the parameters have none of them.
    Ok(json::join_disjoint(&parameters, serde_json::to_vec(&envelope).expect("it is JSON").into()))
}

fn allowed(action: &Deployed, parameters: Bytes) -> Result<Bytes, ApiError> {
    let mut refused = None;
    let see_key = |key: &str| {
        if RESERVED.contains(&key) || action.is_final(key) {
            refused = Some(key.to_owned());
        }
    };
    let checked = json::object(parameters, see_key).map_err(ApiError::malformed)?;
    refused.map_or(Ok(checked), |key| {
        Err(ApiError::bad_request(format_args!(
            "Request defines parameters that are not allowed: {key:?} is reserved or final."
        )))
    })
}
