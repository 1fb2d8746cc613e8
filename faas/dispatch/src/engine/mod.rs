//! A shard's task, which owns its handlers. In each turn it takes in every message that has come,
//! plans, and acts on the plan.
//!
//! The `shard` has the state, and the `scheduler` moves calls through it. The other modules are
//! parts that use those two, each with a state of its own. `node` is what all shards share.

mod forecasting;
mod handlers;
mod housekeeping;
pub(crate) mod inbox;
mod monitor;
pub(crate) mod node;
mod pacing;
mod pools;
mod sampler;
mod scheduler;
mod shard;
mod short_slices;
mod spawning;
mod spinning;
mod stages;
mod tiling;
mod trading;
pub(crate) mod warming;

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use faas_speculation::Turn;
use faas_types::clock;
use faas_types::deployed::Deployed;
use manx_policy::pacing::Boosts;
use tokio::time::Instant;

use self::housekeeping::Housekeeping;
use self::inbox::Message;
use self::monitor::Monitor;
use self::node::Node;
use self::scheduler::Scheduler;
use self::shard::Shard;
use self::spinning::Streak;
use self::tiling::Tiles;
use self::trading::Trader;
use crate::policy::PoolCounts;

/// How often the engine plans again while the passing of time can change the plan.
const REPLAN_INTERVAL: Duration = Duration::from_millis(1);

/// The dispatcher as an operator sees it.
#[derive(Debug, Default)]
pub struct Snapshot {
    pub cores: usize,
    pub pools: Vec<(Arc<Deployed>, PoolCounts)>,
    pub boosts: Boosts,
}

pub(crate) struct Engine {
    pub(crate) scheduler: Scheduler,
    monitor: Monitor,
    housekeeping: Housekeeping,
    tiles: Tiles,
    trader: Trader,
    streak: Streak,
}

impl Engine {
    pub(crate) fn new(node: Arc<Node>, number: usize) -> Self {
        let mut shard = Shard::new(node, number);
        Self {
            tiles: Tiles::new(&mut shard),
            scheduler: Scheduler::new(shard),
            monitor: Monitor::default(),
            housekeeping: Housekeeping::default(),
            trader: Trader::default(),
            streak: Streak::default(),
        }
    }

    pub(crate) async fn run(mut self) {
        let (inbox, mut messages) = (Arc::clone(self.scheduler.shard.inbox()), Vec::new());
        let mut timer = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
        let mut next_tick = Some(Duration::ZERO);
        loop {
            std::future::poll_fn(|context| {
                let is_due = next_tick.take_if(|_| timer.as_mut().poll(context).is_ready());
                let has_messages = inbox.poll_take(&mut messages, context).is_ready();
                if is_due.is_some() || has_messages { Poll::Ready(()) } else { Poll::Pending }
            })
            .await;
            self.turn(&mut messages);
            let posted = self.scheduler.last_posted.take().filter(|_| self.streak.is_alone());
            if let Some(id) =
                posted.filter(|&id| spinning::await_reply(&mut self.scheduler.shard, id))
            {
                messages.push(Message::Rang(id));
                self.turn(&mut messages);
            }
            // Moving a timer costs more than letting it fire, so it is only ever brought forward.
            let now = self.scheduler.shard.now;
            let due = self.tick_interval().map(|interval| now + interval);
            if let Some(due) = due.filter(|&due| next_tick.is_none_or(|armed| due < armed)) {
                timer.as_mut().reset(Instant::now() + (due - now));
                next_tick = Some(due);
            }
            // Messages from other threads may never stop, and the shard's connections need a turn.
            tokio::task::coop::consume_budget().await;
        }
    }

    fn tick_interval(&self) -> Option<Duration> {
        let Scheduler { shard, pacing, is_watching, .. } = &self.scheduler;
        let usual = if *is_watching && shard.policy.needs_ticks() {
            Some(REPLAN_INTERVAL)
        } else if shard.handlers.have_calls() {
            Some(monitor::INTERVAL)
        } else {
            self.housekeeping.idle_interval(shard)
        };
        let review = pacing.next_review().map(|at| at.saturating_sub(shard.now));
        usual.into_iter().chain(review).min()
    }

    fn turn(&mut self, messages: &mut Vec<Message>) {
        let (now, Scheduler { shard, pacing, .. }) = (clock::monotonic(), &mut self.scheduler);
        (shard.now, shard.epoch_ms) = (now, clock::epoch_ms());
        shard.policy.set_time(now);
        pacing.pacer.iter_mut().for_each(|pacer| pacer.set_time(now));
        let mut has_turn_changed = false;
        for message in messages.drain(..) {
            match message {
                Message::Call(job) => {
                    self.note_activity();
                    self.streak.note(job.caller);
                    self.scheduler.submit(job);
                }
                Message::Rang(id) => self.scheduler.answer_bell(id),
                Message::ProcessEvent(id) => self.scheduler.observe(id),
                Message::TurnChanged => has_turn_changed = true,
                Message::Trade => self.trader.is_asked = true,
                Message::Run(work) => work(self),
            }
        }
        let scheduler = &mut self.scheduler;
        if has_turn_changed {
            scheduler.review_turns();
        }
        self.monitor.run_if_due(scheduler);
        if self.housekeeping.run_if_due(scheduler) {
            self.tiles.renew(&mut scheduler.shard);
            if scheduler.shard.policy.long_calls() == 0 {
                scheduler.short_slices.relax(now);
            }
        }
        self.tiles.read_module(scheduler);
        let wants_all = scheduler.shard.node.shards.len() == 1 || scheduler.pacing.pacer.is_some();
        if self.trader.trade_cores(&mut scheduler.shard, wants_all) {
            scheduler.follow_grant();
        }
        scheduler.settle();
        self.trader.trade_handlers(&scheduler.shard);
    }

    /// Has the node's memory measured soon.
    pub(crate) fn note_activity(&mut self) {
        self.housekeeping.has_activity = true;
    }

    pub(crate) fn check_files(&self, action: &Deployed, early: Option<&Arc<Turn>>) {
        self.scheduler.stages.check_files(&self.scheduler.shard, action, early);
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let Scheduler { shard, pacing, .. } = &self.scheduler;
        let pools = shard.pools.by_id.iter();
        let pools = pools.map(|(&id, pool)| (Arc::clone(&pool.deployed), shard.policy.counts(id)));
        Snapshot { cores: shard.cores.len(), pools: pools.collect(), boosts: pacing.boosts }
    }
}
