//! The `[cluster]` section of the configuration.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use manx_etcd::{DEFAULT_LEASE_SECONDS, EtcdSettings, EtcdUrls};
use serde::Deserialize;

/// The version of the keys' layout in etcd, and of the members' entries.
const LAYOUT: &str = "v1";

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub etcd: Option<EtcdUrls>,
    pub name: String,
    pub listen: Option<SocketAddr>,
    pub advertise: Option<String>,
    pub lease_seconds: u16,
    pub straggler_ms: u32,
    pub tls_authority: Option<PathBuf>,
    pub tls_certificate: Option<PathBuf>,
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
pub(crate) fn key_prefix(name: &str) -> String {
    format!("/{name}/{LAYOUT}/")
}

impl Settings {
    pub(crate) fn for_etcd(&self) -> EtcdSettings {
        let Self { etcd, name, lease_seconds, tls_authority, tls_certificate, tls_key, .. } =
            self.clone();
        EtcdSettings { etcd, name, lease_seconds, tls_authority, tls_certificate, tls_key }
    }

    pub(crate) fn lease(&self) -> Duration {
        Duration::from_secs(self.lease_seconds.into())
    }
}
