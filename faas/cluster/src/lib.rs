//! Several nodes as one server. etcd holds the members and the entities, and nodes talk directly.
//!
//! ```text
//! lease, store → keyspace → etcd → watcher → membership, replica, catalog
//! placement, replica, store ⇄ mesh ⇄ wire ⇄ other nodes
//! ```

mod import;
mod keyspace;
mod lease;
pub mod leaving;
mod membership;
mod mesh;
pub mod message;
mod placement;
mod replica;
mod shared_key;
pub mod status;
mod store;
mod watcher;
mod wire;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use faas_config::Config;
use faas_config::cluster::{Settings, key_prefix};
use faas_config::data_dir::{CLUSTER_FILE, DataDir};
use faas_http::server::bind;
use faas_types::action::CodeDigest;
use manx_etcd::{Etcd, EtcdUrls};
use tokio::sync::{Notify, mpsc};

use self::keyspace::Keyspace;
use self::lease::Lease;
pub use self::membership::{Member, View};
use self::membership::{MemberInfo, Membership};
use self::mesh::{Mesh, RequestHandler};
pub use self::mesh::{MeshError, PeerListener};
use self::placement::Placement;
pub use self::placement::{Place, action_id};
use self::replica::Replica;
use self::wire::Credentials;
pub use self::wire::Lane;

const WAITING_CONNECTIONS: usize = 256;

/// The parts of one node's membership of a cluster.
pub struct Cluster {
    /// This node's name.
    pub name: String,
    /// Tells this cluster's connections to Redis from any others.
    pub id: String,
    pub settings: Settings,
    pub membership: Arc<Membership>,
    pub lease: Lease,
    pub mesh: Arc<Mesh>,
    pub placement: Arc<Placement>,
    pub replica: Arc<Replica>,
    pub is_draining: AtomicBool,
    /// This node's agent has run out of boosts for the functions, and says to scale out.
    pub should_scale_out: AtomicBool,
}

/// The connections that other nodes' storage caches make to this one.
type CacheConnections = mpsc::Receiver<std::net::TcpStream>;

impl Cluster {
    /// Connects to etcd, but does not join. `import_storage` is awaited only for `--import`.
    pub async fn open(
        config: &Config,
        urls: &EtcdUrls,
        data_dir: &DataDir,
        import_storage: impl Future<Output = Result<(), String>>,
    ) -> Result<(Arc<Self>, PeerListener, CacheConnections), Box<dyn std::error::Error>> {
        let settings = config.cluster.clone();
        let name = config.server.node_name.clone();
        settings.for_etcd().check("cluster")?;
        faas_types::name::check(&name)
            .map_err(|error| format!("the node's name is not usable: {error}"))?;
        let tls = settings.for_etcd().load_tls("cluster")?;
        let keyspace = Arc::new(Keyspace {
            etcd: Etcd::new(urls, tls.clone()),
            prefix: key_prefix(&settings.name),
            watch_is_behind: Notify::new(),
        });
        let secret = keyspace.secret().await?;
        let listener =
            bind(settings.listen.unwrap_or(SocketAddr::new(config.server.listen.ip(), 0)))?;
        let mut address = listener.local_addr()?;
        if address.ip().is_unspecified() {
            let (_, towards_etcd) =
                keyspace.etcd.connect().await.map_err(|error| error.to_string())?;
            address.set_ip(towards_etcd.local_addr()?.ip());
        }
        let info = MemberInfo {
            version: wire::VERSION,
            release: env!("CARGO_PKG_VERSION").into(),
            address: settings.advertise.clone().unwrap_or_else(|| address.to_string()),
            caches: config.storage.caches_outside_redis(),
        };

        let membership = Arc::new(Membership::new());
        let credentials = Credentials::new(&secret, tls);
        let mesh = Arc::new(Mesh::new(name.clone(), Arc::clone(&membership), credentials));
        let placement = Arc::new(Placement::new(Arc::clone(&mesh)));
        let replica =
            Replica::open(&data_dir.file(CLUSTER_FILE), Arc::clone(&mesh), Arc::clone(&placement))?;
        import::check_and_import(config, data_dir, &keyspace, &replica.store, import_storage)
            .await?;
        leaving::note_joining(data_dir)?;

        let (cache, incoming) = mpsc::channel(WAITING_CONNECTIONS);
        let lease = Lease {
            keyspace,
            membership: Arc::clone(&membership),
            name: name.clone(),
            info,
            duration: settings.lease(),
        };
        let cluster = Self {
            name,
            id: CodeDigest::of(&secret).as_str()[..8].to_owned(),
            settings,
            membership,
            lease,
            mesh,
            placement,
            replica: replica.into(),
            is_draining: false.into(),
            should_scale_out: false.into(),
        };
        Ok((cluster.into(), PeerListener { listener, cache }, incoming))
    }

    /// Starts to answer other nodes, and to ask for their loads.
    pub fn serve(&self, listener: PeerListener, handler: RequestHandler) {
        self.mesh.serve(listener, handler);
        tokio::spawn(Arc::clone(&self.placement).gather_reports());
    }

    /// The oldest member does the work that only one node may do, such as firing alarms.
    pub fn is_oldest(&self) -> bool {
        self.membership.view().own == Some(0) && self.membership.is_valid()
    }
}
