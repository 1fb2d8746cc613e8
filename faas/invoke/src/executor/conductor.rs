//! Conductors: actions that choose, as they run, which action comes next.

use std::sync::Arc;

use bytes::Bytes;
use faas_dispatch::{Call, Context};
use faas_types::action::MAX_SEQUENCE_ACTIONS;
use faas_types::activation::{Activation, Outcome, Status};
use faas_types::deployed::Deployed;
use faas_types::json;
use faas_types::name::FullName;
use faas_types::source::Source;
use serde_json::value::RawValue;

use super::run::absorb;
use super::{Executor, Origin};

const TOO_LONG: &str = "Composition attempted to activate too many actions.";
const MAX_CONDUCTOR_RUNS: usize = 2 * MAX_SEQUENCE_ACTIONS + 1;

/// How deeply a call is nested in conductors and workflows, and how much of its limits the
/// outermost conductor has used. The conductors that it names share those limits.
#[derive(Debug, Default)]
pub(crate) struct Nesting {
    pub(super) depth: usize,
    components: usize,
    conductor_runs: usize,
}

impl Nesting {
    /// Starts a new count of actions: a workflow and a conductor do not share their limits.
    pub(super) fn at(depth: usize) -> Self {
        Self { depth, ..Self::default() }
    }
}

/// What a conductor's result asks for.
struct Continuation {
    action: Option<Box<RawValue>>,
    params: Option<Bytes>,
    state: Option<Bytes>,
}

impl Continuation {
    fn read(result: &[u8]) -> Self {
        let members = json::members(result).unwrap_or_default();
        let field = |key: &str| members.get(key).copied();
        let boxed = |key, value: &RawValue| json::boxed(key, value.get().as_bytes());
        Self {
            action: field("action").filter(|name| name.get() != "null").map(RawValue::to_owned),
            params: field("params").map(|params| boxed("value", params)),
            state: field("state").map(|state| boxed("state", state)),
        }
    }
}

impl Executor {
    /// `own_runs` is the source of the conductor's own records.
    pub(super) async fn conduct(
        &self,
        conductor: &Arc<Deployed>,
        own_runs: &Arc<Source>,
        mut payload: Bytes,
        context: Context,
        nesting: &mut Nesting,
    ) -> Outcome {
        let mut whole = Outcome::new(Status::Success, Bytes::new());
        while nesting.conductor_runs < MAX_CONDUCTOR_RUNS {
            nesting.conductor_runs += 1;
            let (id, action) = (self.parts.ids.next(), Arc::clone(conductor));
            let call = Call::new(id, action, payload, context.clone());
            let outcome = self.functions.run(call).await;
            if context.is_withdrawn() {
                return outcome;
            }
            let own = Activation { id, of: Arc::clone(own_runs), cause: context.parent, outcome };
            self.add_step(&mut whole, own);
            if whole.status != Status::Success {
                return whole;
            }
            let Continuation { action, params, state } = Continuation::read(&whole.result);
            let Some(name) = action else {
                return Outcome { result: params.unwrap_or(whole.result), ..whole };
            };
            let input = params.unwrap_or(json::EMPTY);
            let output = match self.find_component(&name, &input, &context, nesting) {
                Ok(component) => {
                    let id = self.parts.ids.next();
                    let is_conductor = component.conductor_source.is_some();
                    let own =
                        if is_conductor { &mut *nesting } else { &mut Nesting::at(nesting.depth) };
                    let step =
                        self.run(id, component, input, context.clone(), own, Origin::Plain).await;
                    nesting.depth -= 1;
                    self.add_step(&mut whole, step);
                    if whole.status == Status::InternalError {
                        return whole;
                    }
                    json::boxed("value", &whole.result)
                }
                Err(problem) => json::error_object(&problem),
            };
            payload = conductor.with_defaults(json::merge(&output, state.unwrap_or(json::EMPTY)));
        }
        Outcome { status: Status::ApplicationError, result: json::error_object(TOO_LONG), ..whole }
    }

    fn add_step(&self, whole: &mut Outcome, step: Activation) {
        absorb(whole, Some(step.id), &step.outcome);
        self.parts.records.add(&step, None);
    }

    fn find_component(
        &self,
        name: &RawValue,
        input: &[u8],
        context: &Context,
        nesting: &mut Nesting,
    ) -> Result<Arc<Deployed>, String> {
        let caller = &context.namespace.name;
        let text = serde_json::from_str::<String>(name.get()).ok();
        let name =
            text.and_then(|text| FullName::resolve(&text, caller).ok()).ok_or_else(|| {
                format!(
                    "Failed to parse action name from json value {:.300} during composition.",
                    name.get()
                )
            })?;
        if nesting.components >= MAX_SEQUENCE_ACTIONS {
            return Err(TOO_LONG.into());
        }
        let component = self.parts.catalog.resolve(caller, &name).map_err(|error| {
            format!(
                "Failed to resolve action with name '{}' during composition. {error}",
                name.path()
            )
        })?;
        component.check_step_input(input)?;
        if nesting.depth == MAX_SEQUENCE_ACTIONS {
            return Err(TOO_LONG.into());
        }
        nesting.depth += 1;
        nesting.components += usize::from(component.conductor_source.is_none());
        Ok(component)
    }
}
