//! Requests between nodes. All requests to one node share a connection, and those that queue up
//! during a write are sent together in the next.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use faas_http::server::ACCEPT_BACKOFF;
use faas_io::framing;
use faas_store::StoreError;
use futures_util::future::BoxFuture;
use manx_etcd::tls::Stream;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncWriteExt, BufReader, BufWriter};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OnceCell, Semaphore, mpsc, oneshot};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::membership::{Member, Membership, View};
use super::message::{Reply, Request};
use super::wire::{self, Credentials, Lane};

const BUFFER_BYTES: usize = 64 << 10;
const MAX_HANDSHAKES: usize = 256;
const RETRY: Duration = Duration::from_millis(50);
/// The tag of a request that has no reply.
const NO_REPLY: u64 = 0;

#[derive(Debug, thiserror::Error)]
pub enum MeshError {
    #[error("cannot reach the node {0}: {1}")]
    Unsent(String, io::Error),
    #[error("the node {0} stopped answering")]
    InDoubt(String),
}

pub(crate) type RequestHandler = Arc<dyn Fn(Request) -> BoxFuture<'static, Reply> + Send + Sync>;

/// The last tag used, and the waiter for each unanswered tag. `None` once the connection has ended.
type Pending = Arc<Mutex<Option<(u64, FxHashMap<u64, oneshot::Sender<Reply>>)>>>;

struct Connection {
    outbox: mpsc::UnboundedSender<Vec<u8>>,
    pending: Pending,
    task: AbortHandle,
}

impl Connection {
    fn new(stream: Box<dyn Stream>) -> Self {
        let (outbox, frames) = mpsc::unbounded_channel();
        let pending = Pending::new(Mutex::new(Some(Default::default())));
        let waiting = Arc::clone(&pending);
        let task = tokio::spawn(async move {
            let deliver = |tag, reply| {
                let waiter = waiting.lock().as_mut().and_then(|(_, all)| all.remove(&tag));
                let _ = waiter.map(|waiter| waiter.send(reply));
            };
            exchange_frames(stream, frames, deliver).await;
            *waiting.lock() = None;
        });
        Self { outbox, pending, task: task.abort_handle() }
    }

    fn close(&self) {
        self.task.abort();
        *self.pending.lock() = None;
    }
}

/// Writes `frames`, and passes each frame that arrives to `receive`, until the connection ends.
async fn exchange_frames<T: DeserializeOwned>(
    stream: Box<dyn Stream>,
    mut frames: mpsc::UnboundedReceiver<Vec<u8>>,
    receive: impl Fn(u64, T),
) {
    let (reader, writer) = tokio::io::split(stream);
    let mut reader = BufReader::with_capacity(BUFFER_BYTES, reader);
    let mut writer = BufWriter::with_capacity(BUFFER_BYTES, writer);
    let reading = async {
        while let Ok((tag, message)) = framing::read_frame(&mut reader).await {
            receive(tag, message);
        }
    };
    let writing = async {
        while let Some(frame) = frames.recv().await {
            writer.write_all(&frame).await?;
            if frames.is_empty() {
                writer.flush().await?;
            }
        }
        io::Result::Ok(())
    };
    tokio::select! {
        () = reading => {}
        _ = writing => {}
    }
}

/// Requests that need a connection at the same time share one attempt to make it.
type Slot = Arc<OnceCell<Result<Connection, String>>>;

pub struct Mesh {
    pub credentials: Arc<Credentials>,
    pub(super) membership: Arc<Membership>,
    /// This node's name.
    pub(super) name: String,
    handler: OnceLock<RequestHandler>,
    /// By the other node's lease.
    slots: Mutex<HashMap<i64, Slot>>,
}

impl Mesh {
    pub(super) fn new(name: String, membership: Arc<Membership>, credentials: Credentials) -> Self {
        Self {
            credentials: credentials.into(),
            membership,
            name,
            handler: OnceLock::new(),
            slots: Mutex::default(),
        }
    }

    /// Starts to answer requests.
    pub(super) fn serve(&self, listener: PeerListener, handler: RequestHandler) {
        let handler = Arc::clone(self.handler.get_or_init(|| handler));
        tokio::spawn(listen(listener, Arc::clone(&self.credentials), handler));
    }

    /// Closes the connections to nodes that have left, which fails the requests that wait for them.
    pub(super) fn keep_only(&self, view: &View) {
        self.slots.lock().retain(|&lease, slot| {
            let stays = view.members.iter().any(|member| member.lease == lease);
            slot.get().into_iter().flatten().filter(|_| !stays).for_each(Connection::close);
            stays || !slot.initialized()
        });
    }

    async fn send(
        &self,
        to: &Member,
        request: &Request,
        waiter: Option<oneshot::Sender<Reply>>,
    ) -> Result<(), MeshError> {
        let slot = {
            let mut slots = self.slots.lock();
            let slot = slots.entry(to.lease).or_default();
            if slot.get().is_some_and(|it| !it.as_ref().is_ok_and(|it| it.pending.lock().is_some()))
            {
                *slot = Slot::default();
            }
            Arc::clone(slot)
        };
        let dial = || async {
            let stream = Box::pin(self.credentials.dial(&to.info.address, Lane::Calls)).await;
            stream.map(Connection::new).map_err(|error| error.to_string())
        };
        let unsent = |problem: &str| MeshError::Unsent(to.name.clone(), io::Error::other(problem));
        let connection =
            slot.get_or_init(dial).await.as_ref().map_err(|problem| unsent(problem))?;
        let tag = {
            let mut pending = connection.pending.lock();
            let (last_tag, all) =
                pending.as_mut().ok_or_else(|| unsent("it closed the connection"))?;
            *last_tag += 1;
            let tag = if waiter.is_some() { *last_tag } else { NO_REPLY };
            all.extend(waiter.map(|waiter| (tag, waiter)));
            tag
        };
        let _ = connection.outbox.send(framing::frame(&(tag, request)));
        Ok(())
    }

    /// It waits for as long as the other node is a member, and connected.
    pub async fn ask(&self, to: &Member, request: &Request) -> Result<Reply, MeshError> {
        let (waiter, reply) = oneshot::channel();
        self.send(to, request, Some(waiter)).await?;
        reply.await.map_err(|_| MeshError::InDoubt(to.name.clone()))
    }

    /// As [`Self::ask`], except that the member may be this node.
    pub async fn ask_any(&self, member: &Member, request: Request) -> Result<Reply, MeshError> {
        match self.handler.get().filter(|_| member.name == self.name) {
            Some(handler) => Ok(handler(request).await),
            None => self.ask(member, &request).await,
        }
    }

    /// Asks until the member replies `Done`, or has left.
    pub(super) async fn ask_until_done(
        &self,
        member: &Member,
        request: &Request,
        limit: Duration,
    ) -> Result<(), StoreError> {
        let ask = async {
            while !matches!(self.ask(member, request).await, Ok(Reply::Done)) {
                sleep(RETRY).await;
            }
        };
        let mut views = self.membership.views.subscribe();
        let leaves = views.wait_for(|view| view.members.iter().all(|it| it.lease != member.lease));
        let either = async {
            tokio::select! {
                () = ask => {}
                _ = leaves => {}
            }
        };
        let silent =
            |_| StoreError::Unavailable(format!("the node {} does not answer", member.name));
        timeout(limit, either).await.map_err(silent)
    }

    /// Sends a request that has no reply. It may be lost even though this succeeds.
    pub async fn tell(&self, to: &Member, request: &Request) -> Result<(), MeshError> {
        self.send(to, request, None).await
    }
}

async fn serve_connection(stream: Box<dyn Stream>, handler: RequestHandler) {
    let (outbox, frames) = mpsc::unbounded_channel();
    let answer = |tag, request| {
        let (answering, outbox) = (handler(request), outbox.clone());
        tokio::spawn(async move {
            let reply = answering.await;
            let _ = (tag != NO_REPLY).then(|| outbox.send(framing::frame(&(tag, reply))));
        });
    };
    exchange_frames(stream, frames, answer).await;
}

/// Other nodes' connections wait in this socket's backlog until [`Mesh::serve`].
pub struct PeerListener {
    pub(super) listener: TcpListener,
    /// Takes the storage cache's connections, before their TLS handshake.
    pub(super) cache: mpsc::Sender<std::net::TcpStream>,
}

async fn listen(
    PeerListener { listener, cache }: PeerListener,
    credentials: Arc<Credentials>,
    handler: RequestHandler,
) {
    let permits = Arc::new(Semaphore::new(MAX_HANDSHAKES));
    while let Ok(permit) = Arc::clone(&permits).acquire_owned().await {
        let Ok((socket, from)) = listener.accept().await else {
            sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        let (credentials, handler, cache) =
            (Arc::clone(&credentials), Arc::clone(&handler), cache.clone());
        let handshake =
            async move |mut socket: TcpStream| match wire::read_lane(&mut socket).await? {
                Lane::Calls => credentials.admit(socket).await.map(Some),
                Lane::Cache => Ok(cache.try_send(socket.into_std()?).ok().and(None)),
            };
        tokio::spawn(async move {
            let accepted = handshake(socket).await;
            drop(permit);
            match accepted {
                Ok(Some(stream)) => serve_connection(stream, handler).await,
                Ok(None) => {}
                Err(error) => tracing::debug!("refused a node's connection from {from}: {error}"),
            }
        });
    }
}
