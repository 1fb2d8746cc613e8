//! Runs calls on handlers. [`policy`] decides; the engine observes and carries decisions out.

mod acting;
pub mod callers;
mod engine;
mod forecasting;
mod handler;
mod housekeeping;
mod observing;
mod pacing;
mod patrol;
pub mod policy;
mod pools;
mod reply;
mod ring;
mod tiling;
mod urgency;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use manx_runtime::cores::CoreAllocator;
use manx_runtime::pacing::Boosts;
use tokio::sync::{mpsc, oneshot};

use self::callers::HandlerNumber;
use self::engine::{Engine, Message};
use crate::config::Config;
use crate::entity::activation::{ActivationId, Outcome, Status};
use crate::entity::deployed::Deployed;
use crate::entity::namespace::Namespace;
use crate::power::Profiles;
use crate::sandbox::Launcher;
use crate::store::CodeStore;
use crate::store::start_marks::StartMark;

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
}

/// What a call takes from the function that makes it and waits for it.
#[derive(Clone, Copy, Debug)]
pub struct Lineage {
    pub depth: u16,
    /// Unless the caller is an import, or a thread that outlived its call.
    pub deadline: Option<Duration>,
}

impl Lineage {
    const UNKNOWN: Self = Self { depth: 1, deadline: None };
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
        Self { id, action, payload, variables: Bytes::new(), context }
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
}

/// The dispatcher as an operator sees it.
#[derive(Debug, Default)]
pub struct Snapshot {
    pub cores: usize,
    pub pools: Vec<(Arc<Deployed>, policy::Census)>,
    pub boosts: Boosts,
}

#[derive(Debug)]
pub struct Dispatcher(mpsc::UnboundedSender<Message>);

impl Dispatcher {
    pub fn start(config: &Config, services: Services) -> Self {
        let profiles = Profiles::new(Arc::clone(&services.allocator));
        Self::start_with(config, services, profiles.into())
    }

    pub(crate) fn start_with(config: &Config, services: Services, profiles: Arc<Profiles>) -> Self {
        // Callers bound the calls in flight, and a handler has one message a descriptor at most.
        let (sender, inbox) = mpsc::unbounded_channel();
        tokio::spawn(Engine::new(config, services, profiles, sender.clone()).run(inbox));
        Self(sender)
    }

    pub async fn run(&self, call: Call) -> Outcome {
        // Nested sequences can each add their own default parameters.
        let (size, limit) = (call.payload.len() + call.variables.len(), ring::MAX_CALL_BYTES);
        if size > limit {
            let message = format!(
                "payload and default parameters larger than allowed: {size} > {limit} bytes."
            );
            return Outcome::error(Status::ApplicationError, &message);
        }
        self.ask(Message::Call, call).await
    }

    /// Starts a handler for the call's action, and runs nothing. The outcome is the import's.
    pub async fn warm(&self, call: Call) -> Outcome {
        self.ask(Message::Warm, call).await
    }

    /// As [`Self::warm`], with nobody waiting. It raises no core's frequency.
    pub(crate) fn warm_later(&self, call: Call) {
        let _ = self.0.send(Message::WarmLater(call.into()));
    }

    async fn ask(&self, message: fn(Box<engine::Job>) -> Message, call: Call) -> Outcome {
        let (answer, outcome) = oneshot::channel();
        let _ = self.0.send(message(Box::new(engine::Job::new(call, answer))));
        outcome.await.unwrap_or_else(|_| Outcome::error(Status::InternalError, reply::CANCELLED))
    }

    pub async fn lineage(&self, caller: HandlerNumber, namespace: &Arc<Namespace>) -> Lineage {
        let (answer, lineage) = oneshot::channel();
        let _ = self.0.send(Message::Calling(caller, Arc::clone(namespace), answer));
        lineage.await.unwrap_or(Lineage::UNKNOWN)
    }

    pub fn cancel(&self, cancellation: &Cancellation) {
        cancellation.0.store(true, Ordering::Relaxed);
        let _ = self.0.send(Message::Cancelled);
    }

    pub async fn snapshot(&self) -> Snapshot {
        let (answer, snapshot) = oneshot::channel();
        let _ = self.0.send(Message::Snapshot(answer));
        snapshot.await.unwrap_or_default()
    }
}
