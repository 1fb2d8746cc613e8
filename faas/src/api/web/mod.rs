//! Web actions: actions that answer plain HTTP requests, without a key.

pub(crate) mod input;
pub(crate) mod media;
pub(crate) mod output;

use std::sync::Arc;
use std::time::Duration;

use hyper::header::{ACCESS_CONTROL_REQUEST_HEADERS, HeaderMap};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use subtle::ConstantTimeEq;

use self::input::Visitor;
use self::output::Extension;
use super::{Api, auth, entity_name, invoke};
use crate::entity::action::MAX_PAYLOAD_BYTES;
use crate::entity::activation::Activation;
use crate::entity::deployed::Deployed;
use crate::entity::namespace::Namespace;
use crate::entity::package::NO_PACKAGE;
use crate::http::error::ApiError;
use crate::http::message::{self, Body, Response};
use crate::http::server::Peer;
use crate::invoke::{Answer, Request};

const PATIENCE: Duration = Duration::from_secs(60);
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

fn has_secret(headers: &HeaderMap, secret: &str) -> bool {
    let offered = headers.get("x-require-whisk-auth");
    !secret.is_empty()
        && offered.is_some_and(|offered| offered.as_bytes().ct_eq(secret.as_bytes()).into())
}

impl Api {
    /// `path` is what follows `/api/v1/web/`.
    pub(super) async fn serve_web(
        &self,
        path: &str,
        head: &Parts,
        body: &mut Body,
        peer: &Peer,
    ) -> Result<Response, ApiError> {
        if !METHODS.contains(&head.method) {
            return Err(ApiError::wrong_method());
        }
        let target = self.find_web_action(path)?;
        // A browser sends no credentials with its preflight request. That must succeed, and must
        // not run an action that asks for them.
        let is_unadmitted_preflight =
            head.method == Method::OPTIONS && self.admit_visitor(&target.action, head).is_err();
        let sets_own_headers = target.action.action.annotations.is_true("web-custom-options");
        if sets_own_headers && !is_unadmitted_preflight {
            return self.run_web_action(target, head, body, peer).await;
        }
        let mut response = match head.method {
            Method::OPTIONS => message::empty(StatusCode::OK),
            _ => {
                let answered = self.run_web_action(target, head, body, peer).await;
                answered.unwrap_or_else(ApiError::into_response)
            }
        };
        message::allow_any_origin(&mut response, head.headers.get(ACCESS_CONTROL_REQUEST_HEADERS));
        Ok(response)
    }

    /// The answer does not show whether a namespace exists, or an action that is not exported.
    fn find_web_action<'a>(&self, path: &'a str) -> Result<Target<'a>, ApiError> {
        let end = path.match_indices('/').nth(2).map_or(path.len(), |(index, _)| index);
        let (named, rest) = path.split_at(end);
        let names: Vec<_> = named.split('/').map_while(|part| entity_name(part).ok()).collect();
        let [namespace, package, file] = &names[..] else { return Err(ApiError::not_found()) };
        let split = file.rsplit_once('.');
        let known = split.and_then(|(stem, suffix)| Some((stem, Extension::named(suffix)?)));
        let (leaf, extension) = known.unwrap_or((file, Extension::Http));
        let name = if package == NO_PACKAGE { leaf.into() } else { format!("{package}/{leaf}") };
        let found = self.catalog().resolve_in(namespace, namespace, &name).ok();
        let exported = found.filter(|found| found.action.annotations.is_true("web-export"));
        match self.catalog().namespace(namespace).zip(exported) {
            Some((owner, action)) => Ok(Target { owner, action, extension, rest }),
            None if split.is_some() && known.is_none() => Err(ApiError::new(
                StatusCode::NOT_ACCEPTABLE,
                "Extension must be specified and one of [.html, .http, .json, .svg, .text].",
            )),
            None => Err(ApiError::not_found()),
        }
    }

    /// Returns the caller's namespace, if the action asks for a key.
    fn admit_visitor(&self, action: &Deployed, head: &Parts) -> Result<Option<String>, ApiError> {
        let annotations = &action.action.annotations;
        let is_admitted = match annotations.raw("require-whisk-auth").map(|value| value.get()) {
            None | Some("false") => true,
            Some("true") => {
                return Ok(Some(auth::caller(self.catalog(), &head.headers)?.name.clone()));
            }
            Some(number) if number.parse::<f64>().is_ok() => has_secret(&head.headers, number),
            Some(_) => annotations
                .get::<String>("require-whisk-auth")
                .is_some_and(|secret| has_secret(&head.headers, &secret)),
        };
        let message = "Authentication is possible but has failed or not yet been provided.";
        is_admitted.then_some(None).ok_or_else(|| ApiError::new(StatusCode::UNAUTHORIZED, message))
    }

    async fn run_web_action(
        &self,
        Target { owner, action, extension, rest }: Target<'_>,
        head: &Parts,
        body: &mut Body,
        peer: &Peer,
    ) -> Result<Response, ApiError> {
        let user = self.admit_visitor(&action, head)?;
        let has_foreign_key =
            auth::key_owner(self.catalog(), &head.headers).is_some_and(|it| it.name != owner.name);
        let body = body.read("request", MAX_PAYLOAD_BYTES).await?;
        let payload =
            input::payload(&action, head, rest, &Visitor { user, has_foreign_key }, body)?;
        let lineage = self.lineage(peer.handler, &owner).await;
        let request =
            Request { is_placed: false, namespace: owner, action, payload, lineage, trial: None };
        let show = |Activation { id, outcome, .. }: &Activation| {
            let response = output::response(outcome, extension);
            invoke::with_id(response.unwrap_or_else(ApiError::into_response), *id)
        };
        Ok(match self.invoker.invoke(request, PATIENCE, show).await? {
            Answer::Finished(response) => response,
            Answer::Accepted(id) => {
                let late = ApiError::new(StatusCode::ACCEPTED, "Response not yet ready.");
                invoke::with_id(late.into_response(), id)
            }
        })
    }
}
