//! The HTTP server that the node and the proxy share: connections, TLS, bodies and compression.

pub mod body;
mod compression;
pub mod response;
pub mod server;
mod timeouts;
pub mod tls;
