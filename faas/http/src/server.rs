//! Accepts connections, deals them out to the shards, and closes them when the node stops.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;
use std::time::Duration;

use faas_io::shards::{self, Shards};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

use super::client::{Client, Placement, Settings};
use super::service::{Connection, HttpService, Peer};
use super::tls::Tls;
use super::wire::{self, Stream};

/// Further connections wait in the kernel's backlog.
pub const MAX_CONNECTIONS: u32 = 10_000;
const LISTEN_BACKLOG: u32 = 4096;
pub const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
/// How long a stopping server waits for its last responses to be sent.
const CLOSE_GRACE: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {cause}")]
pub struct ListenError {
    address: SocketAddr,
    cause: io::Error,
}

pub fn bind(address: SocketAddr) -> Result<TcpListener, ListenError> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(LISTEN_BACKLOG)
    };
    listen().map_err(|cause| ListenError { address, cause })
}

pub struct Server<S> {
    shared: Arc<Shared<S>>,
    acceptors: JoinSet<()>,
}

struct Shared<S> {
    service: Arc<S>,
    settings: Settings,
    shards: Vec<Handle>,
    /// Wakes every connection when `settings.is_closing` is set.
    closing: Notify,
    slots: Arc<Semaphore>,
}

impl<S: HttpService> Server<S> {
    pub fn new(service: Arc<S>, settings: &faas_config::Server, shards: &Shards) -> Self {
        let settings = Settings {
            stall: Duration::from_secs(settings.stall_seconds.get().into()),
            idle: Duration::from_secs(settings.idle_seconds.get().into()),
            compress_bytes: settings.compress_bytes,
            is_closing: false.into(),
        };
        let (shards, slots) = (shards.handles.clone(), Semaphore::new(MAX_CONNECTIONS as usize));
        let shared =
            Shared { service, settings, shards, closing: Notify::new(), slots: slots.into() };
        Self { shared: shared.into(), acceptors: JoinSet::new() }
    }

    pub fn listen(&mut self, listener: TcpListener, tls: Option<Arc<Tls>>) {
        self.acceptors.spawn(Arc::clone(&self.shared).accept(listener, tls));
    }

    /// Takes no more connections, and closes each one after its current request.
    pub fn close(&mut self) {
        self.acceptors.abort_all();
        self.shared.settings.is_closing.store(true, Ordering::SeqCst);
        self.shared.closing.notify_waiters();
    }

    /// Waits up to `limit` for the connections to end, and a little longer.
    pub async fn closed(&self, limit: Duration) {
        let all = self.shared.slots.acquire_many(MAX_CONNECTIONS);
        let _ = tokio::time::timeout(limit + CLOSE_GRACE, all).await;
    }
}

impl<S: HttpService> Shared<S> {
    async fn accept(self: Arc<Self>, listener: TcpListener, tls: Option<Arc<Tls>>) {
        for shard in (0..self.shards.len()).cycle() {
            let Ok(slot) = Arc::clone(&self.slots).acquire_owned().await else { return };
            match listener.accept().await {
                Ok((stream, address)) => {
                    let (shared, tls) = (Arc::clone(&self), tls.clone());
                    let has_moved = shards::current() != Some(shard);
                    self.shards[shard].spawn(async move {
                        let opened = shared.open(stream, address, tls, has_moved).await;
                        let Ok((stream, peer)) = opened else { return };
                        let client =
                            Client::new(stream, peer, Placement::new(shard), &shared.settings);
                        shared.spawn(client.into(), slot, false);
                    });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    }

    async fn open(
        &self,
        mut stream: TcpStream,
        address: SocketAddr,
        tls: Option<Arc<Tls>>,
        has_moved: bool,
    ) -> io::Result<(Box<dyn Stream>, Peer)> {
        has_moved.then(|| wire::adopt(&mut stream)).transpose()?;
        stream.set_nodelay(true)?;
        let is_loopback = address.ip().to_canonical().is_loopback();
        let own_address = is_loopback.then(|| stream.local_addr().ok()).flatten();
        let peer = Peer {
            ip: address.ip(),
            loopback: own_address.map(|server| Connection::new(address, server)),
        };
        let Some(tls) = tls else { return Ok((Box::new(stream), peer)) };
        let greeted =
            Box::pin(tokio::time::timeout(self.settings.stall, tls.accept(stream))).await?;
        let report = |error: &_| tracing::debug!(%address, "a TLS handshake failed: {error}");
        Ok((Box::new(greeted.inspect_err(report)?), peer))
    }

    /// Serves the client on its shard, until it ends or moves on.
    #[expect(clippy::only_used_in_recursion, reason = "the connection holds `slot` until it ends")]
    fn spawn(
        self: Arc<Self>,
        mut client: Box<Client<S>>,
        slot: OwnedSemaphorePermit,
        has_moved: bool,
    ) {
        self.shards[client.placement.shard].clone().spawn(async move {
            if has_moved && client.adopt().is_err() {
                return;
            }
            // One poll registers the task for the wake. Each further one would take a shared lock.
            let mut closing = pin!(self.closing.notified());
            let _ =
                std::future::poll_fn(|context| Poll::Ready(closing.as_mut().poll(context))).await;
            if let Ok(true) = client.serve(&self.service, &self.settings).await {
                Arc::clone(&self).spawn(client, slot, true);
            }
        });
    }
}
