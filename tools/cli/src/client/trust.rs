//! Which certificates the client accepts.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use faas_types::json;
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig, TlsProvider, parse_pem};

#[derive(Debug, Default, clap::Args)]
pub struct Trust {
    /// For HTTPS, trust the certificates in this PEM file, and not the system's
    #[arg(long, global = true, env = "MANX_CACERT", value_name = "FILE")]
    cacert: Option<PathBuf>,
    /// For HTTPS, accept any certificate
    #[arg(long, short, global = true, conflicts_with = "cacert")]
    insecure: bool,
}

impl Trust {
    pub fn config(&self) -> Result<TlsConfig> {
        let config = TlsConfig::builder()
            .provider(TlsProvider::Rustls)
            .unversioned_rustls_crypto_provider(manx_etcd::tls::cryptography())
            .disable_verification(self.insecure);
        Ok(config.root_certs(RootCerts::new_with_certs(&self.roots()?)).build())
    }

    fn roots(&self) -> Result<Vec<Certificate<'static>>> {
        let Some(path) = &self.cacert else {
            let system = rustls_native_certs::load_native_certs().certs;
            return Ok(system.iter().map(|der| Certificate::from_der(der).to_owned()).collect());
        };
        let text =
            std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let certificate = |item| match item {
            Ok(PemItem::Certificate(certificate)) => Some(certificate),
            _ => None,
        };
        let roots = Vec::from_iter(parse_pem(json::trim(&text)).filter_map(certificate));
        ensure!(!roots.is_empty(), "{} holds no certificate in PEM", path.display());
        Ok(roots)
    }
}
