//! Gives the storage cache its way to other nodes. Neither storage nor the cluster imports the
//! other.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use faas_cluster::ClusterHandle;
use faas_cluster::membership::{self, Membership};
use faas_cluster::wire::{Credentials, Lane};
use faas_storage::peers::{ClusterAccess, Incarnation, Member, Peers, View};
use faas_storage::stream::Stream;
use futures_util::StreamExt;
use futures_util::stream::{BoxStream, unfold};
use tokio::net::TcpStream;

struct CachePeers {
    id: String,
    membership: Arc<Membership>,
    credentials: Arc<Credentials>,
}

pub(super) fn access(cluster: ClusterHandle) -> ClusterAccess {
    let ClusterHandle { id, membership, credentials, incoming } = cluster;
    ClusterAccess { peers: Arc::new(CachePeers { id, membership, credentials }), incoming }
}

fn for_storage(view: &membership::View) -> View {
    let members = view
        .members
        .iter()
        .map(|it| Member { incarnation: it.incarnation, address: it.info.address.clone() });
    View {
        epoch: view.epoch,
        members: members.collect(),
        own: view.own,
        ring: Arc::clone(&view.ring),
    }
}

#[async_trait]
impl Peers for CachePeers {
    fn cluster_id(&self) -> &str {
        &self.id
    }

    fn views(&self) -> BoxStream<'static, View> {
        let mut views = self.membership.views.subscribe();
        views.mark_changed();
        unfold(views, |mut views| async move {
            views.changed().await.ok()?;
            let view = for_storage(&views.borrow_and_update());
            Some((view, views))
        })
        .boxed()
    }

    fn is_valid_as(&self, incarnation: Incarnation) -> bool {
        self.membership.is_valid_as(incarnation)
    }

    fn request_new_incarnation(&self) {
        self.membership.reincarnate.notify_one();
    }

    async fn dial(&self, address: &str) -> io::Result<Box<dyn Stream>> {
        Ok(Box::new(self.credentials.dial(address, Lane::Cache).await?))
    }

    async fn admit(&self, socket: TcpStream) -> io::Result<Box<dyn Stream>> {
        Ok(Box::new(self.credentials.admit(socket).await?))
    }
}
