//! The etcd client that racks and clusters share, with its settings and its TLS.

mod client;
mod settings;
pub mod tls;
mod urls;

pub use self::client::{Entry, Etcd, EtcdError, Event, Events, tune_socket};
pub use self::settings::{DEFAULT_LEASE_SECONDS, EtcdSettings};
pub use self::urls::{BadEtcdUrl, EtcdUrl, EtcdUrls};
