//! Energy against latency targets: the code that a node runs, beside three other ways to choose
//! frequencies. Caches are left out, so that it can cover many minutes.

mod cores;
mod governing;
mod settings;
mod simulation;
mod traffic;

use std::path::Path;

use manx_report::{aligned, number};
use serde::Serialize;

use self::cores::Cores;
pub use self::settings::{PRESET, Settings};
use self::traffic::Traffic;
use crate::workers::Workers;
use crate::{ModelError, arrivals};

/// The name of a trace's load.
pub(crate) const TRACED: &str = "Azure trace";

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    FullSpeed,
    /// Each core follows its own recent use, as under Linux's governor.
    Schedutil,
    /// Each call runs as slowly as it can, by an oracle.
    PerRequest,
    Shipped,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub tier: &'static str,
    pub load: String,
    pub policy: Policy,
    pub requests: usize,
    pub watts: f64,
    pub joules: f64,
    /// Against full speed.
    pub saved_percent: f64,
    pub met_percent: f64,
    /// Of the workflow that does worst.
    pub worst_met_percent: f64,
    pub worst_p99_over_target: f64,
    pub busy_percent: f64,
    /// While busy.
    pub mean_mhz: f64,
    /// Of any core's frequency. They cost nothing here.
    pub changes_per_second: f64,
}

impl Policy {
    const ALL: [Self; 4] = [Self::FullSpeed, Self::Schedutil, Self::PerRequest, Self::Shipped];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::FullSpeed => "full-speed",
            Self::Schedutil => "schedutil",
            Self::PerRequest => "per-request",
            Self::Shipped => "shipped",
        }
    }
}

impl Outcome {
    /// `latencies` are by workflow, each over its target.
    fn of(
        traffic: &Traffic,
        policy: Policy,
        cores: &Cores<'_>,
        seconds: f64,
        mut latencies: Vec<Vec<f64>>,
    ) -> Self {
        latencies.retain(|each| !each.is_empty());
        latencies.iter_mut().for_each(|each| each.sort_by(f64::total_cmp));
        let met = |each: &Vec<f64>| each.partition_point(|&latency| latency <= 1.0) as f64;
        let p99 = |each: &Vec<f64>| each[(each.len() * 99).div_ceil(100) - 1];
        let requests = latencies.iter().map(Vec::len).sum();
        Self {
            tier: "model",
            load: traffic.name.clone(),
            policy,
            requests,
            watts: cores.joules / seconds,
            joules: cores.joules,
            saved_percent: 0.0,
            met_percent: 100.0 * latencies.iter().map(met).sum::<f64>() / requests as f64,
            worst_met_percent: latencies
                .iter()
                .map(|it| 100.0 * met(it) / it.len() as f64)
                .fold(100.0, f64::min),
            worst_p99_over_target: latencies.iter().map(p99).fold(0.0, f64::max),
            busy_percent: 100.0 * cores.busy_seconds / seconds / cores.all.len() as f64,
            mean_mhz: cores.mhz_seconds / cores.busy_seconds,
            changes_per_second: cores.changes as f64 / seconds,
        }
    }
}

/// Every policy at every load, and on the trace if there is one. All get the same requests.
pub fn compare(
    settings: &Settings,
    trace: Option<&Path>,
    workers: Workers<'_>,
) -> Result<Vec<Outcome>, ModelError> {
    let functions =
        trace.map(|path| arrivals::busiest(path, settings.workflow.len())).transpose()?;
    let traced = functions.map(|functions| Traffic::traced(&functions, settings));
    let steady = settings.load.percent.iter().map(|&percent| Traffic::steady(percent, settings));
    let loads = Vec::from_iter(traced.into_iter().chain(steady));
    let jobs =
        Vec::from_iter(loads.iter().flat_map(|load| Policy::ALL.map(|policy| (load, policy))));
    let mut outcomes =
        workers.map(&jobs, |&(load, policy)| simulation::simulate(settings, load, policy));
    for load in outcomes.chunks_mut(Policy::ALL.len()) {
        let full = load[0].joules;
        load.iter_mut().for_each(|it| it.saved_percent = 100.0 * (1.0 - it.joules / full));
    }
    Ok(outcomes)
}

pub fn table(outcomes: &[Outcome]) -> Vec<String> {
    let headings = [
        "simulated",
        "policy",
        "watts",
        "saved",
        "targets met",
        "worst workflow",
        "its p99 / target",
        "busy",
        "MHz",
        "changes/s",
    ];
    let row = |it: &Outcome| {
        vec![
            it.load.clone(),
            it.policy.name().into(),
            number(it.watts),
            format!("{:.1}%", it.saved_percent),
            format!("{:.2}%", it.met_percent),
            format!("{:.2}%", it.worst_met_percent),
            format!("{:.2}", it.worst_p99_over_target),
            format!("{:.0}%", it.busy_percent),
            number(it.mean_mhz),
            format!("{:.0}", it.changes_per_second),
        ]
    };
    let rows = [headings.map(String::from).into()].into_iter().chain(outcomes.iter().map(row));
    aligned(&Vec::from_iter(rows), 2)
}
