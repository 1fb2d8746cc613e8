//! Reports loaded functions to the agent, and reads their cache tiles and manx_tile's events.

use std::sync::Weak;
use std::time::Duration;

use faas_types::action::Exec;
use manx_host::tile_device::{Event, TileDevice};
use manx_policy::tiles::states::StatesTable;
use manx_protocol::messages::cache::FunctionReport;
use manx_types::CoreId;
use manx_types::caches::Caches;
use rustc_hash::FxHashMap;

use super::Engine;
use super::pools::Pool;
use crate::policy::{Policy, PoolId};

/// How many handlers a report names. The agent finds the rest as their template's descendants.
const NAMED_HANDLERS: usize = 4;
const REVISION_DIGITS: usize = 16;
/// The most recently called are reported, which keeps a request within the agent's limit.
const MAX_REPORTED: usize = 2048;

#[derive(Debug, Default)]
pub(super) struct TileModule {
    device: Weak<TileDevice>,
    /// The module's thread ids match ours only if the agent is in our pid namespace.
    knows_our_pids: bool,
    /// For each core, the version of its table and the number of its next event.
    seen: FxHashMap<CoreId, (u32, u64)>,
    events: Vec<Event>,
}

pub(super) fn follow_warmth(policy: &mut Policy, caches: &Caches) {
    let leader = |core| caches.l2_of(CoreId(core)).1.iter().next().unwrap_or(CoreId(core));
    let count = caches.cores().iter().last().map_or(0, |core| core.0 + 1);
    policy.follow_warmth((0..count).map(leader).collect(), caches.l2_ways());
}

fn report(id: PoolId, pool: &Pool, handlers: &[i32]) -> Option<FunctionReport> {
    let action = &pool.deployed.action;
    let Exec::Program(program) = &action.exec else { return None };
    let template = pool.template.pid().map(|pid| pid.as_raw());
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

impl Engine {
    fn reports(&self) -> Vec<FunctionReport> {
        let mut entries = Vec::from_iter(&self.handlers);
        entries.sort_unstable_by_key(|&(&id, _)| id);
        let mut handlers = FxHashMap::<PoolId, Vec<i32>>::default();
        for (_, entry) in entries {
            handlers.entry(entry.pool).or_default().push(entry.handler.pid().as_raw());
        }
        let mut pools = Vec::from_iter(&self.pools.by_id);
        pools.sort_unstable_by_key(|(_, pool)| std::cmp::Reverse(pool.last_called));
        pools.truncate(MAX_REPORTED);
        pools.sort_unstable_by_key(|&(&id, _)| id);
        let handlers = |id| handlers.get(id).map_or(&[][..], Vec::as_slice);
        pools.into_iter().filter_map(|(id, pool)| report(*id, pool, handlers(id))).collect()
    }

    pub(super) fn renew_tiles(&mut self) {
        let tiles = self.services.allocator.tile(&|| self.reports());
        let first_function =
            (tiles.module.strong_count() > 0).then_some(tiles.tiling.first_function);
        self.policy.set_tiles(&tiles.tiling.l2_ways, first_function);
        if !self.module.device.ptr_eq(&tiles.module) {
            let knows_our_pids = tiles.tiling.server() == std::process::id();
            self.module =
                TileModule { device: tiles.module, knows_our_pids, ..TileModule::default() };
        }
    }

    /// Brings the policy's tables up to date, and looks into waits that handlers did not announce.
    pub(super) fn read_module(&mut self) {
        let Some(device) = self.module.device.upgrade() else { return };
        let mut events = std::mem::take(&mut self.module.events);
        for &core in &self.cores {
            let (version, next_event) = self.module.seen.entry(core).or_insert((1, 0));
            if let Some((ways, entries)) = device.table(core, version) {
                let table = StatesTable::with_entries(ways, entries);
                self.policy.set_table(core, table);
            }
            if self.is_watching && self.module.knows_our_pids {
                device.events(core, next_event, &mut events);
            }
        }
        if !events.is_empty() {
            events.sort_unstable_by_key(|event| (event.tid, event.time_ns));
            self.follow_events(&events);
            events.clear();
        }
        self.module.events = events;
    }

    /// `events` are in order of thread and then of time.
    fn follow_events(&mut self, events: &[Event]) {
        let has_news = |id: &_| {
            let entry = &self.handlers[id];
            let pid = entry.handler.pid().as_raw();
            let latest = events[..events.partition_point(|event| event.tid <= pid)].last();
            latest.is_some_and(|event| {
                event.tid == pid
                    && Duration::from_nanos(event.time_ns) > entry.changed_at
                    && event.is_block() != entry.is_blocked
                    && entry.handler.is_unexplained()
            })
        };
        // One thread may block while its process works on, so an event only prompts a check.
        for id in Vec::from_iter(self.busy.iter().copied().filter(has_news)) {
            self.examine(id);
        }
    }
}
