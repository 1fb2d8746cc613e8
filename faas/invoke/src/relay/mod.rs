//! Workflow stages that pass from node to node, after Meteion.
//!
//! The node that a workflow began on supervises it. It sends a handoff, with a manifest of where each
//! stage runs, and each node hands that straight to the next. Each also tells the supervisor of its
//! stage, off the critical path, and the supervisor's own machine follows from those in their order.

mod carrying;
mod supervising;

use std::collections::HashMap;
use std::sync::Arc;

use faas_cluster::message::StageReport;
use faas_types::activation::ActivationId;
use parking_lot::Mutex;
use tokio::sync::mpsc;

pub(super) use self::supervising::{RelayLimits, Supervisor};
use super::admission::Admission;
use super::functions::FunctionRunner;
use super::parts::Parts;

pub struct Relays {
    parts: Arc<Parts>,
    admission: Arc<Admission>,
    functions: Arc<FunctionRunner>,
    /// Where reports go, for each handoff that this node supervises.
    mailboxes: Mutex<HashMap<ActivationId, mpsc::UnboundedSender<StageReport>>>,
    /// For each handoff that is here: how many tasks have it, and whether it has been recalled.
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

    pub fn deliver(&self, report: StageReport) {
        let _ =
            self.mailboxes.lock().get(&report.handoff).map(|mailbox| mailbox.send(report).is_ok());
    }

    pub fn holds(&self, handoff: ActivationId) -> bool {
        self.held.lock().contains_key(&handoff)
    }

    pub fn recall(&self, handoff: ActivationId) {
        self.held.lock().entry(handoff).and_modify(|(_, is_recalled)| *is_recalled = true);
    }
}
