//! Who is in the cluster, and whether this node may act as one of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::Duration;

use faas_types::clock;
use manx_policy::placement::Ring;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

/// A node's entry in etcd, which lasts as long as its lease.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct MemberInfo {
    /// The version of the protocol between nodes.
    pub(crate) version: u8,
    pub(crate) release: String,
    pub address: String,
    /// Whether it caches storage. All members must agree.
    pub(crate) caches: bool,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub name: String,
    pub info: MemberInfo,
    pub(crate) lease: i64,
    /// The revision at which its entry was written. The storage cache treats a node with a new
    /// incarnation as a new node.
    pub incarnation: i64,
}

/// The members as of one revision of etcd.
#[derive(Debug, Default)]
pub struct View {
    /// The revision of the last change to the members.
    pub epoch: i64,
    /// The oldest first.
    pub members: Vec<Member>,
    /// This node's index in `members`.
    pub own: Option<usize>,
    pub ring: Arc<Ring>,
}

impl View {
    fn new(epoch: i64, mut members: Vec<Member>, own_lease: i64) -> Self {
        members.sort_by_key(|member| member.incarnation);
        let ring = Ring::new(members.iter().map(|member| member.name.as_str())).into();
        Self { epoch, own: members.iter().position(|it| it.lease == own_lease), members, ring }
    }

    pub(crate) fn own_incarnation(&self) -> Option<i64> {
        self.own.map(|own| self.members[own].incarnation)
    }

    pub fn find(&self, name: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.name == name)
    }

    pub fn others(&self) -> impl Iterator<Item = &Member> {
        let all = self.members.iter().enumerate();
        all.filter(|&(index, _)| Some(index) != self.own).map(|(_, member)| member)
    }
}

/// The current view, and the state of this node's lease. The storage thread shares it.
#[derive(Debug, Default)]
pub struct Membership {
    pub views: watch::Sender<Arc<View>>,
    /// Notify this to have the node write its entry again, which gives it a new incarnation.
    pub reincarnate: Notify,
    /// The id of this node's lease in etcd.
    pub(super) lease: AtomicI64,
    incarnation: AtomicI64,
    /// On [`lease_clock`].
    valid_until_ms: AtomicU64,
}

/// This clock runs on while the machine is suspended, because the lease expires meanwhile too.
pub(super) fn lease_clock() -> Duration {
    nix::time::ClockId::CLOCK_BOOTTIME.now().expect("Linux has this clock").into()
}

impl Membership {
    pub(super) fn new() -> Self {
        // A member with no lease has the id 0, and must not be taken for this node.
        Self { lease: AtomicI64::new(-1), ..Self::default() }
    }

    pub fn view(&self) -> Arc<View> {
        Arc::clone(&self.views.borrow())
    }

    pub(super) fn publish(&self, epoch: i64, members: Vec<Member>) {
        let view = View::new(epoch, members, self.lease.load(Ordering::SeqCst));
        self.incarnation.store(view.own_incarnation().unwrap_or(0), Ordering::SeqCst);
        self.views.send_replace(view.into());
    }

    pub(super) fn set_valid_until(&self, time: Duration) {
        self.valid_until_ms.store(clock::millis(time), Ordering::SeqCst);
    }

    /// Whether the lease is certainly alive, so that no other node can have seen this one leave.
    pub fn is_valid(&self) -> bool {
        clock::millis(lease_clock()) < self.valid_until_ms.load(Ordering::SeqCst)
    }

    pub fn is_valid_as(&self, incarnation: i64) -> bool {
        self.is_valid() && self.incarnation.load(Ordering::SeqCst) == incarnation
    }
}
