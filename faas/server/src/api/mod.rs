//! OpenWhisk's REST API, and the node's own routes.
//!
//! This file maps each path to the module that serves it. [`Api::route`] has `auth.rs` check the
//! request's key before any route under `/api/v1/` or `/manx/v1/`. Web actions (`web/`) and
//! `/metrics` call `auth.rs` themselves, when they need a key. Functions that call through the SDK
//! use `local.rs`, which has keys of its own.

pub(crate) mod action_document;
mod actions;
mod activations;
mod alarms;
mod auth;
pub(crate) mod auth_file;
mod boost;
mod cluster;
mod dashboard;
mod description;
mod entities;
pub(crate) mod error;
mod host_clients;
mod invoke;
mod keys;
pub(crate) mod local;
mod machine;
mod metrics;
mod namespaces;
mod packages;
pub(crate) mod peers;
mod power;
mod query;
mod record_document;
mod reports;
mod request;
mod rules;
mod trials;
mod triggers;
pub(crate) mod web;
mod workflows;

use std::sync::Arc;

use hyper::header::ORIGIN;
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};

use self::actions::Actions;
use self::auth_file::AuthFile;
use self::dashboard::Dashboard;
use self::description::Description;
use self::error::ApiError;
use self::host_clients::HostClients;
pub use self::machine::MachineInfo;
use self::metrics::MetricsEndpoint;
use self::query::Query;
use self::request::{ApiRequest, entity_name};
use faas_config::Config;
use faas_dispatch::callers::HandlerNumber;
use faas_http::body::Body;
use faas_http::response::{self, Response};
use faas_http::server::{HttpService, Peer};
use faas_invoke::Invoker;
use faas_sandbox::Launcher;
use faas_store::CodeStore;

const MAX_SEGMENTS: usize = 7;

pub(crate) struct Api {
    invoker: Arc<Invoker>,
    auth_file: Arc<AuthFile>,
    machine: Arc<MachineInfo>,
    actions: Actions,
    dashboard: Dashboard,
    description: Description,
    metrics: MetricsEndpoint,
}

impl HttpService for Api {
    async fn answer(&self, head: &Parts, body: &mut Body, peer: &Peer) -> Response {
        if let Err(error) = cluster::check_membership(&self.invoker, head.uri.path()) {
            return error.into_response();
        }
        if let Some(path) = head.uri.path().strip_prefix("/api/v1/web/") {
            let answered = Box::pin(web::serve(&self.invoker, path, head, body, peer)).await;
            return answered.unwrap_or_else(ApiError::into_response);
        }
        body.expand_as(&head.headers);
        let mut response =
            self.route(head, body, peer).await.unwrap_or_else(ApiError::into_response);
        // As in OpenWhisk, a page from any origin may call these routes, since it needs a key.
        let needs_key = || ["/api/", "/manx/"].iter().any(|top| head.uri.path().starts_with(top));
        if head.headers.contains_key(ORIGIN) && needs_key() {
            response::allow_any_origin(&mut response, None);
        }
        response
    }
}

impl Api {
    pub(crate) fn new(
        config: &Config,
        invoker: &Arc<Invoker>,
        launcher: &Arc<Launcher>,
        code: Arc<dyn CodeStore>,
        auth_file: Arc<AuthFile>,
        machine: Arc<MachineInfo>,
        tls_port: Option<u16>,
    ) -> Self {
        Self {
            actions: Actions { invoker: Arc::clone(invoker), code, package_members: ().into() },
            dashboard: Dashboard {
                invoker: Arc::clone(invoker),
                launcher: Arc::clone(launcher),
                machine: Arc::clone(&machine),
                node_name: config.server.node_name.clone(),
            },
            description: Description {
                invoker: Arc::clone(invoker),
                tls_port,
                max_handlers_per_action: config.functions.max_handlers_per_action.get(),
            },
            metrics: MetricsEndpoint {
                invoker: Arc::clone(invoker),
                launcher: Arc::clone(launcher),
                machine: Arc::clone(&machine),
                host_clients: HostClients::new(&config.sandbox, launcher),
            },
            invoker: Arc::clone(invoker),
            auth_file,
            machine,
        }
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
            (&Method::GET | &Method::HEAD, ["healthz"]) => return Ok(response::healthy()),
            (_, ["metrics"]) => return Box::pin(self.metrics.get(head, peer)).await,
            (&Method::GET, [""] | ["api", "v1"]) => return Ok(self.description.api()),
            (&Method::GET, ["dashboard"]) => return Ok(dashboard::page()),
            (&Method::OPTIONS, ["api" | "manx", "v1", ..]) => {
                return Ok(response::empty(StatusCode::OK));
            }
            (_, ["api" | "manx", "v1", ..]) => {}
            _ => return Err(ApiError::not_found()),
        }
        let invoker = &self.invoker;
        let catalog = &invoker.parts.catalog;
        let mut request = ApiRequest {
            caller: auth::authenticate(catalog, &head.headers)?,
            other: None,
            handler: HandlerNumber::of_peer(peer.ip),
            method: &head.method,
            query: Query::new(head.uri.query()),
            body,
        };
        match segments {
            ["api", "v1", "namespaces", namespace, rest @ ..] => {
                request.select_namespace(namespace)?;
                match rest {
                    ["actions", package] if head.uri.path().ends_with('/') => {
                        Box::pin(self.actions.route_folder(request, &entity_name(package)?)).await
                    }
                    _ => self.route_in_namespace(request, rest).await,
                }
            }
            ["api", "v1", "namespaces"] => namespaces::list_own(&request),
            ["manx", "v1", "namespaces"] => namespaces::list_all(catalog, &request),
            ["manx", "v1", "namespaces", name] => {
                Box::pin(namespaces::create(invoker, &request, &entity_name(name)?)).await
            }
            ["manx", "v1", "namespaces", namespace, "keys", rest @ ..] => {
                request.select_namespace(namespace)?;
                Box::pin(keys::route(catalog, &self.auth_file, &request, rest)).await
            }
            ["manx", "v1", "workflows", rest @ ..] => {
                Box::pin(workflows::route(invoker, &request, rest)).await
            }
            ["manx", "v1", "cluster", rest @ ..] => {
                Box::pin(cluster::route(invoker, &request, rest)).await
            }
            ["manx", "v1", "trials", names @ ..] if matches!(names.len(), 1 | 2) => {
                Box::pin(trials::run(invoker, request, names)).await
            }
            ["manx", "v1", "activations"] => Box::pin(activations::tail(invoker, &request)).await,
            ["manx", "v1", "warming"] => reports::warming(invoker, &request),
            ["manx", "v1", "overview"] => Box::pin(self.dashboard.overview(&request)).await,
            ["manx", "v1", "profiles"] => Box::pin(reports::profiles(invoker, &request)).await,
            ["manx", "v1", "boost"] => Box::pin(boost::route(&self.machine, request)).await,
            ["manx", "v1", "power"] => {
                Box::pin(power::report(invoker, &self.machine, &request)).await
            }
            ["manx", "v1", "power", "history"] => Box::pin(power::history(invoker, request)).await,
            _ => Err(ApiError::not_found()),
        }
    }

    /// The rarer routes are boxed, which keeps the future of an invocation small.
    async fn route_in_namespace(
        &self,
        request: ApiRequest<'_>,
        path: &[&str],
    ) -> Result<Response, ApiError> {
        let may_be_shared = matches!(
            (request.method, path),
            (&Method::GET | &Method::POST, ["actions", _, _]) | (&Method::GET, ["packages", ..])
        );
        if !may_be_shared {
            request.must_own()?;
        }
        let invoker = &self.invoker;
        let catalog = &invoker.parts.catalog;
        match path {
            ["actions", name] => self.actions.route(request, &entity_name(name)?).await,
            ["actions", alarms::PACKAGE, feed @ ("alarm" | "interval" | "once")]
                if request.method == Method::POST
                    && request.other.as_deref() == Some(alarms::SYSTEM_NAMESPACE) =>
            {
                Box::pin(alarms::call_feed(invoker, request, feed)).await
            }
            ["actions", package, name] => {
                let name = format!("{}/{}", entity_name(package)?, entity_name(name)?);
                self.actions.route(request, &name).await
            }
            ["actions"] => actions::list(&request, catalog.actions(&request.caller.name)),
            ["activations"] => Box::pin(activations::list(invoker, &request)).await,
            ["activations", id, part @ ..] => {
                Box::pin(activations::get(invoker, &request, id, part)).await
            }
            ["limits"] => self.description.limits(&request),
            ["packages"] => packages::list(catalog, &request),
            ["packages", name] => {
                Box::pin(packages::route(&self.actions, request, &entity_name(name)?)).await
            }
            ["triggers"] => triggers::list(catalog, &request),
            ["triggers", name] => {
                Box::pin(triggers::route(invoker, request, &entity_name(name)?)).await
            }
            ["rules"] => rules::list(catalog, &request),
            ["rules", name] => Box::pin(rules::route(invoker, request, &entity_name(name)?)).await,
            _ => Err(ApiError::not_found()),
        }
    }
}
