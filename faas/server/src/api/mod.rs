//! OpenWhisk's REST API, and the node's own routes.
//!
//! This file maps each path to the module that serves it. [`Api::route`] has `auth.rs` check the
//! request's key before any route under `/api/v1/` or `/manx/v1/`. Web actions (`web/`) and
//! `/metrics` call `auth.rs` themselves, when they need a key. Functions that call through the SDK
//! use `local.rs`, which has keys of its own. A connection that invokes the same action again takes
//! its route from `last_invocation.rs`.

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
mod last_invocation;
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

use faas_config::Config;
use faas_dispatch::callers::HandlerNumber;
use faas_http::body::Body;
use faas_http::head::Head;
use faas_http::response::{self, Response};
use faas_http::service::{HttpService, Peer};
use faas_invoke::Invoker;
use faas_sandbox::Launcher;
use faas_store::CodeStore;
use http::{Method, StatusCode};

use self::actions::Actions;
use self::auth_file::AuthFile;
use self::error::{ApiError, ApiResult};
use self::host_clients::HostClients;
use self::last_invocation::LastInvocation;
pub use self::machine::MachineInfo;
use self::query::Query;
use self::request::{ApiRequest, entity_name};

const MAX_SEGMENTS: usize = 7;

pub(crate) struct Api {
    invoker: Arc<Invoker>,
    auth_file: Arc<AuthFile>,
    machine: Arc<MachineInfo>,
    actions: Actions,
    launcher: Arc<Launcher>,
    host_clients: Arc<HostClients>,
    node_name: String,
    tls_port: Option<u16>,
    max_handlers_per_action: usize,
}

impl HttpService for Api {
    type Session = LastInvocation;

    async fn answer(
        &self,
        head: &Head,
        body: &mut Body,
        peer: &Peer,
        last: &mut LastInvocation,
    ) -> Response {
        if let Err(error) = cluster::check_membership(&self.invoker, head.path()) {
            return error.into_response();
        }
        if let Some(path) = head.path().strip_prefix("/api/v1/web/") {
            let answered = Box::pin(web::serve(&self.invoker, path, head, body, peer)).await;
            return answered.unwrap_or_else(ApiError::into_response);
        }
        body.expand_as(head);
        let answered = match last.repeated_by(head, body, &self.invoker.parts.catalog) {
            Some((route, payload)) => {
                invoke::run(&self.invoker, route, payload, HandlerNumber::of_peer(peer.ip)).await
            }
            None => Box::pin(self.route(head, body, peer, last)).await,
        };
        let mut response = answered.unwrap_or_else(ApiError::into_response);
        // As in OpenWhisk, a page from any origin may call these routes, since it needs a key.
        let needs_key = || ["/api/", "/manx/"].iter().any(|top| head.path().starts_with(top));
        if head.value("origin").is_some() && needs_key() {
            response.allow_any_origin(None);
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
            invoker: Arc::clone(invoker),
            auth_file,
            machine,
            actions: Actions { code, package_members: ().into() },
            launcher: Arc::clone(launcher),
            host_clients: HostClients::new(&config.sandbox, launcher),
            node_name: config.server.node_name.clone(),
            tls_port,
            max_handlers_per_action: config.functions.max_handlers_per_action.get(),
        }
    }

    async fn route(
        &self,
        head: &Head,
        body: &mut Body,
        peer: &Peer,
        last: &mut LastInvocation,
    ) -> ApiResult {
        let mut segments = [""; MAX_SEGMENTS];
        let mut count = 0_usize;
        for part in head.path().trim_matches('/').split('/') {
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
            (_, ["metrics"]) => return Box::pin(metrics::get(self, head, peer)).await,
            (&Method::GET, [""] | ["api", "v1"]) => return Ok(description::overview(self)),
            (&Method::GET, ["dashboard"]) => return Ok(dashboard::page()),
            (&Method::OPTIONS, ["api" | "manx", "v1", ..]) => {
                return Ok(response::empty(StatusCode::OK));
            }
            (_, ["api" | "manx", "v1", ..]) => {}
            _ => return Err(ApiError::not_found()),
        }
        let mut request = ApiRequest {
            invoker: &self.invoker,
            caller: auth::authenticate(&self.invoker.parts.catalog, head)?,
            other: None,
            handler: HandlerNumber::of_peer(peer.ip),
            method: &head.method,
            query: Query::new(head.query()),
            body,
            last,
        };
        match segments {
            ["api", "v1", "namespaces", namespace, rest @ ..] => {
                request.select_namespace(namespace)?;
                match rest {
                    ["actions", package] if head.path().ends_with('/') => {
                        Box::pin(self.actions.route_folder(request, &entity_name(package)?)).await
                    }
                    _ => self.route_in_namespace(request, rest).await,
                }
            }
            ["api", "v1", "namespaces"] => namespaces::list_own(&request),
            ["manx", "v1", "namespaces"] => namespaces::list_all(&request),
            ["manx", "v1", "namespaces", name] => {
                Box::pin(namespaces::create(&request, &entity_name(name)?)).await
            }
            ["manx", "v1", "namespaces", namespace, "keys", rest @ ..] => {
                request.select_namespace(namespace)?;
                Box::pin(keys::route(&self.auth_file, &request, rest)).await
            }
            ["manx", "v1", "workflows", rest @ ..] => {
                Box::pin(workflows::route(&request, rest)).await
            }
            ["manx", "v1", "cluster", rest @ ..] => Box::pin(cluster::route(&request, rest)).await,
            ["manx", "v1", "trials", names @ ..] if matches!(names.len(), 1 | 2) => {
                Box::pin(trials::run(request, names)).await
            }
            ["manx", "v1", "activations"] => Box::pin(activations::tail(&request)).await,
            ["manx", "v1", "warming"] => reports::warming(&request),
            ["manx", "v1", "overview"] => Box::pin(dashboard::overview(self, &request)).await,
            ["manx", "v1", "profiles"] => Box::pin(reports::profiles(&request)).await,
            ["manx", "v1", "boost"] => Box::pin(boost::route(&self.machine, request)).await,
            ["manx", "v1", "power"] => Box::pin(power::report(&self.machine, &request)).await,
            ["manx", "v1", "power", "history"] => Box::pin(power::history(request)).await,
            _ => Err(ApiError::not_found()),
        }
    }

    /// The rarer routes are boxed, which keeps the future of an invocation small.
    async fn route_in_namespace(&self, request: ApiRequest<'_>, path: &[&str]) -> ApiResult {
        let may_be_shared = matches!(
            (request.method, path),
            (&Method::GET | &Method::POST, ["actions", _, _]) | (&Method::GET, ["packages", ..])
        );
        if !may_be_shared {
            request.must_own()?;
        }
        match path {
            ["actions", name] => self.actions.route(request, &entity_name(name)?).await,
            ["actions", alarms::PACKAGE, feed @ ("alarm" | "interval" | "once")]
                if request.method == Method::POST
                    && request.other.as_deref() == Some(alarms::SYSTEM_NAMESPACE) =>
            {
                Box::pin(alarms::call_feed(request, feed)).await
            }
            ["actions", package, name] => {
                let name = format!("{}/{}", entity_name(package)?, entity_name(name)?);
                self.actions.route(request, &name).await
            }
            ["actions"] => actions::list(&request, request.catalog().actions(&request.caller.name)),
            ["activations"] => Box::pin(activations::list(&request)).await,
            ["activations", id, part @ ..] => Box::pin(activations::get(&request, id, part)).await,
            ["limits"] => description::limits(self, &request),
            ["packages"] => packages::list(&request),
            ["packages", name] => {
                Box::pin(packages::route(&self.actions, request, &entity_name(name)?)).await
            }
            ["triggers"] => triggers::list(&request),
            ["triggers", name] => Box::pin(triggers::route(request, &entity_name(name)?)).await,
            ["rules"] => rules::list(&request),
            ["rules", name] => Box::pin(rules::route(request, &entity_name(name)?)).await,
            _ => Err(ApiError::not_found()),
        }
    }
}
