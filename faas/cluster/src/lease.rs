//! Keeps this node's lease, and joins again when that has been lost.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use faas_store::StoreError;
use faas_store::catalog::Catalog;
use tokio::time::{Instant, sleep};

use super::keyspace::{Keyspace, MEMBERS};
use super::membership::{Member, MemberInfo, Membership, lease_clock};

const RETRY: Duration = Duration::from_millis(200);
const RENEWALS_PER_LEASE: u32 = 4;
/// A node trusts its lease for only this share of its time, in case etcd's clock runs faster.
const TRUSTED_SHARE: f32 = 0.9;
/// etcd looks for expired leases twice a second.
const EXPIRY_SLACK: Duration = Duration::from_secs(2);

pub struct Lease {
    pub(super) keyspace: Arc<Keyspace>,
    pub(super) membership: Arc<Membership>,
    /// This node's name.
    pub(super) name: String,
    pub(super) info: MemberInfo,
    pub(super) duration: Duration,
}

impl Lease {
    /// Writes this node's entry, which makes it a new incarnation.
    async fn register(&self, catalog: &Catalog, lease: i64) -> Result<(), StoreError> {
        let key = self.keyspace.key(MEMBERS) + &self.name;
        let info = serde_json::to_vec(&self.info).expect("it is JSON");
        let known = self.membership.view().epoch;
        let found = self.keyspace.etcd.get(&key).await?.filter(|entry| entry.lease == lease);
        let expected = found.map_or(0, |it| it.mod_revision);
        let revision = self.keyspace.change(&key, expected, Some(&info), lease).await?;
        if revision <= known {
            return Err(StoreError::Unavailable(
                "etcd has lost data; stop the nodes, and see the manual".into(),
            ));
        }
        self.keyspace.await_watch(catalog, revision, self.duration).await
    }

    /// False if the lease has expired.
    async fn renew(&self, lease: i64) -> Result<bool, StoreError> {
        let asked = lease_clock();
        let is_alive =
            self.keyspace.etcd.renew_lease(lease, self.duration / RENEWALS_PER_LEASE).await?;
        let trusted_until = asked + self.duration.mul_f32(TRUSTED_SHARE);
        self.membership.set_valid_until(if is_alive { trusted_until } else { Duration::ZERO });
        Ok(is_alive)
    }

    /// A conflict means that the cluster has a node of this name already.
    async fn try_join(&self, catalog: &Catalog) -> Result<(), StoreError> {
        let lease = self.keyspace.etcd.grant_lease(self.duration).await?;
        self.membership.lease.store(lease, Ordering::SeqCst);
        let joined = match self.register(catalog, lease).await {
            Ok(()) => self.renew(lease).await.map(drop),
            failed => failed,
        };
        if joined.is_err() {
            self.leave().await;
        }
        joined
    }

    /// After a crash, the name is free once the old lease has run out.
    pub async fn join(&self, catalog: &Catalog) -> Result<(), String> {
        let give_up = Instant::now() + self.duration + EXPIRY_SLACK;
        loop {
            self.check_compatibility()?;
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
        let compatible = self.check_compatibility();
        if compatible.is_err() {
            self.leave().await;
        }
        compatible
    }

    /// Compares this node with the older members. Of two incompatible nodes that join at once, only
    /// the younger is therefore refused.
    fn check_compatibility(&self) -> Result<(), String> {
        let (view, own) = (self.membership.view(), &self.info);
        let older = view.members.iter().take(view.own.unwrap_or(usize::MAX));
        for Member { name, info, .. } in older.filter(|it| it.name != self.name) {
            if info.version != own.version {
                return Err(format!(
                    "{name} runs release {}, which this one cannot talk to; stop every node, and \
                     start them all on one release",
                    info.release
                ));
            } else if info.caches != own.caches {
                return Err(format!(
                    "{name} has `storage.cache = {}`, and all nodes must agree",
                    info.caches
                ));
            }
        }
        Ok(())
    }

    pub async fn leave(&self) {
        self.membership.set_valid_until(Duration::ZERO);
        let _ = self.keyspace.etcd.revoke_lease(self.membership.lease.load(Ordering::SeqCst)).await;
    }

    /// A node whose watch is behind lets its lease run out. It then serves nothing, and the others
    /// stop waiting for it.
    async fn renew_or_rejoin(
        &self,
        catalog: &Catalog,
        must_register: &mut bool,
    ) -> Result<(), StoreError> {
        self.keyspace.catch_up(catalog, self.duration / RENEWALS_PER_LEASE).await?;
        let lease = self.membership.lease.load(Ordering::SeqCst);
        let is_listed = self.membership.view().own.is_some();
        if is_listed && self.renew(lease).await? {
            if *must_register {
                self.register(catalog, lease).await?;
            }
        } else {
            self.leave().await;
            self.check_compatibility().map_err(StoreError::Unavailable)?;
            self.try_join(catalog).await?;
            tracing::warn!("this node had lost its lease, and has joined the cluster again");
        }
        *must_register = false;
        Ok(())
    }

    /// Runs until it is dropped.
    pub async fn keep_alive(&self, catalog: &Catalog, on_renewal: impl Fn()) {
        let (mut must_register, mut was_renewed) = (false, true);
        loop {
            let renewed = self.renew_or_rejoin(catalog, &mut must_register).await;
            match (&renewed, std::mem::replace(&mut was_renewed, renewed.is_ok())) {
                (Err(error), true) => tracing::warn!("cannot renew this node's lease: {error}"),
                (Ok(()), false) => tracing::info!("this node's lease is being renewed again"),
                _ => {}
            }
            on_renewal();
            let pause = if was_renewed { self.duration / RENEWALS_PER_LEASE } else { RETRY };
            tokio::select! {
                () = sleep(pause) => {}
                () = self.membership.reincarnate.notified() => must_register = true,
            }
        }
    }
}
