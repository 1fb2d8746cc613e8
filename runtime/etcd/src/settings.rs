//! The keys that the `[cluster]` and `[rack]` sections of the configuration have in common.

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;

use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::tls::{Tls, cryptography, read_pem};
use crate::urls::EtcdUrls;

pub const DEFAULT_LEASE_SECONDS: u16 = 4;
/// etcd grants none shorter, with its default timing.
const MIN_LEASE_SECONDS: u16 = 2;

#[derive(Clone, Debug, Default)]
pub struct EtcdSettings {
    pub etcd: Option<EtcdUrls>,
    /// The cluster's or the rack's name, which is part of its keys.
    pub name: String,
    pub lease_seconds: u16,
    pub tls_authority: Option<PathBuf>,
    pub tls_certificate: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
}

impl EtcdSettings {
    /// `section` names the part of the configuration that these came from, for errors.
    pub fn check(&self, section: &str) -> Result<(), String> {
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
        let wants_tls = self.etcd.iter().flat_map(|urls| &urls.0).any(|url| url.is_secure);
        if self.name.is_empty() || !self.name.chars().all(is_plain) {
            Err(format!("`{section}.name` must be letters, digits, `-`, `_` and `.`"))
        } else if self.lease_seconds < MIN_LEASE_SECONDS {
            Err(format!("`{section}.lease_seconds` must be at least {MIN_LEASE_SECONDS}"))
        } else if wants_tls && self.tls_authority.is_none() {
            Err(format!("an etcd at https:// needs `{section}.tls_authority`"))
        } else {
            self.load_tls(section).map(drop)
        }
    }

    /// Loads the operator's certificates. `None` if the settings name none.
    pub fn load_tls(&self, section: &str) -> Result<Option<Arc<Tls>>, String> {
        self.build_tls().map_err(|error| format!("the {section}'s TLS is not usable: {error}"))
    }

    fn build_tls(&self) -> Result<Option<Arc<Tls>>, Box<dyn Error>> {
        let (authority, identity) =
            match (&self.tls_authority, &self.tls_certificate, &self.tls_key) {
                (None, None, None) => return Ok(None),
                (Some(authority), None, None) => (authority, None),
                (Some(authority), Some(chain), Some(key)) => (authority, Some((chain, key))),
                _ => {
                    return Err(
                        "`tls_certificate` and `tls_key` go together, and need `tls_authority`"
                            .into(),
                    );
                }
            };
        let mut roots = RootCertStore::empty();
        read_pem::<CertificateDer<'_>>(authority, "certificate")?
            .into_iter()
            .try_for_each(|it| roots.add(it))?;
        let client = ClientConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots.clone());
        let Some((chain, key)) = identity else {
            return Ok(Some(Tls::new(client.with_no_client_auth(), None)));
        };
        let chain = read_pem::<CertificateDer<'_>>(chain, "certificate")?;
        let key = read_pem::<PrivateKeyDer<'_>>(key, "key")?.swap_remove(0);
        let client = client.with_client_auth_cert(chain.clone(), key.clone_key())?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), cryptography());
        let server = ServerConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier.build()?)
            .with_single_cert(chain, key)?;
        Ok(Some(Tls::new(client, Some(server))))
    }
}
