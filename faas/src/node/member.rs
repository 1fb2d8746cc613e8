//! A node's life as a member of a cluster, from before its stores open until after it has drained.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::task::AbortHandle;

use crate::api::Api;
use crate::cluster::{Cluster, Door};
use crate::node::NodeError;

pub(crate) struct Membership {
    cluster: Arc<Cluster>,
    keeper: AbortHandle,
}

impl Membership {
    /// Other nodes can be answered before it joins, since they wait for a member.
    pub(crate) async fn begin(
        cluster: Arc<Cluster>,
        door: Door,
        api: &Arc<Api>,
    ) -> Result<Self, NodeError> {
        let (answering, own, catalog) =
            (Arc::clone(api), Arc::clone(&cluster), &api.invoker.parts.catalog);
        cluster.serve(
            door,
            Arc::new(move |request| {
                Box::pin(Arc::clone(&answering).answer_peer(Arc::clone(&own), request))
            }),
        );
        cluster.join(catalog).await.map_err(NodeError::Cluster)?;
        let api = Arc::clone(api);
        let keeping =
            Arc::clone(&cluster).keep_lease(Arc::clone(catalog), move || api.publish_key());
        let (name, count) = (&cluster.settings.name, cluster.standing.view().members.len());
        tracing::info!("joined the cluster {name} as {}, one of {count}", cluster.name);
        Ok(Self { keeper: tokio::spawn(keeping).abort_handle(), cluster })
    }

    pub(crate) fn refuse_work(&self) {
        self.cluster.is_draining.store(true, Ordering::Relaxed);
    }

    /// Call it once storage has stopped, as the others then take this node's tokens.
    pub(crate) async fn end(self) {
        self.keeper.abort();
        self.cluster.leave().await;
    }
}
