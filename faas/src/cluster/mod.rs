//! Several nodes as one server. etcd holds the members and the entities, and nodes talk directly.
//!
//! ```text
//! etcd → following → view, catalog, shelf        placing ⇄ mesh ⇄ wire ⇄ other nodes
//!   ↑ membership, store
//! ```

pub(crate) mod anonymous;
mod following;
pub mod leaving;
mod membership;
mod mesh;
pub(crate) mod message;
mod placing;
mod settings;
mod shared_key;
mod shelf;
pub mod status;
mod store;
pub(crate) mod view;
pub(crate) mod wire;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::sync::{Arc, OnceLock};

use manx_etcd::{Etcd, EtcdError, EtcdUrls};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::{Notify, mpsc};
use uuid::Uuid;

use self::mesh::Mesh;
pub(crate) use self::mesh::{Answerer, Lost};
use self::message::{Reply, Request};
use self::placing::Placing;
pub(crate) use self::placing::{Place, action_id};
pub use self::settings::Settings;
use self::shelf::Shelf;
pub(crate) use self::store::Entities;
use self::view::{Card, Member, Standing};
use self::wire::Credentials;
use crate::config::Config;
use crate::data_dir::{CLUSTER_FILE, DataDir};
use crate::store::StoreError;

/// The annotation that names the node an action runs on, while that takes work.
pub const NODE_ANNOTATION: &str = "node";
const SECRET: &str = "secret";
const WAITING_CONNECTIONS: usize = 256;

pub(crate) struct Cluster {
    pub(crate) name: String,
    pub(crate) settings: Settings,
    pub(crate) standing: Arc<Standing>,
    pub(crate) mesh: Mesh,
    pub(crate) is_draining: AtomicBool,
    /// Its agent says that it should scale out.
    pub(crate) is_short: AtomicBool,
    etcd: Etcd,
    prefix: String,
    card: Card,
    lease: AtomicI64,
    watch_is_behind: Notify,
    shelf: Shelf,
    placing: Mutex<Placing>,
    answerer: OnceLock<Answerer>,
}

/// What the storage service needs to take part.
pub(crate) struct Fellowship {
    /// Tells this cluster's connections to Redis from any others.
    pub(crate) id: String,
    pub(crate) standing: Arc<Standing>,
    pub(crate) credentials: Arc<Credentials>,
    pub(crate) callers: mpsc::Receiver<std::net::TcpStream>,
}

/// Other nodes' connections wait in it until [`Cluster::serve`].
pub(crate) struct Door(TcpListener, mpsc::Sender<std::net::TcpStream>);

/// Whoever can read it is a node. The first to come makes it.
async fn secret(etcd: &Etcd, key: &str) -> Result<bytes::Bytes, StoreError> {
    loop {
        if let Some(entry) = etcd.get(key).await? {
            return Ok(entry.value);
        }
        let made = format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
        match etcd.swap(key, 0, Some(made.as_bytes()), 0).await {
            Ok(_) | Err(EtcdError::Conflict) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

impl Cluster {
    /// It has not joined yet.
    pub(crate) async fn open(
        config: &Config,
        urls: &EtcdUrls,
        data_dir: &DataDir,
    ) -> Result<(Arc<Self>, Door, Fellowship), Box<dyn std::error::Error>> {
        let (settings, name) = (config.cluster.clone(), config.server.node_name.clone());
        settings.for_etcd().check("cluster")?;
        crate::entity::name::check(&name)
            .map_err(|error| format!("the node's name is not usable: {error}"))?;
        let tls = settings.for_etcd().load_tls("cluster")?;
        let (etcd, prefix) = (Etcd::new(urls, tls.clone()), settings::key_prefix(&settings.name));
        let secret = secret(&etcd, &format!("{prefix}{SECRET}")).await?;
        let listener = crate::node::bind(
            settings.listen.unwrap_or(SocketAddr::new(config.server.listen.ip(), 0)),
        )?;
        let mut address = listener.local_addr()?;
        if address.ip().is_unspecified() {
            let (_, towards_etcd) = etcd.connect().await.map_err(|error| error.to_string())?;
            address.set_ip(towards_etcd.local_addr()?.ip());
        }
        let card = Card {
            version: wire::VERSION,
            release: env!("CARGO_PKG_VERSION").into(),
            address: settings.advertise.clone().unwrap_or_else(|| address.to_string()),
            caches: config.storage.caches_outside_redis(),
        };
        let cluster = Arc::new(Self {
            name,
            settings,
            standing: Arc::default(),
            mesh: Mesh::new(Credentials::new(&secret, tls)),
            is_draining: false.into(),
            is_short: false.into(),
            etcd,
            prefix,
            card,
            lease: AtomicI64::new(-1),
            watch_is_behind: Notify::new(),
            shelf: Shelf::open(&data_dir.file(CLUSTER_FILE))?,
            placing: Mutex::default(),
            answerer: OnceLock::new(),
        });
        cluster.seed(data_dir, &config.storage).await?;
        leaving::note_joining(data_dir)?;
        let (cache, callers) = mpsc::channel(WAITING_CONNECTIONS);
        let id = crate::entity::action::CodeDigest::of(&secret).as_str()[..8].to_owned();
        let (standing, credentials) =
            (Arc::clone(&cluster.standing), Arc::clone(&cluster.mesh.credentials));
        Ok((cluster, Door(listener, cache), Fellowship { id, standing, credentials, callers }))
    }

    pub(crate) fn serve(self: &Arc<Self>, Door(listener, cache): Door, answerer: Answerer) {
        let answerer = Arc::clone(self.answerer.get_or_init(|| answerer));
        tokio::spawn(mesh::listen(listener, Arc::clone(&self.mesh.credentials), answerer, cache));
        tokio::spawn(Arc::clone(self).gather_reports());
    }

    /// The member may be this node.
    pub(crate) async fn ask(&self, member: &Member, request: Request) -> Result<Reply, Lost> {
        match self.answerer.get().filter(|_| member.name == self.name) {
            Some(answer) => Ok(answer(request).await),
            None => self.mesh.ask(member, &request).await,
        }
    }

    /// The oldest member does what only one node may.
    pub(crate) fn is_oldest(&self) -> bool {
        self.standing.view().own == Some(0) && self.standing.is_valid()
    }

    pub(crate) fn missing_code(&self) -> usize {
        self.shelf.missing_code()
    }
}
