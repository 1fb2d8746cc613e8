//! Workflow stages that pass from node to node, after Meteion.
//!
//! The node that a workflow began on supervises it. It sends a baton, with a manifest of where each
//! stage runs, and each node hands that straight to the next. Each also tells the supervisor of its
//! stage, off the critical path, and the supervisor's own machine follows from those in their order.

mod carrying;
mod supervising;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::mpsc;

pub(super) use self::supervising::{Course, Supervisor};
use super::admission::Admission;
use super::functions::FunctionRunner;
use super::parts::Parts;
use crate::cluster::message::Leg;
use crate::entity::activation::ActivationId;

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
