//! I/O that several of the server's crates need: compression, framing, threads and the like.

pub mod codec;
pub mod framing;
pub mod readiness;
pub mod script;
pub mod shards;
pub mod timer;
