//! The HTTP/1.1 server that the node and the proxy share: connections, TLS, bodies and compression.
//!
//! httparse reads a head, and each connection reuses its buffers from one request to the next.

pub mod body;
mod client;
mod compression;
pub mod head;
pub mod response;
pub mod server;
pub mod service;
pub mod tls;
mod wire;
