//! Workflows' tables, and the timelines of their latest runs.

use faas_cluster::message::Request;
use faas_http::response;
use faas_invoke::Invoker;
use faas_types::activation::ActivationId;
use faas_workflow::report::{RunReport, TableReport};
use http::{Method, StatusCode};

use super::activations::{Documents, array, merged};
use super::cluster::ask_others;
use super::entities::find_action;
use super::error::{ApiError, ApiResult};
use super::request::{ApiRequest, entity_path};

const LISTED_RUNS: usize = 20;

pub(super) fn own_runs(
    invoker: &Invoker,
    namespace: &str,
    id: Option<ActivationId>,
    name: Option<&str>,
    limit: usize,
) -> Documents {
    let runs = invoker.parts.timelines.of(namespace).into_iter();
    let chosen = runs
        .filter(|run| id.is_none_or(|id| run.id == id) && name.is_none_or(|it| run.of.name == it));
    let document = |run: RunReport| {
        (run.start_epoch_ms, serde_json::to_vec(&run).expect("a report is JSON").into())
    };
    chosen.take(limit).map(|run| document(run.report())).collect()
}

async fn runs(
    request: &ApiRequest<'_>,
    id: Option<ActivationId>,
    name: Option<String>,
    limit: usize,
) -> Documents {
    let namespace = request.caller.name.clone();
    let own = own_runs(request.invoker, &namespace, id, name.as_deref(), limit);
    merged(
        own,
        ask_others(request.invoker, &Request::Runs { namespace, id, name, limit }, |_| true).await,
    )
}

pub(super) async fn route(request: &ApiRequest<'_>, path: &[&str]) -> ApiResult {
    let invoker = request.invoker;
    request.must_be(&Method::GET)?;
    match path {
        ["runs"] => {
            let limit = request.query.number("limit")?.unwrap_or(LISTED_RUNS);
            let name = request.query.text("name").map(Into::into);
            Ok(array(runs(request, None, name, limit).await.into_iter().take(limit)))
        }
        ["runs", id] => {
            let id = id.parse().map_err(ApiError::bad_request)?;
            let gone = || ApiError::missing("It is not one of the latest runs of a workflow.");
            let (_, run) = runs(request, Some(id), None, 1).await.pop().ok_or_else(gone)?;
            Ok(response::json(StatusCode::OK, run))
        }
        ["tables", names @ ..] if matches!(names.len(), 1 | 2) => {
            let action = find_action(request, &entity_path(names)?)?;
            let workflow = invoker.parts.workflows.of(&action);
            let by_default = workflow.is_ok() && invoker.parts.workflows.settings.speculate;
            Ok(response::ok(&TableReport {
                speculates: action.speculates.unwrap_or(by_default)
                    && invoker.parts.can_speculate(),
                resumes: action.resumes && workflow.is_ok(),
                rows: workflow.as_ref().map(|workflow| workflow.rows()).unwrap_or_default(),
                not_native: workflow.err().map(|reason| reason.to_string()),
            }))
        }
        _ => Err(ApiError::not_found()),
    }
}
