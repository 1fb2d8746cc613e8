//! HTTP as the node and the proxy speak it: connections, TLS, bodies and errors.

mod coding;
pub(crate) mod error;
pub(crate) mod message;
pub(crate) mod query;
pub(crate) mod server;
mod stalls;
pub mod tls;
