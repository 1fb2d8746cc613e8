//! What a node's engines share.

use std::hash::BuildHasher;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use faas_config::Config;
use faas_types::allotment::Caps;
use faas_types::deployed::Deployed;
use manx_host::topology;
use manx_protocol::messages::cache::FunctionReport;
use manx_types::caches::Caches;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use tokio::sync::Notify;

use super::inbox::Inbox;
use super::pools::LoadedActions;
use super::trading::CoreExchange;
use super::warming::Timings;
use crate::policy::HandlerLimit;
use crate::power::Profiles;
use crate::services::Services;

/// One shard, as the others see it. It has cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct ShardPort {
    pub(crate) inbox: Arc<Inbox>,
    /// The bits of an `f32`: how many cores its calls have kept busy of late.
    pub(crate) load: AtomicU32,
    /// It has a stage of a workflow that speculates.
    pub(crate) has_stages: AtomicBool,
    pub(super) has_spare_cores: AtomicBool,
    pub(super) reports: Mutex<Vec<FunctionReport>>,
}

pub(crate) struct Node {
    pub(crate) config: Config,
    pub(crate) services: Services,
    pub(crate) shards: Vec<ShardPort>,
    pub(crate) timings: Arc<Timings>,
    pub(crate) cores: CoreExchange,
    /// Calls have run since memory was last measured.
    pub(crate) memory_changed: Notify,
    pub(super) profiles: Arc<Profiles>,
    pub(super) caches: Caches,
    pub(super) handler_limit: Arc<HandlerLimit>,
    pub(super) actions: LoadedActions,
    /// The agent lets the server set frequencies. One pacer has to see every call, so the first
    /// shard then dispatches them all.
    pub(super) is_paced: AtomicBool,
}

impl Node {
    pub(crate) fn new(
        config: &Config,
        services: Services,
        profiles: Arc<Profiles>,
        shards: usize,
    ) -> Self {
        let topology = topology::read(Path::new("/")).unwrap_or_default();
        let granted = services.launcher.cores().into_iter().collect();
        Self {
            config: config.clone(),
            shards: std::iter::repeat_with(ShardPort::default).take(shards).collect(),
            timings: Arc::default(),
            cores: CoreExchange::new(shards, topology.sockets, granted),
            memory_changed: Notify::new(),
            profiles,
            caches: topology.caches,
            handler_limit: HandlerLimit::new(config.functions.max_handlers.get()).into(),
            actions: LoadedActions::default(),
            is_paced: services.allocator.power_info().frequencies.is_some().into(),
            services,
        }
    }

    /// The shard that runs the action's calls. An action and its filtered copy have the same one.
    pub(crate) fn home_of(&self, action: &Deployed) -> usize {
        if self.shards.len() == 1 || self.is_paced.load(Relaxed) {
            return 0;
        }
        let hash =
            FxBuildHasher.hash_one(action.unfiltered.as_deref().unwrap_or(action).instance());
        usize::from(hash.to_be_bytes()[4]) % self.shards.len()
    }

    /// Whether each shard now runs those of the action's calls that arrive there.
    pub(crate) fn has_spilled(&self, action: &Deployed, now: Duration) -> bool {
        action.traffic.is_spilled(now) && self.may_spill(action)
    }

    /// Stages and capped actions need one shard to see all of their handlers.
    pub(super) fn may_spill(&self, action: &Deployed) -> bool {
        !(action.is_filtered || action.keeps_files() || self.is_paced.load(Relaxed))
            && action.caps == Caps::default()
            && self.config.functions.max_handlers_per_action.get() >= 2 * self.shards.len()
    }
}
