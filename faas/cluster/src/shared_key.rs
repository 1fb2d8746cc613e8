//! TLS between nodes that have no certificates. Every node derives the same Ed25519 key from the
//! cluster's secret, presents it as a raw public key (RFC 7250), and accepts no other.

use std::sync::Arc;

use manx_etcd::tls::cryptography;
use ring::hmac;
use tokio_rustls::rustls::client::AlwaysResolvesClientRawPublicKeys;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::crypto::{
    WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key,
};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::AlwaysResolvesServerRawPublicKeys;
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error,
    PeerIncompatible, ServerConfig, SignatureScheme,
};

/// What comes before an Ed25519 key's 32 bytes in PKCS #8 (RFC 8410, section 7).
const PKCS8_START: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// `secret` also signs the nodes' handshakes, which never have the text that the seed comes from.
pub(super) fn configurations(secret: &hmac::Key) -> Result<(ClientConfig, ServerConfig), Error> {
    let provider = cryptography();
    let seed = hmac::sign(secret, b"the nodes' TLS key");
    let private = PrivatePkcs8KeyDer::from([PKCS8_START, seed.as_ref()].concat());
    let signer = provider.key_provider.load_private_key(private.into())?;
    let public = signer.public_key().expect("ring gives an Ed25519 key's public half");
    let public = CertificateDer::from(public.to_vec());
    let key = Arc::new(CertifiedKey::new(vec![public.clone()], signer));
    let verifier =
        Arc::new(OnlyKey { public, algorithms: provider.signature_verification_algorithms });
    let client = ClientConfig::builder_with_provider(Arc::clone(&provider))
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(verifier.clone())
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key.clone())));
    let server = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
    Ok((client, server))
}

/// Accepts a peer that proves that it holds one key.
#[derive(Debug)]
struct OnlyKey {
    public: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

type Signed = Result<HandshakeSignatureValid, Error>;

impl OnlyKey {
    fn check_key(&self, offered: &CertificateDer<'_>) -> Result<(), Error> {
        (*offered == self.public).then_some(()).ok_or(CertificateError::UnknownIssuer.into())
    }

    fn check_signature(&self, message: &[u8], signature: &DigitallySignedStruct) -> Signed {
        let public = self.public.as_ref().into();
        verify_tls13_signature_with_raw_key(message, &public, signature, &self.algorithms)
    }
}

/// The methods that rustls's two traits have in common.
macro_rules! signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Signed {
            Err(PeerIncompatible::Tls12NotOfferedOrEnabled.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Signed {
            self.check_signature(message, signature)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for OnlyKey {
    fn verify_server_cert(
        &self,
        offered: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check_key(offered).map(|()| ServerCertVerified::assertion())
    }

    signature_methods!();
}

impl ClientCertVerifier for OnlyKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        offered: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check_key(offered).map(|()| ClientCertVerified::assertion())
    }

    signature_methods!();
}

#[cfg(test)]
mod tests {
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    fn of(secret: &str) -> (ClientConfig, ServerConfig) {
        configurations(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes())).unwrap()
    }

    /// Whether the server completes the handshake, which it is the last to do.
    async fn connects(client: ClientConfig, server: ServerConfig) -> bool {
        let (near, far) = tokio::io::duplex(1 << 16);
        let name = ServerName::try_from("node").unwrap();
        let calling = TlsConnector::from(Arc::new(client)).connect(name, near);
        let (_, accepted) = tokio::join!(calling, TlsAcceptor::from(Arc::new(server)).accept(far));
        accepted.is_ok()
    }

    #[tokio::test]
    async fn each_side_accepts_only_the_key_of_its_own_secret() {
        assert!(connects(of("ours").0, of("ours").1).await);

        let (mut client, mut server) = of("ours");
        client.client_auth_cert_resolver = of("theirs").0.client_auth_cert_resolver;
        assert!(!connects(client, of("ours").1).await);
        server.cert_resolver = of("theirs").1.cert_resolver;
        assert!(!connects(of("ours").0, server).await);
    }
}
