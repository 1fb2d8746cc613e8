//! Energy and targets, and the histories that nodes give one another.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use faas_dispatch::power::archive;
use faas_dispatch::power::report::{ActionPower, PowerReport, Predictor};
use faas_http::response;
use faas_invoke::Invoker;
use faas_invoke::history::Tally;
use faas_types::deployed::Deployed;
use http::{Method, StatusCode};
use serde::Serialize;

use super::error::{ApiError, ApiResult};
use super::machine::MachineInfo;
use super::request::{ApiRequest, offload};

/// Those with targets come first, and then those that have used most.
const MAX_ACTIONS: usize = 200;
/// A target is for the 99th percentile.
const ALLOWED_MISSES: f64 = 0.01;

#[derive(Serialize)]
struct Imported {
    functions: usize,
}

fn describe(invoker: &Invoker, action: &Arc<Deployed>, tally: Tally) -> ActionPower {
    let (profiles, ms) = (&invoker.parts.profiles, |span: Duration| span.as_micros() as f64 / 1e3);
    let best = action.target.and_then(|_| invoker.executor.targets.best_latency(action));
    let history = profiles.find(action).zip(profiles.frequencies());
    let history =
        history.and_then(|(profile, frequencies)| profile.lock().on(&frequencies.machine).cloned());
    let history = history.unwrap_or_default();
    let predictor = if history.follows_input() { Predictor::Input } else { Predictor::Average };
    let is_missing = tally.missed as f64 > ALLOWED_MISSES * (tally.met + tally.missed) as f64;
    let solved_in = invoker.executor.targets.split_of(action).and_then(|split| split.solved_in);
    ActionPower {
        name: action.action.name.clone(),
        joules_per_invocation: (tally.calls > 0).then(|| tally.joules / tally.calls as f64),
        slo_ms: action.target.map(ms),
        met: tally.met,
        missed: tally.missed,
        best_ms: best.map(ms),
        is_unreachable: is_missing && best > action.target,
        predictor: history.is_known().then_some(predictor),
        frequencies: history.records().into(),
        split_us: solved_in.and_then(|span| span.as_micros().try_into().ok()),
    }
}

pub(super) fn actions(invoker: &Invoker, namespace: &str) -> Vec<ActionPower> {
    let tallies = HashMap::<_, _>::from_iter(invoker.parts.metrics.history.tallies());
    let with_tally = |action: Arc<Deployed>| {
        let tally = tallies.get(&action.action.full_name()).copied();
        (tally.is_some() || action.target.is_some()).then(|| (action, tally.unwrap_or_default()))
    };
    let mut all =
        Vec::from_iter(invoker.parts.catalog.actions(namespace).into_iter().filter_map(with_tally));
    all.sort_by(|(one, its), (other, theirs)| {
        let by_target = one.target.is_none().cmp(&other.target.is_none());
        by_target.then(theirs.joules.total_cmp(&its.joules))
    });
    all.iter().take(MAX_ACTIONS).map(|(action, tally)| describe(invoker, action, *tally)).collect()
}

pub(super) async fn report(machine: &Arc<MachineInfo>, request: &ApiRequest<'_>) -> ApiResult {
    request.must_be(&Method::GET)?;
    let (invoker, namespace) = (Arc::clone(request.invoker), request.caller.name.clone());
    invoker.parts.records.flush().await;
    let machine = request.must_be_operator().ok().map(|()| Arc::clone(machine));
    let boosts = invoker.parts.dispatcher.snapshot().await.boosts;
    offload(move || {
        response::ok(&PowerReport {
            boosts: machine.is_some().then_some(boosts),
            machine: machine.and_then(|machine| machine.agent_status()?.power),
            actions: actions(&invoker, &namespace),
        })
    })
    .await
}

pub(super) async fn history(request: ApiRequest<'_>) -> ApiResult {
    request.must_be_operator()?;
    let profiles = Arc::clone(&request.invoker.parts.profiles);
    if request.method == Method::GET {
        return offload(move || response::json(StatusCode::OK, profiles.export())).await;
    }
    request.must_be(&Method::POST)?;
    let body = request.body.read("history", archive::MAX_BYTES).await?;
    let imported = offload(move || profiles.import(&body)).await?;
    let refusal = |error| ApiError::bad_request(format!("The file was refused, because {error}."));
    Ok(response::ok(&Imported { functions: imported.map_err(refusal)? }))
}
