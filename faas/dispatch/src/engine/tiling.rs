//! Reports loaded functions to the agent, and reads their cache tiles and manx_tile's events.

use std::sync::Weak;
use std::time::Duration;

use faas_types::action::Exec;
use manx_host::tile_device::{Event, TileDevice};
use manx_policy::tiles::states::StatesTable;
use manx_protocol::messages::cache::FunctionReport;
use manx_types::CoreId;
use rustc_hash::FxHashMap;

use super::pools::Pool;
use super::scheduler::Scheduler;
use super::shard::Shard;
use crate::policy::PoolId;

/// How many handlers a report names. The agent finds the rest as their template's descendants.
const NAMED_HANDLERS: usize = 4;
const REVISION_DIGITS: usize = 16;
/// The most recently called are reported, which keeps a request within the agent's limit.
const MAX_REPORTED: usize = 2048;
/// How many cores' tables and events are read in one turn.
const CORES_PER_TURN: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Tiles {
    device: Weak<TileDevice>,
    /// The module's thread ids match ours only if the agent is in our pid namespace.
    knows_our_pids: bool,
    /// For each core, the version of its table and the number of its next event.
    seen: FxHashMap<CoreId, (u32, u64)>,
    /// The number of the core at which the next turn begins.
    next_core: usize,
    events: Vec<Event>,
}

fn report(id: PoolId, pool: &Pool, handlers: &[i32]) -> Option<FunctionReport> {
    let action = Some(&pool.deployed.action).filter(|_| pool.is_home)?;
    let Exec::Program(program) = &action.exec else { return None };
    let template = pool.template_pid().map(|pid| pid.as_raw());
    // An action that shares no import has no template to find them by.
    let named = if template.is_some() { NAMED_HANDLERS } else { usize::MAX };
    Some(FunctionReport {
        id: id.function(),
        name: action.full_name().to_string(),
        revision: program.code.as_str().chars().take(REVISION_DIGITS).collect(),
        pids: template.into_iter().chain(handlers.iter().copied().take(named)).collect(),
        calls: pool.calls,
        running_us: pool.running.as_micros().try_into().unwrap_or(u64::MAX),
        tile: pool.deployed.tile,
    })
}

/// Those of every shard. The other shards' are as of their last housekeeping.
fn reports(shard: &Shard) -> Vec<FunctionReport> {
    let mut entries = Vec::from_iter(&shard.handlers.by_id);
    entries.sort_unstable_by_key(|&(&id, _)| id);
    let mut handlers = FxHashMap::<PoolId, Vec<i32>>::default();
    for (_, entry) in entries {
        handlers.entry(entry.pool).or_default().push(entry.handler.pid().as_raw());
    }
    let mut pools = Vec::from_iter(&shard.pools.by_id);
    pools.sort_unstable_by_key(|(_, pool)| std::cmp::Reverse(pool.last_called));
    pools.truncate(MAX_REPORTED / shard.node.shards.len());
    let handlers = |id| handlers.get(id).map_or(&[][..], Vec::as_slice);
    let own = pools.into_iter().filter_map(|(id, pool)| report(*id, pool, handlers(id)));
    *shard.port().reports.lock() = own.collect();
    let mut all = Vec::from_iter(shard.node.shards.iter().flat_map(|it| it.reports.lock().clone()));
    all.sort_unstable_by_key(|report| report.id);
    all
}

impl Tiles {
    pub(super) fn new(Shard { node, policy, .. }: &mut Shard) -> Self {
        if node.config.dispatch.warm_cores {
            let caches = &node.caches;
            let leader = |core| caches.l2_of(CoreId(core)).1.iter().next().unwrap_or(CoreId(core));
            let count = caches.cores().iter().last().map_or(0, |core| core.0 + 1);
            policy.follow_warmth((0..count).map(leader).collect(), caches.l2_ways());
        }
        Self::default()
    }

    pub(super) fn renew(&mut self, shard: &mut Shard) {
        let tiles = shard.node.services.allocator.tile(&|| reports(shard));
        let first_function =
            (tiles.module.strong_count() > 0).then_some(tiles.tiling.first_function);
        shard.policy.set_tiles(&tiles.tiling.l2_ways, first_function);
        if !self.device.ptr_eq(&tiles.module) {
            let knows_our_pids = tiles.tiling.server() == std::process::id();
            *self = Self { device: tiles.module, knows_our_pids, ..Self::default() };
        }
    }

    /// Brings the policy's tables up to date, and looks into waits that handlers did not announce.
    pub(super) fn read_module(&mut self, scheduler: &mut Scheduler) {
        let Some(device) = self.device.upgrade() else { return };
        let shard = &mut scheduler.shard;
        for _ in 0..shard.own_cores.min(CORES_PER_TURN) {
            let Some(core) = shard.policy.core_from(CoreId(self.next_core)) else { break };
            self.next_core = core.0 + 1;
            let (version, next_event) = self.seen.entry(core).or_insert((1, 0));
            if let Some((ways, entries)) = device.table(core, version) {
                shard.policy.set_table(core, StatesTable::with_entries(ways, entries));
            }
            if scheduler.is_watching && self.knows_our_pids {
                device.events(core, next_event, &mut self.events);
            }
        }
        // One thread may block while its process works on, so an event only prompts a check.
        self.events.sort_unstable_by_key(|event| (event.tid, std::cmp::Reverse(event.time_ns)));
        self.events.dedup_by_key(|event| event.tid);
        for event in self.events.drain(..) {
            let handlers = &scheduler.shard.handlers;
            let Some(&id) = handlers.by_pid.get(&event.tid) else { continue };
            let entry = &handlers.by_id[&id];
            if Duration::from_nanos(event.time_ns) > entry.changed_at
                && event.is_block() != entry.is_blocked
                && entry.handler.is_unexplained()
            {
                scheduler.sample(id);
            }
        }
    }
}
