//! What a shard has in hand: its pools, its handlers, its waiting calls, and the policy for them.

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use faas_types::action::Isolation;
use faas_types::activation::Outcome;
use manx_types::CoreId;
use rustc_hash::FxHashMap;

use super::handlers::Handlers;
use super::inbox::Inbox;
use super::node::{Node, ShardPort};
use super::pools::{Pool, Pools};
use crate::call::Call;
use crate::job::Job;
use crate::policy::{self, CallId, Policy, PoolId, PoolRules};
use crate::{ring, setup};

pub(crate) struct Shard {
    pub(crate) number: usize,
    pub(crate) node: Arc<Node>,
    /// When the turn began, on each clock.
    pub(crate) now: Duration,
    pub(super) epoch_ms: u64,
    /// All of the node's cores.
    pub(super) cores: Vec<CoreId>,
    /// How many of them are the shard's.
    pub(super) own_cores: usize,
    pub(crate) policy: Policy,
    pub(crate) pools: Pools,
    pub(crate) handlers: Handlers,
    /// Calls that no handler has.
    pub(super) waiting: FxHashMap<CallId, Box<Job>>,
}

impl Shard {
    pub(super) fn new(node: Arc<Node>, number: usize) -> Self {
        let (config, cores) = (&node.config, node.services.launcher.cores());
        let settings = policy::Settings {
            shard: number,
            max_handlers_per_pool: config.functions.max_handlers_per_action.get(),
            handler_idle: Duration::from_secs(config.functions.spare_handler_seconds.into()),
            reserve_cores: config.dispatch.reserve_cores,
            handler_depth: ring::SLOTS,
        };
        let limit = Arc::clone(&node.handler_limit);
        Self {
            number,
            now: Duration::ZERO,
            epoch_ms: 0,
            policy: Policy::new(settings, limit, cores.iter().copied().collect()),
            cores,
            own_cores: 0,
            pools: Pools::default(),
            handlers: Handlers::default(),
            waiting: FxHashMap::default(),
            node,
        }
    }

    pub(super) fn port(&self) -> &ShardPort {
        &self.node.shards[self.number]
    }

    pub(super) fn inbox(&self) -> &Arc<Inbox> {
        &self.port().inbox
    }

    /// Opens the pool if need be, and counts it as called now.
    pub(super) fn pool_for(&mut self, call: &Call) -> (PoolId, &mut Pool) {
        let id = self.pools.of(&call.action).unwrap_or_else(|| self.open_pool(call));
        let pool = self.pools.get_mut(id);
        pool.last_called = self.now;
        (id, pool)
    }

    fn open_pool(&mut self, call: &Call) -> PoolId {
        let (action, loaded) = (&call.action, self.node.actions.open(call, &self.node.services));
        let count = |cap: Option<NonZeroU16>| cap.map(|it| it.get().into());
        let is_single_use = action.isolation == Isolation::Fresh;
        let rules = PoolRules {
            is_single_use,
            is_exclusive: is_single_use || action.is_filtered,
            max_cores: count(action.caps.cores),
            max_handlers: count(action.caps.handlers),
            concurrency: setup::concurrency(action),
            handlers_on_node: Arc::clone(&loaded.handlers),
        };
        self.policy.open(loaded.id, rules);
        let is_home = self.node.home_of(action) == self.number;
        self.pools.open(Pool::new(Arc::clone(action), loaded, is_home, self.now))
    }

    /// Ends a pool's processes, unless it has work. True if it is gone.
    pub(crate) fn unload(&mut self, id: PoolId) -> bool {
        let is_gone = self.policy.unload(id);
        if is_gone {
            self.pools.close(id, &self.node.config.warming);
        }
        is_gone
    }

    /// Answers the calls in a pool's queue that `verdict` has an outcome for.
    pub(super) fn refuse_waiting(
        &mut self,
        pool: PoolId,
        mut verdict: impl FnMut(&Job) -> Option<Outcome>,
    ) {
        self.policy.withdraw_where(pool, |ticket| {
            let Some(outcome) = verdict(&self.waiting[&ticket.call]) else { return false };
            let job = self.waiting.remove(&ticket.call).expect("it was just read");
            job.refuse(outcome, self.now);
            true
        });
    }
}
