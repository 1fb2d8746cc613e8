//! The `[rack]` and `[scale_out]` sections of the configuration.

use std::fmt;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use hyper::Uri;
use manx_etcd::{DEFAULT_LEASE_SECONDS, EtcdSettings, EtcdUrls};
use manx_policy::boost::shares::RackLimits;
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The URL of the rack's etcd, or several with commas.
    #[schemars(with = "String")]
    pub etcd: EtcdUrls,
    /// The name that tells racks in one etcd apart.
    pub name: String,
    /// The rack's power limit.
    pub limit_watts: NonZeroU32,
    /// How many servers share the limit.
    pub servers: NonZeroU32,
    /// How long the rack waits for a silent server. It must be at least 2.
    #[serde(default = "default_lease_seconds")]
    pub lease_seconds: u16,
    /// A PEM file of the certificates that etcd is checked against.
    pub tls_authority: Option<PathBuf>,
    /// This server's certificate for etcd.
    pub tls_certificate: Option<PathBuf>,
    /// The private key of `tls_certificate`.
    pub tls_key: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ScaleOut {
    /// An `http://` or `https://` address that gets each signal as a POST.
    #[schemars(with = "Option<String>")]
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
