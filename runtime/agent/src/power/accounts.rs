//! Shares the machine's energy out by each core's busy time and frequency.
//!
//! RAPL counts nothing smaller than a package, so every share is an estimate.

use std::collections::BTreeMap;
use std::time::Instant;

use manx_host::busy_time;
use manx_policy::pacing::frequencies::PowerLaw;
use manx_protocol::config;
use manx_protocol::messages::Role;
use manx_protocol::messages::power::{Account, WorkloadEnergy};
use manx_types::{CoreId, Khz};

use super::PowerInputs;
use super::clocks::Usage;

const SMOOTHING_SECONDS: f64 = 1.0;
/// The idle draw, and the watts of a busy thread, are averaged over this long.
const LEARNING_SECONDS: f64 = 10.0;
/// Under this share of one thread, the machine is idle.
const IDLE_THREADS: f64 = 0.1;

#[derive(Debug)]
pub(crate) struct WorkloadUsage<'a> {
    pub name: &'a str,
    pub role: Role,
    /// The share of each core that it is using.
    pub shares: Vec<(CoreId, f64)>,
}

#[derive(Debug, Default)]
pub(super) struct Accounts {
    pub total: Account,
    pub idle: Account,
    pub other: Account,
    workloads: Vec<WorkloadEnergy>,
    pools: BTreeMap<Khz, Account>,
    last: Option<(Instant, BTreeMap<CoreId, f64>)>,
    /// Once the machine has been measured while idle.
    idle_watts: Option<f64>,
    /// What a busy thread adds at the top frequency: by the model, and as measured.
    modelled_watts: f64,
    measured_watts: Option<f64>,
}

fn approach(mean: f64, latest: f64, seconds: f64, over_seconds: f64) -> f64 {
    latest + (mean - latest) * (-seconds / over_seconds).exp()
}

fn learn(mean: &mut Option<f64>, latest: f64, seconds: f64) {
    *mean = Some(approach(mean.unwrap_or(latest), latest, seconds, LEARNING_SECONDS));
}

fn charge(account: &mut Account, watts: f64, seconds: f64) {
    let before = if account.joules > 0.0 { account.watts } else { watts };
    account.watts = approach(before, watts, seconds, SMOOTHING_SECONDS);
    account.joules += watts * seconds;
}

impl Accounts {
    /// Returns the share of the time since the last call that each core was busy.
    pub fn settle(
        &mut self,
        config: &config::Power,
        inputs: &PowerInputs<'_>,
        usage: &[Usage],
        measured: Option<f64>,
    ) -> BTreeMap<CoreId, f64> {
        let threads_per_core =
            inputs.topology.siblings.values().map(|it| it.len()).max().unwrap_or(1);
        let (law, thread_watts) =
            (PowerLaw::default(), config.core_watts.0 / threads_per_core as f64);
        self.modelled_watts = thread_watts * (1.0 - law.idle);
        let (now, totals) = (Instant::now(), busy_time::read());
        let Some((then, before)) = self.last.replace((now, totals.clone())) else {
            return BTreeMap::new();
        };
        let seconds = now.duration_since(then).as_secs_f64().max(f64::EPSILON);
        let share = |core| {
            Some((core, ((totals.get(&core)? - before.get(&core)?) / seconds).clamp(0.0, 1.0)))
        };
        let busy = BTreeMap::from_iter(inputs.topology.online.iter().filter_map(share));

        // Work is counted in threads kept busy at the top frequency.
        let paced = usage.iter().flat_map(|it| it.cores.iter().map(|core| (core, it.power)));
        let powers = BTreeMap::from_iter(paced);
        let weigh = |core: &CoreId, share: f64| share * powers.get(core).unwrap_or(&1.0);
        let work_of = |workload: &WorkloadUsage<'_>| {
            workload.shares.iter().map(|(core, share)| weigh(core, *share)).sum::<f64>()
        };
        let works = Vec::from_iter(inputs.workloads.iter().map(work_of));
        // The kernel counts cores' time by sampling, and threads' exactly.
        let named: f64 = works.iter().sum();
        let work = busy.iter().map(|(core, &share)| weigh(core, share)).sum::<f64>().max(named);

        let threads = inputs.topology.online.len() as f64;
        let modelled_idle = threads * thread_watts * law.idle;
        let is_idle = work < IDLE_THREADS && busy.values().sum::<f64>() < IDLE_THREADS;
        let (total, idle) = self.divide(measured, [modelled_idle, work], is_idle, seconds);
        let per_work = if work > 0.0 { (total - idle) / work } else { 0.0 };
        charge(&mut self.total, total, seconds);
        charge(&mut self.idle, total - per_work * work, seconds);
        charge(&mut self.other, per_work * (work - named), seconds);

        let earlier = BTreeMap::from_iter(self.workloads.drain(..).map(|it| (it.name, it.account)));
        for (WorkloadUsage { name, role, .. }, work) in inputs.workloads.iter().zip(works) {
            let mut account = earlier.get(*name).copied().unwrap_or_default();
            charge(&mut account, per_work * work, seconds);
            self.workloads.push(WorkloadEnergy { name: (*name).into(), role: *role, account });
        }
        let mut pools = BTreeMap::from_iter(self.pools.keys().map(|&khz| (khz, 0.0)));
        for Usage { cores, pool_khz, power } in usage {
            let work = power * cores.iter().filter_map(|core| busy.get(&core)).sum::<f64>();
            *pools.entry(*pool_khz).or_default() +=
                per_work * work + idle * cores.len() as f64 / threads;
        }
        for (khz, watts) in pools {
            charge(self.pools.entry(khz).or_default(), watts, seconds);
        }
        busy
    }

    /// Returns the total in watts, and the part of it that no work causes.
    fn divide(
        &mut self,
        measured: Option<f64>,
        [modelled_idle, work]: [f64; 2],
        is_idle: bool,
        seconds: f64,
    ) -> (f64, f64) {
        let modelled = modelled_idle + work * self.modelled_watts;
        let Some(total) = measured else { return (modelled, modelled_idle) };
        if is_idle {
            learn(&mut self.idle_watts, total, seconds);
        }
        let idle = self.idle_watts.unwrap_or(total * modelled_idle / modelled).min(total);
        if work >= IDLE_THREADS {
            learn(&mut self.measured_watts, (total - idle) / work, seconds);
        }
        (total, idle)
    }

    pub fn busy_watts(&self) -> f64 {
        self.measured_watts.unwrap_or(self.modelled_watts)
    }

    pub fn workloads(&self) -> Vec<WorkloadEnergy> {
        self.workloads.clone()
    }

    pub fn pool(&self, khz: Khz) -> Account {
        self.pools.get(&khz).copied().unwrap_or_default()
    }
}
