//! How long a workload has run, and has waited for a core, between two rounds.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use manx_host::thread::{self, Schedstat, Tid};
use manx_types::CoreId;

use crate::harvest::tracker::ThreadTracker;

#[derive(Debug, Default)]
pub(crate) struct Meter {
    totals: BTreeMap<(Tid, u64), Schedstat>,
    read_at: Option<Instant>,
    interval: Duration,
    /// Whether each thread's wait counts, and how long it has run or waited. The busiest is last.
    ranking: Vec<(bool, u64, Tid)>,
    /// A thread's running time is attributed to the core that it was last on.
    pub running_ns: BTreeMap<CoreId, u64>,
    /// The sum of every reading's `running_ns`.
    pub total_ns: u64,
    /// For a virtual machine, `waiting_ns` and `turns` count only its vCPUs.
    pub waiting_ns: u64,
    pub turns: u64,
}

impl Meter {
    pub fn read(&mut self, tracker: &ThreadTracker) {
        let before = std::mem::take(self);
        self.read_at = Some(Instant::now());
        self.interval = before.read_at.map_or(Duration::ZERO, |then| then.elapsed());
        let is_vm = tracker.vcpus() > 0;
        for thread in tracker.threads.values() {
            let Some(now) = thread::usage(thread.tid) else { continue };
            let key = (thread.tid, thread.start_ticks);
            let then = before.totals.get(&key).unwrap_or(&now);
            let ran_ns = now.sum_exec_runtime.saturating_sub(then.sum_exec_runtime);
            let waited_ns = now.run_delay.saturating_sub(then.run_delay);
            *self.running_ns.entry(thread.last_core).or_default() += ran_ns;
            // A Primary's own background threads expect to wait.
            let counts = (thread.is_vcpu || !is_vm) && thread.class.policy != libc::SCHED_IDLE;
            if counts {
                self.waiting_ns += waited_ns;
                self.turns += now.pcount.saturating_sub(then.pcount);
            }
            self.ranking.push((counts, ran_ns + waited_ns, thread.tid));
            self.totals.insert(key, now);
        }
        self.ranking.sort_unstable();
        self.total_ns = before.total_ns + self.running_ns.values().sum::<u64>();
    }

    /// The threads that have run or waited most. Background threads are left out, unless there are
    /// no others.
    pub fn busiest(&self, count: usize) -> Vec<Tid> {
        let best = self.ranking.last().map(|&(counts, ..)| counts);
        let alike = self.ranking.iter().rev().take_while(|(counts, ..)| Some(*counts) == best);
        alike.take(count).map(|&(.., tid)| tid).collect()
    }

    pub fn cores_used(&self) -> f64 {
        let ran = Duration::from_nanos(self.running_ns.values().sum());
        if self.interval.is_zero() { 0.0 } else { ran.div_duration_f64(self.interval) }
    }
}
