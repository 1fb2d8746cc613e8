//! What nodes ask of each other. Any change to these needs a new [`super::wire::VERSION`], except
//! a variant that is added at the end and sent only to nodes that know it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use faas_store::record_query::{Filter, Tail};
use faas_types::action::CodeDigest;
use faas_types::activation::{ActivationId, Outcome};
use faas_workflow::position::Position;
use manx_policy::placement::Traffic;
use serde::{Deserialize, Serialize};

#[derive(Debug, Deserialize, Serialize)]
pub enum Request {
    /// Asks for the node's load and, given a window's number, for that window's storage traffic.
    Report(Option<u64>),
    /// Answer once the catalog has reached this revision.
    AwaitRevision(i64),
    StoreCode(Bytes),
    FetchCode(CodeDigest),
    Drain(bool),
    Invoke(Invocation),
    Record {
        namespace: String,
        id: ActivationId,
        part: String,
    },
    Records(Filter),
    Count(Filter),
    Runs {
        namespace: String,
        id: Option<ActivationId>,
        name: Option<String>,
        limit: usize,
    },
    /// Passes a workflow on to the node of its next stage. This and the next two have no reply.
    HandOver(Box<Handoff>),
    /// Tells a workflow's supervisor what became of a stage.
    Tell(Box<StageReport>),
    /// The supervisor takes a handoff back, so it is not to be passed on again.
    Recall(ActivationId),
    /// Asks whether the node has this handoff.
    Holds(ActivationId),
    Tail(Tail),
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Invocation {
    pub namespace: String,
    /// Its name, as that namespace invokes it.
    pub action: String,
    pub payload: Bytes,
    /// How long the caller waits. `None` for a non-blocking call.
    pub max_wait: Option<Duration>,
    /// The node must take it, however busy it is.
    pub must_accept: bool,
}

/// Where each stage of a workflow is to run.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Manifest {
    /// Its name, as its namespace invokes it.
    pub workflow: String,
    /// A node that has another revision of the workflow gives the handoff back.
    pub revision: i64,
    /// By site. A stage with none runs where the one before it did.
    pub nodes: Vec<Option<Arc<str>>>,
}

/// A running workflow, as it is passed from node to node.
#[derive(Debug, Deserialize, Serialize)]
pub struct Handoff {
    pub id: ActivationId,
    /// The node that the workflow began on.
    pub supervisor: String,
    pub namespace: String,
    pub manifest: Manifest,
    /// The `cause` for the stages' records.
    pub cause: Option<ActivationId>,
    pub call_depth: u16,
    /// Counts its stages, which may go up to `max_number`.
    pub number: usize,
    pub max_number: usize,
    /// The workflow's state, as it waits for the next stage's answer.
    pub position: Position,
    pub site: usize,
    pub action: String,
    pub input: Bytes,
}

/// What became of one stage.
#[derive(Debug, Deserialize, Serialize)]
pub struct StageReport {
    pub handoff: ActivationId,
    pub number: usize,
    pub site: usize,
    /// Without its log. None if the handoff was given back before the stage began.
    pub done: Option<(ActivationId, Outcome)>,
    /// Who has the handoff now, unless it is the supervisor.
    pub next: Option<Arc<str>>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Report {
    pub cores: usize,
    /// Calls that are running or ready, for each core.
    pub load: f32,
    pub in_flight: usize,
    pub loaded_actions: usize,
    pub is_draining: bool,
    pub has_lease: bool,
    /// Code that actions have, and this node has not yet copied.
    pub missing_code: usize,
}

#[derive(Debug, Deserialize, Serialize)]
pub enum Reply {
    Done,
    /// Nothing was done.
    Declined,
    /// Nothing was done, because the node is overloaded. This is its load.
    Busy(f32),
    Report(Report, HashMap<u64, Traffic>),
    Bytes(Bytes),
    Finished(ActivationId, Box<Outcome>),
    Accepted(ActivationId),
    /// It failed, perhaps after taking effect.
    Failed(String),
    /// JSON documents, each with the time that it is sorted by.
    Documents(Vec<(u64, Bytes)>),
    Count(u64),
}
