//! The handle through which the rest of the server reaches the shards' engines.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use faas_config::Config;
use faas_io::shards::{self, Shards};
use faas_speculation::Turn;
use faas_types::activation::{Outcome, Status};
use faas_types::deployed::Deployed;
use faas_types::namespace::Namespace;
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use super::call::{Call, Cancellation, Lineage};
use super::callers::HandlerNumber;
use super::engine::inbox::{Inbox, Message};
use super::engine::node::Node;
use super::engine::warming::{self, Demand, PoolOrder, Timings};
use super::engine::{Engine, Snapshot};
use super::job::{CANCELLED, Job};
use super::services::Services;
use super::{memory, ring};
use crate::power::Profiles;

/// Tells the shards that have stages that one's turn has come, or that one has been squashed.
struct EngineWaker(Arc<Node>);

impl Wake for EngineWaker {
    fn wake(self: Arc<Self>) {
        std::sync::atomic::fence(Ordering::SeqCst);
        let with_stages = self.0.shards.iter().filter(|it| it.has_stages.load(Ordering::SeqCst));
        with_stages.for_each(|shard| shard.inbox.send(Message::TurnChanged));
    }
}

#[derive(Clone)]
pub struct Dispatcher(Arc<Node>);

pub fn answered(outcome: Result<Outcome, oneshot::error::RecvError>) -> Outcome {
    outcome.unwrap_or_else(|_| Outcome::error(Status::InternalError, CANCELLED))
}

impl Dispatcher {
    pub fn start(
        config: &Config,
        services: Services,
        profiles: Arc<Profiles>,
        shards: &Shards,
    ) -> Self {
        let node = Arc::new(Node::new(config, services, profiles, shards.handles.len()));
        for (number, shard) in shards.handles.iter().enumerate() {
            shard.spawn(Engine::new(Arc::clone(&node), number).run());
        }
        tokio::spawn(memory::keep_within_budget(Arc::clone(&node)));
        Self(node)
    }

    pub fn timings(&self) -> &Timings {
        &self.0.timings
    }

    /// The share of the cores' time that calls have had of late.
    pub fn load(&self) -> f32 {
        let loads = self.0.shards.iter().map(|it| f32::from_bits(it.load.load(Ordering::Relaxed)));
        (loads.sum::<f32>() / self.0.cores.granted_count() as f32).min(1.0)
    }

    pub fn waker(&self) -> Waker {
        Arc::new(EngineWaker(Arc::clone(&self.0))).into()
    }

    /// The shard that runs all of the action's calls. `None` if the action has spilled, so that
    /// each shard runs those that it has.
    pub fn shard_of(&self, action: &Deployed, now: impl FnOnce() -> Duration) -> Option<usize> {
        let has_spilled = self.0.shards.len() > 1 && self.0.has_spilled(action, now());
        (!has_spilled).then(|| self.0.home_of(action))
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
            return outcome;
        }
        let job = Box::new(Job::new(call, answer));
        let shard = self.shard_of(&job.call.action, || job.submitted).or_else(shards::current);
        let shard = shard.unwrap_or_else(|| self.0.home_of(&job.call.action));
        self.0.shards[shard].inbox.send(Message::Call(job));
        outcome
    }

    /// Starts a handler for the call's action, and runs nothing. The outcome is the import's.
    pub async fn warm(&self, call: Call) -> Outcome {
        let (answer, outcome) = oneshot::channel();
        self.home_of(&call.action).run(|engine| {
            engine.note_activity();
            engine.scheduler.warm(Job::new(call, answer));
        });
        answered(outcome.await)
    }

    /// Loads an action without waiting, and raises no core's frequency for it. It stays loaded
    /// until it is called, for as long as `workflow` lives.
    pub fn load_for(&self, call: Call, workflow: Weak<()>) {
        self.home_of(&call.action).run(move |engine| {
            engine.note_activity();
            warming::warm_for(&mut engine.scheduler.shard, &call, workflow);
        });
    }

    /// Brings [`Deployed::keeps_files`] up to date.
    pub async fn check_files(&self, action: &Arc<Deployed>, early: Option<Arc<Turn>>) {
        if !action.keeps_files() {
            let checked = Arc::clone(action);
            self.home_of(action).ask(move |it| it.check_files(&checked, early.as_ref())).await;
        }
    }

    pub async fn survey(&self) -> Vec<Demand> {
        let demands = self.ask_all(|engine| warming::survey(&mut engine.scheduler.shard)).await;
        Demand::merge(demands.into_iter().flatten())
    }

    /// Sets pools' sizes, for as long as the `lease`.
    pub fn order(&self, orders: Vec<PoolOrder>, lease: Duration) {
        for order in orders {
            self.home_of(&order.call.action).run(move |engine| {
                engine.note_activity();
                warming::apply_order(&mut engine.scheduler.shard, order, lease);
            });
        }
    }

    pub async fn lineage(&self, caller: HandlerNumber, namespace: &Arc<Namespace>) -> Lineage {
        let Some(shard) = self.0.shards.get(caller.shard()) else { return Lineage::UNKNOWN };
        let namespace = Arc::clone(namespace);
        let lineage = shard.inbox.ask(move |engine| engine.scheduler.lineage(caller, &namespace));
        lineage.await.unwrap_or(Lineage::UNKNOWN)
    }

    /// From now on, an invocation that has a start mark and has not started is withdrawn.
    pub fn stop_starting(&self) {
        self.0.shards.iter().for_each(|shard| shard.inbox.run(|it| it.scheduler.stop_starting()));
    }

    pub fn cancel(&self, cancellation: &Cancellation) {
        cancellation.0.store(true, Ordering::Relaxed);
        for shard in &self.0.shards {
            shard.inbox.run(|engine| engine.scheduler.expire_waiting());
            shard.inbox.send(Message::TurnChanged);
        }
    }

    pub async fn snapshot(&self) -> Snapshot {
        let (mut whole, mut pools) = (Snapshot::default(), FxHashMap::default());
        for part in self.ask_all(|engine| engine.snapshot()).await {
            whole.cores = part.cores;
            whole.boosts += part.boosts;
            for (action, counts) in part.pools {
                pools.entry(action.instance()).or_insert((action, Default::default())).1 += counts;
            }
        }
        Snapshot { pools: pools.into_values().collect(), ..whole }
    }

    fn home_of(&self, action: &Deployed) -> &Inbox {
        &self.0.shards[self.0.home_of(action)].inbox
    }

    async fn ask_all<T: Send + 'static>(&self, question: fn(&mut Engine) -> T) -> Vec<T> {
        let mut answers = Vec::new();
        for asked in Vec::from_iter(self.0.shards.iter().map(|shard| shard.inbox.ask(question))) {
            answers.extend(asked.await);
        }
        answers
    }
}
