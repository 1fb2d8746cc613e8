//! The storage service: a Redis server to functions, and a client of the real one.
//!
//! ```text
//!                   ╭─ cache ───────────────╮
//! client ─ commands ┼─ combiner ─ link ─────┼─ backend: the operator's Redis, or a private one
//!                   ╰─ dedicated connection ╯
//! ```
//!
//! It has a thread of its own, so that a function's call to it never waits for the dispatcher.

mod alarm;
pub(crate) mod anonymous;
mod backend;
pub(crate) mod buffer;
mod cache;
mod channels;
mod client;
mod combiner;
mod commands;
mod commit_log;
mod conversation;
mod counters;
mod durability;
mod handle;
mod import;
mod info;
mod isolation;
mod link;
mod polling;
mod private;
mod requests;
mod resp;
mod scripts;
mod service;
mod shape;
mod tenant;
mod tokens;
pub(crate) mod traffic;
mod upstream;

use std::net::Ipv4Addr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::{fs, io};

use parking_lot::Mutex;
use prometheus::core::Collector;
use sha2::{Digest, Sha256};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::{Builder, LocalOptions, LocalRuntime};
use tokio::sync::oneshot;

use self::backend::Backend;
use self::buffer::Transactions;
use self::cache::Cache;
use self::commit_log::CommitLog;
pub(crate) use self::commit_log::CommitRecord;
use self::counters::Counters;
pub use self::durability::Durability;
pub(crate) use self::handle::StorageHandle;
use self::handle::StorageRequest;
pub(crate) use self::import::import;
use self::service::Service;
use self::tokens::Tokens;
use crate::cluster::ClusterHandle;
use crate::config::Config;
use crate::data_dir::{DataDir, REDIS_FOLDER};
use crate::speculation::StorageConnections;

/// The variable that tells a function where the service is.
pub const URL_VARIABLE: &str = "REDIS_URL";
const LISTEN_BACKLOG: u32 = 4096;

pub struct Storage {
    pub(crate) handle: Arc<StorageHandle>,
    pub(crate) transactions: Arc<Transactions>,
    pub(crate) connections: Arc<StorageConnections>,
    tokens: Arc<Tokens>,
    counters: Counters,
    /// The operator has given functions a `REDIS_URL` of their own.
    is_overridden: bool,
    is_clustered: bool,
    running: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
}

impl Storage {
    /// Starts listening. Redis is not started or contacted until a client needs it.
    pub fn start(config: &Config, data_dir: &DataDir) -> io::Result<Self> {
        Self::start_in(config, data_dir, None)
    }

    /// In a cluster that caches, Redis is contacted whenever the members change.
    pub(crate) fn start_in(
        config: &Config,
        data_dir: &DataDir,
        cluster_handle: Option<ClusterHandle>,
    ) -> io::Result<Self> {
        let is_clustered = cluster_handle.is_some();
        if is_clustered && config.storage.redis.is_none() {
            tracing::warn!("{}", backend::NO_SHARED_REDIS);
        }
        let (tokens, counters) = (Arc::new(Tokens::default()), Counters::default());
        let (settings, folder) = (config.storage.clone(), data_dir.file(REDIS_FOLDER));
        let node_id = node_id(&config.server.node_name, &data_dir.file(""))?;
        let (their_tokens, their_counters) = (Arc::clone(&tokens), counters.clone());
        let ((stop, stopped), (report, reported)) = (oneshot::channel(), mpsc::channel());
        let thread = thread::Builder::new().name("manx-storage".into()).spawn(move || {
            let (runtime, listener, address) = match listen() {
                Ok(listening) => listening,
                Err(error) => return drop(report.send(Err(error))),
            };
            let (sender, requests) = tokio::sync::mpsc::unbounded_channel();
            let first_database = settings.redis.as_ref().map_or(0, |url| url.database);
            let handle = Arc::new(StorageHandle::new(sender));
            let registry = isolation::registry_database(first_database);
            let commit_log = CommitLog::new(Arc::clone(&handle), registry, &node_id);
            let transactions = Arc::new(Transactions::new(Arc::clone(&handle), commit_log));
            let shared = (handle, transactions, Arc::new(StorageConnections::new(address)));
            let _ = report.send(Ok(shared.clone()));
            let cluster_handle = cluster_handle
                .filter(|_| settings.caches_outside_redis() && settings.redis.is_some());
            let membership = cluster_handle.as_ref().map(|it| Arc::clone(&it.membership));
            let cache = (settings.cache != Some(false) && is_clustered == membership.is_some())
                .then(|| Cache::new(&settings, their_counters.clone(), membership));
            let fence = cluster_handle.as_ref().map(|it| it.id.clone()).zip(cache.clone());
            let backend = Backend::new(&settings, folder, node_id, is_clustered, fence);
            let service =
                Service::new(settings, backend, their_counters, their_tokens, shared, cache);
            runtime.block_on(run(Rc::new(service), listener, requests, cluster_handle, stopped));
            // A name look-up may be stuck.
            runtime.shutdown_background();
        })?;
        let (handle, transactions, connections) = reported.recv().map_err(io::Error::other)??;
        Ok(Self {
            handle,
            transactions,
            connections,
            tokens,
            counters,
            is_overridden: config.functions.env.contains_key(URL_VARIABLE),
            is_clustered,
            running: Mutex::new(Some((stop, thread))),
        })
    }

    /// Whoever has this URL can use the namespace's data, until the server stops.
    pub fn url_for(&self, namespace: &str) -> String {
        format!("redis://:{}@{}/0", self.tokens.of(namespace), self.connections.storage_address)
    }

    /// The value of [`URL_VARIABLE`] for a namespace's functions, unless the operator has set one.
    pub fn variable_for(&self, namespace: &str) -> Option<String> {
        (!self.is_overridden).then(|| self.url_for(namespace))
    }

    /// In a cluster the password also names the action, so that its traffic can be told apart.
    pub(crate) fn variable_for_action(&self, namespace: &str, action: u64) -> Option<String> {
        let label =
            if self.is_clustered { format!("{}{action:x}@", tokens::LABEL) } else { "@".into() };
        self.variable_for(namespace).map(|url| url.replacen('@', &label, 1))
    }

    pub fn collectors(&self) -> Vec<Box<dyn Collector>> {
        self.counters.collectors()
    }

    /// Blocks until every client is closed and the private Redis has ended.
    pub fn stop(&self) {
        if let Some((stop, thread)) = self.running.lock().take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.stop();
    }
}

fn listen() -> io::Result<(LocalRuntime, TcpListener, std::net::SocketAddr)> {
    let mut builder = Builder::new_current_thread();
    let runtime =
        builder.enable_all().max_blocking_threads(4).build_local(LocalOptions::default())?;
    let listener = runtime.block_on(async {
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        socket.listen(LISTEN_BACKLOG)
    })?;
    let address = listener.local_addr()?;
    Ok((runtime, listener, address))
}

async fn run(
    service: Rc<Service>,
    listener: TcpListener,
    requests: tokio::sync::mpsc::UnboundedReceiver<StorageRequest>,
    cluster_handle: Option<ClusterHandle>,
    stopped: oneshot::Receiver<()>,
) {
    let take_part = async {
        if let Some((cache, cluster_handle)) = service.cache.as_ref().zip(cluster_handle) {
            cache.take_part(&service, cluster_handle).await;
        }
        std::future::pending().await
    };
    let serve = async {
        tokio::select! {
            () = service.accept(listener) => {}
            () = service.serve_requests(requests) => {}
            () = take_part => {}
            _ = stopped => {}
        }
        service.backend.stop().await;
    };
    tokio::join!(serve, service.backend.supervise());
}

/// Containers can share a name and a path, so the folder's inode counts too.
fn node_id(node_name: &str, data_dir: &Path) -> io::Result<String> {
    let digest = Sha256::new()
        .chain_update(node_name)
        .chain_update(data_dir.as_os_str().as_bytes())
        .chain_update(fs::metadata(data_dir)?.ino().to_le_bytes())
        .finalize();
    Ok(hex::encode(&digest[..6]))
}
