//! Gives the storage cache its way to other nodes. Neither storage nor the cluster imports the
//! other.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use faas_cluster::{Cluster, Lane};
use faas_storage::peers::{Incarnation, Member, Peers, View};
use faas_storage::stream::Stream;
use futures_util::StreamExt;
use futures_util::stream::{BoxStream, unfold};
use tokio::net::TcpStream;

pub(super) struct CachePeers(pub(super) Arc<Cluster>);

fn for_storage(view: &faas_cluster::View) -> View {
    let members = view
        .members
        .iter()
        .map(|member| Member {
            incarnation: member.incarnation,
            address: member.info.address.clone(),
        })
        .collect();
    View { epoch: view.epoch, members, own: view.own, ring: Arc::clone(&view.ring) }
}

#[async_trait]
impl Peers for CachePeers {
    fn cluster_id(&self) -> &str {
        &self.0.id
    }

    fn views(&self) -> BoxStream<'static, View> {
        let mut views = self.0.membership.views.subscribe();
        views.mark_changed();
        unfold(views, |mut views| async move {
            views.changed().await.ok()?;
            let view = for_storage(&views.borrow_and_update());
            Some((view, views))
        })
        .boxed()
    }

    fn is_valid_as(&self, incarnation: Incarnation) -> bool {
        self.0.membership.is_valid_as(incarnation)
    }

    fn request_new_incarnation(&self) {
        self.0.membership.reincarnate.notify_one();
    }

    async fn dial(&self, address: &str) -> io::Result<Box<dyn Stream>> {
        Ok(Box::new(self.0.mesh.credentials.dial(address, Lane::Cache).await?))
    }

    async fn admit(&self, socket: TcpStream) -> io::Result<Box<dyn Stream>> {
        Ok(Box::new(self.0.mesh.credentials.admit(socket).await?))
    }
}
