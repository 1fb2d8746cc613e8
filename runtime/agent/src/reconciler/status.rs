//! Describes the cores and the workloads, for `manx status` and `manx top`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use manx_host::busy_time;
use manx_host::lend_device::{self, LendDevice, Stats, percentile_ns};
use manx_protocol::messages::{CoreStatus, LendingStatus, Loans, Role, Status, WorkloadStatus};
use manx_types::{CoreId, Tier, Topology};

use super::Reconciler;
use crate::workloads::Workload;

/// The kernel counts a core's time in hundredths of a second, so a share needs a longer period.
const SHORTEST_BUSY_PERIOD: Duration = Duration::from_millis(450);
const UNWATCHED_BUSY_PERIOD: Duration = Duration::from_secs(2);

/// The length of the last round, and how each core spent it.
#[derive(Debug, Default)]
pub(super) struct Sampler {
    taken_at: Option<Instant>,
    interval: Duration,
    totals_ns: BTreeMap<CoreId, [u64; 4]>,
    /// By occupant, as the module counts it.
    spent_ns: BTreeMap<CoreId, [u64; 4]>,
    /// When each core's busy seconds were last read, and its busy share before that.
    busy_seconds: Option<(Instant, BTreeMap<CoreId, f64>)>,
    busy_percent: BTreeMap<CoreId, f64>,
}

impl Sampler {
    pub fn sample(&mut self, topology: &Topology, device: Option<&LendDevice>) {
        self.interval =
            self.taken_at.replace(Instant::now()).map_or(Duration::ZERO, |then| then.elapsed());
        let read = |core| Some((core, device?.stats(core)?.occupied_ns));
        let before = std::mem::replace(
            &mut self.totals_ns,
            topology.online.iter().filter_map(read).collect(),
        );
        let spent = self.totals_ns.iter().filter_map(|(core, now)| {
            let then = before.get(core)?;
            Some((*core, std::array::from_fn(|kind| now[kind].saturating_sub(then[kind]))))
        });
        self.spent_ns = spent.collect();
    }

    /// Reading /proc/stat is slow on a large machine, so it is rare unless the status is watched.
    pub fn sample_busy_time(&mut self, is_watched: bool) {
        let period = if is_watched { SHORTEST_BUSY_PERIOD } else { UNWATCHED_BUSY_PERIOD };
        if self.busy_seconds.as_ref().is_some_and(|(at, _)| at.elapsed() < period) {
            return;
        }
        let now = busy_time::read();
        if let Some((then, before)) = &self.busy_seconds {
            let share = |(core, busy): (&CoreId, &f64)| {
                Some((
                    *core,
                    (100.0 * (busy - before.get(core)?) / then.elapsed().as_secs_f64()).round(),
                ))
            };
            self.busy_percent = now.iter().filter_map(share).collect();
        }
        self.busy_seconds = Some((Instant::now(), now));
    }

    /// The share of the last round that a core gave to that occupant, if the module counts it.
    fn share(&self, core: CoreId, occupant: usize) -> Option<f64> {
        let spent = self.spent_ns.get(&core).filter(|_| !self.interval.is_zero())?;
        Some(Duration::from_nanos(spent[occupant]).div_duration_f64(self.interval))
    }
}

fn percent(share: f64) -> f64 {
    // An empty sum is -0, which adding 0 turns into 0.
    (1000.0 * share).round() / 10.0 + 0.0
}

fn micros(ns: u64) -> f64 {
    (ns as f64 / 100.0).round() / 10.0
}

fn loans(stats: &Stats) -> Loans {
    Loans {
        loans: stats.loans,
        reclaims: stats.reclaims,
        holds: stats.holds,
        moves: stats.moves,
        flushes: stats.flushes,
        barriers: stats.barriers,
        lent_seconds: Duration::from_nanos(stats.lent_ns).as_secs_f64(),
        idle_p50_us: percentile_ns(&stats.idle_histogram, 50).map(micros),
        reclaim_p50_us: percentile_ns(&stats.reclaim_histogram, 50).map(micros),
        reclaim_p99_us: percentile_ns(&stats.reclaim_histogram, 99).map(micros),
    }
}

impl Reconciler {
    pub fn status(&self) -> Status {
        let workloads = Vec::from_iter(self.workloads.all.iter().map(|it| self.describe(it)));
        let warning = |workload: &WorkloadStatus| {
            let missed = workload.guard.as_ref()?.missed_target()?;
            Some(format!("{} is missing its target: {missed}; see `manx why`", workload.name))
        };
        let missed = workloads.iter().filter_map(warning);
        let mut estimates = BTreeMap::new();
        for workload in &self.workloads.all {
            for (core, share) in workload.meter.shares() {
                *estimates.entry((core, workload.is_harvest())).or_default() += share;
            }
        }
        let cores = self.topology.online.iter().map(|core| self.describe_core(core, &estimates));
        Status {
            warnings: missed.chain(self.notes.warnings.iter().cloned()).collect(),
            tier: if self.lender.device.is_some() { Tier::Hardware } else { Tier::Software },
            cores: cores.collect(),
            workloads,
            absent: self.workloads.absent.clone(),
            notes: self.notes.all(),
            cache: self.cache.status(),
            power: Some(self.power_status()),
        }
    }

    fn describe(&self, workload: &Workload) -> WorkloadStatus {
        let meter = &workload.meter;
        let lending = LendingStatus {
            buffer: workload.buffer,
            idle_threshold_us: workload.throttle.threshold_us,
            region_step: workload.throttle.region_step,
            guard_level: workload.guard_step,
            is_paused: workload.guard_step > 0 && workload.buffer == workload.all_cores(),
            delay_us: meter.delay_seconds.map(|seconds| (seconds * 1e7).round() / 10.0),
        };
        WorkloadStatus {
            name: workload.name().to_owned(),
            role: workload.role(),
            threads: workload.tracker.threads.len(),
            vcpus: workload.tracker.vcpus(),
            cores: workload.cores,
            emulator_cores: workload.emulator_cores,
            cpu_percent: percent(meter.cores_used()),
            cpu_seconds: meter.cpu_seconds,
            lending: (!workload.is_harvest()).then_some(lending),
            guard: (!workload.is_harvest()).then(|| self.guard.status(workload)),
            restraint: workload.is_harvest().then(|| self.guard.restraint(workload)),
        }
    }

    /// `estimates` has the meters' shares, by core and by whether they are Harvest's.
    fn describe_core(&self, core: CoreId, estimates: &BTreeMap<(CoreId, bool), f64>) -> CoreStatus {
        let owners: Vec<_> = self
            .workloads
            .all
            .iter()
            .filter(|workload| !workload.is_harvest() && workload.all_cores().contains(core))
            .collect();
        let role = match () {
            () if owners.iter().any(|owner| owner.buffer.contains(core)) => Role::Buffer,
            () if !owners.is_empty() => Role::Primary,
            () if self.lender.allocation.dedicated.contains(core) => Role::Harvest,
            () if self.lender.allocation.free.contains(core) => Role::Free,
            () => Role::Housekeeping,
        };
        let percent_of = |occupant: usize| {
            let is_harvest = occupant == lend_device::OCCUPANT_HARVEST;
            let estimate = estimates.get(&(core, is_harvest)).copied().unwrap_or(0.0);
            percent(self.sampler.share(core, occupant).unwrap_or(estimate)).min(100.0)
        };
        let stats = self.lender.device.as_ref().and_then(|device| device.stats(core));
        let [primary_percent, harvest_percent] =
            [lend_device::OCCUPANT_PRIMARY, lend_device::OCCUPANT_HARVEST].map(percent_of);
        let busy_percent = self.sampler.busy_percent.get(&core).map_or(0.0, |it| it.min(100.0));
        let other_percent = (busy_percent - primary_percent - harvest_percent).max(0.0).round();
        let running = match self.running_on(core, stats.as_ref()) {
            "idle" if other_percent >= 50.0 => "other",
            running => running,
        };
        CoreStatus {
            core: core.0,
            node: self.topology.node_of(core),
            role,
            owners: owners.iter().map(|owner| owner.name().to_owned()).collect(),
            running: running.to_owned(),
            primary_percent,
            harvest_percent,
            other_percent,
            module: stats.as_ref().map(loans),
        }
    }

    /// The workload on a core. Without the module, it is one that was runnable there, Primaries
    /// first.
    fn running_on(&self, core: CoreId, stats: Option<&Stats>) -> &str {
        let Some(stats) = stats else {
            return self
                .workloads
                .all
                .iter()
                .filter(|workload| workload.meter.runnable_on.contains(core))
                .min_by_key(|workload| workload.is_harvest())
                .map_or("idle", Workload::name);
        };
        let unknown = match stats.occupant as usize {
            lend_device::OCCUPANT_PRIMARY => "other",
            lend_device::OCCUPANT_HARVEST => "harvest",
            lend_device::OCCUPANT_KERNEL => "kernel",
            _ => "idle",
        };
        self.workloads.owner_of(stats.tid).map_or(unknown, Workload::name)
    }
}
