//! Finds the actions whose calls leave files for later ones, and keeps those from running early.
//!
//! In order, the stages of a lone run use one handler for each action, and so each sees the files
//! that the last left. An early stage has another handler, with other files. So the first time that
//! an action is seen to keep files, its early stages are squashed and it runs in order from then on.

use std::path::PathBuf;
use std::sync::Arc;

use faas_sandbox::procfs;
use faas_speculation::Turn;
use faas_types::deployed::Deployed;

use super::Engine;
use crate::call::Call;
use crate::policy::HandlerId;

impl Engine {
    /// Checks whether a stage whose turn has come shares files. `early` is its early run, if any.
    pub(super) fn check_files(&self, action: &Deployed, early: Option<&Arc<Turn>>) {
        let handler = |id| &self.handlers[&id].handler;
        let ordinary = self.pools.of(action).and_then(|pool| self.policy.next_handler(pool));
        let mut ahead = self.early.iter().filter_map(|id| Some(&self.handlers.get(id)?.handler));
        let ahead = early
            .and_then(|turn| ahead.find(|it| it.turn().is_some_and(|it| Arc::ptr_eq(&it, turn))));
        // The effect filter sees a file being opened, but not being read.
        let reads_shared_file = |pid| procfs::reads_a_file_in(pid, self.shared_folders());
        if ordinary.is_some_and(|id| handler(id).has_changed_files())
            || ahead.is_some_and(|it| it.has_changed_files() || reads_shared_file(it.pid()))
        {
            action.note_kept_files();
        }
    }

    fn shared_folders(&self) -> &[PathBuf] {
        let filters = self.services.filters.as_ref();
        filters.and_then(|it| it.shared_folders.as_deref()).unwrap_or_default()
    }

    /// Moves an idle filtered handler to the pool of `call`, whose next call will find its files.
    pub(super) fn move_to_pool_of(&mut self, id: HandlerId, call: &Call) {
        let pool = self.pool_for(call);
        if !self.policy.transfer(id, pool) {
            return;
        }
        let Some(mut entry) = self.handlers.remove(&id) else { return };
        let old = std::mem::replace(&mut entry.pool, pool);
        entry.foreign_template = self.pools.by_id.get(&old).map(|it| Arc::clone(&it.template));
        self.apply_core_cap(pool, &mut entry.handler);
        self.handlers.insert(id, entry);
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
