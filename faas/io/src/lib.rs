//! I/O that several of the server's crates need: compression, framing, descriptors and scripts.

pub mod codec;
pub mod framing;
pub mod readiness;
pub mod script;
