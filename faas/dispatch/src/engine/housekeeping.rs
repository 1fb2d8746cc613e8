//! The engine's slow work: cores, expired calls, idle processes and the memory budget.

use std::collections::HashMap;
use std::time::Duration;

use faas_config::Config;
use faas_sandbox::files::Usage;
use faas_sandbox::procfs::{self, Vitals};
use faas_types::activation::{Outcome, Status};
use manx_protocol::cores::CoreRequest;
use nix::unistd::Pid;
use rustc_hash::FxHashMap;

use super::{Engine, Message};
use crate::handler::leftovers;
use crate::job::CANCELLED;
use crate::policy::{HandlerId, PoolId};

/// How often cores are moved between pools.
pub(super) const INTERVAL: Duration = Duration::from_millis(200);
const MEMORY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Housekeeping {
    pub(super) last: Duration,
    budget_bytes: usize,
    last_measured: Duration,
    is_measuring: bool,
    /// Calls have run since memory was last measured.
    is_stale: bool,
}

#[derive(Debug, Default)]
pub(crate) struct MemoryReading {
    handlers: Vec<(HandlerId, Vitals, Usage)>,
    /// Left empty when a quicker upper bound shows that the budget holds.
    pools: FxHashMap<PoolId, usize>,
}

impl Housekeeping {
    pub(super) fn new(config: &Config) -> Self {
        Self { budget_bytes: config.functions.memory_budget_bytes(), ..Self::default() }
    }

    pub(super) fn note_activity(&mut self) {
        self.is_stale = true;
    }
}

impl Engine {
    /// The timer's period when no call is in progress. A node with nothing loaded does not wake.
    pub(super) fn housekeeping_interval(&self) -> Option<Duration> {
        let interval = if self.housekeeping.is_stale { INTERVAL } else { MEMORY_INTERVAL };
        (!self.pools.by_id.is_empty() || self.services.launcher.shared_imports() > 0)
            .then_some(interval)
    }

    pub(super) fn do_housekeeping(&mut self) {
        self.housekeeping.last = self.now;
        self.measure_load();
        let have_changed = self.renew_cores();
        self.renew_pacing(have_changed);
        if !self.policy.has_long_work() {
            self.short_slices.relax(self.now);
        }
        self.policy.set_shares();
        self.policy.shrink(false);
        self.expire_waiting();
        self.unload_unwanted();
        self.renew_tiles();
        let housekeeping = &mut self.housekeeping;
        if housekeeping.is_stale
            && !housekeeping.is_measuring
            && self.now >= housekeeping.last_measured + MEMORY_INTERVAL
        {
            // A call that has not ended may use more afterwards.
            housekeeping.is_stale = !(self.busy.is_empty() && self.waiting.is_empty());
            housekeeping.is_measuring = true;
            self.measure_memory();
        }
    }

    /// Asks the agent for the current grant of cores. True if it has changed.
    fn renew_cores(&mut self) -> bool {
        let request = CoreRequest { at_most: self.config.dispatch.cores.map(usize::from) };
        // Without an answer, the last grant stands.
        let Ok(cores) = self.services.allocator.grant(request) else { return false };
        let have_changed = cores != self.cores;
        if have_changed {
            self.policy.set_cores(&cores);
            self.services.launcher.set_cores(cores.clone());
            self.cores = cores;
            self.renew_core_caps();
        }
        have_changed
    }

    pub(super) fn expire_waiting(&mut self) {
        if self.waiting.is_empty() {
            return;
        }
        self.dismiss_expired();
        for &pool in self.pools.by_id.keys() {
            self.policy.withdraw(pool, |call| {
                let context = &self.waiting[&call].call.context;
                let message = if context.is_cancelled() {
                    CANCELLED
                } else if self.now >= context.deadline {
                    "The invocation waited longer than max_queue_seconds and was not run."
                } else {
                    return false;
                };
                self.pacing.end(call);
                let job = self.waiting.remove(&call).expect("it was just read");
                job.refuse(Outcome::error(Status::InternalError, message), self.now);
                true
            });
        }
    }

    /// Unloads old revisions, pools whose time is up, and templates that lost their last
    /// handler to the node's limit.
    fn unload_unwanted(&mut self) {
        let functions = &self.config.functions;
        let keep_alive = Duration::from_secs(functions.keep_alive_seconds.into());
        self.services.launcher.expire_shared_imports(keep_alive);
        let is_crowded = self.pools.by_id.len() > functions.max_handlers.get();
        let pools = self.pools.by_id.iter().filter(|&(&id, pool)| {
            pool.deployed.is_superseded()
                || pool.retention.is_over(pool.last_called + keep_alive, self.now)
                || (is_crowded && self.policy.counts(id).handlers() == 0)
        });
        for id in pools.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.unload(id);
        }
    }

    fn measure_memory(&self) {
        let pools = self.pools.by_id.iter();
        let templates = pools.filter_map(|(&id, pool)| Some((id, None, pool.template.pid()?)));
        let handlers =
            self.handlers.iter().map(|(&id, entry)| (entry.pool, Some(id), entry.handler.pid()));
        let processes: Vec<_> = templates.chain(handlers).collect();
        let (outbox, budget_bytes) = (self.outbox.clone(), self.housekeeping.budget_bytes);
        tokio::task::spawn_blocking(move || {
            outbox.send(Message::Measured(measure(&processes, budget_bytes)))
        });
    }

    /// Reports, by namespace, the part of each action's limit that its largest handler leaves
    /// unused.
    fn offer_unused_memory(&self, reading: &MemoryReading) {
        let mut used: FxHashMap<PoolId, usize> = FxHashMap::default();
        for (id, vitals, _) in &reading.handlers {
            let Some(entry) = self.handlers.get(id) else { continue };
            let largest = used.entry(entry.pool).or_default();
            *largest = vitals.memory_bytes.max(*largest);
        }
        let mut unused = HashMap::new();
        for (id, pool) in &self.pools.by_id {
            let (limit, namespace) =
                (pool.deployed.action.limits.memory_bytes(), &pool.deployed.source.namespace);
            *unused.entry(namespace.clone()).or_default() +=
                limit.saturating_sub(used.get(id).copied().unwrap_or(0));
        }
        if let Some(sink) = &self.services.unused_memory {
            sink(unused);
        }
    }

    /// Over the budget, spare handlers go first, and then idle pools, least recently called first.
    pub(super) fn apply_memory_reading(&mut self, reading: &MemoryReading) {
        (self.housekeeping.is_measuring, self.housekeeping.last_measured) = (false, self.now);
        for &(id, vitals, files) in &reading.handlers {
            self.enforce_memory_limit(id, vitals.memory_bytes);
            if leftovers::are_excessive(vitals.zombies, files) {
                self.policy.replace(id);
            }
        }
        self.offer_unused_memory(reading);
        let mut excess =
            reading.pools.values().sum::<usize>().saturating_sub(self.housekeeping.budget_bytes);
        if excess == 0 {
            return;
        }
        self.housekeeping.is_stale = true;
        if self.policy.shrink(true) {
            return;
        }
        let mut by_age: Vec<_> =
            self.pools.by_id.iter().map(|(&id, pool)| (pool.last_called, id)).collect();
        by_age.sort_unstable();
        for (_, id) in by_age {
            if excess > 0 && self.unload(id) {
                excess = excess.saturating_sub(reading.pools.get(&id).copied().unwrap_or(0));
            }
        }
    }
}

fn measure(processes: &[(PoolId, Option<HandlerId>, Pid)], budget_bytes: usize) -> MemoryReading {
    let mut reading = MemoryReading::default();
    let mut upper_bound = 0;
    for &(_, handler, pid) in processes {
        let files = Usage::of(pid);
        // A template's descendants are its handlers, which are counted on their own.
        let measured = handler.map(|id| (id, procfs::vitals(pid), files));
        upper_bound += files.bytes
            + measured.map_or_else(|| procfs::own_bytes(pid), |(_, it, _)| it.memory_bytes);
        reading.handlers.extend(measured);
    }
    if upper_bound > budget_bytes {
        for &(pool, _, pid) in processes {
            *reading.pools.entry(pool).or_default() +=
                procfs::proportional_bytes(pid) + Usage::of(pid).bytes;
        }
    }
    reading
}
