//! Answers other nodes, and asks them.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use hyper::{Method, StatusCode};
use tokio::time::timeout;

use super::{Api, Asking, entity_name};
use crate::cluster::Cluster;
use crate::cluster::message::{Reply, Report, Request};
use crate::cluster::view::Member;
use crate::entity::action::Revision;
use crate::http::error::ApiError;
use crate::http::message::{self, Response};
use crate::store::CodeStore;

const PATIENCE: Duration = Duration::from_secs(10);
/// A node that is short of boosts is overloaded once half of its cores are busy.
const SHORT_WEIGHT: f32 = 2.0 * manx_policy::placement::OVERLOADED;

fn done_if(is_done: bool) -> Reply {
    if is_done { Reply::Done } else { Reply::Declined }
}

impl Api {
    pub(super) fn cluster(&self) -> Option<&Arc<Cluster>> {
        self.invoker.parts.cluster.as_ref()
    }

    pub(crate) async fn answer_peer(
        self: Arc<Self>,
        cluster: Arc<Cluster>,
        request: Request,
    ) -> Reply {
        let invoker = &self.invoker;
        match request {
            Request::Invoke(_) if cluster.is_draining.load(Ordering::Relaxed) => {
                return Reply::Declined;
            }
            Request::Invoke(invocation) => {
                return match cluster.overload().filter(|_| !invocation.insists) {
                    Some(load) => Reply::Busy(load),
                    None => invoker.take_forwarded(invocation).await,
                };
            }
            Request::Hand(baton) => invoker.carry(&cluster, baton).await,
            Request::Tell(leg) => invoker.relays.deliver(*leg),
            Request::Recall(baton) => invoker.relays.recall(baton),
            Request::Holds(baton) => return done_if(invoker.relays.holds(baton)),
            Request::Drain(is_draining) => {
                cluster.is_draining.store(is_draining, Ordering::Relaxed)
            }
            rarer => {
                return Box::pin(self.answer_rarer(&cluster, rarer))
                    .await
                    .unwrap_or_else(|it| Reply::Failed(it.message));
            }
        }
        Reply::Done
    }

    async fn answer_rarer(
        &self,
        cluster: &Arc<Cluster>,
        request: Request,
    ) -> Result<Reply, ApiError> {
        Ok(match request {
            Request::Report(window) => {
                let traffic =
                    window.map(|window| self.invoker.parts.storage.traffic.lock().of(window));
                Reply::Report(self.report(cluster).await, traffic.unwrap_or_default())
            }
            Request::Reach(revision) => {
                self.catalog().reach(Revision(revision)).await?;
                self.publish_key();
                cluster.save_copy().await;
                Reply::Done
            }
            Request::Keep(code) => cluster.own_code().put_code(code).await.map(|_| Reply::Done)?,
            Request::Code(digest) => Reply::Bytes(cluster.own_code().code(&digest).await?),
            Request::Record { namespace, id, part } => self
                .own_record(namespace, id, &part)
                .await?
                .map_or(Reply::Declined, |body| Reply::Bytes(body.into())),
            Request::Tail(tail) => Reply::Documents(self.own_tail(tail).await?),
            Request::Records(filter) => Reply::Documents(self.own_records(filter).await?),
            Request::Count(filter) => {
                Reply::Count(self.invoker.parts.records.reader().await.count(filter).await?)
            }
            Request::Runs { namespace, id, name, limit } => {
                Reply::Documents(self.own_runs(&namespace, id, name.as_deref(), limit))
            }
            _ => Reply::Declined,
        })
    }

    /// The first namespace's key may have been changed on another node.
    pub(crate) fn publish_key(&self) {
        if let Err(error) = self.auth_file.publish(self.catalog()) {
            tracing::warn!("{error}");
        }
    }

    async fn report(&self, cluster: &Cluster) -> Report {
        let snapshot = self.invoker.parts.dispatcher.snapshot().await;
        let ready: usize =
            snapshot.pools.iter().map(|(_, it)| it.running + it.held + it.waiting).sum();
        let weight = if cluster.is_short.load(Ordering::Relaxed) { SHORT_WEIGHT } else { 1.0 };
        Report {
            cores: snapshot.cores,
            load: weight * ready as f32 / snapshot.cores.max(1) as f32,
            in_flight: self.invoker.in_flight_here(),
            loaded_actions: snapshot.pools.len(),
            is_draining: cluster.is_draining.load(Ordering::Relaxed),
            has_lease: cluster.standing.is_valid(),
            missing_code: cluster.missing_code(),
        }
    }

    /// The replies of those other nodes that are `wanted` and answer.
    pub(super) async fn ask_others(
        &self,
        request: &Request,
        wanted: impl Fn(&Member) -> bool,
    ) -> Vec<Reply> {
        let Some(cluster) = self.cluster() else { return Vec::new() };
        let view = cluster.standing.view();
        let members: Vec<_> =
            view.others().filter(|member| wanted(member) && cluster.is_answering(member)).collect();
        let replies = join_all(
            members.into_iter().map(|member| timeout(PATIENCE, cluster.mesh.ask(member, request))),
        );
        replies.await.into_iter().flatten().flatten().collect()
    }

    /// A node without a lease could be behind, so it answers only for its own health.
    pub(super) fn check_standing(&self, path: &str) -> Result<(), ApiError> {
        let Some(cluster) = self.cluster() else { return Ok(()) };
        let problem = match path {
            "/metrics" | "/dashboard" | "/manx/v1/cluster" => return Ok(()),
            _ if !cluster.standing.is_valid() => "This node has lost touch with etcd.",
            "/healthz" if cluster.is_draining.load(Ordering::Relaxed) => "This node is draining.",
            _ => return Ok(()),
        };
        Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, problem))
    }

    pub(super) async fn route_cluster(
        &self,
        asking: &Asking<'_>,
        path: &[&str],
    ) -> Result<Response, ApiError> {
        asking.must_be_operator()?;
        let missing = |what: &str| ApiError::new(StatusCode::NOT_FOUND, what);
        let cluster = self
            .cluster()
            .ok_or_else(|| missing("This node is in no cluster; start it with --etcd."))?;
        match (asking.method, path) {
            (&Method::GET, []) => {}
            (&Method::PUT | &Method::DELETE, ["nodes", name, "draining"]) => {
                let (view, name) = (cluster.standing.view(), entity_name(name)?);
                let member = view
                    .find(&name)
                    .ok_or_else(|| missing(&format!("No node is named {name}.")))?;
                let asked = timeout(
                    PATIENCE,
                    cluster.ask(member, Request::Drain(asking.method == Method::PUT)),
                )
                .await;
                let silent = || {
                    ApiError::new(
                        StatusCode::SERVICE_UNAVAILABLE,
                        format_args!("The node {name} does not answer."),
                    )
                };
                asked.ok().and_then(Result::ok).ok_or_else(silent)?;
            }
            (_, [] | ["nodes", _, "draining"]) => return Err(ApiError::wrong_method()),
            _ => return Err(ApiError::not_found()),
        }
        Ok(message::ok(&cluster.status().await))
    }
}
