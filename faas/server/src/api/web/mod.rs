//! Web actions: actions that answer plain HTTP requests, without a key.

pub(crate) mod input;
pub(crate) mod media;
pub(crate) mod output;
pub(crate) mod strings;

use std::sync::Arc;
use std::time::Duration;

use faas_dispatch::callers::HandlerNumber;
use faas_http::body::Body;
use faas_http::head::Head;
use faas_http::response;
use faas_http::service::Peer;
use faas_invoke::{Answer, Invoker, Request};
use faas_store::catalog::Catalog;
use faas_types::action::MAX_PAYLOAD_BYTES;
use faas_types::activation::Activation;
use faas_types::deployed::Deployed;
use faas_types::namespace::Namespace;
use faas_types::package::NO_PACKAGE;
use http::{Method, StatusCode};
use subtle::ConstantTimeEq;

use self::input::WebCaller;
use self::output::Extension;
use super::request::entity_name;
use super::{auth, invoke};
use crate::api::error::{ApiError, ApiResult};

const MAX_WAIT: Duration = Duration::from_secs(60);
const METHODS: [Method; 7] = [
    Method::GET,
    Method::POST,
    Method::PUT,
    Method::PATCH,
    Method::DELETE,
    Method::HEAD,
    Method::OPTIONS,
];

/// Where a request's path leads.
struct Target<'a> {
    owner: Arc<Namespace>,
    action: Arc<Deployed>,
    extension: Extension,
    /// What follows the action's name.
    rest: &'a str,
}

fn has_secret(head: &Head, secret: &str) -> bool {
    let offered = head.value("x-require-whisk-auth");
    !secret.is_empty() && offered.is_some_and(|offered| offered.ct_eq(secret.as_bytes()).into())
}

/// `path` is what follows `/api/v1/web/`.
pub(super) async fn serve(
    invoker: &Arc<Invoker>,
    path: &str,
    head: &Head,
    body: &mut Body,
    peer: &Peer,
) -> ApiResult {
    let catalog = &invoker.parts.catalog;
    if !METHODS.contains(&head.method) {
        return Err(ApiError::wrong_method());
    }
    let target = find_target(catalog, path)?;
    // A browser sends no credentials with its preflight request. That must succeed, and must
    // not run an action that asks for them.
    let is_unauthorized_preflight =
        head.method == Method::OPTIONS && authorize(catalog, &target.action, head).is_err();
    let sets_own_headers = target.action.action.annotations.is_true("web-custom-options");
    if sets_own_headers && !is_unauthorized_preflight {
        return run(invoker, target, head, body, peer).await;
    }
    let mut response = match head.method {
        Method::OPTIONS => response::empty(StatusCode::OK),
        _ => {
            let answered = run(invoker, target, head, body, peer).await;
            answered.unwrap_or_else(ApiError::into_response)
        }
    };
    response.allow_any_origin(head.value("access-control-request-headers"));
    Ok(response)
}

/// The answer does not show whether a namespace exists, or an action that is not exported.
fn find_target<'a>(catalog: &Catalog, path: &'a str) -> ApiResult<Target<'a>> {
    let end = path.match_indices('/').nth(2).map_or(path.len(), |(index, _)| index);
    let (named, rest) = path.split_at(end);
    let names: Vec<_> = named.split('/').map_while(|part| entity_name(part).ok()).collect();
    let [namespace, package, file] = &names[..] else { return Err(ApiError::not_found()) };
    let split = file.rsplit_once('.');
    let known = split.and_then(|(stem, suffix)| Some((stem, Extension::named(suffix)?)));
    let (leaf, extension) = known.unwrap_or((file, Extension::Http));
    let name = if package == NO_PACKAGE { leaf.into() } else { format!("{package}/{leaf}") };
    let found = catalog.resolve_in(namespace, namespace, &name).ok();
    let exported = found.filter(|found| found.action.annotations.is_true("web-export"));
    match catalog.namespace(namespace).zip(exported) {
        Some((owner, action)) => Ok(Target { owner, action, extension, rest }),
        None if split.is_some() && known.is_none() => Err(ApiError::new(
            StatusCode::NOT_ACCEPTABLE,
            "Extension must be specified and one of [.html, .http, .json, .svg, .text].",
        )),
        None => Err(ApiError::not_found()),
    }
}

/// Applies `require-whisk-auth`. Returns the caller's namespace if that annotation asks for a key.
fn authorize(catalog: &Catalog, action: &Deployed, head: &Head) -> ApiResult<Option<String>> {
    let annotations = &action.action.annotations;
    let is_admitted = match annotations.raw("require-whisk-auth").map(|value| value.get()) {
        None | Some("false") => true,
        Some("true") => {
            return Ok(Some(auth::authenticate(catalog, head)?.name.clone()));
        }
        Some(number) if number.parse::<f64>().is_ok() => has_secret(head, number),
        Some(_) => annotations
            .get::<String>("require-whisk-auth")
            .is_some_and(|secret| has_secret(head, &secret)),
    };
    let message = "Authentication is possible but has failed or not yet been provided.";
    is_admitted.then_some(None).ok_or_else(|| ApiError::new(StatusCode::UNAUTHORIZED, message))
}

async fn run(
    invoker: &Arc<Invoker>,
    Target { owner, action, extension, rest }: Target<'_>,
    head: &Head,
    body: &mut Body,
    peer: &Peer,
) -> ApiResult {
    let catalog = &invoker.parts.catalog;
    let user = authorize(catalog, &action, head)?;
    let has_foreign_key = auth::key_owner(catalog, head).is_some_and(|it| it.name != owner.name);
    let body = body.read("request", MAX_PAYLOAD_BYTES).await?;
    let payload = input::payload(&action, head, rest, &WebCaller { user, has_foreign_key }, body)?;
    let lineage = invoke::lineage(invoker, HandlerNumber::of_peer(peer.ip), &owner).await;
    let best_shard = invoke::best_shard(invoker, &action);
    let request =
        Request { is_placed: false, namespace: owner, action, payload, lineage, trial: None };
    let show = |Activation { id, outcome, .. }: &Activation| {
        let response = output::response(outcome, extension);
        let response = response.unwrap_or_else(ApiError::into_response);
        invoke::with_id(response, *id).best_on(best_shard)
    };
    Ok(match invoker.invoke(request, MAX_WAIT, show).await? {
        Answer::Finished(response) => response,
        Answer::Accepted(id) => {
            let late = ApiError::new(StatusCode::ACCEPTED, "Response not yet ready.");
            invoke::with_id(late.into_response(), id)
        }
    })
}
