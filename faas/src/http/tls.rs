//! The server's certificate, which can be replaced while it runs.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::server::TlsStream;

use crate::{config, json};

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("TLS needs both `server.tls_certificate` and `server.tls_key`")]
    Half,
    #[error("cannot use {path} as the TLS {what}: {cause}")]
    File { path: PathBuf, what: &'static str, cause: String },
}

#[derive(Debug)]
pub struct Tls(RwLock<Arc<ServerConfig>>);

#[allow(deprecated, reason = "the post-quantum provider takes minutes more to build")]
pub fn cryptography() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

fn unusable(path: &Path, what: &'static str, cause: impl Display) -> TlsError {
    TlsError::File { path: path.to_owned(), what, cause: cause.to_string() }
}

pub(crate) fn read<T: PemObject>(path: &Path, what: &'static str) -> Result<Vec<T>, TlsError> {
    let text = std::fs::read(path).map_err(|error| unusable(path, what, error))?;
    match T::pem_slice_iter(json::trim(&text)).collect::<Result<Vec<_>, pem::Error>>() {
        Ok(items) if !items.is_empty() => Ok(items),
        Ok(_) => Err(unusable(path, what, format_args!("it holds no unencrypted {what} in PEM"))),
        Err(error) => Err(unusable(path, what, error)),
    }
}

impl Tls {
    /// `None` if the settings ask for no TLS.
    pub fn load(settings: &config::Server) -> Result<Option<Self>, TlsError> {
        let (chain, key_path) = match (&settings.tls_certificate, &settings.tls_key) {
            (None, None) => return Ok(None),
            (Some(chain), Some(key)) => (chain, key),
            _ => return Err(TlsError::Half),
        };
        let certificates = read::<CertificateDer<'_>>(chain, "certificate")?;
        let key = read::<PrivateKeyDer<'_>>(key_path, "key")?.swap_remove(0);
        let mismatch = |error| format!("it does not go with {} ({error})", chain.display());
        let mut config = ServerConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()
            .expect("ring has the default versions")
            .with_no_client_auth()
            .with_single_cert(certificates, key)
            .map_err(|error| unusable(key_path, "key", mismatch(error)))?;
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(Some(Self(RwLock::new(config.into()))))
    }

    /// Open connections keep the old certificate.
    pub(crate) fn replace(&self, newer: Self) {
        *self.0.write() = newer.0.into_inner();
    }

    pub(super) async fn accept(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let acceptor = TlsAcceptor::from(Arc::clone(&self.0.read()));
        acceptor.accept(stream).await
    }
}
