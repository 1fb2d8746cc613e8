//! The engine's part in [`crate::warming`]: it counts and times calls, and resizes pools on order.

use std::sync::{Arc, Weak};
use std::time::Duration;

use faas_config::warming::Stages;
use faas_sandbox::procfs;
use faas_types::action::MIB;
use faas_types::activation::Outcome;
use faas_types::deployed::Deployed;
use faas_types::source::Instance;
use nix::unistd::Pid;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::node::Node;
use super::shard::Shard;
use crate::call::Call;
use crate::warming::stages::Stage;

/// A pool that was called since the last survey.
#[derive(Debug)]
pub struct Demand {
    pub action: Arc<Deployed>,
    pub calls: u32,
    pub peak: u32,
    template: Option<Pid>,
    handlers: Vec<Pid>,
}

#[derive(Debug)]
pub struct PoolOrder {
    /// Names the action to load. It is never run.
    pub call: Call,
    pub handlers: usize,
}

/// What keeps a pool loaded, or unloads it early, besides its keep-alive.
#[derive(Debug, Default)]
pub(super) struct Retention {
    /// Calls since the last survey.
    calls: u32,
    leased_until: Duration,
    is_dismissed: bool,
    /// A running workflow that has yet to reach this pool's action.
    awaited_by: Weak<()>,
    /// Set until its first handler is up.
    loading_since: Option<Duration>,
    timing: Option<SharedStage>,
}

type SharedStage = Arc<Mutex<Stage>>;

/// The measured load and run times of each revision that has been loaded.
#[derive(Debug, Default)]
pub struct Timings(Mutex<FxHashMap<Instance, (Arc<Deployed>, SharedStage)>>);

impl Timings {
    pub fn of(&self, action: &Deployed) -> Stage {
        self.0.lock().get(&action.instance()).map(|(_, it)| it.lock().clone()).unwrap_or_default()
    }

    fn open(&self, action: &Arc<Deployed>) -> SharedStage {
        let known = &mut *self.0.lock();
        if known.len() == known.capacity() {
            known.retain(|_, (action, _)| !action.is_superseded());
        }
        let new = || (Arc::clone(action), SharedStage::default());
        Arc::clone(&known.entry(action.instance()).or_insert_with(new).1)
    }
}

impl Demand {
    /// Makes one of those for each action, which several shards and loads may have had.
    pub(crate) fn merge(demands: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut merged = FxHashMap::<Instance, Self>::default();
        for demand in demands {
            let Some(known) = merged.get_mut(&demand.action.instance()) else {
                merged.insert(demand.action.instance(), demand);
                continue;
            };
            known.calls = known.calls.saturating_add(demand.calls);
            known.peak = known.peak.max(demand.peak);
            known.template = known.template.or(demand.template);
            known.handlers.extend(demand.handlers);
        }
        merged.into_values().collect()
    }

    /// The pool's memory with one handler, and that of each further one. This reads page tables.
    pub fn measure_mib(&self) -> Option<(f64, f64)> {
        let mib = |&pid: &Pid| procfs::proportional_bytes(pid) as f64 / MIB as f64;
        let each = self.handlers.iter().map(mib).sum::<f64>() / self.handlers.len() as f64;
        (each > 0.0).then(|| (self.template.iter().map(mib).sum::<f64>() + each, each))
    }
}

impl Retention {
    pub(super) fn new(now: Duration) -> Self {
        let mut retention = Self::default();
        retention.loading_since = Some(now);
        retention
    }

    pub(super) fn note_call(&mut self) {
        self.calls = self.calls.saturating_add(1);
        (self.is_dismissed, self.awaited_by) = (false, Weak::new());
    }

    pub(super) fn note_outcome(&self, outcome: &Outcome) {
        if let Some(stage) = &self.timing {
            let run = outcome.duration.saturating_sub(outcome.init.unwrap_or_default());
            stage.lock().runs.add(run.as_secs_f64());
        }
    }

    /// Records the time and memory of a pool's load, when its first handler is up.
    pub(super) fn note_loaded(&mut self, of: &Arc<Deployed>, node: &Node, pid: Pid, now: Duration) {
        let is_timed = node.config.warming.stages == Stages::JustInTime;
        let Some(since) = self.loading_since.take().filter(|_| is_timed) else { return };
        let stage = &mut *self.timing.insert(node.timings.open(of)).lock();
        stage.loads.add((now - since).as_secs_f64());
        (stage.is_loaded, stage.mib) = (true, procfs::own_bytes(pid) as f64 / MIB as f64);
    }

    /// `None` if the pool has had no call since this was last asked.
    pub(super) fn take_demand(&mut self, action: &Arc<Deployed>, peak: u32) -> Option<Demand> {
        let calls = Some(std::mem::take(&mut self.calls)).filter(|&calls| calls > 0)?;
        let (action, handlers) = (Arc::clone(action), Vec::new());
        Some(Demand { action, calls, peak: peak.max(1), template: None, handlers })
    }

    /// `kept_until` is the end of its keep-alive.
    pub(super) fn is_over(&self, kept_until: Duration, now: Duration) -> bool {
        (self.is_dismissed || now >= kept_until.max(self.leased_until))
            && self.awaited_by.strong_count() == 0
    }
}

impl Drop for Retention {
    fn drop(&mut self) {
        self.timing.iter().for_each(|stage| stage.lock().is_loaded = false);
    }
}

pub(crate) fn survey(shard: &mut Shard) -> Vec<Demand> {
    let mut demands = FxHashMap::default();
    for (&id, pool) in &mut shard.pools.by_id {
        let peak = shard.policy.take_peak(id).try_into().unwrap_or(u32::MAX);
        if let Some(demand) = pool.retention.take_demand(&pool.deployed, peak) {
            demands.insert(id, Demand { template: pool.template_pid(), ..demand });
        }
    }
    for entry in shard.handlers.by_id.values() {
        demands.entry(entry.pool).and_modify(|it| it.handlers.push(entry.handler.pid()));
    }
    demands.into_values().chain(shard.pools.unsurveyed.drain(..)).collect()
}

pub(crate) fn apply_order(
    shard: &mut Shard,
    PoolOrder { call, handlers }: PoolOrder,
    lease: Duration,
) {
    let found = shard.pools.of(&call.action);
    let Some(id) = found.or_else(|| (handlers > 0).then(|| shard.pool_for(&call).0)) else {
        return;
    };
    let retention = &mut shard.pools.get_mut(id).retention;
    // The order did not know of calls since the survey, so they keep the pool loaded.
    retention.is_dismissed = handlers == 0 && retention.calls == 0;
    retention.leased_until = shard.now + lease;
    shard.policy.keep(id, handlers, shard.now + lease);
    if handlers > 0 {
        shard.policy.warm(id);
    }
}

/// The pool stays until it is called, or until `workflow` is gone.
pub(crate) fn warm_for(shard: &mut Shard, call: &Call, workflow: Weak<()>) {
    let (id, pool) = shard.pool_for(call);
    (pool.retention.is_dismissed, pool.retention.awaited_by) = (false, workflow);
    shard.policy.warm(id);
}
