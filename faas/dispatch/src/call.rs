//! One run of a function, and what it inherits from the invocation that it is part of.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use faas_speculation::{TransactionHandle, TransactionId, Turn};
use faas_store::start_marks::StartMark;
use faas_types::activation::ActivationId;
use faas_types::deployed::Deployed;
use faas_types::namespace::Namespace;

use super::trial::Trial;

/// The same as in faas/languages/native/ring.h.
pub const MAX_VARIABLES_BYTES: usize = 16_384;

/// Ends the calls that share it: waiting ones never start, and running ones are killed.
#[derive(Clone, Debug, Default)]
pub struct Cancellation(pub(super) Arc<AtomicBool>);

impl Cancellation {
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// What an invocation hands down to every call made for it.
#[derive(Clone, Debug)]
pub struct Context {
    pub namespace: Arc<Namespace>,
    pub parent: Option<ActivationId>,
    /// How many functions are waiting for this call, directly or through others.
    pub depth: u16,
    /// On the monotonic clock. Calls run in order of it, and one not started by then fails.
    pub deadline: Duration,
    /// When the call should end, if it has a latency target or is part of something that has.
    pub due: Option<Duration>,
    pub cancellation: Cancellation,
    /// Set just before user code can run.
    pub start_mark: Option<Arc<StartMark>>,
    /// Set for a stage of a workflow that speculates.
    pub turn: Option<Arc<Turn>>,
    pub transaction: Option<Arc<dyn TransactionHandle>>,
    pub trial: Option<Arc<Trial>>,
}

impl Context {
    pub fn new(namespace: Arc<Namespace>, deadline: Duration) -> Self {
        Self {
            namespace,
            parent: None,
            depth: 0,
            deadline,
            due: None,
            cancellation: Cancellation::default(),
            start_mark: None,
            turn: None,
            transaction: None,
            trial: None,
        }
    }

    /// The node is stopping, and nothing of the invocation has run or will.
    pub fn is_withdrawn(&self) -> bool {
        self.start_mark.as_ref().is_some_and(|mark| mark.is_withdrawn())
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.cancellation.is_cancelled()
            || self.is_withdrawn()
            || self.turn.as_ref().is_some_and(|turn| turn.is_squashed())
    }
}

/// What a call takes from the function that makes it and waits for it.
#[derive(Clone, Copy, Debug)]
pub struct Lineage {
    pub depth: u16,
    /// `None` if the caller is an import, or a thread that outlived its call.
    pub deadline: Option<Duration>,
    /// Set if the caller is a stage that speculates.
    pub caller: Option<ActivationId>,
    /// The caller's transaction, which the call joins.
    pub transaction: Option<TransactionId>,
}

impl Lineage {
    pub const UNKNOWN: Self = Self { depth: 1, deadline: None, caller: None, transaction: None };
}

#[derive(Debug)]
pub struct Call {
    pub id: ActivationId,
    pub action: Arc<Deployed>,
    /// Checked JSON with no white space around it.
    pub payload: Bytes,
    /// Variables for this call alone. Each is `NAME=value`, or `NAME` to unset it, and a zero byte.
    /// Calls that share handlers must all name the same ones.
    pub variables: Bytes,
    pub context: Context,
}

impl Call {
    pub fn new(id: ActivationId, action: Arc<Deployed>, payload: Bytes, context: Context) -> Self {
        Self { id, payload: action.input(payload), action, variables: Bytes::new(), context }
    }
}
