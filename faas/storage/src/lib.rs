//! The storage service: a Redis server to functions, and a client of the real one.
//!
//! ```text
//!          ╭─ buffer: writes of speculative stages and transactions, until they commit
//! client ──┼─ cache ────────────────────────╮
//!          ├─ combiner ─ the tenant's link ─┼─ redis: the operator's, or a private one
//!          ╰─ dedicated connection ─────────╯
//! ```
//!
//! `client/routing.rs` tries those in that order for each command. The service has a thread of its
//! own, so that a function's call to it never waits for the dispatcher. Other threads reach it
//! through the [`StorageHandle`] and the [`buffer::Transactions`] that [`Storage::start`] returns.
//! [`import`], [`Durability`] and [`anonymous`] talk to a Redis without the service.

mod admission;
pub mod buffer;
mod cache;
mod client;
mod combiner;
mod commit_log;
mod counters;
mod handle;
pub mod peers;
mod redis;
mod requests;
mod resp;
mod service;
pub mod stream;
mod tenant;
mod tokens;
mod traffic;
mod waker;

use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{fs, io};

use faas_config::Config;
use faas_config::data_dir::{DataDir, REDIS_FOLDER};
use faas_speculation::StorageConnections;
use parking_lot::Mutex;
use prometheus::core::Collector;
use sha2::{Digest, Sha256};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, LocalOptions, LocalRuntime};
use tokio::sync::{mpsc, oneshot};

use self::admission::Admission;
use self::buffer::Transactions;
use self::cache::Cache;
use self::commit_log::CommitLog;
pub use self::commit_log::CommitRecord;
use self::counters::Counters;
pub use self::handle::StorageHandle;
use self::handle::StorageRequest;
use self::peers::ClusterAccess;
use self::redis::Backend;
pub use self::redis::anonymous;
pub use self::redis::durability::Durability;
pub use self::redis::import::import;
use self::redis::isolation::registry_database;
use self::service::Service;
use self::tokens::Tokens;

/// The variable that tells a function where the service is.
pub const URL_VARIABLE: &str = "REDIS_URL";
const LISTEN_BACKLOG: i32 = 4096;

pub struct Storage {
    pub handle: Arc<StorageHandle>,
    pub transactions: Arc<Transactions>,
    pub connections: Arc<StorageConnections>,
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
    pub fn start_in(
        config: &Config,
        data_dir: &DataDir,
        cluster: Option<ClusterAccess>,
    ) -> io::Result<Self> {
        let settings = config.storage.clone();
        let is_clustered = cluster.is_some();
        if is_clustered && settings.redis.is_none() {
            tracing::warn!("{}", redis::NO_SHARED_REDIS);
        }
        let cluster =
            cluster.filter(|_| settings.caches_outside_redis() && settings.redis.is_some());
        let has_cache = settings.cache != Some(false) && is_clustered == cluster.is_some();
        let folder = data_dir.file(REDIS_FOLDER);
        let node_id = node_id(&config.server.node_name, &data_dir.file(""))?;

        let listener = listen()?;
        let (sender, requests) = mpsc::unbounded_channel();
        let handle = Arc::new(StorageHandle::new(sender));
        let registry = registry_database(settings.redis.as_ref().map_or(0, |url| url.database));
        let commit_log = CommitLog::new(Arc::clone(&handle), registry, &node_id);
        let transactions = Arc::new(Transactions::new(Arc::clone(&handle), commit_log));
        let connections = Arc::new(StorageConnections::new(listener.local_addr()?));
        let tokens = Arc::new(Tokens::default());
        let counters = Counters::default();
        let storage = Self {
            handle: Arc::clone(&handle),
            transactions: Arc::clone(&transactions),
            connections: Arc::clone(&connections),
            tokens: Arc::clone(&tokens),
            counters: counters.clone(),
            is_overridden: config.functions.env.contains_key(URL_VARIABLE),
            is_clustered,
            running: Mutex::default(),
        };

        let (stop, stopped) = oneshot::channel();
        let (report, started) = std::sync::mpsc::channel();
        let thread = thread::Builder::new().name("manx-storage".into()).spawn(move || {
            let (runtime, listener) = match start_runtime(listener) {
                Ok(started) => started,
                Err(error) => return drop(report.send(Err(error))),
            };
            let _ = report.send(Ok(()));
            let peers = cluster.as_ref().map(|it| Arc::clone(&it.peers));
            let cluster_id = peers.as_ref().map(|it| it.cluster_id().to_owned());
            let cache = has_cache.then(|| Cache::new(&settings, counters.clone(), peers));
            let fence = cluster_id.zip(cache.as_ref().map(|it| Rc::clone(&it.incarnation)));
            let service = Service {
                backend: Backend::new(&settings, folder, node_id, is_clustered, fence).into(),
                cache,
                admission: Admission::new(&settings, counters.clients.clone()),
                counters,
                handle,
                transactions,
                connections,
                tokens,
                tenants: Default::default(),
            };
            runtime.block_on(run(service.into(), listener, requests, cluster, stopped));
            // Waiting for the blocking threads could hang on a name look-up.
            runtime.shutdown_background();
        })?;
        *storage.running.lock() = Some((stop, thread));
        started.recv().map_err(io::Error::other)?.map(|()| storage)
    }

    /// The value of [`URL_VARIABLE`] for a namespace's functions, unless the operator has set one.
    /// Whoever has this URL can use the namespace's data, until the server stops.
    pub fn variable_for(&self, namespace: &str) -> Option<String> {
        self.url(namespace, None)
    }

    /// In a cluster the password also names the action, so that its traffic can be told apart.
    pub fn variable_for_action(&self, namespace: &str, action: u64) -> Option<String> {
        self.url(namespace, self.is_clustered.then_some(action))
    }

    fn url(&self, namespace: &str, action: Option<u64>) -> Option<String> {
        let password = (!self.is_overridden).then(|| self.tokens.password(namespace, action))?;
        Some(format!("redis://:{password}@{}/0", self.connections.storage_address))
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

fn listen() -> io::Result<std::net::TcpListener> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    socket.listen(LISTEN_BACKLOG)?;
    Ok(socket.into())
}

fn start_runtime(listener: std::net::TcpListener) -> io::Result<(LocalRuntime, TcpListener)> {
    let mut builder = Builder::new_current_thread();
    let runtime =
        builder.enable_all().max_blocking_threads(4).build_local(LocalOptions::default())?;
    let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
    Ok((runtime, listener))
}

async fn run(
    service: Rc<Service>,
    listener: TcpListener,
    requests: mpsc::UnboundedReceiver<StorageRequest>,
    cluster: Option<ClusterAccess>,
    stopped: oneshot::Receiver<()>,
) {
    let follow_cluster = async {
        if let Some((cache, cluster)) = service.cache.as_ref().zip(cluster) {
            cache::follow_cluster(cache, &service.backend.url, cluster).await;
        }
        std::future::pending().await
    };
    let serve = async {
        tokio::select! {
            () = client::accept(&service, listener) => {}
            () = requests::serve(&service, requests) => {}
            () = follow_cluster => {}
            _ = stopped => {}
        }
        service.backend.stop().await;
    };
    tokio::join!(serve, service.backend.supervise());
}

/// Names this node in Redis. Containers can share a name and a path, so the folder's inode counts
/// too.
fn node_id(node_name: &str, data_dir: &Path) -> io::Result<String> {
    let digest = Sha256::new()
        .chain_update(node_name)
        .chain_update(data_dir.as_os_str().as_bytes())
        .chain_update(fs::metadata(data_dir)?.ino().to_le_bytes())
        .finalize();
    Ok(hex::encode(&digest[..6]))
}
