//! Connections between nodes.
//!
//! ```text
//! caller: "manx", version, lane     then TLS, with a key on both sides
//! caller: nonce
//! callee: nonce, HMAC(secret, "callee" + both nonces)
//! caller: HMAC(secret, "caller" + both nonces)
//! both:   frames, each a 32-bit length and a postcard value
//! ```
//!
//! The HMACs keep apart clusters whose certificates come from one authority.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use manx_etcd::tls::{Stream, Tls};
use manx_etcd::tune_socket;
use ring::hmac;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use uuid::Uuid;

use super::shared_key;

/// Nodes of another version cannot join. It covers every frame, and the hashes that place things.
pub(super) const VERSION: u8 = 2;
const MAGIC: &[u8] = b"manx";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

/// What a connection is for. The storage cache's messages have connections of their own, on the
/// storage service's thread.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Lane {
    Calls = 0,
    Cache = 1,
}

pub struct Credentials {
    key: hmac::Key,
    tls: Arc<Tls>,
}

pub(super) async fn read_lane(socket: &mut TcpStream) -> io::Result<Lane> {
    let mut start = [0; MAGIC.len() + 2];
    timeout(HANDSHAKE_TIMEOUT, socket.read_exact(&mut start)).await??;
    tune_socket(socket)?;
    match start.strip_prefix(MAGIC) {
        Some([VERSION, 0]) => Ok(Lane::Calls),
        Some([VERSION, 1]) => Ok(Lane::Cache),
        _ => Err(io::Error::other("it is not a node of this version")),
    }
}

async fn send(stream: &mut impl Stream, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

impl Credentials {
    pub(super) fn new(secret: &[u8], tls: Option<Arc<Tls>>) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
        // Without the operator's certificates, nodes use a key derived from the cluster's secret.
        let tls = tls.filter(|tls| tls.can_accept()).unwrap_or_else(|| {
            let (client, server) =
                shared_key::configurations(&key).expect("ring has Ed25519 and TLS 1.3");
            Tls::new(client, Some(server))
        });
        Self { tls, key }
    }

    async fn check(&self, stream: &mut impl Stream, claim: &[u8]) -> io::Result<()> {
        let mut proof = [0; 32];
        stream.read_exact(&mut proof).await?;
        let refused = |_| io::Error::other("it does not have the cluster's secret");
        hmac::verify(&self.key, claim, &proof).map_err(refused)
    }

    pub async fn dial(&self, address: &str, lane: Lane) -> io::Result<Box<dyn Stream>> {
        let handshake = async {
            let mut socket = TcpStream::connect(address).await?;
            tune_socket(&socket)?;
            socket.write_all(&[MAGIC, &[VERSION, lane as u8]].concat()).await?;
            let mut stream = self.tls.secure(address, socket).await?;
            let (own, mut theirs) = (Uuid::new_v4().into_bytes(), [0; 16]);
            send(&mut stream, &own).await?;
            stream.read_exact(&mut theirs).await?;
            self.check(&mut stream, &[b"callee", &own[..], &theirs].concat()).await?;
            let proof = hmac::sign(&self.key, &[b"caller", &own[..], &theirs].concat());
            send(&mut stream, proof.as_ref()).await.map(|()| stream)
        };
        timeout(HANDSHAKE_TIMEOUT, handshake).await?
    }

    /// The callee's side of the handshake, after [`read_lane`].
    pub async fn admit(&self, socket: TcpStream) -> io::Result<Box<dyn Stream>> {
        let handshake = async {
            let mut stream = self.tls.accept(socket).await?;
            let (own, mut theirs) = (Uuid::new_v4().into_bytes(), [0; 16]);
            stream.read_exact(&mut theirs).await?;
            let proof = hmac::sign(&self.key, &[b"callee", &theirs[..], &own].concat());
            send(&mut stream, &[&own, proof.as_ref()].concat()).await?;
            self.check(&mut stream, &[b"caller", &theirs[..], &own].concat()).await.map(|()| stream)
        };
        timeout(HANDSHAKE_TIMEOUT, handshake).await?
    }
}
