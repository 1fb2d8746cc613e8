//! Runs the node's planner over a trace, a window at a time.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use faas_config::Config;
use faas_config::warming::{Policy, Settings};
use faas_dispatch::warming::network::Network;
use faas_dispatch::warming::planner::{FunctionId, Planner, WindowUsage};
use faas_dispatch::warming::{Predictor, Trigger};
use indicatif::ProgressBar;
use manx_model::arrivals::{Function, Trace};
use manx_report::{Page, number};
use serde::Serialize;

use super::{Options, POINTS};
use crate::client::output;
use crate::commands::draft::Draft;
use crate::commands::{progress, python, tables};

/// For a function whose memory the trace does not give.
const UNKNOWN_MIB: f64 = 128.0;
/// A trace names no stages, so a function's upstream is this many others of its application.
const MAX_UPSTREAM: usize = 8;
const NETWORK_TIMEOUT: Duration = Duration::from_secs(600);
const HEADINGS: [&str; 5] = ["POLICY", "COLD STARTS", "RATIO", "MiB-HOURS", "RATIO"];

#[derive(Default, Serialize)]
struct Outcome {
    cold_starts: u64,
    memory_mib_seconds: f64,
    /// Cold starts and MiB in each window.
    #[serde(skip)]
    windows: Vec<[f64; 2]>,
    /// How many verdicts each gave.
    #[serde(skip)]
    predictors: BTreeMap<Predictor, u64>,
}

/// What the planner would be told of each function, after a window in which it had one call.
fn one_call_usage(trace: &Trace) -> Vec<WindowUsage> {
    let mut apps = HashMap::<&str, Vec<FunctionId>>::new();
    let numbered = || (0..).map(FunctionId).zip(&trace.functions);
    for (id, function) in numbered().filter(|(_, it)| !it.app.is_empty()) {
        apps.entry(&function.app).or_default().push(id);
    }
    let usage = |(id, function): (FunctionId, &Function)| {
        let others = apps.get(function.app.as_str()).into_iter().flatten().filter(|&&it| it != id);
        let trigger = match function.trigger.as_str() {
            "" | "http" => Trigger::Http,
            "timer" => Trigger::Timer,
            "orchestration" => Trigger::Workflow,
            _ => Trigger::Event,
        };
        let (upstream, mib) =
            (others.take(MAX_UPSTREAM).copied().collect(), function.mib.unwrap_or(UNKNOWN_MIB));
        WindowUsage { id, calls: 1, peak: 1, trigger, upstream, mib, spare_mib: 0.0 }
    };
    numbered().map(usage).collect()
}

fn simulate(
    trace: &Trace,
    config: &Config,
    (policy, mut network): (Policy, Option<Network>),
    bar: &ProgressBar,
) -> Result<Outcome> {
    let (seconds, functions) = (config.warming.window_seconds.get(), &config.functions);
    let budget_mib = functions.memory_budget_mib.map_or(f64::INFINITY, |it| it.get() as f64);
    let settings = Settings { policy, ..config.warming.clone() };
    let mut planner = Planner::new(&settings, functions.keep_alive_seconds, budget_mib);
    let (usual, mut outcome) = (one_call_usage(trace), Outcome::default());
    let mut calls =
        Vec::from_iter(trace.functions.iter().map(|it| it.by_window(seconds).peekable()));
    let mut is_loaded = vec![false; usual.len()];
    for window in 0..trace.windows(seconds) {
        let (mut seen, mut cold_starts, mut mib) = (Vec::new(), 0_u32, 0.0);
        for ((usual, calls), is_loaded) in usual.iter().zip(&mut calls).zip(&mut is_loaded) {
            let called = calls.next_if(|&(at, _)| at == window);
            cold_starts += u32::from(called.is_some() && !*is_loaded);
            mib += usual.mib * f64::from(std::mem::take(is_loaded) || called.is_some());
            seen.extend(called.map(|(_, calls)| WindowUsage { calls, ..usual.clone() }));
        }
        outcome.cold_starts += u64::from(cold_starts);
        outcome.memory_mib_seconds += mib * f64::from(seconds);
        outcome.windows.push([cold_starts.into(), mib]);
        planner.end_window(&seen);
        let next_seconds = trace.start_seconds + u64::from(window + 1) * u64::from(seconds);
        let asked = network.as_mut().map(|it| it.ask(&seen, next_seconds, NETWORK_TIMEOUT));
        let outlooks = asked.transpose().context("the neural predictor failed")?;
        for allocation in planner.plan(&outlooks.unwrap_or_default()) {
            is_loaded[usize::try_from(allocation.id.0)?] = allocation.handlers > 0;
            if let Some((predictor, _)) = allocation.forecast {
                *outcome.predictors.entry(predictor).or_default() += 1;
            }
        }
        bar.inc(1);
    }
    Ok(outcome)
}

type Outcomes = BTreeMap<Policy, Outcome>;

fn rows(outcomes: &Outcomes) -> impl Iterator<Item = Vec<String>> {
    let base = &outcomes[&Policy::KeepAlive];
    outcomes.iter().map(|(policy, it)| {
        vec![
            policy.name().into(),
            it.cold_starts.to_string(),
            format!("{:.3}", it.cold_starts as f64 / base.cold_starts as f64),
            number(it.memory_mib_seconds / 3600.0),
            format!("{:.3}", it.memory_mib_seconds / base.memory_mib_seconds),
        ]
    })
}

fn remarks(trace: &Trace, outcomes: &Outcomes) -> Vec<String> {
    let (count, minutes) = (trace.functions.len(), (trace.seconds / 60.0).ceil());
    let predictors = &outcomes[&Policy::Forecast].predictors;
    let all = predictors.values().sum::<u64>() as f64;
    let share = |(predictor, &allocations): (&Predictor, &u64)| {
        format!("{} {:.0}%", predictor.name(), 100.0 * allocations as f64 / all)
    };
    let plural = |is_one| if is_one { "" } else { "s" };
    let functions = format!("{count} function{}", plural(count == 1));
    let length = format!("{minutes} minute{}", plural(minutes == 1.0));
    let shares = Vec::from_iter(predictors.iter().map(share)).join(", ");
    let mut remarks = vec![
        format!(
            "Simulated: {functions} for {length}. Each one's first call is cold under any policy."
        ),
        format!("The forecast's predictors: {shares}."),
    ];
    if let unknown @ 1.. = trace.functions.iter().filter(|it| it.mib.is_none()).count() {
        remarks.push(format!(
            "The trace gives no memory for {unknown}, so they count as {UNKNOWN_MIB} MiB."
        ));
    }
    remarks
}

fn page(trace: &Trace, seconds: u32, outcomes: &Outcomes) -> String {
    let mut page = Page::new("Pool policies, simulated");
    page.table(&tables::headed(&HEADINGS, rows(outcomes)));
    remarks(trace, outcomes).iter().for_each(|remark| page.paragraph(remark));
    let step = trace.windows(seconds).div_ceil(POINTS);
    let starts = (0..trace.windows(seconds)).step_by(step as usize);
    let ticks = Vec::from_iter(
        starts.map(|window| (u64::from(window) * u64::from(seconds) / 60).to_string()),
    );
    let series = |values: &dyn Fn(&Outcome) -> Vec<f64>| {
        outcomes.iter().map(|(policy, outcome)| (policy.name(), values(outcome))).collect()
    };
    let sum = |chunk: &[[f64; 2]], part: usize| chunk.iter().map(|it| it[part]).sum::<f64>();
    page.heading("Cold starts so far");
    let so_far = |outcome: &Outcome| {
        let add = |total: &mut f64, chunk| {
            *total += sum(chunk, 0);
            Some(*total)
        };
        outcome.windows.chunks(step as usize).scan(0.0, add).collect()
    };
    page.curves(("minute", ""), &ticks, series(&so_far));
    page.heading("Memory");
    let mean = |outcome: &Outcome| {
        outcome.windows.chunks(step as usize).map(|it| sum(it, 1) / it.len() as f64).collect()
    };
    page.curves(("minute", "MiB"), &ticks, series(&mean));
    page.finish()
}

pub(super) fn run(options: &Options, trace: &Trace, draft: Option<Draft>) -> Result<()> {
    let config = options.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    let seconds = config.warming.window_seconds.get();
    ensure!(
        seconds % 60 == 0 || !trace.is_counted(),
        "this trace counts by the minute, so `warming.window_seconds` must be a multiple of 60"
    );
    let named = options.python.as_deref().or(config.warming.python.as_deref());
    let mut network = options.network.then(|| Network::start(&python(named))).transpose()?;
    let bar = progress(3 * u64::from(trace.windows(seconds)), "windows");
    let mut outcomes = Outcomes::new();
    for policy in Policy::ALL {
        let network = network.take_if(|_| policy == Policy::Forecast);
        outcomes.insert(policy, simulate(trace, &config, (policy, network), &bar)?);
    }
    bar.finish_and_clear();
    draft.map(|it| it.keep_text(&page(trace, seconds, &outcomes))).transpose()?;
    output::either(options.json, &outcomes, || {
        [tables::align(&HEADINGS, rows(&outcomes)), remarks(trace, &outcomes)].concat()
    })
}
