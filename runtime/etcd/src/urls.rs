//! The addresses of etcd's members.

use std::fmt;
use std::str::FromStr;

use hyper::Uri;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

const ETCD_PORT: u16 = 2379;

#[derive(Clone)]
pub struct EtcdUrl {
    pub is_secure: bool,
    /// `HOST:PORT`
    pub address: String,
    /// A user and a password.
    pub login: Option<(String, String)>,
}

/// Never empty. Neither its errors nor its `Debug` show a password.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct EtcdUrls(pub Vec<EtcdUrl>);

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
