//! OpenWhisk's REST API, and the node's own few routes.

mod action_document;
mod actions;
mod activations;
mod auth;
mod error;
mod invoke;
pub mod local;
mod message;
mod namespaces;
mod query;
mod record_document;
pub mod server;

use std::borrow::Cow;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::HeaderValue;
use hyper::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;

use self::error::ApiError;
use self::message::{Body, Response};
use self::query::Query;
use crate::config::Limits;
use crate::dispatch::callers::HandlerNumber;
use crate::entity::name::{self, OWN_NAMESPACE};
use crate::entity::namespace::Namespace;
use crate::invoke::Invoker;
use crate::metrics::Totals;
use crate::sandbox::Launcher;
use crate::store::CodeStore;

/// One more than the longest route has, so that longer paths match none.
const MAX_SEGMENTS: usize = 8;

pub struct Api {
    pub invoker: Arc<Invoker>,
    pub code: Arc<dyn CodeStore>,
    pub limits: Limits,
    pub launcher: Arc<Launcher>,
}

/// An authenticated request.
struct Asking<'a> {
    caller: Arc<Namespace>,
    handler: Option<HandlerNumber>,
    method: &'a Method,
    query: Query<'a>,
    body: &'a mut Body,
}

impl Api {
    async fn answer(&self, request: Request<Incoming>, peer: &Peer) -> Response {
        let (head, incoming) = request.into_parts();
        let mut body = Body::new(incoming, &head.headers);
        let response =
            self.route(&head, &mut body, peer).await.unwrap_or_else(ApiError::into_response);
        body.discard();
        response
    }

    async fn route(
        &self,
        head: &hyper::http::request::Parts,
        body: &mut Body,
        peer: &Peer,
    ) -> Result<Response, ApiError> {
        let mut segments = [""; MAX_SEGMENTS];
        let parts = head.uri.path().trim_matches('/').split('/');
        let count = segments.iter_mut().zip(parts).map(|(segment, part)| *segment = part).count();
        let segments = &segments[..count];
        match (&head.method, segments) {
            (&Method::GET | &Method::HEAD, ["healthz"]) => {
                return Ok(message::json(StatusCode::OK, r#"{"status":"ok"}"#));
            }
            (&Method::GET, ["metrics"]) if peer.is_loopback => return Ok(self.metrics().await),
            (&Method::GET, [""] | ["api", "v1"]) => return Ok(namespaces::describe_api()),
            (_, ["api" | "manx", "v1", ..] | ["metrics"]) => {}
            _ => return Err(ApiError::not_found()),
        }
        let caller = auth::caller(&self.invoker.parts.catalog, &head.headers)?;
        let asking = Asking {
            caller,
            handler: peer.handler,
            method: &head.method,
            query: Query::new(head.uri.query()),
            body,
        };
        match segments {
            ["api", "v1", "namespaces", namespace, rest @ ..] => {
                asking.must_own(&decode(namespace))?;
                self.route_in_namespace(asking, rest).await
            }
            ["api", "v1", "namespaces"] => namespaces::list_own(&asking),
            ["manx", "v1", "namespaces"] => self.list_namespaces(&asking),
            ["manx", "v1", "namespaces", name] => {
                Box::pin(self.create_namespace(&asking, &entity_name(name)?)).await
            }
            ["metrics"] => {
                asking.must_be(&Method::GET)?;
                asking.must_be_operator()?;
                Ok(self.metrics().await)
            }
            _ => Err(ApiError::not_found()),
        }
    }

    /// The rarer routes are boxed, which keeps the future of an invocation small.
    async fn route_in_namespace(
        &self,
        asking: Asking<'_>,
        path: &[&str],
    ) -> Result<Response, ApiError> {
        match path {
            ["actions", name] => {
                let name = entity_name(name)?;
                match *asking.method {
                    Method::POST => self.invoke(asking, &name).await,
                    Method::PUT => Box::pin(self.put_action(asking, &name)).await,
                    Method::GET => Box::pin(self.get_action(&asking, &name)).await,
                    Method::DELETE => Box::pin(self.delete_action(&asking, &name)).await,
                    _ => Err(ApiError::wrong_method()),
                }
            }
            ["actions"] => self.list_actions(&asking),
            ["actions", package, ..] => Err(ApiError::new(
                StatusCode::NOT_FOUND,
                format!(
                    "The package {:?} does not exist. This release has no packages.",
                    entity_name(package)?
                ),
            )),
            ["activations"] => Box::pin(self.list_activations(&asking)).await,
            ["activations", id, part @ ..] => {
                Box::pin(self.get_activation(&asking, id, part)).await
            }
            ["limits"] => self.describe_limits(&asking),
            // Clients list all four collections to show a namespace.
            ["packages" | "triggers" | "rules"] => namespaces::list_nothing(&asking),
            _ => Err(ApiError::not_found()),
        }
    }

    async fn metrics(&self) -> Response {
        let invoker = Arc::clone(&self.invoker);
        invoker.parts.records.flush().await;
        let snapshot = invoker.parts.dispatcher.snapshot().await;
        let totals = Totals {
            in_flight: invoker.in_flight(),
            memo_bytes: invoker.memo.bytes(),
            shared_imports: self.launcher.shared_imports(),
            sandbox: self.launcher.protection().parts().into(),
        };
        // Thousands of actions make megabytes of text.
        let render = move || invoker.parts.metrics.render(&snapshot, &totals);
        let text = tokio::task::spawn_blocking(render).await.unwrap_or_default();
        message::typed(StatusCode::OK, HeaderValue::from_static(prometheus::TEXT_FORMAT), text)
    }
}

struct Peer {
    is_loopback: bool,
    /// The function that is calling, if one is.
    handler: Option<HandlerNumber>,
}

impl Asking<'_> {
    fn must_be(&self, method: &Method) -> Result<(), ApiError> {
        if self.method == method { Ok(()) } else { Err(ApiError::wrong_method()) }
    }

    fn must_own(&self, namespace: &str) -> Result<(), ApiError> {
        if namespace == OWN_NAMESPACE || namespace == self.caller.name {
            return Ok(());
        }
        name::check(namespace)?;
        Err(ApiError::forbidden(namespace))
    }
}

fn decode(segment: &str) -> Cow<'_, str> {
    percent_decode_str(segment).decode_utf8_lossy()
}

fn entity_name(segment: &str) -> Result<Cow<'_, str>, ApiError> {
    let decoded = decode(segment);
    name::check(&decoded)?;
    Ok(decoded)
}
