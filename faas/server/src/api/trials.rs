//! Trials: timed runs of a workflow with other memory and cores for its stages, for `manx tune`.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use faas_dispatch::trial::Trial;
use faas_http::response;
use faas_invoke::trials::{MAX_BYTES, MAX_INVOCATIONS, MAX_PARALLEL, Plan, Results};
use faas_invoke::{Answer, Invoker, Request};
use faas_types::action::{MAX_PAYLOAD_BYTES, MIN_MEMORY_MIB};
use faas_types::activation::{Activation, Status};
use faas_types::clock;
use futures_util::future::try_join_all;
use http::Method;

use super::entities::find_action;
use super::error::{ApiError, ApiResult};
use super::request::{ApiRequest, entity_path};

const MAX_WAIT: Duration = Duration::from_secs(3600);

/// An invocation's latency in milliseconds, or the result that it failed with.
type Timed = Result<f64, String>;

fn check_plan(
    invoker: &Invoker,
    Plan { allotments, inputs, parallel, rounds }: &Plan,
) -> ApiResult<()> {
    let memory = MIN_MEMORY_MIB..=invoker.admission.limits().max_action_memory_mib.get();
    let mut sizes = inputs.iter().map(|input| input.get().len());
    sizes.try_for_each(|size| ApiError::check_size("input", size, MAX_PAYLOAD_BYTES))?;
    let problem = if inputs.is_empty() {
        "A trial needs an input.".into()
    } else if !(1..=MAX_PARALLEL).contains(parallel) {
        format!("A trial makes 1 to {MAX_PARALLEL} invocations at once.")
    } else if !(1..=MAX_INVOCATIONS).contains(&parallel.saturating_mul(*rounds)) {
        format!("A trial measures 1 to {MAX_INVOCATIONS} invocations.")
    } else if allotments.values().any(|it| !memory.contains(&it.memory_mib)) {
        format!("A stage's memory must be {} to {} MiB.", memory.start(), memory.end())
    } else {
        return Ok(());
    };
    Err(ApiError::bad_request(problem))
}

async fn time(invoker: &Arc<Invoker>, invocation: Request) -> ApiResult<Timed> {
    let began = clock::monotonic();
    let show = |Activation { outcome, .. }: &Activation| match outcome.status {
        Status::Success => Ok((clock::monotonic() - began).as_secs_f64() * 1e3),
        _ => Err(String::from_utf8_lossy(&outcome.result).chars().take(500).collect()),
    };
    Ok(match invoker.invoke(invocation, MAX_WAIT, show).await? {
        Answer::Finished(timed) => timed,
        Answer::Accepted(id) => Err(format!("{id} is still running after an hour")),
    })
}

/// One round loads the stages, and is not measured. A round with a failure is the last.
pub(super) async fn run(request: ApiRequest<'_>, names: &[&str]) -> ApiResult {
    let invoker = request.invoker;
    request.must_be(&Method::POST)?;
    let action = find_action(&request, &entity_path(names)?)?;
    let body = request.body.read("trial", MAX_BYTES).await?;
    let plan: Plan = serde_json::from_slice(&body)
        .map_err(|error| ApiError::bad_request(format!("The trial is malformed: {error}.")))?;
    check_plan(invoker, &plan)?;
    let trial = Arc::new(Trial::new(plan.allotments));
    let invocation = |index: usize| -> ApiResult<Request> {
        let input = Bytes::copy_from_slice(plan.inputs[index % plan.inputs.len()].get().as_bytes());
        let checked = Request::checked(Arc::clone(&request.caller), Arc::clone(&action), input)?;
        Ok(Request { is_placed: true, trial: Some(Arc::clone(&trial)), ..checked })
    };
    (0..plan.inputs.len()).try_for_each(|index| invocation(index).map(drop))?;
    let (mut latencies_ms, mut error) = (Vec::new(), None);
    for round in 0..=plan.rounds {
        let first = round.saturating_sub(1) * plan.parallel;
        let invocations: Result<Vec<_>, _> =
            (first..first + plan.parallel).map(invocation).collect();
        let timed = try_join_all(invocations?.into_iter().map(|it| time(invoker, it))).await?;
        match timed.into_iter().collect::<Result<Vec<_>, _>>() {
            Ok(_) if round == 0 => drop(trial.take_usage()),
            Ok(latencies) => latencies_ms.extend(latencies),
            Err(result) => {
                error = Some(result);
                break;
            }
        }
    }
    let cores = invoker.parts.dispatcher.snapshot().await.cores;
    let (stages, namespace) = (trial.take_usage(), request.caller.name.clone());
    let max_memory_mib = invoker.admission.limits().max_action_memory_mib.get();
    Ok(response::ok(&Results { latencies_ms, error, stages, namespace, cores, max_memory_mib }))
}
