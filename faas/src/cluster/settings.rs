//! The `[cluster]` section of the configuration.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use hyper::Uri;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

/// etcd grants none shorter, with its default timing.
const MIN_LEASE_SECONDS: u16 = 2;
const ETCD_PORT: u16 = 2379;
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
    /// Only a flag sets it.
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
            lease_seconds: 4,
            straggler_ms: 1000,
            tls_authority: None,
            tls_certificate: None,
            tls_key: None,
            imports: false,
        }
    }
}

impl Settings {
    pub(crate) fn lease(&self) -> Duration {
        Duration::from_secs(self.lease_seconds.into())
    }

    /// What the cluster's keys in etcd begin with.
    pub(super) fn prefix(&self) -> String {
        format!("/{}/{LAYOUT}/", self.name)
    }

    /// `section` is the one that these came from.
    pub(crate) fn check(&self, section: &str) -> Result<(), String> {
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
        let wants_tls = self.etcd.iter().flat_map(|urls| &urls.0).any(|url| url.is_secure);
        if self.name.is_empty() || !self.name.chars().all(is_plain) {
            Err(format!("`{section}.name` must be letters, digits, `-`, `_` and `.`"))
        } else if self.lease_seconds < MIN_LEASE_SECONDS {
            Err(format!("`{section}.lease_seconds` must be at least {MIN_LEASE_SECONDS}"))
        } else if wants_tls && self.tls_authority.is_none() {
            Err(format!("an etcd at https:// needs `{section}.tls_authority`"))
        } else {
            super::tls::Tls::load(self, section).map(drop)
        }
    }
}

#[derive(Clone)]
pub(super) struct EtcdUrl {
    pub(super) is_secure: bool,
    /// `HOST:PORT`
    pub(super) address: String,
    /// A user and a password.
    pub(super) login: Option<(String, String)>,
}

/// Never empty. Neither its errors nor its `Debug` show a password.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct EtcdUrls(pub(super) Vec<EtcdUrl>);

#[derive(Debug, thiserror::Error)]
#[error(
    "etcd's address must be http://HOST:PORT or https://HOST:PORT, or several with commas between"
)]
pub struct BadEtcdUrl;

fn parse(text: &str) -> Option<EtcdUrl> {
    let uri: Uri = text.parse().ok()?;
    let (scheme, authority) = (uri.scheme_str().unwrap_or("http"), uri.authority()?);
    let (login, place) = authority.as_str().rsplit_once('@').unzip();
    let decode = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
    let login = login.map(|it| it.split_once(':').unwrap_or((it, "")));
    let has_no_port = place.unwrap_or(authority.as_str()) == authority.host();
    let port = authority.port_u16().or(has_no_port.then_some(ETCD_PORT))?;
    (matches!(scheme, "http" | "https") && matches!(uri.path(), "" | "/")).then(|| EtcdUrl {
        is_secure: scheme == "https",
        address: format!("{}:{port}", authority.host()),
        login: login.map(|(user, password)| (decode(user), decode(password))),
    })
}

impl FromStr for EtcdUrls {
    type Err = BadEtcdUrl;

    fn from_str(text: &str) -> Result<Self, BadEtcdUrl> {
        let parts = text.split([',', ' ', '\n', '\r']).filter(|part| !part.is_empty());
        let urls = parts.map(parse).collect::<Option<Vec<_>>>();
        urls.filter(|urls| !urls.is_empty()).map(Self).ok_or(BadEtcdUrl)
    }
}

impl TryFrom<String> for EtcdUrls {
    type Error = BadEtcdUrl;

    fn try_from(text: String) -> Result<Self, BadEtcdUrl> {
        text.parse()
    }
}

impl fmt::Debug for EtcdUrls {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.0.iter().map(|url| &url.address)).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_addresses_that_pass_have_a_port_and_no_login() {
        manx_mutate::text(&["https://me:p%40ss@[::1]:2380/,http://b", "c:1"], |text| {
            let urls = text.parse::<EtcdUrls>();
            for url in urls.iter().flat_map(|it| &it.0) {
                let (host, port) = url.address.rsplit_once(':').unwrap();
                assert!(port.parse::<u16>().is_ok() && !host.contains('@'));
            }
            urls.is_ok()
        });
    }
}
