//! Whether functions could reach one another's namespaces around the node. While they could, the
//! node serves only the first namespace.
//!
//! Functions share the host's network, and no filter could list all the addresses of an etcd or a
//! Redis. So each has to ask for credentials, and the node finds out by asking it without any.

mod etcd;

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use faas_config::Config;
use faas_dispatch::LaunchCheck;
use faas_storage::anonymous;
use faas_store::catalog::Catalog;
use faas_types::deployed::Deployed;
use faas_types::namespace::FIRST_NAMESPACE;
use futures_util::future::join;
use manx_etcd::EtcdSettings;
use manx_protocol::config::rack;
use serde::Serialize;
use tokio::time::timeout;

use self::etcd::has_no_credentials;

const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const PROBE_TIME: Duration = Duration::from_secs(2);

/// A way for functions around their namespace. Any caller may be shown it, so it has no address.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[error("Only the first namespace is served, because {}. To serve others, {}.", self.cause(), self.fix())]
pub enum Gap {
    Etcd = 1,
    Redis = 2,
    Sandbox = 4,
    /// Only the proxy has it, since a node's sandbox hides the file.
    ConfigFile = 8,
}

impl Gap {
    fn cause(self) -> &'static str {
        match self {
            Self::Etcd => "etcd answers without credentials, so any function could use it",
            Self::Redis => {
                "Redis answers without a password, so any function could read every namespace's data"
            }
            Self::Sandbox => {
                "functions have no whole sandbox here, so they could read one another's files"
            }
            Self::ConfigFile => "the function could read Redis's URL in the configuration file",
        }
    }

    fn fix(self) -> &'static str {
        match self {
            Self::Etcd => {
                "turn on etcd's authentication and put USER:PASSWORD@ in its URL, or have it require client certificates"
            }
            Self::Redis => {
                "set requirepass or turn off Redis's default user, and put the password in its URL"
            }
            Self::Sandbox => {
                "leave the sandbox on, and run the server where it may make user namespaces and use seccomp"
            }
            Self::ConfigFile => "give the URL in MANX_REDIS instead",
        }
    }
}

/// What a service did when it was asked without credentials.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Guarded,
    /// It could not be asked.
    Unknown,
    Open,
}

impl Access {
    fn of(is_open: bool) -> Self {
        if is_open { Self::Open } else { Self::Guarded }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Guarded => "guarded",
            Self::Unknown => "unknown",
            Self::Open => "open",
        }
    }
}

/// One service, for `manx doctor`.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub service: &'static str,
    pub access: Access,
    pub reason: String,
    pub fix: &'static str,
}

async fn probe_etcd(config: &Config) -> Option<Access> {
    let rack = rack_access(config);
    let (own, racks) = join(etcd::probe(&config.cluster.for_etcd()), etcd::probe(&rack)).await;
    own.max(racks)
}

/// It names no etcd if there is no rack.
fn rack_access(config: &Config) -> EtcdSettings {
    config.rack.as_ref().map(rack::Settings::for_etcd).unwrap_or_default()
}

async fn probe_redis(config: &Config) -> Option<Access> {
    let url = config.storage.redis.as_ref()?;
    let probe = async {
        anonymous::is_open(url, &config.sandbox).await.map_or(Access::Unknown, Access::of)
    };
    Some(in_time(probe).await)
}

/// One that cannot be asked is judged by whether its URL has a password.
pub async fn is_redis_open(config: &Config) -> bool {
    match probe_redis(config).await {
        Some(Access::Unknown) => {
            config.storage.redis.as_ref().is_some_and(|url| url.password.is_none())
        }
        access => access == Some(Access::Open),
    }
}

async fn in_time(probe: impl Future<Output = Access>) -> Access {
    timeout(PROBE_TIME, probe).await.unwrap_or(Access::Unknown)
}

/// Leaves out the services that `config` does not name.
async fn probe(config: &Config) -> Vec<(Gap, Access)> {
    let (etcd, redis) = join(probe_etcd(config), probe_redis(config)).await;
    [Some(Gap::Etcd).zip(etcd), Some(Gap::Redis).zip(redis)].into_iter().flatten().collect()
}

/// Asks the etcd and the Redis that `config` names, as a node would.
pub fn examine(config: &Config) -> std::io::Result<Vec<Finding>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let describe = |(gap, access): (Gap, Access)| {
        let (reason, fix) = match access {
            Access::Guarded => ("functions cannot use it without credentials".into(), ""),
            Access::Unknown => ("it cannot be asked whether it needs credentials".into(), ""),
            Access::Open => {
                (format!("{}; only the first namespace is served", gap.cause()), gap.fix())
            }
        };
        Finding { service: if gap == Gap::Etcd { "etcd" } else { "redis" }, access, reason, fix }
    };
    Ok(runtime.block_on(probe(config)).into_iter().map(describe).collect())
}

#[derive(Debug)]
pub struct Exposure {
    config: Config,
    /// A bit for each [`Gap`].
    gaps: AtomicU8,
}

impl Exposure {
    /// A service that cannot be asked yet is open if the node has no credentials for it.
    pub async fn find(config: &Config, is_sandboxed: bool) -> Arc<Self> {
        let exposure = Self { config: config.clone(), gaps: AtomicU8::new(0) };
        exposure.set(Gap::Sandbox, !is_sandboxed);
        let (etcd, is_redis_open) = join(probe_etcd(config), is_redis_open(config)).await;
        let is_etcd_open = match etcd {
            Some(Access::Unknown) => [&config.cluster.for_etcd(), &rack_access(config)]
                .into_iter()
                .any(has_no_credentials),
            access => access == Some(Access::Open),
        };
        exposure.set(Gap::Etcd, is_etcd_open);
        exposure.set(Gap::Redis, is_redis_open);
        exposure.into()
    }

    fn set(&self, gap: Gap, is_open: bool) {
        let bit = gap as u8;
        if !is_open {
            self.gaps.fetch_and(!bit, Ordering::Relaxed);
        } else if self.gaps.fetch_or(bit, Ordering::Relaxed) & bit == 0 {
            tracing::warn!("{gap}");
        }
    }

    /// A service that cannot be asked is taken to be as it last was.
    pub async fn probe(&self) {
        for (gap, access) in probe(&self.config).await {
            if access != Access::Unknown {
                self.set(gap, access == Access::Open);
            }
        }
    }

    /// Runs until it is dropped. With one namespace the answer decides nothing, so it does not ask.
    pub async fn keep_probing(self: Arc<Self>, catalog: Arc<Catalog>) {
        loop {
            tokio::time::sleep(PROBE_INTERVAL).await;
            if self.gap().is_some() || catalog.namespace_names().len() > 1 {
                self.probe().await;
            }
        }
    }

    pub fn gap(&self) -> Option<Gap> {
        let gaps = self.gaps.load(Ordering::Relaxed);
        [Gap::Etcd, Gap::Redis, Gap::Sandbox].into_iter().find(|&gap| gaps & gap as u8 != 0)
    }

    pub fn launch_check(self: Arc<Self>) -> LaunchCheck {
        Box::new(move |action| self.check(action).map_err(|gap| gap.to_string()))
    }

    /// A shared action is its owner's code, whoever runs it.
    pub(crate) fn check(&self, deployed: &Deployed) -> Result<(), Gap> {
        let is_foreign = || {
            deployed.source.namespace != FIRST_NAMESPACE
                || deployed.action.full_name().namespace != FIRST_NAMESPACE
        };
        self.gap().filter(|_| is_foreign()).map_or(Ok(()), Err)
    }
}
