//! The `[storage]` section of the configuration.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::redis_url::RedisUrl;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub redis: Option<RedisUrl>,
    pub redis_server: Option<PathBuf>,
    pub fsync: Fsync,
    pub max_script_seconds: NonZeroU32,
    pub timeout_ms: NonZeroU32,
    pub max_connections: NonZeroU32,
    pub max_request_mib: NonZeroU32,
    pub max_buffered_mib: NonZeroU32,
    pub spin_us: u16,
    /// Unset, only a private Redis is cached.
    pub cache: Option<bool>,
    pub cache_mib: usize,
    /// MiB of its own for each `NAMESPACE/PREFIX`.
    pub cache_applications: BTreeMap<String, usize>,
}

/// Redis's `appendfsync`.
#[derive(Clone, Copy, Debug, Deserialize)]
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
    pub(crate) fn caches_outside_redis(&self) -> bool {
        self.cache == Some(true)
    }

    /// Whether every write to Redis passes through this node or its cluster.
    pub(crate) fn sees_every_write(&self) -> bool {
        self.redis.is_none() || self.caches_outside_redis()
    }

    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_ms.get().into())
    }

    pub(crate) fn cache_bytes(&self) -> usize {
        self.cache_mib.saturating_mul(1 << 20)
    }

    pub(crate) fn max_request_bytes(&self) -> usize {
        (self.max_request_mib.get() as usize) << 20
    }

    pub(crate) fn max_buffered_bytes(&self) -> usize {
        (self.max_buffered_mib.get() as usize) << 20
    }
}
