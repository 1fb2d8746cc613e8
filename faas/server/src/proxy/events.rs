//! CloudEvents 1.0 over HTTP. A function sees, and may return, an event in the JSON format.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use faas_http::head::Head;
use faas_http::response::{self, Response};
use faas_types::json;
use http::StatusCode;
use http::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};

use crate::api::error::{ApiError, ApiResult};
use crate::api::web::media::Media;
use crate::api::web::strings::{quoted, text, unquoted};

const REQUIRED: [&str; 4] = ["specversion", "id", "source", "type"];
const PREFIX: &str = "ce-";
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');
const MAX_ATTRIBUTES: usize = 200;

/// `None` if the request is not an event.
pub(super) fn read(head: &Head, body: &Bytes) -> ApiResult<Option<Bytes>> {
    let media = Media::of(head);
    let event = match &media {
        Some(media) if media.is("application/cloudevents+json") => {
            json::object(body.clone(), |_| ()).map_err(ApiError::malformed)?
        }
        Some(media) if media.as_str().starts_with("application/cloudevents") => {
            let message = "Send one event, in binary mode or as application/cloudevents+json.";
            return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        }
        _ if head.value("ce-specversion").is_some() => from_binary(head, media.as_ref(), body)?,
        _ => return Ok(None),
    };
    let members = json::members(&event).unwrap_or_default();
    let has =
        |name: &str| members.get(name).and_then(|it| unquoted(it)).is_some_and(|it| !it.is_empty());
    match REQUIRED.into_iter().find(|name| !has(name)) {
        Some(name) => Err(ApiError::malformed(format_args!("the event has no {name}"))),
        None => Ok(Some(event.clone())),
    }
}

fn from_binary(head: &Head, media: Option<&Media>, body: &[u8]) -> ApiResult<Bytes> {
    let mut event = BTreeMap::new();
    for (name, value) in head.fields() {
        if let Some(attribute) = name.strip_prefix(PREFIX) {
            event.insert(attribute, quoted(&percent_decode(value).decode_utf8_lossy()));
        } else if name == "content-type" {
            event.insert("datacontenttype", quoted(&String::from_utf8_lossy(value)));
        }
    }
    let parsed = || json::value(body).map_err(ApiError::malformed);
    let data = match (media, std::str::from_utf8(body)) {
        _ if body.is_empty() => return Ok(serde_json::to_vec(&event).expect("it is JSON").into()),
        (Some(media), _) if media.is_json() => Some(parsed()?),
        (Some(media), Ok(text)) if media.is_text() => Some(quoted(text)),
        (None, _) => parsed().ok(),
        _ => None,
    };
    match data {
        Some(data) => event.insert("data", data),
        None => event.insert("data_base64", quoted(&BASE64_STANDARD.encode(body))),
    };
    Ok(serde_json::to_vec(&event).expect("it is JSON").into())
}

/// In binary mode. `None` unless the result has a `specversion`. A missing `id` is made up.
pub(super) fn write(result: &[u8]) -> ApiResult<Option<Response>> {
    let mut event = json::members(result).unwrap_or_default();
    event.retain(|_, value| value.get() != "null");
    if !event.contains_key("specversion") {
        return Ok(None);
    }
    let bad =
        |name: &str| ApiError::bad_request(format!("its event's {name:?} is missing or unfit"));
    let mut response = response::empty(StatusCode::OK);
    let headers = response.headers_mut();
    let (data, encoded) = (event.remove("data"), event.remove("data_base64"));
    let declared = event.remove("datacontenttype").and_then(unquoted);
    if let Some(media) = declared.or(data.map(|_| "application/json".into())) {
        headers.insert(CONTENT_TYPE, media.try_into().map_err(|_| bad("datacontenttype"))?);
    }
    let id = quoted(&uuid::Uuid::new_v4().to_string());
    event.entry("id".into()).or_insert(&id);
    if let Some(name) = REQUIRED.into_iter().find(|name| !event.contains_key(*name)) {
        return Err(bad(name));
    }
    for (name, value) in &event {
        if headers.len() > MAX_ATTRIBUTES || value.get().starts_with(['{', '[']) {
            return Err(bad(name));
        }
        let value = HeaderValue::try_from(utf8_percent_encode(&text(value), ESCAPED).to_string());
        let header = HeaderName::try_from(format!("{PREFIX}{name}")).map_err(|_| bad(name))?;
        headers.insert(header, value.map_err(|_| bad(name))?);
    }
    let media = headers.get(CONTENT_TYPE).and_then(|it| Media::named(it.as_bytes()));
    let is_json = media.is_some_and(|media| media.is_json());
    let body = match (data, encoded) {
        (Some(data), _) => unquoted(data).filter(|_| !is_json).unwrap_or(data.get().into()).into(),
        (None, Some(encoded)) => {
            let decoded = unquoted(encoded).and_then(|text| BASE64_STANDARD.decode(text).ok());
            decoded.ok_or_else(|| bad("data_base64"))?
        }
        (None, None) => Vec::new(),
    };
    response.body = body.into();
    Ok(Some(response))
}
