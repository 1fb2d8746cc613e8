//! Invoking an action: the warm path's first and last steps.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::header::{HeaderName, HeaderValue};

use super::error::ApiError;
use super::message::{self, Response};
use super::{Api, Asking, record_document};
use crate::dispatch::callers::HandlerNumber;
use crate::entity::action::{Deployed, MAX_PAYLOAD_BYTES};
use crate::entity::activation::{Activation, ActivationId, Status};
use crate::entity::namespace::Namespace;
use crate::invoke::{Answer, Request};
use crate::json::{self, Shape};

const MAX_WAIT_MS: u64 = 60_000;
static ACTIVATION_ID: HeaderName = HeaderName::from_static("x-openwhisk-activation-id");

impl Api {
    pub(super) async fn invoke(
        &self,
        asking: Asking<'_>,
        name: &str,
    ) -> Result<Response, ApiError> {
        let is_blocking = asking.query.flag("blocking", false)?;
        let result_only = asking.query.flag("result", false)?;
        let wait_ms = asking.query.number("timeout")?.unwrap_or(MAX_WAIT_MS);
        if !(1..=MAX_WAIT_MS).contains(&wait_ms) {
            return Err(ApiError::bad_request(format!(
                "Timeout must be number of milliseconds up to {MAX_WAIT_MS}."
            )));
        }
        let body = asking.body.read("request", MAX_PAYLOAD_BYTES).await?;
        let action = self.find_action(&asking, name)?;
        let handler = asking.handler.filter(|_| is_blocking);
        let request = self.request(asking.caller, action, body, handler).await?;
        if !is_blocking {
            return Ok(accepted(self.invoker.invoke_later(request).await?));
        }
        let show = |activation: &Activation| finished(activation, result_only);
        match self.invoker.invoke(request, Duration::from_millis(wait_ms), show).await? {
            Answer::Finished(response) => Ok(response),
            Answer::Accepted(id) => Ok(accepted(id)),
        }
    }

    /// `waiter` is the handler that will wait for the result, if a function is calling.
    pub(super) async fn request(
        &self,
        namespace: Arc<Namespace>,
        action: Arc<Deployed>,
        body: Bytes,
        waiter: Option<HandlerNumber>,
    ) -> Result<Request, ApiError> {
        let payload = checked_payload(body, &action)?;
        let lineage = match waiter {
            Some(handler) => Some(self.invoker.parts.dispatcher.lineage(handler, &namespace).await),
            None => None,
        };
        Ok(Request { namespace, action, payload, lineage })
    }
}

fn checked_payload(body: Bytes, action: &Deployed) -> Result<Bytes, ApiError> {
    let text = json::trim(&body);
    if text.is_empty() || text == b"null" {
        return Ok(Bytes::from_static(b"{}"));
    }
    let mut overridden = None;
    let see_key = |key: &str| {
        if action.is_final(key) {
            overridden = Some(key.to_owned());
        }
    };
    if json::inspect(text, see_key).map_err(ApiError::malformed)? == Shape::Array {
        return Err(ApiError::malformed("it is an array, expected a JSON object"));
    }
    if let Some(key) = overridden {
        return Err(ApiError::bad_request(format!(
            "Request defines parameters that are not allowed: {key:?} is final."
        )));
    }
    Ok(if text.len() == body.len() { body } else { body.slice_ref(text) })
}

fn finished(activation: &Activation, result_only: bool) -> Response {
    let status = match activation.outcome.status {
        Status::Success => StatusCode::OK,
        Status::ApplicationError | Status::DeveloperError => StatusCode::BAD_GATEWAY,
        Status::InternalError => StatusCode::INTERNAL_SERVER_ERROR,
    };
    if result_only {
        return with_id(message::json(status, activation.outcome.result.clone()), activation.id);
    }
    let logs = json::string_array(&activation.outcome.logs);
    let mut body = Vec::with_capacity(768 + activation.outcome.result.len() + logs.len());
    record_document::write(&mut body, &activation.record(&logs), true);
    with_id(message::json(status, body), activation.id)
}

fn accepted(id: ActivationId) -> Response {
    with_id(message::json(StatusCode::ACCEPTED, format!(r#"{{"activationId":"{id}"}}"#)), id)
}

fn with_id(mut response: Response, id: ActivationId) -> Response {
    let value = HeaderValue::from_bytes(&id.to_hex()).expect("digits are a valid header value");
    response.headers_mut().insert(ACTIVATION_ID.clone(), value);
    response
}
