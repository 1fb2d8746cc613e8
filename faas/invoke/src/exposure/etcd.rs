//! Tries etcd as a function could: with no password and no certificate.

use faas_config::cluster::key_prefix;
use futures_util::future::join_all;
use manx_etcd::{Etcd, EtcdSettings, EtcdUrl, EtcdUrls};

use super::{Access, in_time};

/// One open member leaves all of etcd open. `None` if the settings name no etcd.
pub(super) async fn probe(settings: &EtcdSettings) -> Option<Access> {
    let mut members = Vec::new();
    for url in &settings.etcd.as_ref()?.0 {
        members.push(in_time(probe_member(settings, url)));
    }
    join_all(members).await.into_iter().max()
}

/// Whether the node itself has neither a password nor a certificate for etcd.
pub(super) fn has_no_credentials(settings: &EtcdSettings) -> bool {
    settings.tls_certificate.is_none()
        && settings.etcd.as_ref().is_some_and(|urls| urls.0.iter().all(|url| url.login.is_none()))
}

async fn probe_member(settings: &EtcdSettings, url: &EtcdUrl) -> Access {
    let anonymous =
        EtcdSettings { tls_authority: settings.tls_authority.clone(), ..EtcdSettings::default() };
    match anonymous.load_tls("cluster") {
        Ok(tls) if tls.is_some() || !url.is_secure => {
            let urls = EtcdUrls(vec![url.clone()]);
            Etcd::new(&urls, tls)
                .is_open_to_anyone(&key_prefix(&settings.name))
                .await
                .map_or(Access::Unknown, Access::of)
        }
        _ => Access::Unknown,
    }
}
