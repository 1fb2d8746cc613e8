//! One function as a Knative service. Every request is a call: a CloudEvent, or plain HTTP.

use std::sync::Arc;

use bytes::Bytes;
use faas_http::body::Body;
use faas_http::head::Head;
use faas_http::response::{self, Response};
use faas_http::service::{HttpService, Peer};
use faas_types::action::MAX_PAYLOAD_BYTES;
use faas_types::activation::{Outcome, Status};
use faas_types::deployed::Deployed;
use faas_types::json;
use http::{Method, StatusCode};

use super::events;
use super::function::{Definition, Runner, print_log};
use crate::api::error::{ApiError, ApiResult};
use crate::api::web::input::{self, WebCaller};
use crate::api::web::output::{self, Extension};

const HTTP_FIELDS: [&str; 3] = ["statusCode", "headers", "body"];

pub(super) struct Service {
    runner: Runner,
    function: Arc<Deployed>,
}

impl HttpService for Service {
    type Session = ();

    async fn answer(&self, head: &Head, body: &mut Body, _: &Peer, (): &mut ()) -> Response {
        self.call(head, body).await.unwrap_or_else(ApiError::into_response)
    }
}

fn describes_http(result: &[u8]) -> bool {
    json::members(result).is_some_and(|members| {
        !members.is_empty() && members.keys().all(|key| HTTP_FIELDS.contains(&key.as_str()))
    })
}

impl Service {
    pub(super) async fn load(runner: Runner, definition: Definition) -> Result<Self, String> {
        let (function, outcome) = runner.load(definition).await.map_err(|error| error.message)?;
        print_log(&outcome.logs, "");
        match outcome.status {
            Status::Success => Ok(Self { runner, function }),
            _ => Err(String::from_utf8_lossy(&outcome.result).into()),
        }
    }

    async fn call(&self, head: &Head, body: &mut Body) -> ApiResult {
        if head.method == Method::GET && head.path() == "/healthz" {
            return Ok(response::healthy());
        }
        let body = body.read("request", MAX_PAYLOAD_BYTES).await?;
        let event = events::read(head, &body)?;
        let is_event = event.is_some();
        let from_http =
            || input::payload(&self.function, head, head.path(), &WebCaller::default(), body);
        let payload = event.map_or_else(from_http, Ok)?;
        let outcome = self.runner.run(&self.function, payload, Bytes::new(), None).await?;
        if !outcome.logs.is_empty() {
            print_log(&outcome.logs, "");
        }
        respond(&outcome, is_event).map_err(|error| {
            tracing::warn!("a call failed: {}", error.message.escape_debug());
            // Only a 5xx makes a broker deliver an event again.
            output::failure(StatusCode::INTERNAL_SERVER_ERROR)
        })
    }
}

fn respond(outcome: &Outcome, is_event: bool) -> ApiResult {
    let result = &outcome.result;
    let error = || json::members(result)?.remove("error").map(|error| error.get().as_bytes());
    // A broker counts a body that is no event as a failure.
    let accepted = || response::empty(StatusCode::NO_CONTENT);
    match outcome.status {
        Status::Success => match events::write(result)? {
            Some(reply) => Ok(reply),
            None if describes_http(result) => {
                let response = output::response(outcome, Extension::Http)?;
                Ok(if is_event && response.status.is_success() { accepted() } else { response })
            }
            None if is_event => Ok(accepted()),
            None => Ok(response::json(StatusCode::OK, result.clone())),
        },
        Status::ApplicationError if error().is_some_and(describes_http) => {
            output::response(outcome, Extension::Http)
        }
        _ => Err(ApiError::bad_request(String::from_utf8_lossy(result))),
    }
}
