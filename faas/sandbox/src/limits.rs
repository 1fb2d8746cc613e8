//! A cell's cgroup, whose limits follow the number of processes that the server has put in it.
//!
//! A cgroup for each handler would be exact, but on cgroup v2 every fork would then wait
//! milliseconds for the kernel to move it.

use std::sync::Arc;
use std::time::Duration;

use manx_host::cgroup::CgroupError;
use manx_host::limit_group::{LimitGroup, LimitTree};
use parking_lot::Mutex;

/// Each handler has its memory limit once for its memory, and once more for its files.
const SHARES_PER_PROCESS: usize = 2;
/// Limits shrink this long after a process goes, by when it has given its memory back.
const SHRINK_DELAY: Duration = Duration::from_secs(1);
const REMOVAL_INTERVAL: Duration = Duration::from_millis(50);
const REMOVAL_TRIES: usize = 200;

#[derive(Debug, Default)]
struct LimitState {
    share_bytes: usize,
    slots: usize,
    /// How many slots the limits are set for.
    capacity: usize,
    is_shrinking: bool,
    explained_kills: u64,
}

#[derive(Debug)]
pub(super) struct CellLimits {
    group: Arc<LimitGroup>,
    settings: faas_config::Sandbox,
    state: Mutex<LimitState>,
}

/// One process's share, given back when it is dropped.
#[derive(Debug)]
pub(super) struct ProcessSlot(Arc<CellLimits>);

impl CellLimits {
    pub(super) fn create(
        tree: &LimitTree,
        settings: &faas_config::Sandbox,
    ) -> Result<Arc<Self>, CgroupError> {
        let group = tree.create()?.into();
        Ok(Arc::new(Self { group, settings: settings.clone(), state: Mutex::default() }))
    }

    pub(super) fn group(&self) -> &LimitGroup {
        &self.group
    }

    pub(super) fn set_share(&self, bytes: usize) {
        self.state.lock().share_bytes = bytes;
    }

    pub(super) fn slot(self: &Arc<Self>) -> Result<ProcessSlot, CgroupError> {
        let mut state = self.state.lock();
        if state.slots >= state.capacity {
            self.resize(&mut state, 1)?;
        }
        state.slots += 1;
        Ok(ProcessSlot(Arc::clone(self)))
    }

    fn resize(&self, state: &mut LimitState, added: usize) -> Result<(), CgroupError> {
        let capacity = (state.slots + added).max(1);
        if capacity != state.capacity {
            let bytes = state.share_bytes * SHARES_PER_PROCESS * capacity;
            // The extra process is the template.
            self.group.limit(bytes, self.settings.tasks_for(capacity + 1))?;
            state.capacity = capacity;
        }
        Ok(())
    }
}

impl ProcessSlot {
    /// Returns the memory limit if there is an out-of-memory kill that no process has yet claimed.
    pub(super) fn take_memory_kill(&self) -> Option<usize> {
        let mut state = self.0.state.lock();
        let is_unexplained = self.0.group.memory_kills() > state.explained_kills;
        state.explained_kills += u64::from(is_unexplained);
        is_unexplained.then_some(state.share_bytes)
    }
}

impl Drop for ProcessSlot {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.slots -= 1;
        if state.capacity > 1 && !std::mem::replace(&mut state.is_shrinking, true) {
            let limits = Arc::downgrade(&self.0);
            tokio::spawn(async move {
                tokio::time::sleep(SHRINK_DELAY).await;
                let Some(limits) = limits.upgrade() else { return };
                let mut state = limits.state.lock();
                state.is_shrinking = false;
                // Cgroup v1 refuses a limit below what is in use. The next change tries again.
                let _ = limits.resize(&mut state, 0);
            });
        }
    }
}

impl Drop for CellLimits {
    fn drop(&mut self) {
        let group = Arc::clone(&self.group);
        tokio::spawn(async move {
            for _ in 0..REMOVAL_TRIES {
                tokio::time::sleep(REMOVAL_INTERVAL).await;
                let group = Arc::clone(&group);
                if tokio::task::spawn_blocking(move || group.remove()).await.unwrap_or(true) {
                    return;
                }
            }
        });
    }
}
