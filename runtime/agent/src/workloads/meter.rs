//! How long a workload has run, and has waited for a core, between two rounds.

use std::collections::BTreeMap;

use manx_host::thread::{self, Schedstat, Tid};
use manx_types::CoreId;

use crate::harvest::tracker::ThreadTracker;

#[derive(Debug, Default)]
pub(crate) struct Meter {
    totals: BTreeMap<(Tid, u64), Schedstat>,
    /// A thread's running time is attributed to the core that it was last on.
    pub running_ns: BTreeMap<CoreId, u64>,
    /// For a virtual machine, `waiting_ns` and `turns` count only its vCPUs.
    pub waiting_ns: u64,
    pub turns: u64,
}

impl Meter {
    pub fn read(&mut self, tracker: &ThreadTracker) {
        let before = std::mem::take(self).totals;
        let is_vm = tracker.vcpus() > 0;
        for thread in tracker.threads.values() {
            let Some(now) = thread::usage(thread.tid) else { continue };
            let key = (thread.tid, thread.start_ticks);
            self.totals.insert(key, now.clone());
            let Some(then) = before.get(&key) else { continue };
            *self.running_ns.entry(thread.last_core).or_default() +=
                now.sum_exec_runtime.saturating_sub(then.sum_exec_runtime);
            // A Primary's own background threads expect to wait.
            if (thread.is_vcpu || !is_vm) && thread.class.policy != libc::SCHED_IDLE {
                self.waiting_ns += now.run_delay.saturating_sub(then.run_delay);
                self.turns += now.pcount.saturating_sub(then.pcount);
            }
        }
    }
}
