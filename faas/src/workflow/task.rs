//! What a machine asks to have run, and what it is told.

use std::sync::Arc;

use bytes::Bytes;

use super::Workflow;
use super::table::{Site, Work};
use super::value::{self, member};
use crate::entity::activation::Status;
use crate::entity::deployed::Deployed;
use crate::json;

#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Answer {
    pub(crate) status: Status,
    pub(crate) result: Bytes,
}

impl Answer {
    pub(crate) fn error(status: Status, message: &str) -> Self {
        Self { status, result: json::error_object(message) }
    }
}

/// A function or a conductor to run.
#[derive(Clone, Debug)]
pub(crate) struct Task {
    pub(crate) workflow: Arc<Workflow>,
    pub(crate) site: usize,
    pub(crate) action: Arc<Deployed>,
    /// With the action's default parameters.
    pub(crate) input: Bytes,
    /// A hash of the sites that led here.
    pub(crate) path: u64,
    pub(crate) speculates: bool,
    /// How many workflows it is inside.
    pub(crate) depth: usize,
}

impl Task {
    pub(crate) fn site(&self) -> &Site {
        &self.workflow.table.sites[self.site]
    }

    pub(crate) fn is_inline(&self) -> bool {
        matches!(self.site().work, Work::Function(_))
    }

    /// Which way a branch goes on this answer, unless it fails.
    pub(crate) fn decision(&self, answer: &Answer) -> Option<bool> {
        let params =
            if self.is_inline() { member(&answer.result, "params")? } else { &answer.result };
        let holds = || self.workflow.form.holds(&value::boxed(answer.result.slice_ref(params)));
        (answer.status == Status::Success).then(holds)
    }

    pub(crate) fn deciding(&self, truth: bool) -> Answer {
        let params = value::boolean(truth);
        let result =
            if self.is_inline() { value::object([("params", Some(&*params))]) } else { params };
        Answer { status: Status::Success, result }
    }
}
