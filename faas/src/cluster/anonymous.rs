//! Asks etcd what a function could: with no password and no certificate.

use futures_util::future::join_all;

use super::Settings;
use super::etcd::Etcd;
use super::settings::{EtcdUrl, EtcdUrls};
use super::tls::Tls;
use crate::exposure::{Access, in_time};

/// One open member leaves all of etcd open. `None` if the settings name no etcd.
pub(crate) async fn probe(settings: &Settings) -> Option<Access> {
    let mut members = Vec::new();
    for url in &settings.etcd.as_ref()?.0 {
        members.push(in_time(probe_member(settings, url)));
    }
    join_all(members).await.into_iter().max()
}

/// Whether the node itself expects to get in with nothing to show.
pub(crate) fn has_no_credentials(settings: &Settings) -> bool {
    settings.tls_certificate.is_none()
        && settings.etcd.as_ref().is_some_and(|urls| urls.0.iter().all(|url| url.login.is_none()))
}

async fn probe_member(settings: &Settings, url: &EtcdUrl) -> Access {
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
