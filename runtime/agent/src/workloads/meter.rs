//! How much a workload runs, where, and how long it waits for a core.
//!
//! The total comes from its cgroup, which also counts processes that ended before the agent saw
//! them. Without a cgroup of its own, it comes from its processes' CPU clocks. The rest comes from
//! a sample of its threads: the busiest ones, and the others in turn. If the samples do not add up
//! to the total, a **sweep** goes through all the threads in larger samples.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use manx_host::cgroup;
use manx_host::clock::uptime_seconds;
use manx_host::thread::{self, Thread, Tid};
use manx_types::{CoreId, CoreSet};

use crate::harvest::tracker::ThreadTracker;

/// A sample has this many of the busiest threads, and this many others.
const BUSIEST: usize = 8;
const IN_TURN: usize = 24;
/// The size of a sample in a sweep. A larger one would hold up the guard's next step.
const SWEPT: usize = 1024;
/// The kernel updates a running thread's time only at a tick, so a rate needs at least this long.
const SHORTEST_SECONDS: f64 = 0.1;
/// Use of under this many cores is not worth searching the threads for.
const NOTABLE_CORES: f64 = 0.05;
/// Reading the CPU clocks of processes with this many threads costs as much as reading a file.
const THREADS_PER_FILE: usize = 100;

/// The emulator's peak is forgotten this slowly, so that its cores do not come and go with bursts.
const PEAK_HALF_LIFE_SECONDS: f64 = 20.0;

/// Running totals, and how fast each grew between the last two readings.
#[derive(Clone, Copy, Debug)]
struct Rates<const N: usize> {
    read_at_seconds: f64,
    totals: [f64; N],
    per_second: [f64; N],
}

impl<const N: usize> Rates<N> {
    /// The first rates are then the means over the thread's life. A very young thread counts as a
    /// little older, so that it has a rate at all.
    fn since_start_of(thread: &Thread, now_seconds: f64) -> Self {
        let read_at_seconds = thread.start_seconds().min(now_seconds - 2.0 * SHORTEST_SECONDS);
        Self { read_at_seconds, totals: [0.0; N], per_second: [0.0; N] }
    }

    fn update(&mut self, totals: [f64; N], now_seconds: f64) {
        let seconds = now_seconds - self.read_at_seconds;
        if seconds >= SHORTEST_SECONDS {
            let rate = |kind: usize| (totals[kind] - self.totals[kind]).max(0.0) / seconds;
            *self = Self {
                read_at_seconds: now_seconds,
                totals,
                per_second: std::array::from_fn(rate),
            };
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct ThreadUse {
    start_ticks: u64,
    /// Seconds of running, seconds of waiting for a core, and turns on a core.
    rates: Rates<3>,
}

/// Where a VM's emulator threads are.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EmulatorMasks {
    /// The cores that the VM has only for them. A thread's waits count only if it keeps to these.
    /// Elsewhere it waits for vCPUs or the system's own work, which restraining Harvest cannot cure.
    pub owned: CoreSet,
    pub pins: CoreSet,
}

#[derive(Debug, Default)]
pub(crate) struct Meter {
    /// A v2 group that holds the workload and nothing else, and its seconds of running.
    group: Option<(PathBuf, Rates<1>)>,
    /// Seconds of running, by process.
    processes: BTreeMap<Tid, Rates<1>>,
    threads: BTreeMap<Tid, ThreadUse>,
    /// The last thread that was sampled in its turn.
    cursor: Tid,
    /// How many threads the present sweep has still to read.
    unswept: usize,
    busiest: Vec<Tid>,
    /// How many cores the threads were using when each was last sampled.
    sampled_cores: f64,
    /// The part of the workload's running that is on each core. A thread counts where it last ran.
    spread: Vec<(CoreId, f64)>,
    /// The cores on which a sampled thread was running or waiting.
    pub runnable_on: CoreSet,
    /// The most cores that a VM's unpinned emulator threads have lately kept busy, and when.
    emulator_peak: (f64, f64),
    /// The mean wait for a core.
    pub delay_seconds: Option<f64>,
    /// The CPU time that it has used since the agent found it, and when that was last added to.
    pub cpu_seconds: f64,
    read_at_seconds: Option<f64>,
}

impl Meter {
    pub fn cores_used(&self) -> f64 {
        if let Some((_, rates)) = &self.group {
            return rates.per_second[0];
        }
        if self.processes.is_empty() {
            // Its threads are part of a process that another workload has, or that none has.
            return self.sampled_cores;
        }
        self.processes.values().map(|rates| rates.per_second[0]).sum()
    }

    pub fn emulator_cores_used(&self) -> f64 {
        self.emulator_peak.0
    }

    /// The share of each core that it uses.
    pub fn shares(&self) -> impl Iterator<Item = (CoreId, f64)> {
        let total = self.cores_used();
        self.spread.iter().map(move |&(core, part)| (core, part * total))
    }

    /// Up to `count` of the threads that run or wait most.
    pub fn busiest(&self, count: usize) -> Vec<Tid> {
        self.busiest.iter().copied().take(count).collect()
    }

    pub fn has_group(&self) -> bool {
        self.group.is_some()
    }

    pub fn set_group(&mut self, group: Option<PathBuf>) {
        if self.group.as_ref().map(|(known, _)| known) == group.as_ref() {
            return;
        }
        let (read_at_seconds, per_second) = (uptime_seconds(), [self.cores_used()]);
        self.group = group.and_then(|group| {
            let totals = [cgroup::cpu_time(&group)?.as_secs_f64()];
            Some((group, Rates { read_at_seconds, totals, per_second }))
        });
    }

    /// The cost of [`Self::read_total`], in files read.
    pub fn cost_of_total(&self) -> usize {
        if self.has_group() {
            return 1;
        }
        1 + self.processes.len() / 8 + self.threads.len() / THREADS_PER_FILE
    }

    pub fn read_total(&mut self) {
        let now = uptime_seconds();
        let seconds = now - *self.read_at_seconds.get_or_insert(now);
        if seconds < SHORTEST_SECONDS {
            return;
        }
        self.read_at_seconds = Some(now);
        if let Some((group, rates)) = &mut self.group {
            match cgroup::cpu_time(group) {
                Some(total) => rates.update([total.as_secs_f64()], now),
                None => self.group = None,
            }
        }
        if self.group.is_none() {
            self.processes.retain(|&pid, rates| {
                let total = thread::process_cpu_time(pid);
                total.inspect(|total| rates.update([total.as_secs_f64()], now)).is_some()
            });
        }
        self.cpu_seconds += self.cores_used() * seconds;
        if !self.is_sweeping() && self.has_lost_track() {
            self.unswept = self.threads.len();
        }
    }

    /// Whether the threads' last samples are far from adding up to the total, so that the busiest
    /// may now be others.
    fn has_lost_track(&self) -> bool {
        let (total, sampled) = (self.cores_used(), self.sampled_cores);
        self.threads.len() > BUSIEST
            && total.max(sampled) > NOTABLE_CORES + 2.0 * total.min(sampled)
    }

    pub fn is_sweeping(&self) -> bool {
        self.unswept > 0
    }

    /// How many threads the next sample has.
    pub fn sample_size(&self) -> usize {
        let limit = BUSIEST + self.unswept.clamp(IN_TURN, SWEPT);
        self.threads.len().min(limit)
    }

    pub fn next_sample(&mut self) -> BTreeSet<Tid> {
        let mut sample = BTreeSet::from_iter(self.busiest.iter().copied());
        let size = self.sample_size();
        self.unswept = self.unswept.saturating_sub(SWEPT);
        let (later, earlier) = (self.cursor + 1.., ..=self.cursor);
        for (&tid, _) in self.threads.range(later).chain(self.threads.range(earlier)) {
            if sample.len() >= size {
                break;
            }
            sample.insert(tid);
            self.cursor = tid;
        }
        sample
    }

    /// Reads the threads in `sample`, and any new ones. The tracker must have just read them too.
    pub fn read_sample(
        &mut self,
        tracker: &ThreadTracker,
        sample: &BTreeSet<Tid>,
        emulator: EmulatorMasks,
    ) {
        let now = uptime_seconds();
        self.read_at_seconds.get_or_insert(now);
        self.threads.retain(|tid, known| {
            tracker.threads.get(tid).is_some_and(|it| it.start_ticks == known.start_ticks)
        });
        self.processes.retain(|pid, _| self.threads.contains_key(pid));
        self.runnable_on = CoreSet::default();
        for (&tid, thread) in &tracker.threads {
            if !self.threads.contains_key(&tid) {
                self.add(thread, now);
            } else if !sample.contains(&tid) {
                continue;
            }
            let Some((known, usage)) = self.threads.get_mut(&tid).zip(thread::usage(tid)) else {
                continue;
            };
            let [ran, waited] = [usage.sum_exec_runtime, usage.run_delay].map(|ns| ns as f64 / 1e9);
            known.rates.update([ran, waited, usage.pcount as f64], now);
            if thread.is_runnable {
                self.runnable_on |= CoreSet::of(thread.last_core);
            }
        }
        self.summarise(tracker, emulator, now);
    }

    fn add(&mut self, thread: &Thread, now_seconds: f64) {
        let rates = Rates::since_start_of(thread, now_seconds);
        self.threads.insert(thread.tid, ThreadUse { start_ticks: thread.start_ticks, rates });
        if let Some(total) = thread::process_cpu_time(thread.tid) {
            let rates = self
                .processes
                .entry(thread.tid)
                .or_insert(Rates::since_start_of(thread, now_seconds));
            rates.update([total.as_secs_f64()], now_seconds);
        }
    }

    fn summarise(&mut self, tracker: &ThreadTracker, emulator: EmulatorMasks, now_seconds: f64) {
        let mut emulating = 0.0;
        let mut running = BTreeMap::<CoreId, f64>::new();
        let mut workers = Vec::new();
        let (mut all_waiting, mut all_turns) = (0.0, 0.0);
        // Both maps have the same threads.
        for (thread, known) in tracker.threads.values().zip(self.threads.values()) {
            let [ran, waited, turns] = known.rates.per_second;
            // If none has run yet, whatever runs next is spread evenly over the threads.
            *running.entry(thread.last_core).or_default() += ran.max(1e-12);
            if !tracker.is_worker(thread) && !emulator.pins.covers(thread.cores) {
                emulating += ran;
            }
            if tracker.is_worker(thread) || emulator.owned.covers(thread.cores) {
                // A Primary's own background threads expect to wait.
                let is_background = thread.class.policy == libc::SCHED_IDLE;
                workers.push((is_background, ran + waited, thread.tid));
                if !is_background {
                    all_waiting += waited;
                    all_turns += turns;
                }
            }
        }
        let (peak, read_at_seconds) = self.emulator_peak;
        let faded = peak * 0.5_f64.powf((now_seconds - read_at_seconds) / PEAK_HALF_LIFE_SECONDS);
        self.emulator_peak = (faded.max(emulating), now_seconds);
        self.delay_seconds = (all_turns > 0.0).then(|| all_waiting / all_turns);
        self.sampled_cores = running.values().sum();
        self.spread = running.into_iter().map(|(it, ran)| (it, ran / self.sampled_cores)).collect();

        // All of Harvest's threads are in the background, and so all count.
        if workers.iter().any(|(is_background, ..)| !is_background) {
            workers.retain(|(is_background, ..)| !is_background);
        }
        workers.sort_by(|one, other| other.1.total_cmp(&one.1));
        self.busiest = workers.into_iter().take(BUSIEST).map(|(.., tid)| tid).collect();
    }
}
