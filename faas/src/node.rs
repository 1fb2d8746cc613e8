//! Puts a server together, runs it, and drains it.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use manx_runtime::cores::{CoreAllocator, CoreError, CoreRequest};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::api::server::Server;
use crate::api::{Api, local};
use crate::config::Config;
use crate::data_dir::{AUTH_FILE, DataDir, DataDirError, URL_FILE};
use crate::dispatch::callers::CallKeys;
use crate::dispatch::{Dispatcher, Services};
use crate::entity::activation::IdSource;
use crate::entity::namespace::{FIRST_NAMESPACE, Namespace};
use crate::invoke::{Invoker, Parts};
use crate::metrics::Metrics;
use crate::sandbox::{LaunchError, Launcher};
use crate::storage::Storage;
use crate::store::StoreError;
use crate::store::catalog::Catalog;
use crate::store::records::Records;
use crate::store::sqlite::SqliteStore;
use crate::store::start_marks::StartMarks;

/// One I/O thread keeps about this many cores of no-op handlers busy.
const CORES_PER_THREAD: usize = 4;
const MAX_DEFAULT_THREADS: usize = 8;
/// Five of its own, four for a template, and a share of the connections.
const FILES_PER_HANDLER: u64 = 12;
const LISTEN_BACKLOG: u32 = 4096;
/// How long the last responses get to leave.
const FAREWELL: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error(
        "will not serve {address} to other hosts, because functions are not sandboxed: {reason}. Listen on loopback, or pass --allow-unsandboxed"
    )]
    Unsandboxed { address: SocketAddr, reason: String },
    #[error(transparent)]
    DataDir(#[from] DataDirError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Launch(#[from] LaunchError),
    #[error(transparent)]
    Cores(#[from] CoreError),
    #[error("cannot start the node: {0}")]
    Io(#[from] io::Error),
}

/// Serves until SIGTERM or SIGINT, and then drains. A second signal cuts the drain short.
pub fn serve(config: Config, allocator: Arc<dyn CoreAllocator>) -> Result<(), NodeError> {
    let data_dir = DataDir::open(&config.server.data_dir)?;
    serve_in(config, &data_dir, allocator)
}

/// As [`serve`], in a data folder that the caller has opened.
pub fn serve_in(
    mut config: Config,
    data_dir: &DataDir,
    allocator: Arc<dyn CoreAllocator>,
) -> Result<(), NodeError> {
    config.functions.max_handlers = config.functions.max_handlers.min(afforded_handlers()?);
    let cores = allocator.grant(CoreRequest::default())?.len();
    let default_threads = (cores / CORES_PER_THREAD).clamp(1, MAX_DEFAULT_THREADS);
    let mut runtime = match config.server.threads.map_or(default_threads, usize::from) {
        1 => tokio::runtime::Builder::new_current_thread(),
        threads => {
            let mut builder = tokio::runtime::Builder::new_multi_thread();
            builder.worker_threads(threads);
            builder
        }
    };
    runtime
        .enable_all()
        .max_blocking_threads(32)
        .build()?
        .block_on(run(&config, data_dir, allocator))
}

/// Raises the limit on open files, which is usually 1,024, and says how many handlers fit in it.
fn afforded_handlers() -> io::Result<NonZeroUsize> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    let (soft, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let handlers = usize::try_from(soft / FILES_PER_HANDLER).unwrap_or(usize::MAX);
    Ok(NonZeroUsize::new(handlers).unwrap_or(NonZeroUsize::MIN))
}

async fn run(
    config: &Config,
    data_dir: &DataDir,
    allocator: Arc<dyn CoreAllocator>,
) -> Result<(), NodeError> {
    let mut signals = StopSignals::listen()?;
    // With this caught, a file-size limit fails a write as a full disk does.
    let _ = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
    let address = config.server.listen;
    let listener = bind(address).map_err(|cause| NodeError::Listen { address, cause })?;
    let api_address = local_address(listener.local_addr()?);
    let url = format!("http://{api_address}");

    let store = Arc::new(SqliteStore::open(&data_dir.file("entities.db"))?);
    let catalog = Arc::new(Catalog::follow(store.clone()).await?);
    data_dir.publish(AUTH_FILE, &format!("{}\n", first_namespace(&catalog).await?.key()))?;
    let metrics = Arc::new(Metrics::default());
    let (observer, observed) = (Arc::clone(&metrics), Arc::clone(&catalog));
    let observe = Box::new(move |activation: &_| observer.observe(activation, &observed));
    let (records, recovered) =
        Records::open(&data_dir.file("activations.db"), &config.records, observe)?;

    let cores = allocator.grant(CoreRequest { at_most: config.dispatch.cores.map(usize::from) })?;
    let launcher = Arc::new(Launcher::start(config, &data_dir.scratch(), cores).await?);
    check_sandbox(config, &launcher).await?;
    let call_keys = Arc::new(CallKeys::default());
    let storage = Arc::new(Storage::start(config, data_dir)?);
    metrics.include(storage.collectors());
    let services = Services {
        launcher: Arc::clone(&launcher),
        code: store.clone(),
        allocator,
        api_address,
        call_keys: Arc::clone(&call_keys),
        storage: Arc::clone(&storage),
    };
    let parts = Parts {
        catalog,
        dispatcher: Dispatcher::start(config, services),
        records,
        marks: StartMarks::open(&data_dir.file("started"))?,
        ids: IdSource::new(&config.server.node_name, recovered.last_serial),
        metrics,
    };
    let invoker = Invoker::new(config, parts);
    let api = Arc::new(Api {
        invoker: Arc::clone(&invoker),
        code: store,
        limits: config.limits.clone(),
        launcher: Arc::clone(&launcher),
    });
    local::start(Arc::clone(&api), call_keys)?;
    invoker.recover(recovered.unfinished).await?;

    let server = Server::start(listener, api);
    data_dir.publish(URL_FILE, &format!("{url}\n"))?;
    tracing::info!("serving at {url}; the key is in {}", data_dir.file(AUTH_FILE).display());
    if !address.ip().is_loopback() {
        tracing::warn!("{address} is reachable from other hosts, and keys travel in clear text");
    }

    signals.next().await;
    tracing::info!("stopping; {} invocations are in flight", invoker.in_flight());
    server.close();
    let patience = Duration::from_secs(config.server.drain_seconds.into());
    invoker.drain(async { drop(tokio::time::timeout(patience, signals.next()).await) }).await;
    let _ = tokio::time::timeout(FAREWELL, server.closed()).await;
    launcher.stop().await;
    invoker.parts.records.close();
    storage.stop();
    Ok(())
}

async fn check_sandbox(config: &Config, launcher: &Launcher) -> Result<(), NodeError> {
    let (address, protection) = (config.server.listen, launcher.protection());
    protection.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    let needs_sandbox =
        !address.ip().to_canonical().is_loopback() && !config.sandbox.allow_unsandboxed;
    let Some(reason) = protection.breach().filter(|_| needs_sandbox) else { return Ok(()) };
    launcher.stop().await;
    Err(NodeError::Unsandboxed { address, reason })
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(LISTEN_BACKLOG)
}

fn local_address(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    address
}

async fn first_namespace(catalog: &Catalog) -> Result<Arc<Namespace>, StoreError> {
    if let Some(namespace) = catalog.namespace(FIRST_NAMESPACE) {
        return Ok(namespace);
    }
    let namespace = Namespace::with_new_key(FIRST_NAMESPACE);
    catalog.create_namespace(&namespace).await?;
    Ok(namespace.into())
}

struct StopSignals([Signal; 2]);

impl StopSignals {
    fn listen() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
