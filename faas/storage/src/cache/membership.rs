//! Takes the cache from one view of the cluster to the next.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use faas_config::redis_url::RedisUrl;
use futures_util::StreamExt;
use tokio::task::spawn_local;

use super::Cache;
use super::protocol::Controller;
use crate::peers::{ClusterAccess, Peers, View};
use crate::redis::fence;
use crate::redis::upstream::within;

const FENCE_RETRY: Duration = Duration::from_millis(100);

struct Membership<'a> {
    cache: &'a Rc<Cache>,
    redis: &'a RedisUrl,
    peers: &'a Arc<dyn Peers>,
    /// The last attempt to fence failed, and that has been logged.
    is_unfenced: bool,
}

/// Runs until it is dropped.
pub(crate) async fn follow_cluster(cache: &Rc<Cache>, redis: &RedisUrl, cluster: ClusterAccess) {
    let ClusterAccess { peers, mut incoming } = cluster;
    let accept = async {
        while let Some(socket) = incoming.recv().await {
            spawn_local(receive(Rc::clone(cache), Arc::clone(&peers), socket));
        }
    };
    let membership = Membership { cache, redis, peers: &peers, is_unfenced: false };
    tokio::join!(accept, membership.follow_views());
}

async fn receive(
    cache: Rc<Cache>,
    peers: Arc<dyn Peers>,
    socket: std::net::TcpStream,
) -> io::Result<()> {
    let stream = peers.admit(socket.try_into()?).await?;
    let deliver = |from, envelope| _ = cache.act(|controller| controller.receive(from, envelope));
    cache.transport.receive(stream, &cache.incarnation, deliver).await
}

impl Membership<'_> {
    async fn follow_views(mut self) {
        let mut views = self.peers.views();
        let mut next = views.next().await;
        while let Some(view) = next {
            // A newer view interrupts fencing for this one.
            next = tokio::select! {
                biased;
                () = self.enter(view.into()) => views.next().await,
                next = views.next() => next,
            };
        }
    }

    async fn enter(&mut self, view: Arc<View>) {
        let cache = self.cache;
        let own = view.own_incarnation().filter(|&own| own != cache.abandoned.get());
        if own != Some(cache.incarnation.get()) {
            cache.forget();
        }
        let Some(own) = own else { return };
        cache.transport.follow(&view, own, self.peers);
        cache.adopt(Arc::clone(&view));
        // The oldest member does the fencing. No token is granted until every member has announced.
        while view.own == Some(0) && !self.fence(&view).await {
            tokio::time::sleep(FENCE_RETRY).await;
        }
        cache.act(Controller::announce);
    }

    async fn fence(&mut self, view: &View) -> bool {
        let raise = fence::raise(self.redis, self.peers.cluster_id(), view);
        let fenced = within(self.cache.settings.timeout(), raise).await;
        if let (Err(fault), false) = (&fenced, self.is_unfenced) {
            tracing::warn!(
                "no node can write to storage until those that left are fenced at Redis: {fault}"
            );
        }
        self.is_unfenced = fenced.is_err();
        fenced.is_ok()
    }
}
