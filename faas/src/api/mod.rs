//! OpenWhisk's REST API, and the node's own few routes.

pub(crate) mod action_document;
mod actions;
mod activations;
pub mod alarms;
mod auth;
mod boost;
mod dashboard;
mod entities;
mod host_clients;
mod invoke;
mod keys;
pub mod local;
mod namespaces;
mod packages;
mod peers;
mod power;
mod profiles;
mod record_document;
mod rules;
mod sizing;
mod triggers;
pub(crate) mod web;
mod workflows;

use std::borrow::Cow;
use std::sync::Arc;

use hyper::header::{HeaderValue, ORIGIN};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use percent_encoding::percent_decode_str;
use tokio::sync::RwLock;

pub use self::dashboard::Machine;
pub use self::host_clients::HostClients;
use crate::data_dir::AuthFile;
use crate::dispatch::callers::HandlerNumber;
use crate::entity::name::{self, OWN_NAMESPACE};
use crate::entity::namespace::Namespace;
use crate::http::error::ApiError;
use crate::http::message::{self, Body, Response};
use crate::http::query::Query;
use crate::http::server::{Peer, Site};
use crate::invoke::Invoker;
use crate::metrics::Totals;
use crate::sandbox::Launcher;
use crate::store::CodeStore;
use crate::store::catalog::Catalog;

const MAX_SEGMENTS: usize = 7;

pub struct Api {
    pub invoker: Arc<Invoker>,
    pub code: Arc<dyn CodeStore>,
    pub launcher: Arc<Launcher>,
    pub auth_file: AuthFile,
    pub machine: Arc<Machine>,
    pub host_clients: Arc<HostClients>,
    pub node_name: String,
    pub tls_port: Option<u16>,
    pub max_handlers_per_action: usize,
    /// Keeps an action from entering a package that is being deleted.
    pub package_members: RwLock<()>,
}

/// An authenticated request.
struct Asking<'a> {
    caller: Arc<Namespace>,
    /// The namespace that the path names, unless that is the caller's.
    other: Option<Cow<'a, str>>,
    handler: Option<HandlerNumber>,
    method: &'a Method,
    query: Query<'a>,
    body: &'a mut Body,
}

impl Site for Api {
    async fn answer(&self, head: &Parts, body: &mut Body, peer: &Peer) -> Response {
        if let Err(error) = self.check_standing(head.uri.path()) {
            return error.into_response();
        }
        if let Some(path) = head.uri.path().strip_prefix("/api/v1/web/") {
            let answered = Box::pin(self.serve_web(path, head, body, peer)).await;
            return answered.unwrap_or_else(ApiError::into_response);
        }
        body.expand_as(&head.headers);
        let mut response =
            self.route(head, body, peer).await.unwrap_or_else(ApiError::into_response);
        // Any page may call these, as in OpenWhisk, because it must bring a key.
        let needs_key = || ["/api/", "/manx/"].iter().any(|top| head.uri.path().starts_with(top));
        if head.headers.contains_key(ORIGIN) && needs_key() {
            message::allow_any_origin(&mut response, None);
        }
        response
    }
}

impl Api {
    fn catalog(&self) -> &Catalog {
        &self.invoker.parts.catalog
    }

    async fn route(
        &self,
        head: &Parts,
        body: &mut Body,
        peer: &Peer,
    ) -> Result<Response, ApiError> {
        let mut segments = [""; MAX_SEGMENTS];
        let mut count = 0_usize;
        for part in head.uri.path().trim_matches('/').split('/') {
            // wskdeploy reaches a feed this way, and OpenWhisk's front end resolves it.
            if part == ".." {
                count = count.saturating_sub(1);
            } else {
                *segments.get_mut(count).ok_or_else(ApiError::not_found)? = part;
                count += 1;
            }
        }
        let segments = &segments[..count];
        match (&head.method, segments) {
            (&Method::GET | &Method::HEAD, ["healthz"]) => {
                return Ok(message::json(StatusCode::OK, r#"{"status":"ok"}"#));
            }
            (_, ["metrics"]) => return Box::pin(self.route_metrics(head, peer)).await,
            (&Method::GET, [""] | ["api", "v1"]) => return Ok(self.describe_api()),
            (&Method::GET, ["dashboard"]) => return Ok(dashboard::page()),
            (&Method::OPTIONS, ["api" | "manx", "v1", ..]) => {
                return Ok(message::empty(StatusCode::OK));
            }
            (_, ["api" | "manx", "v1", ..]) => {}
            _ => return Err(ApiError::not_found()),
        }
        let mut asking = Asking {
            caller: auth::caller(self.catalog(), &head.headers)?,
            other: None,
            handler: peer.handler,
            method: &head.method,
            query: Query::new(head.uri.query()),
            body,
        };
        match segments {
            ["api", "v1", "namespaces", namespace, rest @ ..] => {
                asking.enter(namespace)?;
                match rest {
                    ["actions", package] if head.uri.path().ends_with('/') => {
                        Box::pin(self.route_folder(asking, &entity_name(package)?)).await
                    }
                    _ => self.route_in_namespace(asking, rest).await,
                }
            }
            ["api", "v1", "namespaces"] => namespaces::list_own(&asking),
            ["manx", "v1", "namespaces"] => self.list_namespaces(&asking),
            ["manx", "v1", "namespaces", name] => {
                Box::pin(self.create_namespace(&asking, &entity_name(name)?)).await
            }
            ["manx", "v1", "namespaces", namespace, "keys", rest @ ..] => {
                asking.enter(namespace)?;
                Box::pin(self.route_keys(&asking, rest)).await
            }
            ["manx", "v1", "workflows", rest @ ..] => {
                Box::pin(self.route_workflows(&asking, rest)).await
            }
            ["manx", "v1", "cluster", rest @ ..] => {
                Box::pin(self.route_cluster(&asking, rest)).await
            }
            ["manx", "v1", "trials", names @ ..] if matches!(names.len(), 1 | 2) => {
                Box::pin(self.trial(asking, names)).await
            }
            ["manx", "v1", "activations"] => Box::pin(self.tail_activations(&asking)).await,
            ["manx", "v1", "warming"] => self.warming(&asking),
            ["manx", "v1", "overview"] => Box::pin(self.overview(&asking)).await,
            ["manx", "v1", "profiles"] => Box::pin(self.profiles(&asking)).await,
            ["manx", "v1", "boost"] => Box::pin(self.boost(asking)).await,
            ["manx", "v1", "power"] => Box::pin(self.power(&asking)).await,
            ["manx", "v1", "power", "history"] => Box::pin(self.power_history(asking)).await,
            _ => Err(ApiError::not_found()),
        }
    }

    /// The rarer routes are boxed, which keeps the future of an invocation small.
    async fn route_in_namespace(
        &self,
        asking: Asking<'_>,
        path: &[&str],
    ) -> Result<Response, ApiError> {
        let may_be_shared = matches!(
            (asking.method, path),
            (&Method::GET | &Method::POST, ["actions", _, _]) | (&Method::GET, ["packages", ..])
        );
        if !may_be_shared {
            asking.must_own()?;
        }
        match path {
            ["actions", name] => self.route_action(asking, &entity_name(name)?).await,
            ["actions", alarms::PACKAGE, feed @ ("alarm" | "interval" | "once")]
                if asking.method == Method::POST
                    && asking.other.as_deref() == Some(alarms::SYSTEM_NAMESPACE) =>
            {
                Box::pin(self.call_feed(asking, feed)).await
            }
            ["actions", package, name] => {
                let name = format!("{}/{}", entity_name(package)?, entity_name(name)?);
                self.route_action(asking, &name).await
            }
            ["actions"] => self.list_actions(&asking, self.catalog().actions(&asking.caller.name)),
            ["activations"] => Box::pin(self.list_activations(&asking)).await,
            ["activations", id, part @ ..] => {
                Box::pin(self.get_activation(&asking, id, part)).await
            }
            ["limits"] => self.describe_limits(&asking),
            ["packages"] => self.list_packages(&asking),
            ["packages", name] => Box::pin(self.route_package(asking, &entity_name(name)?)).await,
            ["triggers"] => self.list_triggers(&asking),
            ["triggers", name] => Box::pin(self.route_trigger(asking, &entity_name(name)?)).await,
            ["rules"] => self.list_rules(&asking),
            ["rules", name] => Box::pin(self.route_rule(asking, &entity_name(name)?)).await,
            _ => Err(ApiError::not_found()),
        }
    }

    async fn route_metrics(&self, head: &Parts, peer: &Peer) -> Result<Response, ApiError> {
        if head.method != Method::GET {
            return Err(ApiError::wrong_method());
        }
        let caller = auth::caller(self.catalog(), &head.headers);
        if let Err(refusal) = caller.and_then(|caller| auth::must_be_operator(&caller)) {
            match peer.loopback {
                Some(connection) if self.host_clients.sent(head, connection).await => {}
                _ => return Err(refusal),
            }
        }
        Ok(self.metrics().await)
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
        let machine = Arc::clone(&self.machine);
        let render =
            move || invoker.parts.metrics.render(&snapshot, &totals, machine.power().as_deref());
        let text = tokio::task::spawn_blocking(render).await.unwrap_or_default();
        message::typed(StatusCode::OK, HeaderValue::from_static(prometheus::TEXT_FORMAT), text)
    }
}

impl<'a> Asking<'a> {
    fn enter(&mut self, segment: &'a str) -> Result<(), ApiError> {
        let namespace = decode(segment);
        if namespace != OWN_NAMESPACE && namespace != self.caller.name {
            name::check(&namespace)?;
            self.other = Some(namespace);
        }
        Ok(())
    }

    fn namespace(&self) -> &str {
        self.other.as_deref().unwrap_or(&self.caller.name)
    }

    fn is_own(&self) -> bool {
        self.other.is_none()
    }

    fn must_be(&self, method: &Method) -> Result<(), ApiError> {
        if self.method == method { Ok(()) } else { Err(ApiError::wrong_method()) }
    }

    fn must_own(&self) -> Result<(), ApiError> {
        self.other.as_deref().map_or(Ok(()), |other| Err(ApiError::forbidden(other)))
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
