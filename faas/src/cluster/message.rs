//! What nodes ask of each other. Any change to these needs a new [`super::wire::VERSION`], except
//! a variant that is added at the end and sent only to nodes that know it.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use manx_policy::placement::Traffic;
use serde::{Deserialize, Serialize};

use crate::entity::action::CodeDigest;
use crate::entity::activation::{ActivationId, Outcome};
use crate::invoke::relay::{Baton, Leg};
use crate::store::record_query::{Filter, Tail};

#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Request {
    /// With a window's number, for that window's storage traffic too.
    Report(Option<u64>),
    /// Answer once the catalog has come to this revision.
    Reach(i64),
    Keep(Bytes),
    Code(CodeDigest),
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
    /// These three have no reply.
    Hand(Box<Baton>),
    Tell(Box<Leg>),
    Recall(ActivationId),
    /// Whether it has this baton.
    Holds(ActivationId),
    Tail(Tail),
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Invocation {
    pub(crate) namespace: String,
    /// As that namespace invokes it.
    pub(crate) action: String,
    pub(crate) payload: Bytes,
    /// None if nobody waits.
    pub(crate) patience: Option<Duration>,
    /// It is to be taken however busy the node is.
    pub(crate) insists: bool,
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
pub(crate) enum Reply {
    Done,
    /// Nothing was done.
    Declined,
    /// The same, for this load.
    Busy(f32),
    Report(Report, HashMap<u64, Traffic>),
    Bytes(Bytes),
    Finished(ActivationId, Box<Outcome>),
    Accepted(ActivationId),
    /// It may have been done.
    Failed(String),
    /// Each as JSON, with its start.
    Documents(Vec<(u64, Bytes)>),
    Count(u64),
}
