//! The rest of the cluster, as the cache needs it. Whoever starts storage supplies it.

use std::cell::Cell;
use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use manx_policy::placement::Ring;
use tokio::net::TcpStream;
use tokio::sync::{Notify, mpsc};

use super::stream::Stream;

/// Names one period of a node's membership. A node that joins again gets a higher one, and the
/// cache takes it for a new node. It is never 0.
pub type Incarnation = i64;

#[derive(Debug)]
pub struct Member {
    pub incarnation: Incarnation,
    pub address: String,
}

/// The cluster's members at one time.
#[derive(Debug)]
pub struct View {
    /// Rises with each change to the members. No member's incarnation is higher.
    pub epoch: i64,
    /// The oldest first.
    pub members: Vec<Member>,
    /// This node's index in `members`.
    pub own: Option<usize>,
    /// Maps a hash to an index in `members`.
    pub ring: Arc<Ring>,
}

impl View {
    /// For a node that is in no cluster.
    pub(crate) fn alone() -> Self {
        let members = vec![Member { incarnation: 1, address: String::new() }];
        Self { epoch: 1, members, own: Some(0), ring: Ring::new([""].into_iter()).into() }
    }

    pub(crate) fn own_incarnation(&self) -> Option<Incarnation> {
        self.own.map(|own| self.members[own].incarnation)
    }
}

#[async_trait]
pub trait Peers: Send + Sync {
    /// Tells this cluster's connections to Redis from any others.
    fn cluster_id(&self) -> &str;

    /// The current view, and then the latest after each change.
    fn views(&self) -> BoxStream<'static, View>;

    /// Whether this node holds its lease as `incarnation`, so that no other can have found it gone.
    fn is_valid_as(&self, incarnation: Incarnation) -> bool;

    /// Makes this node leave the cluster and join it again.
    fn request_new_incarnation(&self);

    /// Opens an authenticated connection to another node's cache.
    async fn dial(&self, address: &str) -> io::Result<Box<dyn Stream>>;

    /// Authenticates a connection from another node's cache.
    async fn admit(&self, socket: TcpStream) -> io::Result<Box<dyn Stream>>;
}

/// What storage is given on a node that is in a cluster.
pub struct ClusterAccess {
    pub peers: Arc<dyn Peers>,
    /// Connections from other nodes' caches, not yet authenticated.
    pub incoming: mpsc::Receiver<std::net::TcpStream>,
}

/// The incarnation that this node's cache acts as, or 0 while it is not a member.
#[derive(Default)]
pub(crate) struct OwnIncarnation {
    current: Cell<Incarnation>,
    changed: Notify,
}

impl OwnIncarnation {
    pub(crate) fn get(&self) -> Incarnation {
        self.current.get()
    }

    pub(crate) fn set(&self, incarnation: Incarnation) {
        self.current.set(incarnation);
        self.changed.notify_waiters();
    }

    /// Waits until this node is a member.
    pub(crate) async fn when_member(&self) -> Incarnation {
        while self.get() == 0 {
            self.changed.notified().await;
        }
        self.get()
    }
}
