//! Runs calls on handlers. [`policy`] decides; the engine observes and carries decisions out.

mod acting;
mod awaiting;
pub mod callers;
mod engine;
mod fences;
mod forecasting;
pub mod guard;
mod handler;
mod housekeeping;
mod leftovers;
mod observing;
mod pacing;
mod patrol;
pub mod policy;
mod pools;
mod reply;
mod ring;
mod speculating;
mod stateful;
mod stopwatch;
mod tiling;
mod transcript;
pub(crate) mod trial;
mod urgency;
pub(crate) mod warming;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use manx_runtime::cores::CoreAllocator;
use manx_runtime::pacing::Boosts;
use tokio::sync::{mpsc, oneshot};

use self::callers::HandlerNumber;
use self::engine::{Engine, Message};
use self::guard::Guarding;
use self::trial::Trial;
use self::warming::{Demand, Order, Timings};

use crate::config::Config;
use crate::entity::activation::{ActivationId, Outcome, Status};
use crate::entity::deployed::Deployed;
use crate::entity::namespace::Namespace;
use crate::exposure::Exposure;
use crate::power::Profiles;
use crate::sandbox::Launcher;
use crate::storage::buffer::{Transaction, TransactionId};
use crate::store::CodeStore;
use crate::store::start_marks::StartMark;
use crate::turn::Turn;

/// The same as in native/ring.h.
pub const MAX_VARIABLES_BYTES: usize = 16_384;

/// Ends the calls that share it: waiting ones never start, and running ones are killed.
#[derive(Clone, Debug, Default)]
pub struct Cancellation(Arc<AtomicBool>);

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
    /// How many functions are waiting above it.
    pub depth: u16,
    /// On the monotonic clock. Calls run in order of it, and one not started by then fails.
    pub deadline: Duration,
    /// When it should end, if it has a target or is part of something that has.
    pub due: Option<Duration>,
    pub cancellation: Cancellation,
    /// Set just before user code can run.
    pub start_mark: Option<Arc<StartMark>>,
    /// Set for a stage of a workflow that speculates.
    pub turn: Option<Arc<Turn>>,
    pub transaction: Option<Arc<Transaction>>,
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
    pub(crate) fn is_withdrawn(&self) -> bool {
        self.start_mark.as_ref().is_some_and(|mark| mark.is_withdrawn())
    }

    fn is_cancelled(&self) -> bool {
        self.cancellation.is_cancelled()
            || self.is_withdrawn()
            || self.turn.as_ref().is_some_and(|turn| turn.is_squashed())
    }
}

/// Tells the engine that a stage's turn has come, or that it has been squashed.
#[derive(Debug)]
pub(crate) struct Herald(mpsc::UnboundedSender<Message>);

impl Herald {
    pub(crate) fn announce(&self) {
        let _ = self.0.send(Message::Cancelled);
    }
}

/// Has actions loaded, with nobody waiting. That raises no core's frequency.
#[derive(Debug)]
pub(crate) struct Loader(mpsc::UnboundedSender<Message>);

impl Loader {
    /// The action stays loaded until it is called, for as long as `workflow` lives.
    pub(crate) fn load(&self, call: Call, workflow: Weak<()>) {
        let _ = self.0.send(Message::WarmLater(call.into(), workflow));
    }
}

/// What a call takes from the function that makes it and waits for it.
#[derive(Clone, Copy, Debug)]
pub struct Lineage {
    pub depth: u16,
    /// Unless the caller is an import, or a thread that outlived its call.
    pub deadline: Option<Duration>,
    /// Set if the caller is a stage that speculates.
    pub caller: Option<ActivationId>,
    /// The caller's, which the call is part of.
    pub transaction: Option<TransactionId>,
}

impl Lineage {
    pub(crate) const UNKNOWN: Self =
        Self { depth: 1, deadline: None, caller: None, transaction: None };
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

/// The variables of the processes that will run a call, and later calls of its action.
pub type Environment = Box<dyn Fn(&Call) -> BTreeMap<String, String> + Send>;

/// What the engine is built from.
pub struct Services {
    pub launcher: Arc<Launcher>,
    pub code: Arc<dyn CodeStore>,
    pub allocator: Arc<dyn CoreAllocator>,
    /// Where functions reach the API.
    pub api_address: Option<SocketAddr>,
    pub environment: Environment,
    pub guarding: Option<Arc<Guarding>>,
    pub exposure: Arc<Exposure>,
}

/// The dispatcher as an operator sees it.
#[derive(Debug, Default)]
pub struct Snapshot {
    pub cores: usize,
    pub pools: Vec<(Arc<Deployed>, policy::Census)>,
    pub boosts: Boosts,
}

#[derive(Debug)]
pub struct Dispatcher {
    engine: mpsc::UnboundedSender<Message>,
    load: Arc<AtomicU32>,
    pub(crate) timings: Arc<Timings>,
}

pub(crate) fn answered(outcome: Result<Outcome, oneshot::error::RecvError>) -> Outcome {
    outcome.unwrap_or_else(|_| Outcome::error(Status::InternalError, reply::CANCELLED))
}

impl Dispatcher {
    pub fn start(config: &Config, services: Services) -> Self {
        let profiles = Profiles::new(Arc::clone(&services.allocator));
        Self::start_with(config, services, profiles.into())
    }

    pub(crate) fn start_with(config: &Config, services: Services, profiles: Arc<Profiles>) -> Self {
        // Callers bound the calls in flight, and a handler has one message a descriptor at most.
        let (sender, inbox) = mpsc::unbounded_channel();
        let engine = Engine::new(config, services, profiles, sender.clone());
        let (load, timings) = (Arc::clone(&engine.shown_load), Arc::clone(&engine.timings));
        tokio::spawn(engine.run(inbox));
        Self { engine: sender, load, timings }
    }

    /// The share of the cores' time that calls have had of late.
    pub(crate) fn load(&self) -> f32 {
        f32::from_bits(self.load.load(Ordering::Relaxed))
    }

    pub(crate) fn herald(&self) -> Herald {
        Herald(self.engine.clone())
    }

    pub async fn run(&self, call: Call) -> Outcome {
        answered(self.submit(call).await)
    }

    pub(crate) fn submit(&self, mut call: Call) -> oneshot::Receiver<Outcome> {
        if let Some(trial) = &call.context.trial {
            call.action = trial.copy_of(&call.action);
        }
        let (answer, outcome) = oneshot::channel();
        // Nested sequences can each add their own default parameters.
        let (size, limit) = (call.payload.len() + call.variables.len(), ring::MAX_CALL_BYTES);
        if size > limit {
            let message = format!(
                "payload and default parameters larger than allowed: {size} > {limit} bytes."
            );
            let _ = answer.send(Outcome::error(Status::ApplicationError, &message));
        } else {
            let _ = self.engine.send(Message::Call(engine::Job::new(call, answer).into()));
        }
        outcome
    }

    /// Starts a handler for the call's action, and runs nothing. The outcome is the import's.
    pub async fn warm(&self, call: Call) -> Outcome {
        let (answer, outcome) = oneshot::channel();
        let _ = self.engine.send(Message::Warm(engine::Job::new(call, answer).into()));
        answered(outcome.await)
    }

    /// Brings [`Deployed::keeps_files`] up to date, as [`stateful`] finds it.
    pub(crate) async fn check_files(&self, action: &Arc<Deployed>, early: Option<Arc<Turn>>) {
        if !action.keeps_files() {
            let (done, checked) = oneshot::channel();
            let _ = self.engine.send(Message::CheckFiles(Arc::clone(action), early, done));
            let _ = checked.await;
        }
    }

    pub(crate) fn loader(&self) -> Loader {
        Loader(self.engine.clone())
    }

    pub(crate) async fn survey(&self) -> Vec<Demand> {
        let (answer, demands) = oneshot::channel();
        let _ = self.engine.send(Message::Survey(answer));
        demands.await.unwrap_or_default()
    }

    pub(crate) fn order(&self, orders: Vec<Order>, lease: Duration) {
        let _ = self.engine.send(Message::Orders(orders, lease));
    }

    pub async fn lineage(&self, caller: HandlerNumber, namespace: &Arc<Namespace>) -> Lineage {
        let (answer, lineage) = oneshot::channel();
        let _ = self.engine.send(Message::Calling(caller, Arc::clone(namespace), answer));
        lineage.await.unwrap_or(Lineage::UNKNOWN)
    }

    /// From now on, an invocation that has a start mark and has not started is withdrawn.
    pub fn stop_starting(&self) {
        let _ = self.engine.send(Message::Stopping);
    }

    pub fn cancel(&self, cancellation: &Cancellation) {
        cancellation.0.store(true, Ordering::Relaxed);
        let _ = self.engine.send(Message::Cancelled);
    }

    pub async fn snapshot(&self) -> Snapshot {
        let (answer, snapshot) = oneshot::channel();
        let _ = self.engine.send(Message::Snapshot(answer));
        snapshot.await.unwrap_or_default()
    }
}
