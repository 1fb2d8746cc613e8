//! Each paper's headline ratios and ablation steps, beside the model's. All are improvements, so
//! a cut in latency of 75% is 4.

use std::path::Path;

use serde::Serialize;

use self::Measure::*;
use crate::ModelError;
use crate::energy::{self, Policy};
use crate::rack;
use crate::scenario::{Case, Plan};
use crate::study::{Outcome, Workers};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Measure {
    Tail,
    Median,
    Mean,
    Capacity,
    Utilisation,
    BatchWork,
    Power,
    L2Hits,
    /// The second case's best possible L2 hit rate, over the first one's real one.
    BestL2Hits,
}

/// A measure, the baseline's variant, the design's, and the paper's ratio. A variant may end in `@`
/// and a rate.
type Claim = (Measure, &'static str, &'static str, f64);

/// Less than this prints as 1.00.
const LEAST_GAIN: f64 = 1.005;

const fn cut(percent: f64) -> f64 {
    100.0 / (100.0 - percent)
}

const UMANYCORE: &[Claim] = &[
    (Tail, "server-class@5000", "umanycore@5000", 6.3),
    (Tail, "server-class@10000", "umanycore@10000", 8.3),
    (Tail, "server-class", "umanycore", 16.7),
    (Mean, "server-class", "umanycore", 5.6),
    (Mean, "scale-out", "umanycore", 3.2),
    (Capacity, "server-class", "umanycore", 15.5),
    (Capacity, "scale-out", "umanycore", 4.3),
    (Tail, "scale-out", "+villages", 1.1),
    (Tail, "scale-out", "+leaf-spine", 2.3),
    (Tail, "scale-out", "+scheduler", 3.9),
    (Tail, "scale-out", "umanycore", 7.4),
];

const HARDHARVEST: &[Claim] = &[
    (Tail, "software-term", "hardharvest", 6.0),
    (Utilisation, "software-term", "hardharvest", 1.5),
    (BatchWork, "software-term", "hardharvest", 1.8),
    (Tail, "no-harvest", "hardharvest", cut(28.4)),
    (Median, "no-harvest", "hardharvest", cut(26.1)),
    (Utilisation, "no-harvest", "hardharvest", 3.4),
    (BatchWork, "no-harvest", "hardharvest", 3.1),
    (Tail, "software-term", "no-harvest", 3.4),
    (Tail, "software-block", "no-harvest", 4.1),
    (Utilisation, "hardharvest-term", "hardharvest", 34.8 / 28.7),
    (Tail, "software-block", "+scheduler", cut(25.6)),
    (Tail, "software-block", "+queue", cut(35.5)),
    (Tail, "software-block", "+switch", cut(61.1)),
    (Tail, "software-block", "+regions", cut(80.1)),
    (Tail, "software-block", "+flush", cut(83.6)),
    (Tail, "software-block", "hardharvest", cut(85.6)),
    (L2Hits, "+flush", "hardharvest", 1.113),
    (L2Hits, "rrip", "hardharvest", 1.082),
    (BestL2Hits, "hardharvest", "hardharvest", 1.031),
];

const MOSAIC: &[Claim] = &[
    (Tail, "baseline", "mosaic", cut(74.6)),
    (Mean, "baseline", "mosaic", cut(59.6)),
    (Capacity, "baseline", "mosaic", 3.25),
    (Power, "baseline", "mosaic", cut(22.0)),
    (Tail, "baseline", "affinity", cut(15.5)),
    (Tail, "baseline", "cat", cut(28.3)),
    (Mean, "baseline", "cat", cut(28.7)),
];

const ACCELFLOW: &[Claim] = &[
    (Tail, "no-accelerators", "accelflow", cut(90.7)),
    (Tail, "cpu-centric", "accelflow", cut(81.2)),
    (Tail, "manager", "accelflow", cut(68.8)),
    (Tail, "pairs", "accelflow", cut(70.1)),
    (Mean, "no-accelerators", "accelflow", cut(77.2)),
    (Mean, "cpu-centric", "accelflow", cut(53.9)),
    (Mean, "manager", "accelflow", cut(40.7)),
    (Mean, "pairs", "accelflow", cut(37.9)),
    (Capacity, "no-accelerators", "accelflow", 8.3),
    (Capacity, "manager", "accelflow", 2.2),
    (Tail, "manager", "+queues", cut(6.8)),
    (Tail, "manager", "+direct", cut(32.7)),
    (Tail, "manager", "+branches", cut(55.1)),
];

/// A load, and the paper's cuts in energy: by EcoFaaS, and by per-request scaling.
const ECOFAAS: [(&str, [f64; 2]); 4] = [
    (energy::TRACED, [60.0, 33.0]),
    ("25% load", [56.0, 18.0]),
    ("50% load", [61.0, 31.0]),
    ("70% load", [52.0, 27.0]),
];
/// Changes with this in front of their keys are the energy model's.
const ENERGY_KEYS: &str = "energy.";
/// And these are the rack model's.
const RACK_KEYS: &str = "rack.";

/// On high-power racks, the paper's capping events against Central's, and its successes in percent.
const SMARTOCLOCK: [(rack::Policy, f64, f64); 3] = [
    (rack::Policy::Naive, 118.6, 55.0),
    (rack::Policy::NoWarning, 27.4, 81.0),
    (rack::Policy::NoFeedback, 5.5, 72.0),
];
const SMARTOCLOCK_ITSELF: (f64, f64) = (6.3, 89.0);

pub const SYSTEMS: [&str; 6] =
    ["umanycore", "hardharvest", "mosaic", "accelflow", "ecofaas", "smartoclock"];
/// The last two systems have models of their own.
const CLAIMS: [&[Claim]; SYSTEMS.len() - 2] = [UMANYCORE, HARDHARVEST, MOSAIC, ACCELFLOW];

#[derive(Debug, Serialize)]
pub struct Row {
    pub system: &'static str,
    pub metric: String,
    pub paper: f64,
    pub model: f64,
    pub tier: &'static str,
    pub same_direction: bool,
    pub within_2x: bool,
    /// One side did not keep up, so the ratio would grow with the run.
    pub unstable: bool,
}

impl Row {
    fn new(system: &'static str, metric: String, paper: f64, model: f64) -> Self {
        let (same_direction, within_2x) =
            (model >= LEAST_GAIN, (0.5..=2.0).contains(&(model / paper)));
        Self {
            system,
            metric,
            paper,
            model,
            tier: "model",
            same_direction,
            within_2x,
            unstable: false,
        }
    }
}

impl Measure {
    fn name(self) -> &'static str {
        match self {
            Tail => "p99",
            Median => "median",
            Mean => "mean",
            Capacity => "throughput",
            Utilisation => "utilisation",
            BatchWork => "batch throughput",
            Power => "power",
            L2Hits => "L2 hit rate",
            BestL2Hits => "L2 hit rate, Belady",
        }
    }

    /// A latency's is the geometric mean of the services' ratios.
    fn improvement(self, baseline: &Outcome, design: &Outcome) -> f64 {
        let (before, after) = (&baseline.results, &design.results);
        let latency = |figure: &str| {
            let pairs = before
                .services
                .iter()
                .filter_map(|(name, old)| Some((old, after.services.get(name)?)));
            let logarithms =
                Vec::from_iter(pairs.map(|(old, new)| (old[figure].mean / new[figure].mean).ln()));
            (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp()
        };
        let gain = |figure: &str| after.server[figure].mean / before.server[figure].mean;
        let capacity = |outcome: &Outcome| outcome.capacity.map_or(f64::NAN, |rate| rate.mean);
        match self {
            Tail => latency("p99"),
            Median => latency("p50"),
            Mean => latency("mean"),
            Capacity => capacity(design) / capacity(baseline),
            Utilisation => gain("utilisation"),
            BatchWork => gain("batch_gips"),
            Power => 1.0 / gain("watts"),
            L2Hits => after.hit_rates["l2"].mean / before.hit_rates["l2"].mean,
            BestL2Hits => after.hit_rates["l2_belady"].mean / before.hit_rates["l2"].mean,
        }
    }
}

fn case(system: &str, name: &str, changes: &[(String, String)]) -> Result<Case, ModelError> {
    let (variant, rate) =
        name.split_once('@').map_or((name, None), |(variant, rate)| (variant, Some(rate)));
    let mut plan =
        Plan::preset(&format!("{system}/{variant}")).expect("a claim names a preset's variant");
    plan.set("run.seeds", "1");
    changes.iter().for_each(|(key, value)| plan.set(key, value));
    rate.into_iter().for_each(|rate| plan.set("load.rate", rate));
    Ok(plan.cases()?.swap_remove(0))
}

/// `changes` are keys and values for every case. An empty `only` means all the systems.
/// An Azure Functions trace adds rows of its own.
pub fn reproduce_with(
    only: &[String],
    changes: &[(String, String)],
    trace: Option<&Path>,
    workers: Workers<'_>,
) -> Result<Vec<Row>, ModelError> {
    let mut others = changes.to_vec();
    let (own, racks) = (take(&mut others, ENERGY_KEYS), take(&mut others, RACK_KEYS));
    let racks = rack::Settings::read(&racks)?;
    let (settings, system) = (energy::Settings::read(None, &own)?, SYSTEMS[CLAIMS.len()]);
    let is_chosen = |system: &str| only.is_empty() || only.iter().any(|it| it == system);
    let outcomes =
        is_chosen(system).then(|| energy::compare(&settings, trace, workers)).transpose()?;
    let joules = |load, policy| {
        outcomes
            .iter()
            .flatten()
            .find(|it| it.load == load && it.policy == policy)
            .map(|it| it.joules)
    };
    let mut rows = scenario_rows(is_chosen, &others, workers)?;
    for (load, [shipped, per_request]) in ECOFAAS {
        for (baseline, design, paper) in [
            (Policy::FullSpeed, Policy::Shipped, cut(shipped)),
            (Policy::FullSpeed, Policy::PerRequest, cut(per_request)),
            (Policy::PerRequest, Policy::Shipped, cut(shipped) / cut(per_request)),
        ] {
            let metric = format!("energy, {} over {}, {load}", design.name(), baseline.name());
            let both = joules(load, baseline).zip(joules(load, design));
            rows.extend(
                both.map(|(before, after)| Row::new(system, metric, paper, before / after)),
            );
        }
    }
    let system = SYSTEMS[CLAIMS.len() + 1];
    if is_chosen(system) {
        rows.append(&mut rack_rows(system, &racks, workers));
    }
    Ok(rows)
}

/// Takes out the changes whose keys have a prefix, and removes it.
fn take(changes: &mut Vec<(String, String)>, prefix: &str) -> Vec<(String, String)> {
    let own = changes
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix(prefix)?.into(), value.clone())));
    let own = own.collect();
    changes.retain(|(key, _)| !key.starts_with(prefix));
    own
}

/// A policy that is never capped counts as capped once, so such a ratio is a lower bound.
fn rack_rows(system: &'static str, settings: &rack::Settings, workers: Workers<'_>) -> Vec<Row> {
    let outcomes = rack::compare_on(&rack::CLASSES[..1], settings, workers);
    let (shipped, own) = (&outcomes[rack::Policy::Shipped as usize], SMARTOCLOCK_ITSELF);
    let mut rows = Vec::new();
    for (policy, events, percent) in SMARTOCLOCK {
        let (other, name) = (&outcomes[policy as usize], policy.name());
        let fewer = f64::from(other.capping_events) / f64::from(shipped.capping_events.max(1));
        if events > own.0 {
            rows.push(Row::new(system, format!("fewer-caps-than-{name}"), events / own.0, fewer));
        }
        let more = shipped.success_percent / other.success_percent;
        rows.push(Row::new(system, format!("more-successes-than-{name}"), own.1 / percent, more));
    }
    rows
}

fn scenario_rows(
    is_chosen: impl Fn(&str) -> bool,
    changes: &[(String, String)],
    workers: Workers<'_>,
) -> Result<Vec<Row>, ModelError> {
    let chosen = SYSTEMS.into_iter().zip(CLAIMS).filter(|(system, _)| is_chosen(system));
    let claims = Vec::from_iter(
        chosen.flat_map(|(system, claims)| claims.iter().map(move |claim| (system, claim))),
    );
    // Searches are the longest jobs, so they go first.
    let mut needed = indexmap::IndexMap::new();
    for &(system, &(measure, baseline, design, _)) in &claims {
        for name in [baseline, design] {
            *needed.entry((system, name)).or_insert(false) |= measure == Capacity;
        }
    }
    needed.sort_by(|_, one, _, other| other.cmp(one));
    let cases: Result<Vec<_>, _> =
        needed.keys().map(|(system, name)| case(system, name, changes)).collect();
    let study = workers.study(&cases?, |index| needed[index]);
    let row = |&(system, &(measure, baseline, design, paper)): &(&'static str, &Claim)| {
        let [before, after] = [baseline, design]
            .map(|name| &study.cases[needed.get_index_of(&(system, name)).unwrap_or(0)]);
        let metric = match measure {
            BestL2Hits => format!("{} over {baseline}", measure.name()),
            _ => format!("{}, {design} over {baseline}", measure.name()),
        };
        let unstable = measure != Capacity
            && [before, after].iter().any(|side| side.results.unstable.is_some());
        Row { unstable, ..Row::new(system, metric, paper, measure.improvement(before, after)) }
    };
    Ok(claims.iter().map(row).collect())
}
