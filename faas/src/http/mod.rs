//! The HTTP server that the node and the proxy share: connections, TLS, bodies and compression.

pub(crate) mod body;
mod compression;
pub(crate) mod response;
pub(crate) mod server;
mod timeouts;
pub mod tls;
