//! Puts a server together, runs it, and drains it.

mod boost_reports;
mod cache_peers;
mod member;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use faas_cluster::Cluster;
use faas_config::Config;
use faas_config::data_dir::{
    AUTH_FILE, DataDir, DataDirError, ENTITIES_FILE, RECORDS_FILE, REDIS_FOLDER, URL_FILE,
};
use faas_dispatch::callers::{CallKeys, MAX_SHARDS};
use faas_dispatch::effect_filter::FilterContext;
use faas_dispatch::power::Profiles;
use faas_dispatch::power::archive::{self, Archive};
use faas_dispatch::{Dispatcher, Services};
use faas_http::server::{ListenError, Server, bind};
use faas_http::tls::{Tls, TlsError};
use faas_invoke::exposure::Exposure;
use faas_invoke::metrics::Metrics;
use faas_invoke::{Invoker, Parts, WithEvaluator, alarms};
use faas_io::shards::Shards;
use faas_sandbox::{LaunchError, Launcher};
use faas_storage::Storage;
use faas_storage::peers::ClusterAccess;
use faas_store::catalog::Catalog;
use faas_store::records::Records;
use faas_store::sqlite::SqliteStore;
use faas_store::start_marks::StartMarks;
use faas_store::{CodeStore, EntityStore, StoreError, cluster_copy};
use faas_types::activation::IdSource;
use faas_types::namespace::{FIRST_NAMESPACE, Key, Namespace};
use faas_workflow::compiled::Workflows;
use faas_workflow::timeline::Timelines;
use manx_host::scheduling::CoreError;
use manx_host::systemd;
use manx_protocol::cores::{CoreAllocator, CoreRequest};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

pub use self::boost_reports::TENANT_NAME;
use self::cache_peers::CachePeers;
use self::member::ClusterMember;
pub use crate::api::MachineInfo;
use crate::api::auth_file::AuthFile;
use crate::api::{Api, local};
use crate::environment;
use crate::reload::{Reloader, Reread};
use crate::signals::StopSignals;

/// A shard keeps about this many cores of no-op handlers busy, and more of any other.
const CORES_PER_SHARD: usize = 8;
/// File descriptors: five of its own, four for a template, and a share of the connections.
const FILES_PER_HANDLER: u64 = 12;

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error(
        "will not serve {address} to other hosts, because functions are not sandboxed: {reason}. Listen on loopback, or pass --allow-unsandboxed"
    )]
    Unsandboxed { address: SocketAddr, reason: String },
    /// Only the proxy has this error.
    #[error("cannot load the function: {0}")]
    Function(String),
    #[error("cannot join the cluster: {0}")]
    Cluster(String),
    #[error(
        "{0} belongs to a member of a cluster, and alone it would serve old actions and accept revoked keys. Pass --etcd, or make it a single node's with `manx cluster leave --data-dir {0}`"
    )]
    MemberAlone(PathBuf),
    #[error(transparent)]
    Tls(#[from] TlsError),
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

/// What a server takes from the program that runs it.
pub struct Dependencies<'a> {
    pub allocator: Arc<dyn CoreAllocator>,
    pub machine: MachineInfo,
    /// Called on SIGHUP.
    pub reread: Reread<'a>,
}

/// Serves until SIGTERM or SIGINT, and then drains. A second signal cuts the drain short.
pub fn serve(
    mut config: Config,
    data_dir: &DataDir,
    dependencies: Dependencies<'_>,
) -> Result<(), NodeError> {
    let (shards, runtime) = prepare(&mut config, &*dependencies.allocator)?;
    runtime.block_on(run(&config, data_dir, dependencies, &shards))
}

/// Fits the configuration to the machine, and makes the threads that serve.
pub(crate) fn prepare(
    config: &mut Config,
    allocator: &dyn CoreAllocator,
) -> Result<(Shards, Runtime), NodeError> {
    config.functions.max_handlers = config.functions.max_handlers.min(raise_file_limit()?);
    faas_io::codec::open(&config.server.flow)
        .map_err(|error| io::Error::other(format!("server.flow is not usable: {error}")))?;
    let cores = allocator.grant(CoreRequest::default())?.len();
    let count = config.server.threads.map_or(cores / CORES_PER_SHARD, usize::from);
    Ok(Shards::start(count.clamp(1, MAX_SHARDS.into()))?)
}

/// Raises the limit on open files, which is usually 1,024, and says how many handlers fit in it.
fn raise_file_limit() -> io::Result<NonZeroUsize> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    let (soft, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let handlers = usize::try_from(soft / FILES_PER_HANDLER).unwrap_or(usize::MAX);
    Ok(NonZeroUsize::new(handlers).unwrap_or(NonZeroUsize::MIN))
}

async fn run(
    config: &Config,
    data_dir: &DataDir,
    Dependencies { allocator, machine, reread }: Dependencies<'_>,
    shards: &Shards,
) -> Result<(), NodeError> {
    let (mut signals, mut hangups) = (StopSignals::listen()?, signal(SignalKind::hangup())?);
    let tls = Tls::load(&config.server)?.map(Arc::new);
    let public = bind(config.server.listen)?;
    // With TLS on, functions and the local command get a plain port on loopback, so that they need
    // not know which name the certificate is for.
    let plain = tls.as_ref().map(|_| bind((Ipv4Addr::LOCALHOST, 0).into())).transpose()?;
    let api_address = local_address(plain.as_ref().unwrap_or(&public).local_addr()?);
    let tls_port = tls.is_some().then_some(public.local_addr()?.port());
    let scheme = if tls.is_some() { "https" } else { "http" };
    let url = format!("{scheme}://{}", local_address(public.local_addr()?));

    let machine = Arc::new(machine);
    let Node { api, ref invoker, launcher, storage, archive, member } =
        assemble(config, data_dir, allocator, Arc::clone(&machine), api_address, tls_port, shards)
            .await?;
    let alarms = tokio::spawn(alarms::run(Arc::clone(invoker)));
    tokio::spawn(Arc::clone(&archive).keep_saving());
    let mut server = Server::new(Arc::new(api), &config.server, shards);
    server.listen(public, tls.clone());
    plain.into_iter().for_each(|listener| server.listen(listener, None));
    data_dir.publish(URL_FILE, &format!("http://{api_address}\n"))?;
    tracing::info!("serving at {url}; the key is in {}", data_dir.file(AUTH_FILE).display());
    if !config.server.listen.ip().is_loopback() && tls.is_none() {
        let address = config.server.listen;
        tracing::warn!("{address} is reachable from other hosts, and keys travel in clear text");
    }
    systemd::say_ready();
    tokio::spawn(boost_reports::run(Arc::clone(invoker), machine));
    let pool_warmer = tokio::spawn(invoker.warm_pools(config.clone()));
    tokio::spawn(feed_watchdog(Arc::clone(invoker)));

    let reloader = Reloader { started_with: config, reread, invoker, tls };
    loop {
        tokio::select! {
            () = signals.next() => break,
            _ = hangups.recv() => reloader.reload(),
        }
    }
    systemd::say_stopping();
    tracing::info!("stopping; {} invocations are in flight", invoker.admission.in_flight());
    alarms.abort();
    pool_warmer.abort();
    member.iter().for_each(ClusterMember::refuse_work);
    server.close();
    let drain_limit = Duration::from_secs(config.server.drain_seconds.into());
    let give_up = async { drop(tokio::time::timeout(drain_limit, signals.next()).await) };
    invoker.admission.drain(give_up).await;
    server.closed(Duration::ZERO).await;
    launcher.stop().await;
    invoker.parts.records.close();
    if let Err(error) = invoker.parts.marks.seal() {
        tracing::warn!("waiting invocations will fail if the machine now reboots: {error}");
    }
    archive.save();
    storage.stop();
    if let Some(member) = member {
        member.leave().await;
    }
    Ok(())
}

/// The parts that [`run`] serves with, and stops in order.
struct Node {
    api: Api,
    invoker: Arc<Invoker>,
    launcher: Arc<Launcher>,
    storage: Arc<Storage>,
    archive: Arc<Archive>,
    member: Option<ClusterMember>,
}

/// Opens the stores, starts what runs functions, and resumes the invocations of the last server.
async fn assemble(
    config: &Config,
    data_dir: &DataDir,
    allocator: Arc<dyn CoreAllocator>,
    machine: Arc<MachineInfo>,
    api_address: SocketAddr,
    tls_port: Option<u16>,
    shards: &Shards,
) -> Result<Node, NodeError> {
    let (joining, cluster_access) = match &config.cluster.etcd {
        Some(urls) => {
            let import_storage = faas_storage::import(&config.storage, data_dir.file(REDIS_FOLDER));
            let opened = Cluster::open(config, urls, data_dir, import_storage).await;
            let (cluster, listener, incoming) =
                opened.map_err(|error| NodeError::Cluster(error.to_string()))?;
            let peers = Arc::new(CachePeers(Arc::clone(&cluster)));
            (Some((cluster, listener)), Some(ClusterAccess { peers, incoming }))
        }
        None if cluster_copy::is_member(&data_dir.file("")) => {
            return Err(NodeError::MemberAlone(config.server.data_dir.clone()));
        }
        None => (None, None),
    };
    let cluster = joining.as_ref().map(|(cluster, _)| Arc::clone(cluster));
    let (entities, store) = open_stores(data_dir, cluster.clone())?;
    let catalog = Arc::new(Catalog::follow(entities).await?);
    let auth_file = Arc::new(AuthFile::new(data_dir, Arc::clone(&catalog)));
    let metrics = Arc::new(Metrics::default());
    let (observer, observed) = (Arc::clone(&metrics), Arc::clone(&catalog));
    let observe = Box::new(move |of: &_, endings: &[_]| observer.observe(of, endings, &observed));
    let (records, recovered) = Records::open(
        &data_dir.file(RECORDS_FILE),
        &config.records,
        shards.handles.len(),
        observe,
    )?;

    let cores = allocator.grant(CoreRequest { at_most: config.dispatch.cores.map(usize::from) })?;
    let launcher = Arc::new(Launcher::start(config, &data_dir.scratch(), cores).await?);
    check_sandbox(config, &launcher).await?;
    let exposure = Exposure::find(config, launcher.protection().breach().is_none()).await;
    tokio::spawn(Arc::clone(&exposure).keep_probing(Arc::clone(&catalog)));
    let call_keys = Arc::new(CallKeys::default());
    let storage = Arc::new(Storage::start_in(config, data_dir, cluster_access)?);
    metrics.include(storage.collectors());
    let profiles = Arc::new(Profiles::new(Arc::clone(&allocator)));
    let archive = Archive::open(Arc::clone(&profiles), data_dir.file(archive::FILE));
    let filters = Arc::new(FilterContext {
        connections: Arc::clone(&storage.connections),
        shared_folders: launcher
            .protection()
            .confines_files()
            .then(|| config.sandbox.writable.iter().flat_map(std::fs::canonicalize).collect()),
        reaches_fresh: launcher.protection().shows_fresh_handlers(),
        is_impossible: false.into(),
    });
    let storage_handle = Arc::clone(&storage.handle);
    let services = Services {
        launcher: Arc::clone(&launcher),
        code: Arc::new(WithEvaluator(store.clone())),
        filters: Some(Arc::clone(&filters)),
        unused_memory: Some(Box::new(move |unused| storage_handle.resize_cache(unused))),
        launch_check: Arc::clone(&exposure).launch_check(),
        allocator,
        api_address: Some(api_address),
        environment: environment::on_node(
            api_address,
            Arc::clone(&call_keys),
            Arc::clone(&storage),
        ),
    };
    let parts = Parts {
        catalog,
        dispatcher: Dispatcher::start(config, services, Arc::clone(&profiles), shards),
        records,
        marks: StartMarks::open(&data_dir.file("started"))?,
        ids: IdSource::new(&config.server.node_name, recovered.last_serial),
        metrics,
        profiles,
        filters,
        storage: Arc::clone(&storage.handle),
        transactions: Arc::clone(&storage.transactions),
        exposure,
        workflows: Workflows::new(config.workflows.clone()),
        timelines: Timelines::default(),
        cluster,
    };
    let invoker = Invoker::new(config, parts, shards.handles.len());
    let member = match joining {
        Some((cluster, listener)) => {
            let joined = ClusterMember::join(cluster, listener, &invoker, &auth_file).await;
            Some(joined.map_err(NodeError::Cluster)?)
        }
        None => None,
    };
    make_first_namespace(&invoker.parts.catalog).await?;
    auth_file.update()?;
    local::start(Arc::clone(&invoker), call_keys, shards)?;
    invoker.recover(recovered.unfinished).await?;
    let api = Api::new(config, &invoker, &launcher, store, auth_file, machine, tls_port);
    Ok(Node { api, invoker, launcher, storage, archive, member })
}

type Stores = (Arc<dyn EntityStore>, Arc<dyn CodeStore>);

fn open_stores(data_dir: &DataDir, cluster: Option<Arc<Cluster>>) -> Result<Stores, StoreError> {
    if let Some(cluster) = cluster {
        return Ok((cluster.clone(), cluster.replica.clone()));
    }
    let store = Arc::new(SqliteStore::open(&data_dir.file(ENTITIES_FILE))?);
    Ok((store.clone(), store))
}

/// It tries again after a conflict, because another node may be creating it too.
async fn make_first_namespace(catalog: &Catalog) -> Result<(), StoreError> {
    while catalog.namespace(FIRST_NAMESPACE).is_none() {
        let keys = vec![Key::generate(true).0];
        match catalog.create_namespace(&Namespace { name: FIRST_NAMESPACE.into(), keys }).await {
            Err(StoreError::Conflict) => tokio::time::sleep(Duration::from_millis(10)).await,
            created => created?,
        }
    }
    Ok(())
}

/// Feeds systemd's watchdog for as long as the dispatcher answers.
async fn feed_watchdog(invoker: Arc<Invoker>) {
    let Some(interval) = systemd::heartbeat_interval() else { return };
    loop {
        invoker.parts.dispatcher.snapshot().await;
        systemd::say_alive();
        tokio::time::sleep(interval).await;
    }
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

fn local_address(mut address: SocketAddr) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    address
}
