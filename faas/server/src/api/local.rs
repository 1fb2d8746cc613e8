//! Calls from functions through the SDK, on a Unix socket. python/manx/_link.py is the other side.
//!
//! Numbers are little-endian. A client sends its version and its key, and then requests, which
//! are answered in any order.
//!
//! ```text
//! request: tag u32, handler u32, payload length u32, name length u16, flags u16,
//!          transaction id [32] if its flag is set, name, payload
//! reply:   tag u32, code u32, body length u32, activation id [32], body
//! ```
//!
//! A code is an activation's status, with its result, or an HTTP status, with a message.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use faas_dispatch::Lineage;
use faas_dispatch::callers::{CallKeys, HandlerNumber, KEY_BYTES};
use faas_http::server::{ACCEPT_BACKOFF, MAX_CONNECTIONS};
use faas_invoke::{Answer, Invoker, Refusal};
use faas_io::shards::Shards;
use faas_speculation::TransactionId;
use faas_types::action::{MAX_PAYLOAD_BYTES, MIB};
use faas_types::activation::{Activation, ActivationId};
use faas_types::name::FullName;
use faas_types::namespace::Namespace;
use http::StatusCode;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::OwnedWriteHalf;
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, Semaphore};

use super::error::{ApiError, ApiResult};
use super::invoke::{lineage_in_transaction, prepare};

const VERSION: u32 = 1;
const WAITS: u16 = 1;
/// The call is made inside `manx.transaction`.
const IN_TRANSACTION: u16 = 2;
/// The most unanswered requests on one connection.
const WINDOW: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
/// The caller's own time limit ends its wait long before this.
const MAX_WAIT: Duration = Duration::from_secs(24 * 3600);

struct LocalServer {
    invoker: Arc<Invoker>,
    keys: Arc<CallKeys>,
    /// Bytes of results that callers have not read yet.
    unread: Semaphore,
}

struct Request {
    tag: u32,
    handler: HandlerNumber,
    waits: bool,
    transaction: Option<TransactionId>,
    name: String,
    payload: Bytes,
}

struct Reply {
    code: u32,
    id: Option<ActivationId>,
    body: Bytes,
}

/// The socket stays open during a drain, so that the calls in flight can make calls and finish.
pub fn start(invoker: Arc<Invoker>, keys: Arc<CallKeys>, shards: &Shards) -> io::Result<()> {
    let address = SocketAddr::from_abstract_name(&keys.socket_name)?;
    let listener = std::os::unix::net::UnixListener::bind_addr(&address)?;
    listener.set_nonblocking(true)?;
    let unread_mib = invoker.admission.limits().max_in_flight_mib.get();
    let unread = unread_mib.saturating_mul(MIB).min(Semaphore::MAX_PERMITS);
    let server = LocalServer { invoker, keys, unread: Semaphore::new(unread) };
    tokio::spawn(accept(UnixListener::from_std(listener)?, server.into(), shards.handles.clone()));
    Ok(())
}

async fn accept(listener: UnixListener, server: Arc<LocalServer>, shards: Vec<Handle>) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    for shard in shards.iter().cycle() {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        // The connection is closed at once. If it waited, its own ancestors could hold every slot.
        let Ok(slot) = Arc::clone(&slots).try_acquire_owned() else { continue };
        let server = Arc::clone(&server);
        let Ok(stream) = stream.into_std() else { continue };
        shard.spawn(async move { drop((server.serve(stream).await, slot)) });
    }
}

impl LocalServer {
    async fn serve(self: Arc<Self>, stream: std::os::unix::net::UnixStream) -> io::Result<()> {
        let (reader, writer) = UnixStream::from_std(stream)?.into_split();
        let (mut reader, writer) = (BufReader::new(reader), Arc::new(Mutex::new(writer)));
        let mut handshake = [0; 4 + KEY_BYTES];
        tokio::time::timeout(HANDSHAKE_TIMEOUT, reader.read_exact(&mut handshake)).await??;
        let key = handshake.strip_prefix(&VERSION.to_le_bytes());
        let caller = key
            .and_then(|key| self.keys.namespace_of(key))
            .ok_or(io::ErrorKind::PermissionDenied)?;
        let window = Arc::new(Semaphore::new(WINDOW));
        while let Ok(permit) = Arc::clone(&window).acquire_owned().await {
            let request = read_request(&mut reader).await?;
            let (server, caller, writer) =
                (Arc::clone(&self), Arc::clone(&caller), Arc::clone(&writer));
            tokio::spawn(async move {
                let tag = request.tag;
                let reply = server.invoke(caller, request).await.unwrap_or_else(Reply::from);
                drop((server.send(&writer, tag, reply).await, permit));
            });
        }
        Ok(())
    }

    async fn invoke(&self, caller: Arc<Namespace>, request: Request) -> ApiResult<Reply> {
        let name = FullName::resolve(&request.name, &caller.name)?;
        let invoker = &self.invoker;
        let action = invoker.parts.catalog.resolve(&caller.name, &name)?;
        let handler = request.waits.then_some(request.handler);
        let mut invocation = prepare(invoker, caller, action, request.payload, handler).await?;
        if let transaction @ Some(_) = request.transaction {
            let lineage = invocation.lineage.unwrap_or(Lineage::UNKNOWN);
            invocation.lineage = Some(Lineage { transaction, ..lineage });
        } else if !request.waits {
            invocation.lineage =
                lineage_in_transaction(invoker, Some(request.handler), &invocation.namespace).await;
        }
        let accepted = |id| Reply {
            code: StatusCode::ACCEPTED.as_u16().into(),
            id: Some(id),
            body: Bytes::new(),
        };
        if !request.waits {
            return Ok(accepted(invoker.invoke_later(invocation).await?));
        }
        let show = |Activation { id, outcome, .. }: &Activation| Reply {
            code: outcome.status as u32,
            id: Some(*id),
            body: outcome.result.clone(),
        };
        Ok(match invoker.invoke(invocation, MAX_WAIT, show).await? {
            Answer::Finished(reply) => reply,
            Answer::Accepted(id) => accepted(id),
        })
    }

    async fn send(
        &self,
        writer: &Mutex<OwnedWriteHalf>,
        tag: u32,
        mut reply: Reply,
    ) -> io::Result<()> {
        let length =
            |reply: &Reply| u32::try_from(reply.body.len()).expect("a result is at most 1 MB");
        let room = self.unread.try_acquire_many(length(&reply));
        if room.is_err() {
            let refusal = Refusal::Overloaded("max_in_flight_mib");
            reply = ApiError::new(
                StatusCode::INSUFFICIENT_STORAGE,
                format_args!("The action ran, but its result was dropped. {refusal}"),
            )
            .into();
        }
        let mut writer = writer.lock().await;
        let mut frame = Vec::with_capacity(44 + reply.body.len());
        [tag, reply.code, length(&reply)].into_iter().for_each(|word| frame.put_u32_le(word));
        frame.put_slice(&reply.id.map_or([0; 32], ActivationId::to_hex));
        frame.put(reply.body);
        writer.write_all(&frame).await
    }
}

impl From<ApiError> for Reply {
    fn from(error: ApiError) -> Self {
        Self { code: error.status.as_u16().into(), id: None, body: error.message.into() }
    }
}

async fn read_request(reader: &mut (impl AsyncReadExt + Unpin)) -> io::Result<Request> {
    let (tag, handler) = (reader.read_u32_le().await?, HandlerNumber(reader.read_u32_le().await?));
    let payload_bytes = reader.read_u32_le().await? as usize;
    let name_bytes = usize::from(reader.read_u16_le().await?);
    let flags = reader.read_u16_le().await?;
    if payload_bytes > MAX_PAYLOAD_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let (waits, mut transaction) = (flags & WAITS != 0, None);
    if flags & IN_TRANSACTION != 0 {
        let mut digits = [0; 32];
        reader.read_exact(&mut digits).await?;
        transaction = Some(TransactionId::parse(&digits).ok_or(io::ErrorKind::InvalidData)?);
    }
    let mut rest = vec![0; name_bytes + payload_bytes];
    reader.read_exact(&mut rest).await?;
    let name = String::from_utf8_lossy(&rest[..name_bytes]).into_owned();
    let payload = Bytes::from(rest).slice(name_bytes..);
    Ok(Request { tag, handler, waits, transaction, name, payload })
}
