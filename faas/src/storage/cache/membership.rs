//! Takes the cache from one view of the cluster to the next.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::protocol::{Agent, Node};
use super::{Cache, Members, fence};
use crate::cluster::ClusterHandle;
use crate::cluster::membership::{Membership, View};
use crate::cluster::wire::Credentials;
use crate::storage::service::Service;
use crate::storage::upstream::within;

const FENCE_RETRY: Duration = Duration::from_millis(100);

impl Cache {
    pub(super) fn adopt(self: &Rc<Self>, view: Arc<View>) {
        let own = view.own_incarnation().unwrap_or(0);
        if self.incarnation.replace(own) != own {
            *self.agent.borrow_mut() = Some(Agent::new(Members(view)));
            self.reborn.notify_waiters();
        } else {
            self.act(|agent| agent.adopt(Members(view)));
        }
    }

    /// Drops every token and every value.
    fn forget(self: &Rc<Self>) {
        self.incarnation.set(0);
        drop((self.agent.take(), self.waiters.take()));
        self.post.close();
        for space in self.spaces.borrow().values() {
            space.has_whole_token.set(false);
            space.contents.borrow_mut().clear();
        }
    }

    /// A write may still be on its way to Redis. On a lone node, Redis's notice covers that.
    pub(super) fn doubt(self: &Rc<Self>) {
        if let Some(membership) = &self.membership {
            self.doubted.set(self.incarnation.get());
            self.forget();
            membership.reincarnate.notify_one();
        }
    }

    pub(in crate::storage) fn incarnation(&self) -> Node {
        self.incarnation.get()
    }

    /// Once this node is a member.
    pub(in crate::storage) async fn awaited_incarnation(&self) -> Node {
        while self.incarnation.get() == 0 {
            self.reborn.notified().await;
        }
        self.incarnation.get()
    }

    /// Runs until it is dropped.
    pub(in crate::storage) async fn take_part(
        self: &Rc<Self>,
        service: &Service,
        cluster_handle: ClusterHandle,
    ) {
        let ClusterHandle { id, membership, credentials, callers } = cluster_handle;
        tokio::join!(
            self.take_callers(&credentials, callers),
            self.follow(service, &id, &membership, &credentials)
        );
    }

    async fn follow(
        self: &Rc<Self>,
        service: &Service,
        id: &str,
        membership: &Membership,
        credentials: &Arc<Credentials>,
    ) {
        let mut views = membership.views.subscribe();
        loop {
            let view = Arc::clone(&views.borrow_and_update());
            let own = view.own_incarnation().filter(|&own| own != self.doubted.get());
            if own != Some(self.incarnation.get()) {
                self.forget();
            }
            let settle = async {
                if let Some(own) = own {
                    self.post.follow(&view, own, credentials);
                    self.adopt(Arc::clone(&view));
                    while view.own == Some(0) && !self.fence(service, id, &view).await {
                        tokio::time::sleep(FENCE_RETRY).await;
                    }
                    self.act(Agent::announce);
                }
                std::future::pending().await
            };
            tokio::select! {
                biased;
                () = settle => {}
                changed = views.changed() => if changed.is_err() { return },
            }
        }
    }

    async fn fence(&self, service: &Service, id: &str, view: &View) -> bool {
        let fenced =
            within(self.settings.timeout(), fence::raise(&service.backend.url, id, view)).await;
        let problem = fenced.err().map(|fault| fault.to_string());
        if let Some(problem) = problem.as_ref().filter(|_| !self.is_unfenced.get()) {
            tracing::warn!(
                "no node can write to storage until those that left are fenced at Redis: {problem}"
            );
        }
        self.is_unfenced.set(problem.is_some());
        problem.is_none()
    }
}
