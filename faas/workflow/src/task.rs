//! What a machine asks to have run.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use faas_types::deployed::Deployed;

use super::answer::Answer;
use super::compiled::Workflow;
use super::predictor::{Guess, Query};
use super::site::{Site, Work};

/// A function or a conductor to run.
#[derive(Clone, Debug)]
pub struct Task {
    pub workflow: Arc<Workflow>,
    pub site: usize,
    pub action: Arc<Deployed>,
    /// With the action's default parameters.
    pub input: Bytes,
    /// A hash of the sites that led here.
    pub(crate) path: u64,
    pub speculates: bool,
    /// How many workflows it is inside.
    pub depth: usize,
}

impl Task {
    pub fn site(&self) -> &Site {
        &self.workflow.table.sites[self.site]
    }

    pub fn is_inline(&self) -> bool {
        matches!(self.site().work, Work::Function(_))
    }

    /// `recalled` is what the action last answered to this input.
    pub fn guess(&self, recalled: Option<&Answer>) -> Option<Guess> {
        self.workflow.predictor.lock().guess(&self.query(), recalled)
    }

    /// `time` is how long the stage ran or was blocked.
    pub fn learn(&self, recalled: Option<&Answer>, answer: &Answer, time: Duration) {
        let mut predictor = self.workflow.predictor.lock();
        predictor.learn(&self.query(), recalled, answer);
        predictor.note_time(self.site, time);
    }

    fn query(&self) -> Query<'_> {
        Query {
            site: self.site,
            path: self.path,
            input: &self.input,
            form: self.workflow.form,
            is_inline: self.is_inline(),
            is_test: self.site().is_test,
        }
    }
}
