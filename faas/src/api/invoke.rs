//! Invoking an action: the warm path's first and last steps.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::header::{HeaderName, HeaderValue};

use super::{Api, Asking, record_document};
use crate::dispatch::Lineage;
use crate::dispatch::callers::HandlerNumber;
use crate::entity::action::MAX_PAYLOAD_BYTES;
use crate::entity::activation::{Activation, ActivationId, Status};
use crate::entity::deployed::Deployed;
use crate::entity::namespace::Namespace;
use crate::http::error::ApiError;
use crate::http::message::{self, Response};
use crate::invoke::{Answer, Request};
use crate::json;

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
        let mut request = self.request(asking.caller, action, body, handler).await?;
        if !is_blocking {
            request.lineage = self.lineage_in_transaction(asking.handler, &request.namespace).await;
            return Ok(accepted(self.invoker.invoke_later(request).await?));
        }
        let show = |activation: &Activation| finished(activation, result_only);
        match self.invoker.invoke(request, Duration::from_millis(wait_ms), show).await? {
            Answer::Finished(response) => Ok(response),
            Answer::Accepted(id) => Ok(accepted(id)),
        }
    }

    pub(super) async fn request(
        &self,
        namespace: Arc<Namespace>,
        action: Arc<Deployed>,
        body: Bytes,
        waiter: Option<HandlerNumber>,
    ) -> Result<Request, ApiError> {
        let request = Request::checked(namespace, action, body)?;
        Ok(Request { lineage: self.lineage(waiter, &request.namespace).await, ..request })
    }

    /// `waiter` is the handler that will wait for the result, if a function is calling.
    pub(super) async fn lineage(
        &self,
        waiter: Option<HandlerNumber>,
        namespace: &Arc<Namespace>,
    ) -> Option<Lineage> {
        Some(self.invoker.parts.dispatcher.lineage(waiter?, namespace).await)
    }

    /// A function that does not wait for a call passes nothing on to it but its transaction.
    pub(super) async fn lineage_in_transaction(
        &self,
        caller: Option<HandlerNumber>,
        namespace: &Arc<Namespace>,
    ) -> Option<Lineage> {
        let caller = caller.filter(|_| !self.invoker.parts.transactions.is_empty());
        self.lineage(caller, namespace).await.filter(|lineage| lineage.transaction.is_some())
    }
}

pub(super) fn finished(activation: &Activation, result_only: bool) -> Response {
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

pub(super) fn accepted(id: ActivationId) -> Response {
    with_id(message::json(StatusCode::ACCEPTED, format!(r#"{{"activationId":"{id}"}}"#)), id)
}

pub(super) fn with_id(mut response: Response, id: ActivationId) -> Response {
    let value = HeaderValue::from_bytes(&id.to_hex()).expect("digits are a valid header value");
    response.headers_mut().insert(ACTIVATION_ID.clone(), value);
    response
}
