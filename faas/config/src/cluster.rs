//! The `[cluster]` section of the configuration.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use manx_etcd::{DEFAULT_LEASE_SECONDS, EtcdSettings, EtcdUrls};
use schemars::JsonSchema;
use serde::Deserialize;

/// The version of the keys' layout in etcd, and of the members' entries.
const LAYOUT: &str = "v1";

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The URL of the cluster's etcd, or several with commas. It makes the node a member.
    #[schemars(with = "Option<String>")]
    pub etcd: Option<EtcdUrls>,
    /// The name that tells clusters in one etcd apart.
    pub name: String,
    /// Where to listen for other nodes. If not set, a free port at `server.listen`'s address.
    pub listen: Option<SocketAddr>,
    /// The `HOST:PORT` at which other nodes reach this one, if that differs from `listen`.
    pub advertise: Option<String>,
    /// How long the cluster waits for a silent node. It must be at least 2.
    pub lease_seconds: u16,
    /// The least time before a late stage on another node is run again.
    pub straggler_ms: u32,
    /// A PEM file of the certificates that etcd and other nodes are checked against.
    pub tls_authority: Option<PathBuf>,
    /// This node's certificate, read at its start. If not set, nodes encrypt with a key that comes
    /// from the cluster's secret.
    pub tls_certificate: Option<PathBuf>,
    /// The private key of `tls_certificate`.
    pub tls_key: Option<PathBuf>,
    /// Set by `--import`, and never by the file.
    #[serde(skip)]
    pub imports: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            etcd: None,
            name: "manx".into(),
            listen: None,
            advertise: None,
            lease_seconds: DEFAULT_LEASE_SECONDS,
            straggler_ms: 1000,
            tls_authority: None,
            tls_certificate: None,
            tls_key: None,
            imports: false,
        }
    }
}

/// What a cluster's keys in etcd begin with.
pub fn key_prefix(name: &str) -> String {
    format!("/{name}/{LAYOUT}/")
}

impl Settings {
    pub fn for_etcd(&self) -> EtcdSettings {
        let Self { etcd, name, lease_seconds, tls_authority, tls_certificate, tls_key, .. } =
            self.clone();
        EtcdSettings { etcd, name, lease_seconds, tls_authority, tls_certificate, tls_key }
    }

    pub fn lease(&self) -> Duration {
        Duration::from_secs(self.lease_seconds.into())
    }
}
