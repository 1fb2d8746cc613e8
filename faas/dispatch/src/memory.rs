//! Measures the node's function processes after calls have run, and keeps them within the budget.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use faas_sandbox::files::Usage;
use faas_sandbox::procfs::{self, Vitals};
use faas_types::deployed::Deployed;
use nix::unistd::Pid;
use rustc_hash::FxHashMap;

use crate::engine::Engine;
use crate::engine::node::Node;
use crate::handler::leftovers;
use crate::policy::{HandlerId, PoolId};

const INTERVAL: Duration = Duration::from_secs(1);

struct MeasuredHandler {
    id: HandlerId,
    pid: Pid,
    vitals: Vitals,
    files: Usage,
}

struct MeasuredPool {
    shard: usize,
    id: PoolId,
    action: Arc<Deployed>,
    last_called: Duration,
    template: Option<Pid>,
    handlers: Vec<MeasuredHandler>,
    /// Left at zero when a quicker upper bound shows that the budget holds.
    bytes: usize,
}

pub(crate) async fn keep_within_budget(node: Arc<Node>) {
    let budget_bytes = node.config.functions.memory_budget_bytes();
    loop {
        node.memory_changed.notified().await;
        let mut pools = Vec::new();
        for shard in &node.shards {
            pools.extend(shard.inbox.ask(|engine| list(engine)).await.unwrap_or_default());
        }
        let measured = tokio::task::spawn_blocking(move || measure(pools, budget_bytes));
        let Ok(mut pools) = measured.await else { return };
        offer_unused(&node, &pools);
        check_handlers(&node, &mut pools);
        let excess =
            pools.iter().map(|pool| pool.bytes).sum::<usize>().saturating_sub(budget_bytes);
        if excess > 0 {
            node.memory_changed.notify_one();
            free(&node, pools, excess).await;
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

fn list(engine: &Engine) -> Vec<MeasuredPool> {
    let shard = &engine.scheduler.shard;
    let mut handlers = FxHashMap::<PoolId, Vec<_>>::default();
    for (&id, entry) in &shard.handlers.by_id {
        let (pid, (vitals, files)) = (entry.handler.pid(), Default::default());
        handlers.entry(entry.pool).or_default().push(MeasuredHandler { id, pid, vitals, files });
    }
    let pools = shard.pools.by_id.iter().map(|(&id, pool)| MeasuredPool {
        shard: shard.number,
        id,
        action: Arc::clone(&pool.deployed),
        last_called: pool.last_called,
        template: pool.template_pid(),
        handlers: handlers.remove(&id).unwrap_or_default(),
        bytes: 0,
    });
    pools.collect()
}

fn measure(mut pools: Vec<MeasuredPool>, budget_bytes: usize) -> Vec<MeasuredPool> {
    let mut upper_bound = 0;
    for pool in &mut pools {
        // A template's descendants are its handlers, which are counted on their own.
        upper_bound += pool.template.map_or(0, |pid| procfs::own_bytes(pid) + Usage::of(pid).bytes);
        for handler in &mut pool.handlers {
            (handler.vitals, handler.files) = (procfs::vitals(handler.pid), Usage::of(handler.pid));
            upper_bound += handler.vitals.memory_bytes + handler.files.bytes;
        }
    }
    for pool in pools.iter_mut().filter(|_| upper_bound > budget_bytes) {
        let pids = pool.template.into_iter().chain(pool.handlers.iter().map(|it| it.pid));
        pool.bytes = pids.map(|pid| procfs::proportional_bytes(pid) + Usage::of(pid).bytes).sum();
    }
    pools
}

/// Reports, by namespace, the part of each action's limit that its largest handler leaves unused.
fn offer_unused(node: &Node, pools: &[MeasuredPool]) {
    let mut largest = FxHashMap::<PoolId, (&Deployed, usize)>::default();
    for pool in pools {
        let (_, used) = largest.entry(pool.id).or_insert((&pool.action, 0));
        *used = pool.handlers.iter().map(|it| it.vitals.memory_bytes).fold(*used, usize::max);
    }
    let mut unused = HashMap::new();
    for (action, used) in largest.into_values() {
        *unused.entry(action.source.namespace.clone()).or_default() +=
            action.action.limits.memory_bytes().saturating_sub(used);
    }
    if let Some(sink) = &node.services.unused_memory {
        sink(unused);
    }
}

/// Ends the handlers that are over their limit, and replaces those that hold too many leftovers.
fn check_handlers(node: &Node, pools: &mut [MeasuredPool]) {
    for pool in pools {
        for MeasuredHandler { id, vitals, files, .. } in pool.handlers.drain(..) {
            let is_cluttered = leftovers::are_excessive(vitals.zombies, files);
            if is_cluttered || vitals.memory_bytes > pool.action.action.limits.memory_bytes() {
                node.shards[pool.shard].inbox.run(move |Engine { scheduler, .. }| {
                    scheduler.enforce_memory_limit(id, vitals.memory_bytes);
                    is_cluttered.then(|| scheduler.shard.policy.replace(id));
                });
            }
        }
    }
}

/// Spare handlers go first, and then idle pools, least recently called first.
async fn free(node: &Node, mut pools: Vec<MeasuredPool>, mut excess_bytes: usize) {
    let mut has_shrunk = false;
    for shard in &node.shards {
        let shrunk = shard.inbox.ask(|engine| engine.scheduler.shard.policy.shrink(true));
        has_shrunk |= shrunk.await == Some(true);
    }
    pools.sort_unstable_by_key(|pool| pool.last_called);
    for MeasuredPool { shard, id, bytes, .. } in pools {
        if has_shrunk || excess_bytes == 0 {
            return;
        }
        let unloaded =
            node.shards[shard].inbox.ask(move |engine| engine.scheduler.shard.unload(id));
        if unloaded.await == Some(true) {
            excess_bytes = excess_bytes.saturating_sub(bytes);
        }
    }
}
