//! Who is in the cluster, and whether this node may act as one of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::Duration;

use manx_policy::placement::Ring;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

use crate::clock;

/// A node's entry in etcd, which lasts as long as its lease.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Card {
    /// Of what nodes say to each other.
    pub(crate) version: u8,
    pub(crate) release: String,
    pub(crate) address: String,
    pub(crate) caches: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub(crate) name: String,
    pub(crate) card: Card,
    pub(crate) lease: i64,
    /// The revision of its entry. To the cache, a node with a new one is a new node.
    pub(crate) incarnation: i64,
}

#[derive(Debug, Default)]
pub(crate) struct View {
    /// The revision of the last change to the members.
    pub(crate) epoch: i64,
    /// The oldest first.
    pub(crate) members: Vec<Member>,
    pub(crate) own: Option<usize>,
    pub(crate) ring: Arc<Ring>,
}

impl View {
    pub(super) fn new(epoch: i64, mut members: Vec<Member>, own_lease: i64) -> Self {
        members.sort_by_key(|member| member.incarnation);
        let ring = Ring::new(members.iter().map(|member| member.name.as_str())).into();
        Self { epoch, own: members.iter().position(|it| it.lease == own_lease), members, ring }
    }

    /// For a node that is in no cluster.
    pub(crate) fn alone() -> Self {
        Self::new(
            1,
            vec![Member { name: String::new(), card: Card::default(), lease: 0, incarnation: 1 }],
            0,
        )
    }

    pub(crate) fn own_incarnation(&self) -> Option<i64> {
        self.own.map(|own| self.members[own].incarnation)
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.name == name)
    }

    pub(crate) fn others(&self) -> impl Iterator<Item = &Member> {
        let all = self.members.iter().enumerate();
        all.filter(|&(index, _)| Some(index) != self.own).map(|(_, member)| member)
    }
}

/// Shared with the storage service's thread.
#[derive(Debug, Default)]
pub(crate) struct Standing {
    pub(crate) views: watch::Sender<Arc<View>>,
    /// Asks for a new incarnation.
    pub(crate) renewal: Notify,
    incarnation: AtomicI64,
    /// On a clock that counts a suspended machine's time too.
    valid_until_ms: AtomicU64,
}

pub(super) fn lease_clock() -> Duration {
    nix::time::ClockId::CLOCK_BOOTTIME.now().expect("Linux has this clock").into()
}

impl Standing {
    pub(crate) fn view(&self) -> Arc<View> {
        Arc::clone(&self.views.borrow())
    }

    pub(super) fn publish(&self, view: View) {
        self.incarnation.store(view.own_incarnation().unwrap_or(0), Ordering::SeqCst);
        self.views.send_replace(view.into());
    }

    pub(super) fn set_valid_until(&self, time: Duration) {
        self.valid_until_ms.store(clock::millis(time), Ordering::SeqCst);
    }

    /// While this is true, no other node can have found this one gone.
    pub(crate) fn is_valid(&self) -> bool {
        clock::millis(lease_clock()) < self.valid_until_ms.load(Ordering::SeqCst)
    }

    pub(crate) fn is_valid_as(&self, incarnation: i64) -> bool {
        self.is_valid() && self.incarnation.load(Ordering::SeqCst) == incarnation
    }
}
