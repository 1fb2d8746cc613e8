//! Accepts connections, and closes them in good order when the node stops.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hyper::Request;
use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

use super::body::Body;
use super::compression;
use super::response::Response;
use super::timeouts::{Activity, Timeouts, TrackedStream};
use super::tls::Tls;

/// Further connections wait in the kernel's backlog.
pub const MAX_CONNECTIONS: u32 = 10_000;
const LISTEN_BACKLOG: u32 = 4096;
const MAX_HEAD_BYTES: usize = 256 * 1024;
pub const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
/// How long a stopping server waits for its last responses to be sent.
const CLOSE_GRACE: Duration = Duration::from_secs(2);

/// The two ends of a TCP connection.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Connection {
    client: (IpAddr, u16),
    server: (IpAddr, u16),
}

impl Connection {
    /// An IPv4-mapped IPv6 address counts as its IPv4 address.
    pub fn new(client: SocketAddr, server: SocketAddr) -> Self {
        let [client, server] = [client, server].map(|end| (end.ip().to_canonical(), end.port()));
        Self { client, server }
    }
}

/// The client of a connection.
pub struct Peer {
    pub ip: IpAddr,
    /// Set for a client on loopback.
    pub loopback: Option<Connection>,
}

/// What answers the requests that a [`Server`] reads.
pub trait HttpService: Send + Sync + 'static {
    fn answer(
        &self,
        head: &Parts,
        body: &mut Body,
        peer: &Peer,
    ) -> impl Future<Output = Response> + Send;
}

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
    timeouts: Timeouts,
    compress_bytes: usize,
    closing: watch::Sender<bool>,
    slots: Arc<Semaphore>,
}

impl<S: HttpService> Server<S> {
    pub fn new(service: Arc<S>, settings: &faas_config::Server) -> Self {
        let stall = Duration::from_secs(settings.stall_seconds.get().into());
        let idle = Duration::from_secs(settings.idle_seconds.get().into());
        let shared = Shared {
            service,
            timeouts: Timeouts { stall, idle },
            compress_bytes: settings.compress_bytes,
            closing: watch::Sender::new(false),
            slots: Semaphore::new(MAX_CONNECTIONS as usize).into(),
        };
        Self { shared: shared.into(), acceptors: JoinSet::new() }
    }

    pub fn listen(&mut self, listener: TcpListener, tls: Option<Arc<Tls>>) {
        self.acceptors.spawn(Arc::clone(&self.shared).accept(listener, tls));
    }

    /// Takes no more connections, and closes each one after its current request.
    pub fn close(&mut self) {
        self.acceptors.abort_all();
        self.shared.closing.send_replace(true);
    }

    /// Waits up to `limit` for the connections to end, and a little longer.
    pub async fn closed(&self, limit: Duration) {
        let all = self.shared.slots.acquire_many(MAX_CONNECTIONS);
        let _ = tokio::time::timeout(limit + CLOSE_GRACE, all).await;
    }
}

impl<S: HttpService> Shared<S> {
    async fn accept(self: Arc<Self>, listener: TcpListener, tls: Option<Arc<Tls>>) {
        while let Ok(slot) = Arc::clone(&self.slots).acquire_owned().await {
            match listener.accept().await {
                Ok((stream, address)) => {
                    let (shared, tls) = (Arc::clone(&self), tls.clone());
                    tokio::spawn(async move {
                        shared.handshake_and_serve(stream, address, tls).await;
                        drop(slot);
                    });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    }

    async fn handshake_and_serve(
        &self,
        stream: TcpStream,
        address: SocketAddr,
        tls: Option<Arc<Tls>>,
    ) {
        let _ = stream.set_nodelay(true);
        let is_loopback = address.ip().to_canonical().is_loopback();
        let own_address = is_loopback.then(|| stream.local_addr().ok()).flatten();
        let peer = Peer {
            ip: address.ip(),
            loopback: own_address.map(|server| Connection::new(address, server)),
        };
        let Some(tls) = tls else { return self.serve(stream, peer).await };
        // Boxed, so that a plain connection does not carry the size of TLS.
        Box::pin(async {
            match tokio::time::timeout(self.timeouts.stall, tls.accept(stream)).await {
                Ok(Ok(stream)) => self.serve(stream, peer).await,
                Ok(Err(error)) => tracing::debug!(%address, "a TLS handshake failed: {error}"),
                Err(_) => {}
            }
        })
        .await;
    }

    async fn serve(&self, stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer) {
        let activity = Activity::default();
        let service = service_fn(|request: Request<Incoming>| async {
            activity.begin_work();
            let (head, incoming) = request.into_parts();
            let mut body = Body::new(incoming, &head.headers, self.timeouts.stall);
            let mut response = self.service.answer(&head, &mut body, &peer).await;
            body.discard();
            if compression::is_large(&response, self.compress_bytes) {
                Box::pin(compression::compress(&head.headers, &mut response)).await;
            }
            activity.end_work();
            Ok::<_, Infallible>(response)
        });
        let mut builder = http1::Builder::new();
        builder.max_buf_size(MAX_HEAD_BYTES).writev(false);
        let stream = TokioIo::new(TrackedStream { stream, activity: &activity });
        let mut connection = std::pin::pin!(builder.serve_connection(stream, service));
        let mut stalled = std::pin::pin!(activity.stalled(self.timeouts));
        let mut closing = self.closing.subscribe();
        // An error on a connection is the client's doing, so it is not logged.
        tokio::select! {
            biased;
            _ = &mut connection => return,
            () = &mut stalled => return,
            _ = closing.wait_for(|&is_closing| is_closing) => {}
        }
        connection.as_mut().graceful_shutdown();
        tokio::select! {
            _ = connection => {}
            () = stalled => {}
        }
    }
}
