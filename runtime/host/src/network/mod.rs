//! Limits what a cgroup sends, and reads the round trips of other processes' TCP connections.

mod bpf;
mod limiter;
mod sockets;

pub use self::limiter::{Limiter, LimiterError};
pub use self::sockets::{Namespace, SocketTable, TcpSocket};
