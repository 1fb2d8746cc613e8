//! The `[rack]` and `[scale_out]` sections of the configuration.

use std::fmt;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use hyper::Uri;
use manx_etcd::{DEFAULT_LEASE_SECONDS, EtcdSettings, EtcdUrls};
use manx_policy::boost::shares::RackLimits;
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub etcd: EtcdUrls,
    pub name: String,
    pub limit_watts: NonZeroU32,
    pub servers: NonZeroU32,
    #[serde(default = "default_lease_seconds")]
    pub lease_seconds: u16,
    pub tls_authority: Option<PathBuf>,
    pub tls_certificate: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ScaleOut {
    pub webhook: Option<Webhook>,
}

/// Its path may be a secret, so neither its errors nor its `Debug` show more than the host.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Webhook(pub Uri);

fn default_lease_seconds() -> u16 {
    DEFAULT_LEASE_SECONDS
}

impl Settings {
    pub fn lease(&self) -> Duration {
        Duration::from_secs(self.lease_seconds.into())
    }

    pub fn limits(&self) -> RackLimits {
        RackLimits {
            limit_watts: self.limit_watts.get(),
            servers: self.servers.get(),
            lease_seconds: self.lease_seconds.into(),
        }
    }

    pub fn for_etcd(&self) -> EtcdSettings {
        let Self { etcd, name, lease_seconds, tls_authority, tls_certificate, tls_key, .. } =
            self.clone();
        EtcdSettings {
            etcd: Some(etcd),
            name,
            lease_seconds,
            tls_authority,
            tls_certificate,
            tls_key,
        }
    }

    pub fn check(&self) -> Result<(), String> {
        self.for_etcd().check("rack")
    }
}

impl TryFrom<String> for Webhook {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        let uri = text.trim().parse::<Uri>().ok();
        let uri = uri.filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        uri.map(Self).ok_or("a webhook is an http:// or https:// address")
    }
}

impl fmt::Debug for Webhook {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.0.host().unwrap_or_default())
    }
}
