//! How much a workload has run, and waited to, between two looks.

use std::collections::BTreeMap;

use manx_host::thread::{self, Tid, Usage};
use manx_types::CoreId;

use crate::harvest::tracker::ThreadTracker;


#[derive(Debug, Default)]
pub(super) struct Meter {
    totals: BTreeMap<(Tid, u64), Usage>,
    /// A thread's time is put down to the core that it was last on.
    pub running_ns: BTreeMap<CoreId, u64>,
    /// These two count a virtual machine's vCPUs alone.
    pub waiting_ns: u64,
    pub turns: u64,
}

impl Meter {
    pub fn read(&mut self, custody: &ThreadTracker) {
        let before = std::mem::take(self).totals;
        let is_vm = custody.vcpus() > 0;
        for thread in custody.threads.values() {
            let Some(now) = thread::usage(thread.tid) else { continue };
            let key = (thread.tid, thread.start_ticks);
            self.totals.insert(key, now);
            let Some(then) = before.get(&key) else { continue };
            *self.running_ns.entry(thread.last_core).or_default() +=
                now.running_ns.saturating_sub(then.running_ns);
            // A Primary's own background threads expect to wait.
            if (thread.is_vcpu || !is_vm) && thread.class.policy != libc::SCHED_IDLE {
                self.waiting_ns += now.waiting_ns.saturating_sub(then.waiting_ns);
                self.turns += now.turns.saturating_sub(then.turns);
            }
        }
    }
}
