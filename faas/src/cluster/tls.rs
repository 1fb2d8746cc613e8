//! TLS towards etcd and between nodes.

use std::io;
use std::sync::Arc;

use ring::hmac;
use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::wire::Stream;
use super::{Settings, shared_key};
use crate::http::tls::{cryptography, read};

pub(crate) struct Tls {
    connector: TlsConnector,
    /// Set if the node has a key to present.
    acceptor: Option<TlsAcceptor>,
}

type Failure = Box<dyn std::error::Error>;

impl Tls {
    /// What nodes speak to each other: the operator's certificates if there are any, and otherwise
    /// a key that comes from the cluster's secret.
    pub(super) fn between_nodes(configured: Option<Arc<Self>>, secret: &hmac::Key) -> Arc<Self> {
        configured.filter(|tls| tls.acceptor.is_some()).unwrap_or_else(|| {
            let (client, server) =
                shared_key::configurations(secret).expect("ring has Ed25519 and TLS 1.3");
            let acceptor = Some(Arc::new(server).into());
            Arc::new(Self { connector: Arc::new(client).into(), acceptor })
        })
    }

    /// Under the operator's own authority. `None` if the settings name none.
    pub(crate) fn load(settings: &Settings, section: &str) -> Result<Option<Arc<Self>>, String> {
        Self::build(settings).map_err(|error| format!("the {section}'s TLS is not usable: {error}"))
    }

    fn build(settings: &Settings) -> Result<Option<Arc<Self>>, Failure> {
        let (authority, identity) =
            match (&settings.tls_authority, &settings.tls_certificate, &settings.tls_key) {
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
        read::<CertificateDer<'_>>(authority, "certificate")?
            .into_iter()
            .try_for_each(|it| roots.add(it))?;
        let client = ClientConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots.clone());
        let Some((chain, key)) = identity else {
            let connector = Arc::new(client.with_no_client_auth()).into();
            return Ok(Some(Self { connector, acceptor: None }.into()));
        };
        let chain = read::<CertificateDer<'_>>(chain, "certificate")?;
        let key = read::<PrivateKeyDer<'_>>(key, "key")?.swap_remove(0);
        let client = client.with_client_auth_cert(chain.clone(), key.clone_key())?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), cryptography());
        let server = ServerConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier.build()?)
            .with_single_cert(chain, key)?;
        Ok(Some(
            Self { connector: Arc::new(client).into(), acceptor: Some(Arc::new(server).into()) }
                .into(),
        ))
    }

    pub(super) async fn accept(&self, socket: TcpStream) -> io::Result<Box<dyn Stream>> {
        let acceptor = self.acceptor.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        Ok(Box::new(acceptor.accept(socket).await?))
    }

    /// If the other side has a certificate, that must be for the host in `address`.
    pub(super) async fn secure(
        &self,
        address: &str,
        socket: TcpStream,
    ) -> io::Result<Box<dyn Stream>> {
        let host =
            address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        Ok(Box::new(self.connector.connect(name, socket).await?))
    }
}
