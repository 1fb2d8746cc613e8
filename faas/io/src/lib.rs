//! What the server's parts share to move bytes: compression, framing, descriptors and helper scripts.

pub mod codec;
pub mod framing;
pub mod readiness;
pub mod script;
