//! A node's life as a member of a cluster, from before its stores open until after it has drained.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use faas_cluster::{Cluster, PeerListener};
use faas_invoke::Invoker;
use tokio::task::AbortHandle;

use crate::api::auth_file::AuthFile;
use crate::api::peers::PeerService;

pub(super) struct ClusterMember {
    cluster: Arc<Cluster>,
    renewals: AbortHandle,
}

impl ClusterMember {
    /// It answers other nodes before it joins, because they wait for any member that they see.
    pub(super) async fn join(
        cluster: Arc<Cluster>,
        listener: PeerListener,
        invoker: &Arc<Invoker>,
        auth_file: &Arc<AuthFile>,
    ) -> Result<Self, String> {
        let service = Arc::new(PeerService {
            invoker: Arc::clone(invoker),
            cluster: Arc::clone(&cluster),
            auth_file: Arc::clone(auth_file),
        });
        cluster.serve(
            listener,
            Arc::new(move |request| Box::pin(Arc::clone(&service).answer(request))),
        );
        let catalog = Arc::clone(&invoker.parts.catalog);
        cluster.lease.join(&catalog).await?;
        let own = Arc::clone(&cluster);
        let auth_file = Arc::clone(auth_file);
        let renewing =
            async move { own.lease.keep_alive(&catalog, || auth_file.update_or_warn()).await };
        let (name, count) = (&cluster.settings.name, cluster.membership.view().members.len());
        tracing::info!("joined the cluster {name} as {}, one of {count}", cluster.name);
        Ok(Self { renewals: tokio::spawn(renewing).abort_handle(), cluster })
    }

    pub(super) fn refuse_work(&self) {
        self.cluster.is_draining.store(true, Ordering::Relaxed);
    }

    /// Call it only after storage has stopped, as the others then take this node's cache tokens.
    pub(super) async fn leave(self) {
        self.renewals.abort();
        self.cluster.lease.leave().await;
    }
}
