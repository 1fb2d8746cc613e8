//! Steps through a table until something has to be run.
//!
//! A machine is cheap to copy, and that is all that speculation needs of it: a copy is given a
//! guessed result, and says what would be run next.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use faas_types::action::{Exec, MAX_PAYLOAD_BYTES, MAX_SEQUENCE_ACTIONS};
use faas_types::activation::Status;
use faas_types::deployed::Deployed;
use faas_types::json;
use faas_types::name::FullName;
use faas_types::resolver::Resolver;
use rustc_hash::FxBuildHasher;

use super::answer::Answer;
use super::builtin::{Builtin, Scope};
use super::compiled::{Workflow, Workflows};
use super::form::Form;
use super::frames::{Frame, Frames};
use super::position::Position;
use super::sequence::SequenceError;
use super::site::{Site, Work};
use super::table::Op;
use super::task::Task;
use super::value::{self, is_truthy, member};

/// Parameters that have been retained can be several payloads together.
pub const MAX_PARAMS_BYTES: usize = 4 * MAX_PAYLOAD_BYTES;
/// Work between two actions holds up the server's thread, so it is bounded. A loop goes round only
/// while it has done less than this.
const MAX_LOOP_WORK: usize = 100_000;
const MAX_WORK: usize = 10 * MAX_LOOP_WORK;
const BYTES_PER_WORK: usize = 256;
const VARIABLES_PER_WORK: usize = 16;

/// What a machine needs to find the actions that a workflow names.
#[derive(Clone, Copy)]
pub struct Lookup<'a> {
    pub catalog: &'a dyn Resolver,
    pub workflows: &'a Workflows,
    pub namespace: &'a str,
}

#[derive(Debug)]
pub enum Need {
    /// Answer with [`Machine::feed`].
    Run(Task),
    /// A nested workflow has begun at a site of the one around it.
    Enter(usize, Arc<Workflow>),
    /// The nested workflow has ended.
    Leave(Answer),
    /// Answer with [`Machine::join`].
    Fork(Vec<Machine>, Arc<str>),
    /// A branch ends with its parameters, whatever is in them.
    End(Answer),
    /// Nothing can catch this.
    Abort(Answer),
}

#[derive(Clone, Debug)]
struct Level {
    workflow: Arc<Workflow>,
    next: usize,
    frames: Frames,
    speculates: bool,
    /// Counts the functions run by a nest of sequences. Only the outermost's count is used.
    programs: usize,
}

#[derive(Clone, Debug)]
pub struct Machine {
    levels: Vec<Level>,
    params: Bytes,
    /// The status of a sequence, which is that of its last step.
    status: Status,
    failure: Option<Answer>,
    path: u64,
    outer_depth: usize,
    /// The work that the run and all its branches have done since one of them last ran an action.
    idle_work: Arc<AtomicUsize>,
}

const ENDED: usize = usize::MAX;

impl Machine {
    /// `payload` has the workflow's defaults. `depth` counts the conductors and workflows around it.
    pub fn new(workflow: Arc<Workflow>, payload: Bytes, speculates: bool, depth: usize) -> Self {
        let mut machine = Self { params: payload, ..Self::of_levels(Vec::new(), depth) };
        machine.enter(workflow, speculates);
        machine
    }

    fn of_levels(levels: Vec<Level>, outer_depth: usize) -> Self {
        Self {
            levels,
            params: json::EMPTY,
            status: Status::Success,
            failure: None,
            path: 0,
            outer_depth,
            idle_work: Arc::default(),
        }
    }

    pub fn position(&self) -> Position {
        let Level { next, frames, programs, .. } = self.levels[self.levels.len() - 1].clone();
        Position { next, frames, programs, outer_depth: self.outer_depth + self.levels.len() - 1 }
    }

    /// Rebuilds a machine that waits for an action's answer. It ends when this workflow does.
    pub fn at(workflow: Arc<Workflow>, position: Position) -> Self {
        let Position { next, frames, programs, outer_depth } = position;
        let level = Level { workflow, next, frames, speculates: false, programs };
        Self::of_levels(vec![level], outer_depth)
    }

    fn level(&mut self) -> &mut Level {
        self.levels.last_mut().expect("the outermost level stays")
    }

    fn enter(&mut self, workflow: Arc<Workflow>, outer_speculates: bool) {
        let form = workflow.form;
        let speculates = workflow.of.speculates.unwrap_or(outer_speculates);
        let frames = Frames::default();
        self.levels.push(Level { workflow, next: 0, frames, speculates, programs: 0 });
        self.status = Status::Success;
        if form != Form::Sequence {
            self.take_in(self.params.clone());
        }
    }

    /// Takes a value from outside the composition.
    fn take_in(&mut self, value: Bytes) {
        let (workflow, mut params) = (&self.level().workflow, value::boxed(value));
        if workflow.form == Form::Composer {
            let defaults = workflow.of.with_defaults(json::EMPTY);
            params = value::without_settings(value::assign(&defaults, params));
        }
        self.inspect(params);
    }

    /// Sets the parameters. If they have an `error`, only that is kept, and the nearest `try` gets
    /// it.
    fn inspect(&mut self, params: Bytes) {
        self.params = value::boxed(params);
        if let Some(error) = member(&self.params, "error") {
            self.params = value::object([("error", Some(error))]);
            self.level().next = self.level().frames.unwind().unwrap_or(ENDED);
        }
    }

    pub fn take_answer(&mut self, answer: Answer) {
        if self.level().workflow.form == Form::Sequence {
            (self.status, self.params) = (answer.status, answer.result);
            self.level().next =
                if answer.status == Status::Success { self.level().next } else { ENDED };
        } else if answer.status == Status::InternalError {
            self.failure = Some(answer);
        } else {
            self.take_in(answer.result);
        }
    }

    pub fn feed(&mut self, task: &Task, answer: Answer) {
        if !task.is_inline() {
            return self.take_answer(answer);
        }
        let params = member(&answer.result, "params").filter(|_| answer.status == Status::Success);
        let Some(params) = params.map(|params| answer.result.slice_ref(params)) else {
            self.failure = Some(answer);
            return;
        };
        let variables = member(&answer.result, "variables").and_then(value::members);
        for (name, value) in variables.into_iter().flatten() {
            self.level().frames.set(&name, answer.result.slice_ref(value.get().as_bytes()));
        }
        self.inspect(params);
    }

    pub fn join(&mut self, results: &[Bytes]) {
        self.params = [b"{\"value\":[", &results.join(&b","[..])[..], b"]}"].concat().into();
    }

    fn resolve(&mut self, site: &Site, lookup: Lookup<'_>) -> Result<Arc<Deployed>, String> {
        let place = &site.place;
        let name = match &site.work {
            Work::Action(name) => name.clone(),
            _ => {
                let text = |key| serde_json::from_slice::<String>(member(&self.params, key)?).ok();
                let name = text("name").filter(|_| text("type").as_deref() == Some("action"));
                let name = name.and_then(|name| FullName::resolve(&name, lookup.namespace).ok());
                let params = member(&self.params, "params").filter(|it| b"{[".contains(&it[0]));
                let wrong =
                    || format!("Incorrect use of the dynamic combinator at AST node {place}");
                let (name, params) = name.zip(params).ok_or_else(wrong)?;
                self.params = value::boxed(self.params.slice_ref(params));
                name
            }
        };
        let found = lookup.catalog.resolve(lookup.namespace, &name);
        let is_too_deep = self.outer_depth + self.levels.len() > MAX_SEQUENCE_ACTIONS;
        let sequences = self.levels.iter_mut().rev();
        let Some(outermost) = sequences.take_while(|it| it.workflow.form == Form::Sequence).last()
        else {
            if is_too_deep {
                return Err(format!(
                    "Workflows nest more than {MAX_SEQUENCE_ACTIONS} deep, at {place}."
                ));
            }
            let path = name.path();
            return found.map_err(|error| format!("Failed to resolve action with name '{path}' during composition. {error} It is named at {place}."));
        };
        let action = found.map_err(|error| SequenceError::unresolved(&name, &error).to_string())?;
        outermost.programs += usize::from(matches!(action.action.exec, Exec::Program(_)));
        if is_too_deep || outermost.programs > MAX_SEQUENCE_ACTIONS {
            return Err(SequenceError::TooLong.to_string());
        }
        Ok(action)
    }

    fn run(&mut self, workflow: &Arc<Workflow>, index: usize, lookup: Lookup<'_>) -> Option<Need> {
        let (site, path) = (&workflow.table.sites[index], self.path);
        self.path = FxBuildHasher.hash_one((path, index));
        let speculates = self.level().speculates;
        let (action, input) = if let Work::Function(code) = &site.work {
            let (place, variables) = (json::quote(&site.place), self.level().frames.variables());
            let input = value::object([
                ("code", Some(&**code)),
                ("place", Some(place.as_bytes())),
                ("variables", Some(&variables)),
                ("params", Some(&self.params)),
            ]);
            (Arc::clone(workflow.evaluator()), input)
        } else {
            let found = self.resolve(site, lookup);
            let found = found.and_then(|it| it.check_step_input(&self.params).map(|()| it));
            let failure = |problem: String| Answer::error(Status::ApplicationError, &problem);
            let action = found.map_err(|problem| self.take_answer(failure(problem))).ok()?;
            let input = action.with_defaults(self.params.clone());
            // A transaction is run as a whole, as it may have to be run again.
            let nested = lookup.workflows.for_payload(&action, &input);
            if let Some(nested) = nested.filter(|_| !action.is_transaction) {
                self.params = input;
                self.enter(Arc::clone(&nested), speculates);
                return Some(Need::Enter(index, nested));
            }
            (action, input)
        };
        self.idle_work.store(0, Ordering::Relaxed);
        let (workflow, depth) = (Arc::clone(workflow), self.outer_depth + self.levels.len());
        Some(Need::Run(Task { workflow, site: index, action, input, path, speculates, depth }))
    }

    fn fork(&mut self, branches: Vec<(usize, Bytes)>, join: usize, place: &Arc<str>) -> Need {
        let outer_depth = self.outer_depth + self.levels.len() - 1;
        let mut level = self.level().clone();
        level.frames.0.push(Frame::Branch);
        self.level().next = join;
        let branch = |(next, params)| {
            let levels = vec![Level { next, ..level.clone() }];
            let mut machine = Self {
                levels,
                params: json::EMPTY,
                failure: None,
                outer_depth,
                idle_work: Arc::clone(&self.idle_work),
                ..*self
            };
            machine.take_in(params);
            machine
        };
        Need::Fork(branches.into_iter().map(branch).collect(), Arc::clone(place))
    }

    fn map(&mut self, join: usize, place: &Arc<str>, lookup: Lookup<'_>) -> Option<Need> {
        let (params, start) = (self.params.clone(), self.level().next);
        let list = member(&params, "value").filter(|&list| is_truthy(Some(list)));
        let Some(items) = value::items(list.unwrap_or(b"[]")) else {
            let problem = format!("The map at {place} needs a list as `value`.");
            self.inspect(json::error_object(&problem));
            return None;
        };
        let most = lookup.workflows.settings.max_fan_out;
        if items.len() > most {
            let count = items.len();
            return Some(stop(format!(
                "The map at {place} has {count} items, and the limit is {most} (workflows.max_fan_out)."
            )));
        }
        let branches =
            items.into_iter().map(|item| (start, params.slice_ref(item.get().as_bytes())));
        Some(self.fork(branches.collect(), join, place))
    }

    fn end(&mut self) -> Need {
        let result = self.params.clone();
        let form = self.level().workflow.form;
        let error = if form == Form::Sequence { None } else { member(&result, "error") };
        let status = match form {
            Form::Sequence => self.status,
            Form::Python if error.is_some() => Status::ApplicationError,
            _ if is_truthy(error) => Status::ApplicationError,
            _ => Status::Success,
        };
        let answer = self.failure.take().unwrap_or(Answer { status, result });
        if self.levels.len() == 1 {
            return Need::End(answer);
        }
        self.levels.pop();
        self.take_answer(answer.clone());
        Need::Leave(answer)
    }

    /// An operation counts for more if it reads large parameters, or passes many variables.
    fn work_of(&mut self, op: &Op) -> usize {
        let reading = self.params.len() / BYTES_PER_WORK;
        let searching = self.level().frames.variable_count() / VARIABLES_PER_WORK;
        1 + match op {
            Op::Apply(Builtin::Field(path, wanted)) => {
                // Each level of the path, and of the value compared, reads what is inside it again.
                let wanted = wanted.as_ref().map_or("", |it| it.get());
                let levels = path.len() + wanted.matches(['[', '{']).count();
                reading * levels.clamp(1, json::MAX_DEPTH) + wanted.len() / BYTES_PER_WORK
            }
            Op::Apply(_) | Op::Run(_) | Op::Map { .. } => reading + searching,
            Op::Inspect | Op::JumpUnless(_) => reading,
            Op::Parallel { starts, .. } => starts.len() * (reading + searching),
            Op::Let(variables) => variables.as_ref().map_or(0, Vec::len) / VARIABLES_PER_WORK,
            Op::Jump(_) | Op::Repeat(..) | Op::Try { .. } | Op::Exit | Op::Stop => 0,
        }
    }

    pub fn advance(&mut self, lookup: Lookup<'_>) -> Need {
        let (workflow, mut work) = (Arc::clone(&self.level().workflow), 0);
        loop {
            let next = self.level().next;
            let Some(op) = workflow.table.ops.get(next).filter(|_| self.failure.is_none()) else {
                return self.end();
            };
            self.level().next += 1;
            let more = self.work_of(op);
            work += more;
            if self.idle_work.fetch_add(more, Ordering::Relaxed) + more > MAX_WORK {
                return stop(format!(
                    "The workflow ran more than {MAX_WORK} operations, or read {} MB of parameters, without running an action.",
                    MAX_WORK * BYTES_PER_WORK / 1_000_000
                ));
            }
            let mut need = None;
            match op {
                Op::Run(site) => need = self.run(&workflow, *site, lookup),
                Op::Apply(builtin) => {
                    let params =
                        builtin.apply(self.params.clone(), &mut self.level().frames, workflow.form);
                    if params.len() > MAX_PARAMS_BYTES || json::check_depth(&params).is_err() {
                        let (depth, place) = (json::MAX_DEPTH, workflow.table.loop_around(next));
                        let place =
                            place.map(|it| format!(" in the loop at {it}")).unwrap_or_default();
                        return stop(format!(
                            "The parameters{place} have grown past {MAX_PARAMS_BYTES} bytes, or {depth} levels."
                        ));
                    }
                    self.inspect(params);
                }
                Op::Inspect => self.inspect(self.params.clone()),
                Op::Repeat(_, place) if work > MAX_LOOP_WORK => {
                    return stop(format!(
                        "The loop at {place} went on for too long without running an action."
                    ));
                }
                Op::Jump(target) | Op::Repeat(target, _) => self.level().next = *target,
                Op::JumpUnless(_) if workflow.form.holds(&self.params) => {}
                Op::JumpUnless(target) => self.level().next = *target,
                Op::Try { catch } => self.level().frames.0.push(Frame::Catch(*catch)),
                Op::Let(variables) => {
                    self.level().frames.0.push(variables.clone().map_or(Frame::Mask, Frame::Let))
                }
                Op::Exit => drop(self.level().frames.0.pop()),
                Op::Parallel { starts, join, place } => {
                    let branches =
                        starts.iter().map(|&start| (start, self.params.clone())).collect();
                    return self.fork(branches, *join, place);
                }
                Op::Map { join, place } => need = self.map(*join, place, lookup),
                Op::Stop => self.level().next = ENDED,
            }
            if let Some(need) = need {
                return need;
            }
        }
    }
}

fn stop(message: String) -> Need {
    Need::Abort(Answer::error(Status::ApplicationError, &message))
}
