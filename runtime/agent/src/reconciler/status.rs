//! Describes the cores and the workloads, for `manx status` and `manx top`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use manx_host::lend_device::{self, LendDevice, Stats, percentile_ns};
use manx_protocol::messages::{CoreStatus, LendingStatus, Loans, Role, Status, WorkloadStatus};
use manx_types::{CoreId, Tier, Topology};

use super::Reconciler;
use crate::workloads::Workload;

/// The length of the last round, and how the module says that each core spent it.
#[derive(Debug, Default)]
pub(super) struct Sampler {
    taken_at: Option<Instant>,
    interval: Duration,
    totals_ns: BTreeMap<CoreId, [u64; 4]>,
    spent_ns: BTreeMap<CoreId, [u64; 4]>,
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

    pub fn percent(&self, ns: u64) -> f64 {
        if self.interval.is_zero() {
            return 0.0;
        }
        (1000.0 * Duration::from_nanos(ns).div_duration_f64(self.interval)).round() / 10.0
    }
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
        Status {
            tier: if self.lender.device.is_some() { Tier::Hardware } else { Tier::Software },
            cores: self.topology.online.iter().map(|core| self.describe_core(core)).collect(),
            workloads: self.workloads.all.iter().map(|workload| self.describe(workload)).collect(),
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
            guard_level: workload.guard.level(),
            is_paused: workload.guard.level() > 0 && workload.buffer == workload.cores,
            delay_us: meter.waiting_ns.checked_div(meter.turns).map(micros),
        };
        WorkloadStatus {
            name: workload.name().to_owned(),
            role: workload.role(),
            threads: workload.tracker.threads.len(),
            vcpus: workload.tracker.vcpus(),
            cores: workload.cores,
            cpu_percent: self.sampler.percent(meter.running_ns.values().sum()),
            lending: (!workload.is_harvest()).then_some(lending),
        }
    }

    fn describe_core(&self, core: CoreId) -> CoreStatus {
        let workloads = || self.workloads.all.iter();
        let owners: Vec<_> = workloads()
            .filter(|workload| !workload.is_harvest() && workload.cores.contains(core))
            .collect();
        let role = match () {
            () if owners.iter().any(|owner| owner.buffer.contains(core)) => Role::Buffer,
            () if !owners.is_empty() => Role::Primary,
            () if self.lender.allocation.dedicated.contains(core) => Role::Harvest,
            () if self.lender.allocation.free.contains(core) => Role::Free,
            () => Role::Housekeeping,
        };
        let percent = |occupant: usize| {
            let is_harvest = occupant == lend_device::OCCUPANT_HARVEST;
            let side = workloads().filter(|workload| workload.is_harvest() == is_harvest);
            let estimate =
                || side.filter_map(|workload| workload.meter.running_ns.get(&core)).sum();
            let ns =
                self.sampler.spent_ns.get(&core).map_or_else(estimate, |spent| spent[occupant]);
            self.sampler.percent(ns).min(100.0)
        };
        let stats = self.lender.device.as_ref().and_then(|device| device.stats(core));
        CoreStatus {
            core: core.0,
            node: self.topology.node_of(core),
            role,
            owners: owners.iter().map(|owner| owner.name().to_owned()).collect(),
            running: self.running_on(core, stats.as_ref()).to_owned(),
            primary_percent: percent(lend_device::OCCUPANT_PRIMARY),
            harvest_percent: percent(lend_device::OCCUPANT_HARVEST),
            module: stats.as_ref().map(loans),
        }
    }

    /// The workload on a core. Without the module, it is one that was runnable there, Primaries
    /// first.
    fn running_on(&self, core: CoreId, stats: Option<&Stats>) -> &str {
        let mut workloads = self.workloads.all.iter();
        let Some(stats) = stats else {
            let is_there = |workload: &&Workload| {
                workload
                    .tracker
                    .threads
                    .values()
                    .any(|thread| thread.is_runnable && thread.last_core == core)
            };
            return workloads
                .filter(is_there)
                .min_by_key(|workload| workload.is_harvest())
                .map_or("idle", Workload::name);
        };
        let unknown = match stats.occupant as usize {
            lend_device::OCCUPANT_PRIMARY => "other",
            lend_device::OCCUPANT_HARVEST => "harvest",
            lend_device::OCCUPANT_KERNEL => "kernel",
            _ => "idle",
        };
        workloads
            .find(|workload| workload.tracker.threads.contains_key(&stats.tid))
            .map_or(unknown, Workload::name)
    }
}
