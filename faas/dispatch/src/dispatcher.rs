//! The handle through which the rest of the server sends messages to the engine.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use faas_config::Config;
use faas_speculation::Turn;
use faas_types::activation::{Outcome, Status};
use faas_types::deployed::Deployed;
use faas_types::namespace::Namespace;
use tokio::sync::{mpsc, oneshot};

use super::call::{Call, Cancellation, Lineage};
use super::callers::HandlerNumber;
use super::engine::pools::Snapshot;
use super::engine::warming::{Demand, PoolOrder, Timings};
use super::engine::{Engine, Message};
use super::job::{CANCELLED, Job};
use super::ring;
use super::services::Services;
use crate::power::Profiles;

/// Tells the engine that a stage's turn has come, or that it has been squashed.
#[derive(Debug)]
struct EngineWaker(mpsc::UnboundedSender<Message>);

impl std::task::Wake for EngineWaker {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(Message::Cancelled);
    }
}

/// Asks the engine to load actions, without waiting. Such a load raises no core's frequency.
#[derive(Debug)]
pub struct Loader(mpsc::UnboundedSender<Message>);

impl Loader {
    /// The action stays loaded until it is called, for as long as `workflow` lives.
    pub fn load(&self, call: Call, workflow: Weak<()>) {
        let _ = self.0.send(Message::WarmLater(call.into(), workflow));
    }
}

#[derive(Debug)]
pub struct Dispatcher {
    engine: mpsc::UnboundedSender<Message>,
    load: Arc<AtomicU32>,
    pub timings: Arc<Timings>,
}

pub fn answered(outcome: Result<Outcome, oneshot::error::RecvError>) -> Outcome {
    outcome.unwrap_or_else(|_| Outcome::error(Status::InternalError, CANCELLED))
}

impl Dispatcher {
    pub fn start(config: &Config, services: Services) -> Self {
        let profiles = Profiles::new(Arc::clone(&services.allocator));
        Self::start_with(config, services, profiles.into())
    }

    pub fn start_with(config: &Config, services: Services, profiles: Arc<Profiles>) -> Self {
        // Admission bounds the calls in flight. A handler's descriptor queues one message at most.
        let (sender, inbox) = mpsc::unbounded_channel();
        let engine = Engine::new(config, services, profiles, sender.clone());
        let (load, timings) = (Arc::clone(&engine.shown_load), Arc::clone(&engine.timings));
        tokio::spawn(engine.run(inbox));
        Self { engine: sender, load, timings }
    }

    /// The share of the cores' time that calls have had of late.
    pub fn load(&self) -> f32 {
        f32::from_bits(self.load.load(Ordering::Relaxed))
    }

    pub fn waker(&self) -> std::task::Waker {
        Arc::new(EngineWaker(self.engine.clone())).into()
    }

    pub async fn run(&self, call: Call) -> Outcome {
        answered(self.submit(call).await)
    }

    pub fn submit(&self, mut call: Call) -> oneshot::Receiver<Outcome> {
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
            let _ = self.engine.send(Message::Call(Job::new(call, answer).into()));
        }
        outcome
    }

    /// Starts a handler for the call's action, and runs nothing. The outcome is the import's.
    pub async fn warm(&self, call: Call) -> Outcome {
        answered(self.ask(|answer| Message::Warm(Job::new(call, answer).into())).await)
    }

    /// Brings [`Deployed::keeps_files`] up to date.
    pub async fn check_files(&self, action: &Arc<Deployed>, early: Option<Arc<Turn>>) {
        if !action.keeps_files() {
            let _ = self.ask(|done| Message::CheckFiles(Arc::clone(action), early, done)).await;
        }
    }

    pub fn loader(&self) -> Loader {
        Loader(self.engine.clone())
    }

    pub async fn survey(&self) -> Vec<Demand> {
        self.ask(Message::Survey).await.unwrap_or_default()
    }

    pub fn order(&self, orders: Vec<PoolOrder>, lease: Duration) {
        let _ = self.engine.send(Message::Orders(orders, lease));
    }

    pub async fn lineage(&self, caller: HandlerNumber, namespace: &Arc<Namespace>) -> Lineage {
        let lineage = self.ask(|answer| Message::Calling(caller, Arc::clone(namespace), answer));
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
        self.ask(Message::Snapshot).await.unwrap_or_default()
    }

    fn ask<T>(&self, message: impl FnOnce(oneshot::Sender<T>) -> Message) -> oneshot::Receiver<T> {
        let (answer, answered) = oneshot::channel();
        let _ = self.engine.send(message(answer));
        answered
    }
}
