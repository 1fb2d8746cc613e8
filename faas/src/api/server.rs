//! Accepts connections, and closes them in good order when the node stops.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use super::{Api, Peer};
use crate::dispatch::callers::HandlerNumber;

/// Further connections wait in the kernel's backlog.
pub const MAX_CONNECTIONS: u32 = 10_000;
const MAX_HEAD_BYTES: usize = 256 * 1024;
pub(super) const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

pub struct Server {
    acceptor: tokio::task::AbortHandle,
    closing: watch::Sender<bool>,
    slots: Arc<Semaphore>,
}

impl Server {
    pub fn start(listener: TcpListener, api: Arc<Api>) -> Self {
        let (closing, notice) = watch::channel(false);
        let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
        let acceptor =
            tokio::spawn(accept(listener, api, Arc::clone(&slots), notice)).abort_handle();
        Self { acceptor, closing, slots }
    }

    /// Takes no more connections, and closes each one after its current request.
    pub fn close(&self) {
        self.acceptor.abort();
        self.closing.send_replace(true);
    }

    pub async fn closed(&self) {
        let _ = self.slots.acquire_many(MAX_CONNECTIONS).await;
    }
}

async fn accept(
    listener: TcpListener,
    api: Arc<Api>,
    slots: Arc<Semaphore>,
    notice: watch::Receiver<bool>,
) {
    while let Ok(slot) = Arc::clone(&slots).acquire_owned().await {
        match listener.accept().await {
            Ok((stream, address)) => {
                let peer = Peer {
                    is_loopback: address.ip().to_canonical().is_loopback(),
                    handler: HandlerNumber::of_peer(address.ip()),
                };
                tokio::spawn(converse(stream, peer, Arc::clone(&api), notice.clone(), slot));
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_BACKOFF).await;
            }
        }
    }
}

async fn converse(
    stream: TcpStream,
    peer: Peer,
    api: Arc<Api>,
    mut notice: watch::Receiver<bool>,
    _slot: OwnedSemaphorePermit,
) {
    let _ = stream.set_nodelay(true);
    let service =
        service_fn(|request| async { Ok::<_, Infallible>(api.answer(request, &peer).await) });
    let mut builder = http1::Builder::new();
    builder.max_buf_size(MAX_HEAD_BYTES).writev(false);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    // A connection's errors are its client's business.
    tokio::select! {
        biased;
        _ = &mut connection => return,
        _ = notice.changed() => {}
    }
    connection.as_mut().graceful_shutdown();
    let _ = connection.await;
}
