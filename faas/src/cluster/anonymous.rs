//! Asks etcd what a function could: with no password and no certificate.

use super::Settings;
use super::etcd::Etcd;
use super::settings::{EtcdUrl, EtcdUrls};
use super::tls::Tls;
use crate::exposure::Access;

/// One for each of etcd's members.
pub(crate) fn probes(settings: &Settings) -> impl Iterator<Item = impl Future<Output = Access>> {
    settings.etcd.iter().flat_map(|urls| &urls.0).map(move |url| probe(settings, url))
}

async fn probe(settings: &Settings, url: &EtcdUrl) -> Access {
    let stranger =
        Settings { tls_authority: settings.tls_authority.clone(), ..Settings::default() };
    match Tls::load(&stranger, "cluster") {
        Ok(tls) if tls.is_some() || !url.is_secure => {
            let urls = EtcdUrls(vec![url.clone()]);
            Etcd::new(&urls, tls).read_anonymously(&settings.prefix()).await
        }
        _ => Access::Unknown,
    }
}
