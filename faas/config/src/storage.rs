//! The `[storage]` section of the configuration.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::redis_url::RedisUrl;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// A `redis://` or `unix://` URL. If not set, the node runs a private Redis.
    #[schemars(with = "Option<String>")]
    pub redis: Option<RedisUrl>,
    /// The private Redis's program. If not set, `redis-server`, or else `valkey-server`.
    pub redis_server: Option<PathBuf>,
    /// The private Redis's `appendfsync`. With `everysec` or `no`, a power cut can lose
    /// acknowledged writes.
    pub fsync: Fsync,
    /// How long a script may run in the private Redis before that is restarted.
    pub max_script_seconds: NonZeroU32,
    /// How long Redis may be silent. It is silent for the first 5 seconds of a long script.
    pub timeout_ms: NonZeroU32,
    /// The most connections of each namespace. One namespace never gets more than an eighth of the
    /// limit on open files, and all of them together get a quarter.
    pub max_connections: NonZeroU32,
    /// The largest command.
    pub max_request_mib: NonZeroU32,
    /// The most memory for the requests and replies of one namespace's clients.
    pub max_buffered_mib: NonZeroU32,
    /// How long the service polls for a lone reply. It polls three times as long in a stream of
    /// requests. 0 turns polling off.
    pub spin_us: u16,
    /// Whether reads are cached. If not set, only the private Redis is. Set `true` only if nothing
    /// else writes to your Redis. A cluster's nodes must agree, so stop them all to change it.
    pub cache: Option<bool>,
    /// The most memory for all namespaces' caches.
    pub cache_mib: usize,
    /// A further budget in MiB for the keys of each `"NAMESPACE/PREFIX"`.
    pub cache_applications: BTreeMap<String, usize>,
}

/// Redis's `appendfsync`.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Fsync {
    Always,
    Everysec,
    No,
}

impl Default for Settings {
    fn default() -> Self {
        let nonzero = |value| NonZeroU32::new(value).unwrap_or(NonZeroU32::MIN);
        Self {
            redis: None,
            redis_server: None,
            fsync: Fsync::Always,
            max_script_seconds: nonzero(60),
            // Redis is silent for the first five seconds of a long script.
            timeout_ms: nonzero(6000),
            max_connections: nonzero(4096),
            max_request_mib: nonzero(256),
            max_buffered_mib: nonzero(1024),
            spin_us: 100,
            cache: None,
            cache_mib: 256,
            cache_applications: BTreeMap::new(),
        }
    }
}

impl Settings {
    /// Whether the operator has said that nothing else writes to the Redis that they named.
    pub fn caches_outside_redis(&self) -> bool {
        self.cache == Some(true)
    }

    /// Whether every write to Redis passes through this node or its cluster.
    pub fn sees_every_write(&self) -> bool {
        self.redis.is_none() || self.caches_outside_redis()
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_ms.get().into())
    }

    pub fn cache_bytes(&self) -> usize {
        self.cache_mib.saturating_mul(1 << 20)
    }

    pub fn max_request_bytes(&self) -> usize {
        (self.max_request_mib.get() as usize) << 20
    }

    pub fn max_buffered_bytes(&self) -> usize {
        (self.max_buffered_mib.get() as usize) << 20
    }
}
