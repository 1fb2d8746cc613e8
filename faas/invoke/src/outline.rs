//! Flattens a workflow into its functions, in series and in parallel, for planning its run.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use faas_types::action::MAX_SEQUENCE_ACTIONS;
use faas_types::deployed::Deployed;
use faas_workflow::compiled::Workflow;
use faas_workflow::form::Form;
use faas_workflow::table::Shape;
use manx_policy::pacing::split::Flow;

use super::parts::Parts;

/// A site, and which visit to it this is, from 1.
pub(super) type Visit = (usize, usize);

pub(super) struct Outline<'a> {
    parts: &'a Parts,
    /// How many more actions the outline may include.
    allowance: usize,
    steps: usize,
    depth: usize,
    /// The range of steps that each visit in the outermost workflow expands to.
    pub(super) visits: HashMap<Visit, Range<usize>>,
}

/// A loop is planned for the most rounds that it has been seen to make.
fn rounds(workflow: &Workflow, shape: &Shape) -> usize {
    match shape {
        Shape::Site(site) => workflow.predictor.lock().most_visits(*site),
        Shape::Series(parts) | Shape::Beside(parts) => {
            parts.iter().map(|it| rounds(workflow, it)).max().unwrap_or(0)
        }
        Shape::Loop(body) => rounds(workflow, body),
    }
}

impl<'a> Outline<'a> {
    pub(super) fn new(parts: &'a Parts) -> Self {
        Self {
            parts,
            allowance: 3 * MAX_SEQUENCE_ACTIONS,
            steps: 0,
            depth: 0,
            visits: HashMap::new(),
        }
    }

    /// `None` if the action is too long to plan, or could not run to its end.
    pub(super) fn of_action(&mut self, action: &Arc<Deployed>) -> Option<Flow<Arc<Deployed>>> {
        let Ok(workflow) = self.parts.workflows.of(action) else {
            self.steps += 1;
            return Some(Flow::Step(Arc::clone(action)));
        };
        self.of_workflow(&workflow)
    }

    pub(super) fn of_workflow(&mut self, workflow: &Workflow) -> Option<Flow<Arc<Deployed>>> {
        self.depth += 1;
        let flow = self.of_shape(workflow, &workflow.table.shape);
        self.depth -= 1;
        flow
    }

    fn of_site(&mut self, workflow: &Workflow, site: usize) -> Option<Flow<Arc<Deployed>>> {
        self.allowance =
            self.allowance.checked_sub(1).filter(|_| self.depth <= MAX_SEQUENCE_ACTIONS)?;
        let (catalog, namespace) = (&self.parts.catalog, &workflow.of.source.namespace);
        let action = workflow.table.sites[site]
            .action()
            .and_then(|name| catalog.resolve(namespace, name).ok());
        // An inline function takes no time to speak of, and a composition can catch a missing action.
        let Some(action) = action else {
            return (workflow.form != Form::Sequence).then(|| Flow::Series(Vec::new()));
        };
        let (first, flow) = (self.steps, self.of_action(&action)?);
        if self.depth == 1 {
            let visit =
                (1..).map(|visit| (site, visit)).find(|it| !self.visits.contains_key(it))?;
            self.visits.insert(visit, first..self.steps);
        }
        Some(flow)
    }

    fn of_shape(&mut self, workflow: &Workflow, shape: &Shape) -> Option<Flow<Arc<Deployed>>> {
        let mut each = |parts: &mut dyn Iterator<Item = &Shape>| {
            parts.map(|it| self.of_shape(workflow, it)).collect::<Option<_>>()
        };
        match shape {
            Shape::Series(parts) => each(&mut parts.iter()).map(Flow::Series),
            Shape::Beside(parts) => each(&mut parts.iter()).map(Flow::Parallel),
            Shape::Loop(body) => {
                each(&mut std::iter::repeat_n(&**body, rounds(workflow, body).max(1)))
                    .map(Flow::Series)
            }
            Shape::Site(site) => self.of_site(workflow, *site),
        }
    }
}
