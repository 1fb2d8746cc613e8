//! Invoking an action: the warm path's first and last steps.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use faas_dispatch::Lineage;
use faas_dispatch::callers::HandlerNumber;
use faas_http::response::{self, BestShard, Response};
use faas_invoke::{Answer, Invoker, Request};
use faas_types::action::MAX_PAYLOAD_BYTES;
use faas_types::activation::{Activation, ActivationId, Status};
use faas_types::deployed::Deployed;
use faas_types::namespace::Namespace;
use faas_types::{clock, json};
use http::StatusCode;

use super::entities::find_action;
use super::error::{ApiError, ApiResult};
use super::last_invocation::InvocationRoute;
use super::record_document;
use super::request::ApiRequest;

const MAX_WAIT_MS: u64 = 60_000;

pub(super) async fn invoke(request: ApiRequest<'_>, name: &str) -> ApiResult {
    let is_blocking = request.query.flag("blocking", false)?;
    let result_only = request.query.flag("result", false)?;
    let wait_ms = request.query.number("timeout")?.unwrap_or(MAX_WAIT_MS);
    if !(1..=MAX_WAIT_MS).contains(&wait_ms) {
        return Err(ApiError::bad_request(format!(
            "Timeout must be number of milliseconds up to {MAX_WAIT_MS}."
        )));
    }
    let body = request.body.read("request", MAX_PAYLOAD_BYTES).await?;
    let action = find_action(&request, name)?;
    let max_wait = is_blocking.then(|| Duration::from_millis(wait_ms));
    let route = InvocationRoute { caller: request.caller, action, max_wait, result_only };
    request.last.remember(&route);
    run(request.invoker, &route, body, request.handler).await
}

/// `handler` is the function's handler that sent the request, if one did.
pub(super) async fn run(
    invoker: &Arc<Invoker>,
    route: &InvocationRoute,
    body: Bytes,
    handler: Option<HandlerNumber>,
) -> ApiResult {
    let (caller, action) = (Arc::clone(&route.caller), Arc::clone(&route.action));
    let mut invocation = Request::checked(caller, action, body)?;
    let Some(max_wait) = route.max_wait else {
        invocation.lineage =
            Box::pin(lineage_in_transaction(invoker, handler, &route.caller)).await;
        let id = Box::pin(invoker.invoke_later(invocation)).await?;
        return Ok(accepted(id).best_on(best_shard(invoker, &route.action)));
    };
    if handler.is_some() {
        invocation.lineage = Box::pin(lineage(invoker, handler, &route.caller)).await;
    }
    let show = |activation: &Activation| finished(activation, route.result_only);
    let response = match invoker.invoke(invocation, max_wait, show).await? {
        Answer::Finished(response) => response,
        Answer::Accepted(id) => accepted(id),
    };
    Ok(response.best_on(best_shard(invoker, &route.action)))
}

/// A workflow's stages each have their own.
pub(super) fn best_shard(invoker: &Invoker, action: &Deployed) -> BestShard {
    let home = || invoker.parts.dispatcher.shard_of(action, clock::monotonic)?.try_into().ok();
    action.is_function().then(home).flatten().map_or(BestShard::Any, BestShard::This)
}

/// Checks the payload, and notes which call is waiting for this one.
pub(super) async fn prepare(
    invoker: &Invoker,
    namespace: Arc<Namespace>,
    action: Arc<Deployed>,
    body: Bytes,
    waiter: Option<HandlerNumber>,
) -> ApiResult<Request> {
    let invocation = Request::checked(namespace, action, body)?;
    Ok(Request { lineage: lineage(invoker, waiter, &invocation.namespace).await, ..invocation })
}

/// `waiter` is the handler that will wait for the result, if a function is calling.
pub(super) async fn lineage(
    invoker: &Invoker,
    waiter: Option<HandlerNumber>,
    namespace: &Arc<Namespace>,
) -> Option<Lineage> {
    Some(invoker.parts.dispatcher.lineage(waiter?, namespace).await)
}

/// For a non-blocking call, which inherits its caller's lineage only inside a transaction.
pub(super) async fn lineage_in_transaction(
    invoker: &Invoker,
    caller: Option<HandlerNumber>,
    namespace: &Arc<Namespace>,
) -> Option<Lineage> {
    let caller = caller.filter(|_| !invoker.parts.transactions.is_empty());
    lineage(invoker, caller, namespace).await.filter(|lineage| lineage.transaction.is_some())
}

/// The response to a blocking invocation that has ended.
pub(super) fn finished(activation: &Activation, result_only: bool) -> Response {
    let status = match activation.outcome.status {
        Status::Success => StatusCode::OK,
        Status::ApplicationError | Status::DeveloperError => StatusCode::BAD_GATEWAY,
        Status::InternalError => StatusCode::INTERNAL_SERVER_ERROR,
    };
    if result_only {
        return with_id(response::json(status, activation.outcome.result.clone()), activation.id);
    }
    let logs = json::string_array(&activation.outcome.logs);
    let mut body = Vec::with_capacity(768 + activation.outcome.result.len() + logs.len());
    record_document::write(&mut body, &activation.record(&logs), true);
    with_id(response::json(status, body), activation.id)
}

pub(super) fn accepted(id: ActivationId) -> Response {
    with_id(response::json(StatusCode::ACCEPTED, format!(r#"{{"activationId":"{id}"}}"#)), id)
}

pub(super) fn with_id(mut response: Response, id: ActivationId) -> Response {
    response.activation_id = Some(id);
    response
}
