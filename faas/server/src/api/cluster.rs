//! The routes under `/manx/v1/cluster`, and what other routes need of the cluster.

use std::sync::atomic::Ordering;
use std::time::Duration;

use faas_cluster::Member;
use faas_cluster::message::{Reply, Request};
use faas_cluster::status::Status;
use faas_http::response;
use faas_invoke::Invoker;
use futures_util::future::join_all;
use http::Method;
use tokio::time::timeout;

use super::error::{ApiError, ApiResult};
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
    let is_asked = |member: &&Member| wanted(member) && cluster.placement.is_answering(member);
    let ask = |member| timeout(REPLY_TIMEOUT, cluster.mesh.ask(member, request));
    join_all(view.others().filter(is_asked).map(ask))
        .await
        .into_iter()
        .flatten()
        .flatten()
        .collect()
}

/// A node that has lost its lease may have outdated actions and keys, so it serves only the routes
/// that show its state. A draining node fails its health check.
pub(super) fn check_membership(invoker: &Invoker, path: &str) -> ApiResult<()> {
    let Some(cluster) = invoker.parts.cluster.as_ref() else { return Ok(()) };
    let problem = match path {
        "/metrics" | "/dashboard" | "/manx/v1/cluster" => return Ok(()),
        _ if !cluster.membership.is_valid() => "This node has lost touch with etcd.",
        "/healthz" if cluster.is_draining.load(Ordering::Relaxed) => "This node is draining.",
        _ => return Ok(()),
    };
    Err(ApiError::unavailable(problem))
}

pub(super) async fn route(request: &ApiRequest<'_>, path: &[&str]) -> ApiResult {
    request.must_be_operator()?;
    let Some(cluster) = &request.invoker.parts.cluster else {
        return Err(ApiError::missing("This node is in no cluster; start it with --etcd."));
    };
    match (request.method, path) {
        (&Method::GET, []) => {}
        (&Method::PUT | &Method::DELETE, ["nodes", name, "draining"]) => {
            let (view, name) = (cluster.membership.view(), entity_name(name)?);
            let missing = || ApiError::missing(format_args!("No node is named {name}."));
            let member = view.find(&name).ok_or_else(missing)?;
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
