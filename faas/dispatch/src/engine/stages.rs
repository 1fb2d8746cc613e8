//! Stages of workflows that speculate, and the files that their handlers keep.
//!
//! In order, the stages of a lone run use one handler for each action, and so each sees the files
//! that the last left. An early stage has another handler, with other files. So the first time that
//! an action is seen to keep files, its early stages are squashed and it runs in order from then on.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use faas_sandbox::procfs;
use faas_speculation::Turn;
use faas_types::deployed::Deployed;

use super::shard::Shard;
use crate::call::Call;
use crate::policy::{CallId, HandlerId};

#[derive(Debug, Default)]
pub(super) struct Stages {
    /// Stages that may be waiting for a handler.
    pub(super) waiting: Vec<CallId>,
    /// Handlers whose stage began before its turn, until that is settled.
    pub(super) early: Vec<HandlerId>,
}

impl Stages {
    /// Call this before the stage is checked for a squash, so that a later one wakes the shard.
    pub(super) fn note_waiting(&mut self, call: CallId, shard: &Shard) {
        self.waiting.push(call);
        shard.port().has_stages.store(true, SeqCst);
    }

    /// Checks whether a stage whose turn has come shares files. `early` is its early run, if any.
    pub(super) fn check_files(&self, shard: &Shard, action: &Deployed, early: Option<&Arc<Turn>>) {
        let ordinary = shard.pools.of(action).and_then(|pool| shard.policy.next_handler(pool));
        let mut ahead = self.early.iter().filter_map(|&id| shard.handlers.get(id));
        let ahead = early
            .and_then(|turn| ahead.find(|it| it.turn().is_some_and(|it| Arc::ptr_eq(&it, turn))));
        // The effect filter sees a file being opened, but not being read.
        let filters = shard.node.services.filters.as_ref();
        let folders = filters.and_then(|it| it.shared_folders.as_deref()).unwrap_or_default();
        let reads_shared_file = |pid| procfs::reads_a_file_in(pid, folders);
        if ordinary.and_then(|id| shard.handlers.get(id)).is_some_and(|it| it.has_changed_files())
            || ahead.is_some_and(|it| it.has_changed_files() || reads_shared_file(it.pid()))
        {
            action.note_kept_files();
        }
    }
}

/// Moves an idle filtered handler to the pool of `call`, whose next call will find its files.
pub(super) fn move_to_pool_of(shard: &mut Shard, id: HandlerId, call: &Call) {
    let (pool, _) = shard.pool_for(call);
    if shard.policy.transfer(id, pool) {
        let entry = shard.handlers.entry(id);
        let old = shard.pools.by_id.get(&std::mem::replace(&mut entry.pool, pool));
        entry.foreign_template = old.map(|it| Arc::clone(&it.loaded.template));
        shard.pools.apply_core_cap(pool, &mut entry.handler, &shard.cores);
    }
}

/// Notes that a stage's action leaves files, and returns the call as it would have been made
/// without speculation.
pub(super) fn as_ordinary(call: &Call) -> Option<Call> {
    call.action.note_kept_files();
    // A trial has pools of its own.
    let action = call.action.unfiltered.clone().filter(|_| call.context.trial.is_none())?;
    Some(Call::new(call.id, action, call.payload.clone(), call.context.clone()))
}
