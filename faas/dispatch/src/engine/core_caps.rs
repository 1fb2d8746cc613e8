//! Keeps the handlers of an action with `max-cores` on that many cores.
//!
//! The policy only counts calls. This also holds their threads and subprocesses.

use manx_host::{process, scheduling};
use manx_types::CoreId;
use nix::unistd::Pid;

use super::Engine;
use crate::handler::Handler;
use crate::policy::PoolId;

fn confine(handler: &mut Handler, allowed_cores: Vec<CoreId>) {
    // An import may have started threads.
    if !allowed_cores.is_empty() {
        for thread in process::threads_of(handler.pid().as_raw()) {
            let _ = scheduling::confine(Pid::from_raw(thread), &allowed_cores);
        }
    }
    handler.allowed_cores = allowed_cores;
}

impl Engine {
    /// A capped pool that has no cores yet takes those that the fewest other capped pools have.
    fn allowed_cores(&mut self, id: PoolId) -> Vec<CoreId> {
        let pool = self.pools.by_id.get(&id);
        let Some((pool, cap)) = pool.zip(pool.and_then(|it| it.deployed.caps.cores)) else {
            return Vec::new();
        };
        if pool.allowed_cores.is_empty() {
            let (mut cores, pools) = (self.cores.clone(), self.pools.by_id.values());
            cores.sort_by_cached_key(|core| {
                pools.clone().filter(|it| it.allowed_cores.contains(core)).count()
            });
            cores.truncate(cap.get().into());
            self.pool(id).allowed_cores = cores;
        }
        self.pool(id).allowed_cores.clone()
    }

    pub(super) fn apply_core_cap(&mut self, pool: PoolId, handler: &mut Handler) {
        confine(handler, self.allowed_cores(pool));
    }

    /// Chooses every capped pool's cores again, after the node's cores have changed.
    pub(super) fn renew_core_caps(&mut self) {
        self.pools.by_id.values_mut().for_each(|pool| pool.allowed_cores.clear());
        let mut entries = std::mem::take(&mut self.handlers);
        for entry in entries.values_mut() {
            self.apply_core_cap(entry.pool, &mut entry.handler);
            entry.handler.unpin(&self.cores);
        }
        self.handlers = entries;
    }
}
