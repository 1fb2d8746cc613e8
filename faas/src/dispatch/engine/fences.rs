//! Keeps the handlers of an action with `max-cores` on that many cores.
//!
//! The policy only counts calls. This also holds their threads and subprocesses.

use manx_host::{process, scheduling};
use manx_types::CoreId;
use nix::unistd::Pid;

use super::Engine;
use crate::dispatch::handler::Handler;
use crate::dispatch::policy::PoolId;

fn enclose(handler: &mut Handler, fence: Vec<CoreId>) {
    // An import may have started threads.
    let threads =
        if fence.is_empty() { Vec::new() } else { process::threads_of(handler.pid().as_raw()) };
    for thread in threads.into_iter().map(Pid::from_raw) {
        let _ = scheduling::confine(thread, &fence);
    }
    handler.fence = fence;
}

impl Engine {
    /// A pool that has none yet takes the cores that are in the fewest other fences.
    fn fence_of(&mut self, id: PoolId) -> Vec<CoreId> {
        let pool = self.pools.by_id.get(&id);
        let Some((pool, cap)) = pool.zip(pool.and_then(|it| it.deployed.caps.cores)) else {
            return Vec::new();
        };
        if pool.fence.is_empty() {
            let (mut cores, pools) = (self.cores.clone(), self.pools.by_id.values());
            cores.sort_by_cached_key(|core| {
                pools.clone().filter(|it| it.fence.contains(core)).count()
            });
            cores.truncate(cap.get().into());
            self.pool(id).fence = cores;
        }
        self.pool(id).fence.clone()
    }

    pub(super) fn fence(&mut self, pool: PoolId, handler: &mut Handler) {
        enclose(handler, self.fence_of(pool));
    }

    /// For when the node's cores have changed.
    pub(super) fn move_fences(&mut self) {
        self.pools.by_id.values_mut().for_each(|pool| pool.fence.clear());
        let mut members = std::mem::take(&mut self.members);
        for member in members.values_mut() {
            self.fence(member.pool, &mut member.handler);
            member.handler.unpin(&self.cores);
        }
        self.members = members;
    }
}
