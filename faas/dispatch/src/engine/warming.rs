//! The engine's part in [`crate::warming`]: it counts and times calls, and resizes pools on order.

use std::sync::{Arc, Weak};
use std::time::Duration;

use faas_config::warming::{Policy, Stages};
use faas_sandbox::procfs;
use faas_types::action::MIB;
use faas_types::activation::Outcome;
use faas_types::deployed::Deployed;
use faas_types::source::Instance;
use nix::unistd::Pid;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Engine;
use super::pools::Pool;
use crate::call::Call;
use crate::policy::PoolId;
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

impl Engine {
    /// Records the time and memory of a pool's load, when its first handler is up.
    pub(super) fn note_loaded(&mut self, id: PoolId, handler: Pid) {
        let Some(pool) = self.pools.by_id.get_mut(&id) else { return };
        let is_timed = self.config.warming.stages == Stages::JustInTime;
        let Some(since) = pool.retention.loading_since.take().filter(|_| is_timed) else { return };
        let stage = &mut *pool.retention.timing.insert(self.timings.open(&pool.deployed)).lock();
        stage.loads.add((self.now - since).as_secs_f64());
        (stage.is_loaded, stage.mib) = (true, procfs::own_bytes(handler) as f64 / MIB as f64);
    }

    /// Keeps the demand of a pool that is unloaded between two surveys.
    pub(super) fn note_unloaded(&mut self, mut pool: Pool) {
        if self.config.warming.policy != Policy::KeepAlive && pool.retention.calls > 0 {
            let entry = self.unsurveyed.entry(pool.deployed.instance());
            let demand = pool.take_demand(1, None);
            entry
                .and_modify(|it| it.calls = it.calls.saturating_add(demand.calls))
                .or_insert(demand);
        }
    }

    pub(super) fn survey(&mut self) -> Vec<Demand> {
        let mut demands = std::mem::take(&mut self.unsurveyed);
        for (&id, pool) in &mut self.pools.by_id {
            let peak = self.policy.take_peak(id).try_into().unwrap_or(u32::MAX);
            if pool.retention.calls > 0 {
                let mut demand = pool.take_demand(peak, pool.template.pid());
                let earlier = demands.get(&pool.deployed.instance()).map_or(0, |it| it.calls);
                demand.calls = demand.calls.saturating_add(earlier);
                demands.insert(pool.deployed.instance(), demand);
            }
        }
        for entry in self.handlers.values() {
            let pool = self.pools.by_id.get(&entry.pool);
            if let Some(demand) = pool.and_then(|it| demands.get_mut(&it.deployed.instance())) {
                demand.handlers.push(entry.handler.pid());
            }
        }
        demands.into_values().collect()
    }

    pub(super) fn apply_orders(&mut self, orders: Vec<PoolOrder>, lease: Duration) {
        for PoolOrder { call, handlers } in orders {
            let found = self.pools.of(&call.action);
            let id = found.or_else(|| (handlers > 0).then(|| self.pool_for(&call)));
            let Some(id) = id else { continue };
            let until = self.now + lease;
            let retention = &mut self.pool(id).retention;
            // The order did not know of calls since the survey, so they keep the pool loaded.
            retention.is_dismissed = handlers == 0 && retention.calls == 0;
            retention.leased_until = until;
            self.policy.keep(id, handlers, until);
            if handlers > 0 {
                self.policy.warm(id);
            }
        }
        self.housekeeping.note_activity();
    }

    /// The pool stays until it is called, or until `workflow` is gone.
    pub(super) fn warm_for(&mut self, call: &Call, workflow: Weak<()>) {
        let id = self.pool_for(call);
        let retention = &mut self.pool(id).retention;
        (retention.is_dismissed, retention.awaited_by) = (false, workflow);
        self.policy.warm(id);
        self.housekeeping.note_activity();
    }

    pub(super) fn pool(&mut self, id: PoolId) -> &mut Pool {
        self.pools.by_id.get_mut(&id).expect("it was just asked for")
    }
}

impl Pool {
    fn take_demand(&mut self, peak: u32, template: Option<Pid>) -> Demand {
        let (action, calls) =
            (Arc::clone(&self.deployed), std::mem::take(&mut self.retention.calls));
        Demand { action, calls, peak: peak.max(1), template, handlers: Vec::new() }
    }
}
