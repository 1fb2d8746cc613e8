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
        let row = |op: &Op| {
            let (place, chances) = match op {
                Op::Run(site) => {
                    (Some(&self.table.sites[*site].place), predictor.branch_chances(*site))
                }
                Op::Repeat(_, place) | Op::Parallel { place, .. } | Op::Map { place, .. } => {
                    (Some(place), Vec::new())
                }
                _ => (None, Vec::new()),
            };
            Row { operation: self.describe(op), place: place.map(|it| it.to_string()), chances }
        };
        self.table.ops.iter().map(row).collect()
    }

    fn describe(&self, op: &Op) -> String {
        match op {
            Op::Run(site) => match &self.table.sites[*site].work {
                Work::Action(name) => format!("run {name}"),
                Work::Function(code) => format!("evaluate {:.60}", String::from_utf8_lossy(code)),
                Work::Dynamic => "run the action that the parameters name".into(),
            },
            Op::Apply(builtin) => builtin.to_string(),
            Op::Inspect => "raise any error".into(),
            Op::Jump(target) => format!("go to {target}"),
            Op::Repeat(target, _) => format!("go back to {target}"),
            Op::JumpUnless(target) => format!("unless `value`, go to {target}"),
            Op::Try { catch } => format!("on an error, go to {catch}"),
            Op::Let(None) => "hide variables".into(),
            Op::Let(Some(variables)) => {
                format!("let {}", Vec::from_iter(variables.iter().map(|it| &*it.0)).join(", "))
            }
            Op::Exit => "end".into(),
            Op::Parallel { starts, join, .. } => format!("fork to {starts:?}, and join at {join}"),
            Op::Map { join, .. } => format!("fork for each item, and join at {join}"),
            Op::Stop => "end the branch".into(),
        }
    }
}
