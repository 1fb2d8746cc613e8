//! Requests between nodes. All that go to one node share a connection, and whatever has gathered
//! while it was being written to leaves in one write.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use manx_etcd::tls::Stream;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::io::{AsyncWrite, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OnceCell, Semaphore, mpsc, oneshot};
use tokio::task::AbortHandle;

use super::message::{Reply, Request};
use super::view::{Member, View};
use super::wire::{self, Credentials, Lane};
use crate::http::server::ACCEPT_BACKOFF;

const BUFFER_BYTES: usize = 64 << 10;
const MAX_GREETINGS: usize = 256;
/// The tag of a request that has no reply.
const NO_REPLY: u64 = 0;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Lost {
    #[error("cannot reach the node {0}: {1}")]
    Unsent(String, io::Error),
    #[error("the node {0} stopped answering")]
    InDoubt(String),
}

pub(crate) type Answerer = Arc<dyn Fn(Request) -> BoxFuture<'static, Reply> + Send + Sync>;

/// The last tag, and who waits. It is `None` once the connection has ended.
type Pending = Arc<Mutex<Option<(u64, FxHashMap<u64, oneshot::Sender<Reply>>)>>>;

struct Connection {
    outbox: mpsc::UnboundedSender<Vec<u8>>,
    pending: Pending,
    task: AbortHandle,
}

impl Connection {
    fn new(stream: Box<dyn Stream>) -> Self {
        let ((reader, writer), (outbox, frames)) =
            (tokio::io::split(stream), mpsc::unbounded_channel());
        let pending = Pending::new(Mutex::new(Some(Default::default())));
        let (waiting, mut reader) =
            (Arc::clone(&pending), BufReader::with_capacity(BUFFER_BYTES, reader));
        let task = tokio::spawn(async move {
            let receive = async {
                while let Ok((tag, reply)) = wire::read_frame::<(u64, Reply)>(&mut reader).await {
                    let waiter = waiting.lock().as_mut().and_then(|(_, all)| all.remove(&tag));
                    let _ = waiter.map(|waiter| waiter.send(reply));
                }
            };
            tokio::select! {
                () = receive => {}
                _ = write_frames(writer, frames) => {}
            }
            *waiting.lock() = None;
        });
        Self { outbox, pending, task: task.abort_handle() }
    }

    fn close(&self) {
        self.task.abort();
        *self.pending.lock() = None;
    }
}

async fn write_frames(
    writer: impl AsyncWrite + Unpin,
    mut frames: mpsc::UnboundedReceiver<Vec<u8>>,
) -> io::Result<()> {
    let mut writer = BufWriter::with_capacity(BUFFER_BYTES, writer);
    while let Some(frame) = frames.recv().await {
        writer.write_all(&frame).await?;
        if frames.is_empty() {
            writer.flush().await?;
        }
    }
    Ok(())
}

/// Those who need a connection at once share one attempt at it.
type Slot = Arc<OnceCell<Result<Connection, String>>>;

pub(crate) struct Mesh {
    pub(crate) credentials: Arc<Credentials>,
    /// By the other node's lease.
    slots: Mutex<HashMap<i64, Slot>>,
}

impl Mesh {
    pub(super) fn new(credentials: Credentials) -> Self {
        Self { credentials: credentials.into(), slots: Mutex::default() }
    }

    /// Ends every wait for a node that has left.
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
    ) -> Result<(), Lost> {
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
            let stream = Box::pin(self.credentials.dial(&to.card.address, Lane::Calls)).await;
            stream.map(Connection::new).map_err(|error| error.to_string())
        };
        let unsent = |problem: &str| Lost::Unsent(to.name.clone(), io::Error::other(problem));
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
        let _ = connection.outbox.send(wire::frame(&(tag, request)));
        Ok(())
    }

    /// It waits for as long as the other node is a member, and connected.
    pub(crate) async fn ask(&self, to: &Member, request: &Request) -> Result<Reply, Lost> {
        let (waiter, reply) = oneshot::channel();
        self.send(to, request, Some(waiter)).await?;
        reply.await.map_err(|_| Lost::InDoubt(to.name.clone()))
    }

    /// It may still be lost after this has succeeded.
    pub(crate) async fn tell(&self, to: &Member, request: &Request) -> Result<(), Lost> {
        self.send(to, request, None).await
    }
}

async fn converse(stream: Box<dyn Stream>, answer: Answerer) {
    let ((reader, writer), (outbox, frames)) =
        (tokio::io::split(stream), mpsc::unbounded_channel());
    let mut reader = BufReader::with_capacity(BUFFER_BYTES, reader);
    let receive = async {
        while let Ok((tag, request)) = wire::read_frame::<(u64, Request)>(&mut reader).await {
            let (answering, outbox) = (answer(request), outbox.clone());
            tokio::spawn(async move {
                let reply = answering.await;
                let _ = (tag != NO_REPLY).then(|| outbox.send(wire::frame(&(tag, reply))));
            });
        }
    };
    tokio::select! {
        () = receive => {}
        _ = write_frames(writer, frames) => {}
    }
}

/// The cache's connections go to `cache` as they are.
pub(super) async fn listen(
    listener: TcpListener,
    credentials: Arc<Credentials>,
    answer: Answerer,
    cache: mpsc::Sender<std::net::TcpStream>,
) {
    let places = Arc::new(Semaphore::new(MAX_GREETINGS));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let Ok((socket, from)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        let (credentials, answer, cache) =
            (Arc::clone(&credentials), Arc::clone(&answer), cache.clone());
        let greet = async move |mut socket: TcpStream| match wire::read_lane(&mut socket).await? {
            Lane::Calls => credentials.admit(socket).await.map(Some),
            Lane::Cache => Ok(cache.try_send(socket.into_std()?).ok().and(None)),
        };
        tokio::spawn(async move {
            let greeted = greet(socket).await;
            drop(place);
            match greeted {
                Ok(Some(stream)) => converse(stream, answer).await,
                Ok(None) => {}
                Err(error) => tracing::debug!("refused a node's connection from {from}: {error}"),
            }
        });
    }
}
