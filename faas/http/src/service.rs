//! What answers requests, and what it is told of their clients.

use std::net::{IpAddr, SocketAddr};

use super::body::Body;
use super::head::Head;
use super::response::Response;

/// The two ends of a TCP connection.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Connection {
    client: (IpAddr, u16),
    server: (IpAddr, u16),
}

impl Connection {
    /// An IPv4-mapped IPv6 address counts as its IPv4 address.
    pub fn new(client: SocketAddr, server: SocketAddr) -> Self {
        let [client, server] = [client, server].map(|end| (end.ip().to_canonical(), end.port()));
        Self { client, server }
    }
}

/// The client of a connection.
pub struct Peer {
    pub ip: IpAddr,
    /// Set for a client on loopback.
    pub loopback: Option<Connection>,
}

pub trait HttpService: Send + Sync + 'static {
    /// What it keeps for a connection, from one request to the next.
    type Session: Default + Send + Sync;

    fn answer(
        &self,
        head: &Head,
        body: &mut Body,
        peer: &Peer,
        session: &mut Self::Session,
    ) -> impl Future<Output = Response> + Send;
}
