//! A cell's cgroup, whose limits follow the number of processes that the server has put in it.
//!
//! A cgroup for each handler would be exact, but on cgroup v2 every fork would then wait
//! milliseconds for the kernel to move it.

use std::sync::Arc;
use std::time::Duration;

use manx_host::cgroup::CgroupError;
use manx_host::limit_group::{LimitGroup, LimitTree};
use parking_lot::Mutex;

use crate::config;

/// Each handler has its memory limit once for its memory, and once more for its files.
const SHARES_PER_SEAT: usize = 2;
/// Killed processes have given their memory back by then.
const SHRINK_DELAY: Duration = Duration::from_secs(1);
const REMOVAL_INTERVAL: Duration = Duration::from_millis(50);
const REMOVAL_TRIES: usize = 200;

#[derive(Debug, Default)]
struct Ledger {
    share_bytes: usize,
    seats: usize,
    /// How many seats the limits are set for.
    capacity: usize,
    is_shrinking: bool,
    explained_kills: u64,
}

#[derive(Debug)]
pub(super) struct Allowance {
    group: Arc<LimitGroup>,
    settings: config::Sandbox,
    ledger: Mutex<Ledger>,
}

/// One process's share, given back when it is dropped.
#[derive(Debug)]
pub(super) struct Seat(Arc<Allowance>);

impl Allowance {
    pub(super) fn create(
        tree: &LimitTree,
        settings: &config::Sandbox,
    ) -> Result<Arc<Self>, CgroupError> {
        Ok(Arc::new(Self {
            group: tree.create()?.into(),
            settings: settings.clone(),
            ledger: Mutex::default(),
        }))
    }

    pub(super) fn group(&self) -> &LimitGroup {
        &self.group
    }

    pub(super) fn set_share(&self, bytes: usize) {
        self.ledger.lock().share_bytes = bytes;
    }

    pub(super) fn seat(self: &Arc<Self>) -> Result<Seat, CgroupError> {
        let mut ledger = self.ledger.lock();
        if ledger.seats >= ledger.capacity {
            self.resize(&mut ledger, 1)?;
        }
        ledger.seats += 1;
        Ok(Seat(Arc::clone(self)))
    }

    fn resize(&self, ledger: &mut Ledger, newcomers: usize) -> Result<(), CgroupError> {
        let capacity = (ledger.seats + newcomers).max(1);
        if capacity != ledger.capacity {
            let bytes = ledger.share_bytes * SHARES_PER_SEAT * capacity;
            // The template is the one more.
            self.group.limit(bytes, self.settings.tasks_for(capacity + 1))?;
            ledger.capacity = capacity;
        }
        Ok(())
    }
}

impl Seat {
    /// The limit, once for each process of the cell that the kernel has killed over memory.
    pub(super) fn take_memory_kill(&self) -> Option<usize> {
        let mut ledger = self.0.ledger.lock();
        let is_unexplained = self.0.group.memory_kills() > ledger.explained_kills;
        ledger.explained_kills += u64::from(is_unexplained);
        is_unexplained.then_some(ledger.share_bytes)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut ledger = self.0.ledger.lock();
        ledger.seats -= 1;
        if ledger.capacity > 1 && !std::mem::replace(&mut ledger.is_shrinking, true) {
            let allowance = Arc::downgrade(&self.0);
            tokio::spawn(async move {
                tokio::time::sleep(SHRINK_DELAY).await;
                let Some(allowance) = allowance.upgrade() else { return };
                let mut ledger = allowance.ledger.lock();
                ledger.is_shrinking = false;
                // Cgroup v1 refuses a limit below what is in use. The next change tries again.
                let _ = allowance.resize(&mut ledger, 0);
            });
        }
    }
}

impl Drop for Allowance {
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
