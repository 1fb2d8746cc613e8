//! Keeps this node's lease, and joins again when that has been lost.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Cluster;
use super::following::MEMBERS;
use super::view::lease_clock;
use crate::store::StoreError;
use crate::store::catalog::Catalog;

const RETRY: Duration = Duration::from_millis(200);
const RENEWALS_PER_LEASE: u32 = 4;
/// The rest of a lease's time allows for etcd's clock running faster.
const TRUSTED_SHARE: f32 = 0.9;
/// etcd looks for expired leases twice a second.
const EXPIRY_SLACK: Duration = Duration::from_secs(2);

impl Cluster {
    fn own_key(&self) -> String {
        format!("{}{MEMBERS}{}", self.prefix, self.name)
    }

    /// Writes this node's entry, which makes it a new incarnation.
    async fn enter(&self, catalog: &Catalog, lease: i64) -> Result<(), StoreError> {
        let (key, card) = (self.own_key(), serde_json::to_vec(&self.card).expect("a card is JSON"));
        let known = self.standing.view().epoch;
        let found = self.etcd.get(&key).await?.filter(|entry| entry.lease == lease);
        let revision =
            self.change(&key, found.map_or(0, |it| it.mod_revision), Some(&card), lease).await?;
        if revision <= known {
            return Err(StoreError::Unavailable(
                "etcd has lost data; stop the nodes, and see the manual".into(),
            ));
        }
        self.await_watch(catalog, revision, self.settings.lease()).await
    }

    /// False if it has expired.
    async fn renew(&self, lease: i64) -> Result<bool, StoreError> {
        let (asked, time) = (lease_clock(), self.settings.lease());
        let is_alive = self.etcd.renew_lease(lease, time / RENEWALS_PER_LEASE).await?;
        self.standing.set_valid_until(if is_alive {
            asked + time.mul_f32(TRUSTED_SHARE)
        } else {
            Duration::ZERO
        });
        Ok(is_alive)
    }

    /// A conflict means that a node of this name is there.
    async fn try_join(&self, catalog: &Catalog) -> Result<(), StoreError> {
        let lease = self.etcd.grant_lease(self.settings.lease()).await?;
        self.lease.store(lease, Ordering::SeqCst);
        let joined = match self.enter(catalog, lease).await {
            Ok(()) => self.renew(lease).await.map(drop),
            failed => failed,
        };
        if joined.is_err() {
            self.leave().await;
        }
        joined
    }

    /// After a crash, the name is free once the old lease has run out.
    pub(crate) async fn join(&self, catalog: &Catalog) -> Result<(), String> {
        let give_up = Instant::now() + self.settings.lease() + EXPIRY_SLACK;
        loop {
            self.check_company()?;
            match self.try_join(catalog).await {
                Ok(()) => break,
                Err(_) if Instant::now() < give_up => sleep(RETRY).await,
                Err(StoreError::Conflict) => {
                    return Err(format!(
                        "a node named {} is in it already; choose another --node-name",
                        self.name
                    ));
                }
                Err(error) => return Err(error.to_string()),
            }
        }
        let company = self.check_company();
        if company.is_err() {
            self.leave().await;
        }
        company
    }

    /// Of two that join at once and disagree, the younger gives way.
    fn check_company(&self) -> Result<(), String> {
        let (view, own) = (self.standing.view(), &self.card);
        for older in view
            .members
            .iter()
            .take(view.own.unwrap_or(usize::MAX))
            .filter(|it| it.name != self.name)
        {
            let (name, card) = (&older.name, &older.card);
            if card.version != own.version {
                return Err(format!(
                    "{name} runs release {}, which this one cannot talk to; stop every node, and \
                     start them all on one release",
                    card.release
                ));
            } else if card.caches != own.caches {
                return Err(format!(
                    "{name} has `storage.cache = {}`, and all nodes must agree",
                    card.caches
                ));
            }
        }
        Ok(())
    }

    pub(crate) async fn leave(&self) {
        self.standing.set_valid_until(Duration::ZERO);
        let _ = self.etcd.revoke_lease(self.lease.load(Ordering::SeqCst)).await;
    }

    /// A node whose watch is behind lets its lease run out. It then serves nothing, and the others
    /// stop waiting for it.
    async fn tend(&self, catalog: &Catalog, must_enter: &mut bool) -> Result<(), StoreError> {
        self.catch_up(catalog, self.settings.lease() / RENEWALS_PER_LEASE).await?;
        let (lease, is_listed) =
            (self.lease.load(Ordering::SeqCst), self.standing.view().own.is_some());
        if is_listed && self.renew(lease).await? {
            if *must_enter {
                self.enter(catalog, lease).await?;
            }
        } else {
            self.leave().await;
            self.check_company().map_err(StoreError::Unavailable)?;
            self.try_join(catalog).await?;
            tracing::warn!("this node had lost its lease, and has joined the cluster again");
        }
        *must_enter = false;
        Ok(())
    }

    /// Runs until it is dropped.
    pub(crate) async fn keep_lease(self: Arc<Self>, catalog: Arc<Catalog>, on_renewal: impl Fn()) {
        let (mut must_enter, mut was_well) = (false, true);
        loop {
            let tended = self.tend(&catalog, &mut must_enter).await;
            match (&tended, std::mem::replace(&mut was_well, tended.is_ok())) {
                (Err(error), true) => tracing::warn!("cannot renew this node's lease: {error}"),
                (Ok(()), false) => tracing::info!("this node's lease is being renewed again"),
                _ => {}
            }
            on_renewal();
            let pause = if was_well { self.settings.lease() / RENEWALS_PER_LEASE } else { RETRY };
            tokio::select! {
                () = sleep(pause) => {}
                () = self.standing.renewal.notified() => must_enter = true,
            }
        }
    }
}
