//! The routes under `/manx/v1/cluster`, and what other routes need of the cluster.

use std::sync::atomic::Ordering;
use std::time::Duration;

use faas_cluster::membership::Member;
use faas_cluster::message::{Reply, Request};
use faas_cluster::status::Status;
use faas_http::response::{self, Response};
use faas_invoke::Invoker;
use futures_util::future::join_all;
use hyper::{Method, StatusCode};
use tokio::time::timeout;

use super::error::ApiError;
use super::request::{ApiRequest, entity_name};

const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// The replies of those other nodes that are `wanted` and answer.
pub(super) async fn ask_others(
    invoker: &Invoker,
    request: &Request,
    wanted: impl Fn(&Member) -> bool,
) -> Vec<Reply> {
    let Some(cluster) = invoker.parts.cluster.as_ref() else { return Vec::new() };
    let view = cluster.membership.view();
    let members: Vec<_> = view
        .others()
        .filter(|member| wanted(member) && cluster.placement.is_answering(member))
        .collect();
    let replies = join_all(
        members.into_iter().map(|member| timeout(REPLY_TIMEOUT, cluster.mesh.ask(member, request))),
    );
    replies.await.into_iter().flatten().flatten().collect()
}

/// A node that has lost its lease may have outdated actions and keys, so it serves only the routes
/// that show its state. A draining node fails its health check.
pub(super) fn check_membership(invoker: &Invoker, path: &str) -> Result<(), ApiError> {
    let Some(cluster) = invoker.parts.cluster.as_ref() else { return Ok(()) };
    let problem = match path {
        "/metrics" | "/dashboard" | "/manx/v1/cluster" => return Ok(()),
        _ if !cluster.membership.is_valid() => "This node has lost touch with etcd.",
        "/healthz" if cluster.is_draining.load(Ordering::Relaxed) => "This node is draining.",
        _ => return Ok(()),
    };
    Err(ApiError::unavailable(problem))
}

pub(super) async fn route(
    invoker: &Invoker,
    request: &ApiRequest<'_>,
    path: &[&str],
) -> Result<Response, ApiError> {
    request.must_be_operator()?;
    let missing = |what: &str| ApiError::new(StatusCode::NOT_FOUND, what);
    let Some(cluster) = &invoker.parts.cluster else {
        return Err(missing("This node is in no cluster; start it with --etcd."));
    };
    match (request.method, path) {
        (&Method::GET, []) => {}
        (&Method::PUT | &Method::DELETE, ["nodes", name, "draining"]) => {
            let (view, name) = (cluster.membership.view(), entity_name(name)?);
            let member =
                view.find(&name).ok_or_else(|| missing(&format!("No node is named {name}.")))?;
            let drain = Request::Drain(request.method == Method::PUT);
            let asked = timeout(REPLY_TIMEOUT, cluster.mesh.ask_any(member, drain)).await;
            let silent = || ApiError::unavailable(format_args!("The node {name} does not answer."));
            asked.ok().and_then(Result::ok).ok_or_else(silent)?;
        }
        (_, [] | ["nodes", _, "draining"]) => return Err(ApiError::wrong_method()),
        _ => return Err(ApiError::not_found()),
    }
    Ok(response::ok(&Status::gather(&cluster.settings.name, &cluster.mesh).await))
}
