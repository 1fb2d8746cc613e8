//! The server's certificate, which can be replaced while it runs.

use std::io;
use std::sync::Arc;

use manx_etcd::tls::{PemError, cryptography, read_pem, unusable};
use parking_lot::RwLock;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::server::TlsStream;

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("TLS needs both `server.tls_certificate` and `server.tls_key`")]
    Half,
    #[error(transparent)]
    File(#[from] PemError),
}

#[derive(Debug)]
pub struct Tls(RwLock<Arc<ServerConfig>>);

impl Tls {
    /// `None` if the settings ask for no TLS.
    pub fn load(settings: &faas_config::Server) -> Result<Option<Self>, TlsError> {
        let (chain, key_path) = match (&settings.tls_certificate, &settings.tls_key) {
            (None, None) => return Ok(None),
            (Some(chain), Some(key)) => (chain, key),
            _ => return Err(TlsError::Half),
        };
        let certificates = read_pem::<CertificateDer<'_>>(chain, "certificate")?;
        let key = read_pem::<PrivateKeyDer<'_>>(key_path, "key")?.swap_remove(0);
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
    pub fn replace(&self, newer: Self) {
        *self.0.write() = newer.0.into_inner();
    }

    pub(super) async fn accept(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let acceptor = TlsAcceptor::from(Arc::clone(&self.0.read()));
        acceptor.accept(stream).await
    }
}
