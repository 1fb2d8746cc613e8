//! TLS towards etcd and between nodes.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::{ClientConfig, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// A connection, with or without TLS.
pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

#[derive(Debug, thiserror::Error)]
#[error("cannot use {path} as the TLS {what}: {cause}")]
pub struct PemError {
    path: PathBuf,
    what: &'static str,
    cause: String,
}

pub struct Tls {
    connector: TlsConnector,
    /// Set if the node has a key to present.
    acceptor: Option<TlsAcceptor>,
}

#[allow(deprecated, reason = "the post-quantum provider takes minutes more to build")]
pub fn cryptography() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

pub fn unusable(path: &Path, what: &'static str, cause: impl Display) -> PemError {
    PemError { path: path.to_owned(), what, cause: cause.to_string() }
}

/// Every item of one kind in a PEM file. There is at least one.
pub fn read_pem<T: PemObject>(path: &Path, what: &'static str) -> Result<Vec<T>, PemError> {
    let text = std::fs::read(path).map_err(|error| unusable(path, what, error))?;
    match T::pem_slice_iter(text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text).trim_ascii())
        .collect::<Result<Vec<_>, pem::Error>>()
    {
        Ok(items) if !items.is_empty() => Ok(items),
        Ok(_) => Err(unusable(path, what, format_args!("it holds no unencrypted {what} in PEM"))),
        Err(error) => Err(unusable(path, what, error)),
    }
}

impl Tls {
    pub fn new(client: ClientConfig, server: Option<ServerConfig>) -> Arc<Self> {
        let acceptor = server.map(|server| Arc::new(server).into());
        Arc::new(Self { connector: Arc::new(client).into(), acceptor })
    }

    pub fn can_accept(&self) -> bool {
        self.acceptor.is_some()
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<Box<dyn Stream>> {
        let acceptor = self.acceptor.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        Ok(Box::new(acceptor.accept(socket).await?))
    }

    /// If the other side has a certificate, that must be for the host in `address`.
    pub async fn secure(&self, address: &str, socket: TcpStream) -> io::Result<Box<dyn Stream>> {
        let host =
            address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        Ok(Box::new(self.connector.connect(name, socket).await?))
    }
}
