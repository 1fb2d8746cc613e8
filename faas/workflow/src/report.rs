//! What `/manx/v1/workflows` says.

use faas_speculation::Fate;
use serde::{Deserialize, Serialize};

use super::compiled::Workflow;
use super::site::Work;
use super::table::Op;

/// Times count from the start of the run.
#[derive(Debug, Deserialize, Serialize)]
pub struct SpanReport {
    pub action: String,
    pub place: Option<String>,
    pub start_us: u64,
    pub end_us: u64,
    /// When it ceased to be speculative, if it began so.
    pub turn_us: Option<u64>,
    pub fate: Fate,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct RunReport {
    pub id: String,
    pub name: String,
    pub start_epoch_ms: u64,
    pub stages: Vec<SpanReport>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Row {
    pub operation: String,
    pub place: Option<String>,
    /// For a test: how often it has held, on each path that leads to it.
    pub chances: Vec<f32>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct TableReport {
    /// Why the action is not compiled to a table.
    pub not_native: Option<String>,
    pub speculates: bool,
    pub resumes: bool,
    pub rows: Vec<Row>,
}

impl Workflow {
    pub fn rows(&self) -> Vec<Row> {
        let predictor = self.predictor.lock();
        let row = |operation: String, place: Option<&str>| Row {
            operation,
            place: place.map(String::from),
            chances: Vec::new(),
        };
        let describe = |op: &Op| match op {
            Op::Run(index) => {
                let site = &self.table.sites[*index];
                let operation = match &site.work {
                    Work::Action(name) => format!("run {name}"),
                    Work::Function(code) => {
                        format!("evaluate {:.60}", String::from_utf8_lossy(code))
                    }
                    Work::Dynamic => "run the action that the parameters name".into(),
                };
                Row {
                    chances: predictor.branch_chances(*index),
                    ..row(operation, Some(&site.place))
                }
            }
            Op::Apply(builtin) => row(builtin.to_string(), None),
            Op::Inspect => row("raise any error".into(), None),
            Op::Jump(target) => row(format!("go to {target}"), None),
            Op::Repeat(target, place) => row(format!("go back to {target}"), Some(place)),
            Op::JumpUnless(target) => row(format!("unless `value`, go to {target}"), None),
            Op::Try { catch } => row(format!("on an error, go to {catch}"), None),
            Op::Let(None) => row("hide variables".into(), None),
            Op::Let(Some(variables)) => row(
                format!("let {}", Vec::from_iter(variables.iter().map(|it| &*it.0)).join(", ")),
                None,
            ),
            Op::Exit => row("end".into(), None),
            Op::Parallel { starts, join, place } => {
                row(format!("fork to {starts:?}, and join at {join}"), Some(place))
            }
            Op::Map { join, place } => {
                row(format!("fork for each item, and join at {join}"), Some(place))
            }
            Op::Stop => row("end the branch".into(), None),
        };
        self.table.ops.iter().map(describe).collect()
    }
}
