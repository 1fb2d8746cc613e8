//! Workflow stages that pass from node to node, after Meteion.
//!
//! The node that a workflow began on supervises it. It sends a baton, with a manifest of where each
//! stage runs, and each node hands that straight to the next. Each also tells the supervisor of its
//! stage, off the critical path, and the supervisor's own machine follows from those in their order.

mod carrying;
mod supervising;

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

pub(super) use self::supervising::{Course, Supervisor};
use super::admission::Admission;
use super::functions::FunctionRunner;
use super::parts::Parts;
use crate::entity::activation::{ActivationId, Outcome};
use crate::workflow::position::Position;

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Manifest {
    /// As its namespace invokes it.
    workflow: String,
    /// A node that has another revision of the workflow gives the baton back.
    revision: i64,
    /// By site. A stage with none runs where the one before it did.
    nodes: Vec<Option<Arc<str>>>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Baton {
    id: ActivationId,
    supervisor: String,
    namespace: String,
    manifest: Manifest,
    /// Of the stages' records.
    cause: Option<ActivationId>,
    call_depth: u16,
    /// Counts its stages, which may go up to `max_number`.
    number: usize,
    max_number: usize,
    /// The machine, as it waits for the next stage's answer.
    position: Position,
    site: usize,
    action: String,
    input: Bytes,
}

/// What became of one stage.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Leg {
    baton: ActivationId,
    number: usize,
    site: usize,
    /// Without its log. None if the baton was given back before the stage began.
    done: Option<(ActivationId, Outcome)>,
    /// Who has the baton now, unless it is the supervisor.
    next: Option<Arc<str>>,
}

pub(crate) struct Relays {
    parts: Arc<Parts>,
    admission: Arc<Admission>,
    functions: Arc<FunctionRunner>,
    /// For the batons that this node supervises.
    mailboxes: Mutex<HashMap<ActivationId, mpsc::UnboundedSender<Leg>>>,
    /// For those that it has: how many times over, and whether it has been recalled.
    held: Mutex<HashMap<ActivationId, (usize, bool)>>,
}

impl Relays {
    pub(super) fn new(
        parts: Arc<Parts>,
        admission: Arc<Admission>,
        functions: Arc<FunctionRunner>,
    ) -> Self {
        Self { parts, admission, functions, mailboxes: Mutex::default(), held: Mutex::default() }
    }

    pub(crate) fn deliver(&self, leg: Leg) {
        let _ = self.mailboxes.lock().get(&leg.baton).map(|mailbox| mailbox.send(leg).is_ok());
    }

    pub(crate) fn holds(&self, baton: ActivationId) -> bool {
        self.held.lock().contains_key(&baton)
    }

    pub(crate) fn recall(&self, baton: ActivationId) {
        self.held.lock().entry(baton).and_modify(|(_, is_recalled)| *is_recalled = true);
    }
}
