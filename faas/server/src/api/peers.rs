//! Answers requests from the cluster's other nodes.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use faas_cluster::Cluster;
use faas_cluster::message::{Reply, Report, Request};
use faas_invoke::Invoker;
use faas_store::CodeStore;
use faas_types::action::Revision;

use super::auth_file::AuthFile;
use super::error::ApiResult;
use super::{activations, workflows};

/// A node whose agent has run out of boosts multiplies its load by this, so that it counts as
/// overloaded once half of its cores are busy.
const SCALE_OUT_WEIGHT: f32 = 2.0 * manx_policy::placement::OVERLOADED;

pub(crate) struct PeerService {
    pub(crate) invoker: Arc<Invoker>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) auth_file: Arc<AuthFile>,
}

impl PeerService {
    /// The rarer requests are boxed, which keeps the future of a forwarded invocation small.
    pub(crate) async fn answer(self: Arc<Self>, request: Request) -> Reply {
        let Self { invoker, cluster, .. } = &*self;
        let relays = &invoker.executor.relays;
        match request {
            Request::Invoke(_) if cluster.is_draining.load(Ordering::Relaxed) => {
                return Reply::Declined;
            }
            Request::Invoke(invocation) => {
                return match cluster.placement.overload().filter(|_| !invocation.must_accept) {
                    Some(load) => Reply::Busy(load),
                    None => invoker.take_forwarded(invocation).await,
                };
            }
            Request::HandOver(handoff) => relays.run_handoff(cluster, handoff).await,
            Request::Tell(report) => relays.deliver(*report),
            Request::Recall(handoff) => relays.recall(handoff),
            Request::Holds(handoff) if relays.holds(handoff) => {}
            Request::Holds(_) => return Reply::Declined,
            Request::Drain(drains) => cluster.is_draining.store(drains, Ordering::Relaxed),
            rarer => {
                let answered = Box::pin(self.answer_rarer(rarer)).await;
                return answered.unwrap_or_else(|error| Reply::Failed(error.message));
            }
        }
        Reply::Done
    }

    async fn answer_rarer(&self, request: Request) -> ApiResult<Reply> {
        let Self { invoker, cluster, auth_file } = self;
        Ok(match request {
            Request::Report(window) => {
                let traffic = window.map(|window| invoker.parts.storage.traffic.lock().of(window));
                Reply::Report(self.report().await, traffic.unwrap_or_default())
            }
            Request::AwaitRevision(revision) => {
                invoker.parts.catalog.reach(Revision(revision)).await?;
                auth_file.update_or_warn();
                cluster.replica.save().await;
                Reply::Done
            }
            Request::StoreCode(code) => {
                cluster.replica.local_code().put_code(code).await.map(|_| Reply::Done)?
            }
            Request::FetchCode(digest) => {
                Reply::Bytes(cluster.replica.local_code().code(&digest).await?)
            }
            Request::Record { namespace, id, part } => {
                activations::own_record(invoker, namespace, id, &part)
                    .await?
                    .map_or(Reply::Declined, |body| Reply::Bytes(body.into()))
            }
            Request::Tail(tail) => Reply::Documents(activations::own_tail(invoker, tail).await?),
            Request::Records(filter) => {
                Reply::Documents(activations::own_records(invoker, filter).await?)
            }
            Request::Count(filter) => {
                Reply::Count(invoker.parts.records.reader().await.count(filter).await?)
            }
            Request::Runs { namespace, id, name, limit } => {
                let runs = workflows::own_runs(invoker, &namespace, id, name.as_deref(), limit);
                Reply::Documents(runs)
            }
            _ => Reply::Declined,
        })
    }

    async fn report(&self) -> Report {
        let Self { invoker, cluster, .. } = self;
        let snapshot = invoker.parts.dispatcher.snapshot().await;
        let ready: usize =
            snapshot.pools.iter().map(|(_, it)| it.running + it.held + it.waiting).sum();
        let weight =
            if cluster.should_scale_out.load(Ordering::Relaxed) { SCALE_OUT_WEIGHT } else { 1.0 };
        Report {
            cores: snapshot.cores,
            load: weight * ready as f32 / snapshot.cores.max(1) as f32,
            in_flight: invoker.in_flight_here(),
            loaded_actions: snapshot.pools.len(),
            is_draining: cluster.is_draining.load(Ordering::Relaxed),
            has_lease: cluster.membership.is_valid(),
            missing_code: cluster.replica.missing_code(),
        }
    }
}
