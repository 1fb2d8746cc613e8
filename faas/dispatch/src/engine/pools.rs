//! A pool is a shard's handlers for one revision of an action, as one namespace runs it.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use faas_config::warming::{Policy, Settings};
use faas_sandbox::Template;
use faas_types::deployed::Deployed;
use faas_types::source::Instance;
use manx_host::{process, scheduling};
use manx_types::CoreId;
use nix::unistd::Pid;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::forecasting::PoolHistory;
use super::warming::{Demand, Retention};
use crate::call::Call;
use crate::handler::Handler;
use crate::job::Job;
use crate::policy::PoolId;
use crate::services::Services;

/// What an action's pools have in common, on all shards.
pub(crate) struct LoadedAction {
    pub(crate) id: PoolId,
    pub(crate) template: Arc<Template>,
    pub(super) handlers: Arc<AtomicUsize>,
}

#[derive(Default)]
pub(super) struct LoadedActions {
    by_instance: Mutex<FxHashMap<Instance, Weak<LoadedAction>>>,
    last_id: AtomicU64,
}

impl LoadedActions {
    pub(super) fn open(&self, call: &Call, services: &Services) -> Arc<LoadedAction> {
        let known = &mut *self.by_instance.lock();
        if known.len() == known.capacity() {
            known.retain(|_, loaded| loaded.strong_count() > 0);
        }
        let entry = known.entry(call.action.instance()).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let (launcher, code) = (Arc::clone(&services.launcher), Arc::clone(&services.code));
            let env = (services.environment)(call);
            let loaded = Arc::new(LoadedAction {
                id: PoolId(self.last_id.fetch_add(1, Ordering::Relaxed) + 1),
                template: Template::new(launcher, code, Arc::clone(&call.action), env).into(),
                handlers: Arc::default(),
            });
            *entry = Arc::downgrade(&loaded);
            loaded
        })
    }
}

pub(crate) struct Pool {
    pub(crate) deployed: Arc<Deployed>,
    pub(crate) loaded: Arc<LoadedAction>,
    /// Otherwise the action has spilled here.
    pub(crate) is_home: bool,
    pub(crate) last_called: Duration,
    /// The pool's finished calls, and their total running time.
    pub(super) calls: u64,
    pub(super) running: Duration,
    /// Calls since the last housekeeping that came while the action had another in flight.
    pub(super) overlapping_calls: u32,
    /// Set once one of the pool's calls has had a deadline.
    pub(super) history: Option<PoolHistory>,
    pub(super) retention: Retention,
    /// The only cores that its handlers may use, if it is capped.
    pub(super) allowed_cores: Vec<CoreId>,
    /// Requests to load the action, which wait for its first handler and run nothing.
    pub(super) warming: Vec<Job>,
}

impl Pool {
    pub(super) fn new(
        deployed: Arc<Deployed>,
        loaded: Arc<LoadedAction>,
        is_home: bool,
        now: Duration,
    ) -> Self {
        Self {
            deployed,
            loaded,
            is_home,
            last_called: now,
            calls: 0,
            running: Duration::ZERO,
            overlapping_calls: 0,
            history: None,
            retention: Retention::new(now),
            allowed_cores: Vec::new(),
            warming: Vec::new(),
        }
    }

    /// The process that the action's handlers fork from. Only its home counts it.
    pub(crate) fn template_pid(&self) -> Option<Pid> {
        self.loaded.template.pid().filter(|_| self.is_home)
    }
}

#[derive(Default)]
pub(crate) struct Pools {
    ids: FxHashMap<Instance, PoolId>,
    pub(crate) by_id: FxHashMap<PoolId, Pool>,
    /// The demand of pools that have been unloaded since the last survey.
    pub(super) unsurveyed: Vec<Demand>,
}

impl Pools {
    pub(super) fn of(&self, action: &Deployed) -> Option<PoolId> {
        self.ids.get(&action.instance()).copied()
    }

    pub(super) fn get_mut(&mut self, id: PoolId) -> &mut Pool {
        self.by_id.get_mut(&id).expect("a pool outlives its calls")
    }

    pub(super) fn open(&mut self, pool: Pool) -> PoolId {
        let id = pool.loaded.id;
        self.ids.insert(pool.deployed.instance(), id);
        self.by_id.insert(id, pool);
        id
    }

    pub(super) fn close(&mut self, id: PoolId, warming: &Settings) {
        let Some(mut pool) = self.by_id.remove(&id) else { return };
        self.ids.remove(&pool.deployed.instance());
        if warming.policy != Policy::KeepAlive {
            self.unsurveyed.extend(pool.retention.take_demand(&pool.deployed, 1));
        }
    }

    /// Keeps a handler of an action with `max-cores` on that many of the node's `cores`. The policy
    /// only counts calls, and this also holds their threads and subprocesses.
    pub(super) fn apply_core_cap(&mut self, id: PoolId, handler: &mut Handler, cores: &[CoreId]) {
        let pool = self.by_id.get(&id);
        let Some((pool, cap)) = pool.zip(pool.and_then(|it| it.deployed.caps.cores)) else {
            return handler.steering.allow(Vec::new());
        };
        if pool.allowed_cores.is_empty() {
            // It takes those that the fewest other capped pools have. Among equal cores, each
            // action begins at another, since the other shards' pools cannot be seen.
            let mut chosen = cores.to_vec();
            chosen.rotate_left(id.function() as usize * usize::from(cap.get()) % cores.len());
            chosen.sort_by_cached_key(|core| {
                self.by_id.values().filter(|it| it.allowed_cores.contains(core)).count()
            });
            chosen.truncate(cap.get().into());
            self.get_mut(id).allowed_cores = chosen;
        }
        let allowed_cores = self.get_mut(id).allowed_cores.clone();
        // An import may have started threads.
        for thread in process::threads_of(handler.pid().as_raw()) {
            let _ = scheduling::confine(Pid::from_raw(thread), &allowed_cores);
        }
        handler.steering.allow(allowed_cores);
    }
}
