//! Workflows' tables, and the timelines of their latest runs.

use hyper::{Method, StatusCode};

use super::activations::{Documents, array, merged};
use super::{Api, Asking, entity_name};
use crate::cluster::message::Request;
use crate::entity::activation::ActivationId;
use crate::http::error::ApiError;
use crate::http::message::{self, Response};
use crate::workflow::report::{RunReport, TableReport};

const LISTED_RUNS: usize = 20;

impl Api {
    pub(super) fn own_runs(
        &self,
        namespace: &str,
        id: Option<ActivationId>,
        name: Option<&str>,
        limit: usize,
    ) -> Documents {
        let runs = self.invoker.timelines.of(namespace).into_iter();
        let chosen = runs.filter(|run| {
            id.is_none_or(|id| run.id == id) && name.is_none_or(|it| run.of.name == it)
        });
        let document = |run: RunReport| {
            (run.start_epoch_ms, serde_json::to_vec(&run).expect("a report is JSON").into())
        };
        chosen.take(limit).map(|run| document(run.report())).collect()
    }

    async fn runs(
        &self,
        asking: &Asking<'_>,
        id: Option<ActivationId>,
        name: Option<String>,
        limit: usize,
    ) -> Documents {
        let namespace = asking.caller.name.clone();
        let own = self.own_runs(&namespace, id, name.as_deref(), limit);
        merged(own, self.ask_others(&Request::Runs { namespace, id, name, limit }, |_| true).await)
    }

    pub(super) async fn route_workflows(
        &self,
        asking: &Asking<'_>,
        path: &[&str],
    ) -> Result<Response, ApiError> {
        asking.must_be(&Method::GET)?;
        let invoker = &self.invoker;
        match path {
            ["runs"] => {
                let limit = asking.query.number("limit")?.unwrap_or(LISTED_RUNS);
                let runs =
                    self.runs(asking, None, asking.query.text("name").map(Into::into), limit).await;
                Ok(array(runs.into_iter().take(limit)))
            }
            ["runs", id] => {
                let mut runs = self
                    .runs(asking, Some(id.parse().map_err(ApiError::bad_request)?), None, 1)
                    .await;
                let gone = || {
                    ApiError::new(
                        StatusCode::NOT_FOUND,
                        "It is not one of the latest runs of a workflow.",
                    )
                };
                runs.pop().map(|(_, run)| message::json(StatusCode::OK, run)).ok_or_else(gone)
            }
            ["tables", names @ ..] if matches!(names.len(), 1 | 2) => {
                let names =
                    names.iter().map(|name| entity_name(name)).collect::<Result<Vec<_>, _>>()?;
                let action = self.find_action(asking, &names.join("/"))?;
                let workflow = invoker.workflows.of(&action);
                let by_default = workflow.is_ok() && invoker.workflows.settings.speculate;
                Ok(message::ok(&TableReport {
                    speculates: action.speculates.unwrap_or(by_default) && invoker.can_speculate(),
                    resumes: action.resumes && workflow.is_ok(),
                    rows: workflow.as_ref().map(|workflow| workflow.rows()).unwrap_or_default(),
                    not_native: workflow.err().map(|reason| reason.to_string()),
                }))
            }
            _ => Err(ApiError::not_found()),
        }
    }
}
