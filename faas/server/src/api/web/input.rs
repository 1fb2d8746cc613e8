//! Turns an HTTP request into a web action's parameters.

use std::borrow::Cow;
use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use faas_http::head::Head;
use faas_io::codec::Coding;
use faas_types::deployed::Deployed;
use faas_types::json;
use percent_encoding::percent_decode;
use serde::Serialize;
use serde_json::value::RawValue;

use super::media::Media;
use super::strings::quoted;
use crate::api::error::{ApiError, ApiResult};

const RESERVED: [&str; 6] =
    ["__ow_method", "__ow_headers", "__ow_path", "__ow_user", "__ow_query", "__ow_body"];

#[derive(Serialize)]
struct Envelope<'a> {
    #[serde(rename = "__ow_method")]
    method: String,
    #[serde(rename = "__ow_headers")]
    headers: BTreeMap<&'a str, Cow<'a, str>>,
    #[serde(rename = "__ow_path")]
    path: &'a str,
    #[serde(rename = "__ow_user", skip_serializing_if = "Option::is_none")]
    user: Option<&'a str>,
    #[serde(rename = "__ow_query", skip_serializing_if = "Option::is_none")]
    query: Option<&'a str>,
    #[serde(rename = "__ow_body", skip_serializing_if = "Option::is_none")]
    body: Option<Box<RawValue>>,
}

fn joined(head: &Head) -> BTreeMap<&str, Cow<'_, str>> {
    let mut joined = BTreeMap::<_, Cow<'_, str>>::new();
    for (name, value) in head.fields().map(|(name, value)| (name, String::from_utf8_lossy(value))) {
        match joined.get_mut(name) {
            Some(all) => all.to_mut().extend([if name == "cookie" { "; " } else { ", " }, &value]),
            None => _ = joined.insert(name, value),
        }
    }
    joined
}

fn unreadable(part: &str) -> ApiError {
    ApiError::malformed(format_args!(
        "its {part} is not UTF-8; send UTF-8, or a body with charset=ISO-8859-1 or a binary type"
    ))
}

/// The body as a JSON string: text as it is, and the rest in base64. As in OpenWhisk, JSON counts
/// as binary here.
fn opaque(media: Option<&Media>, body: &[u8]) -> ApiResult<Box<RawValue>> {
    Ok(match media.filter(|media| media.is_text() && !media.is("application/json")) {
        Some(media) => quoted(&media.decode(body).ok_or_else(|| unreadable("body"))?),
        None => quoted(&BASE64_STANDARD.encode(body)),
    })
}

/// `decode` reads a name or a value once its escapes are undone.
fn form(encoded: &[u8], decode: impl Fn(&[u8]) -> Option<String>) -> Option<Bytes> {
    let text = |part: &[u8]| {
        let spaced = Vec::from_iter(part.iter().map(|&it| if it == b'+' { b' ' } else { it }));
        decode(&Cow::from(percent_decode(&spaced)))
    };
    let mut fields = BTreeMap::new();
    for field in encoded.split(|&byte| byte == b'&').filter(|field| !field.is_empty()) {
        let mut parts = field.splitn(2, |&byte| byte == b'=');
        fields.insert(text(parts.next()?)?, text(parts.next().unwrap_or_default())?);
    }
    Some(serde_json::to_vec(&fields).expect("strings are JSON").into())
}

/// What is known of who sent a request.
#[derive(Default)]
pub(crate) struct WebCaller {
    /// Its namespace, if the action asks for a key.
    pub(super) user: Option<String>,
    /// It has sent the key of another namespace than the action's.
    pub(super) has_foreign_key: bool,
}

/// `path` is what follows the action's name.
pub(crate) fn payload(
    action: &Deployed,
    head: &Head,
    path: &str,
    caller: &WebCaller,
    body: Bytes,
) -> ApiResult<Bytes> {
    let query = head.query().unwrap_or_default();
    // A compressed body is binary, whatever it would expand to.
    let coding = head.value("content-encoding").and_then(|name| std::str::from_utf8(name).ok());
    let is_compressed =
        coding.and_then(Coding::named).is_some() && std::str::from_utf8(&body).is_err();
    let media = Media::of(head).filter(|media| !is_compressed || media.is_json());
    let (method, mut headers) = (head.method.as_str().to_ascii_lowercase(), joined(head));
    // That key would open all of its namespace to the action.
    if caller.has_foreign_key {
        headers.remove("authorization");
    }
    let user = caller.user.as_deref();
    let mut envelope = Envelope { method, headers, path, user, query: None, body: None };
    let mut parameters = json::EMPTY;
    if action.action.annotations.is_true("raw-http") {
        (envelope.query, envelope.body) = (Some(query), Some(opaque(media.as_ref(), &body)?));
    } else {
        let text = json::trim(&body);
        match &media {
            _ if body.is_empty() => {}
            Some(media) if media.is_json() && text.starts_with(b"{") => parameters = body,
            Some(media) if media.is_json() => {
                envelope.body = Some(json::value(text).map_err(ApiError::malformed)?);
            }
            Some(media) if media.is("application/x-www-form-urlencoded") => {
                parameters =
                    form(&body, |part| media.decode(part)).ok_or_else(|| unreadable("form"))?;
            }
            _ => envelope.body = Some(opaque(media.as_ref(), &body)?),
        }
        parameters = allowed(action, parameters)?;
        if !query.is_empty() {
            let from_query = form(query.as_bytes(), |part| String::from_utf8(part.into()).ok());
            let from_query = from_query.ok_or_else(|| unreadable("query"))?;
            parameters = json::merge(&allowed(action, from_query)?, parameters);
        }
    }
    // The envelope's keys are reserved, so the parameters have none of them.
    Ok(json::join_disjoint(&parameters, serde_json::to_vec(&envelope).expect("it is JSON").into()))
}

/// Checks that no parameter has a reserved name, or overrides one that the action makes final.
fn allowed(action: &Deployed, parameters: Bytes) -> ApiResult<Bytes> {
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
