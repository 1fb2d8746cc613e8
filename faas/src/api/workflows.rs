//! Workflows' tables, and the timelines of their latest runs.

use hyper::{Method, StatusCode};

use super::{Api, Asking, entity_name};
use crate::entity::activation::ActivationId;
use crate::http::error::ApiError;
use crate::http::message::{self, Response};
use crate::workflow::report::TableReport;

const LISTED_RUNS: u64 = 20;

impl Api {
    pub(super) fn route_workflows(
        &self,
        asking: &Asking<'_>,
        path: &[&str],
    ) -> Result<Response, ApiError> {
        asking.must_be(&Method::GET)?;
        let (invoker, runs) = (&self.invoker, || self.invoker.timelines.of(&asking.caller.name));
        match path {
            ["runs"] => {
                let limit = asking.query.number("limit")?.unwrap_or(LISTED_RUNS);
                let name = asking.query.text("name");
                let chosen = runs()
                    .into_iter()
                    .filter(|run| name.as_ref().is_none_or(|name| run.of.name == **name));
                let reports =
                    chosen.take(limit.try_into().unwrap_or(usize::MAX)).map(|run| run.report());
                Ok(message::ok(&Vec::from_iter(reports)))
            }
            ["runs", id] => {
                let id: ActivationId = id.parse().map_err(ApiError::bad_request)?;
                let gone = || {
                    ApiError::new(
                        StatusCode::NOT_FOUND,
                        "It is not one of the latest runs of a workflow on this node.",
                    )
                };
                runs()
                    .into_iter()
                    .find(|run| run.id == id)
                    .map(|run| message::ok(&run.report()))
                    .ok_or_else(gone)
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
