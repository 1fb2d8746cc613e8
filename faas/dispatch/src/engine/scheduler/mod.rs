//! Takes a shard's calls from their arrival to their end. This file lets them in, `acting` carries
//! out the policy's decisions, and `observing` reports what handlers then do.

mod acting;
mod observing;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use faas_speculation::Phase;
use faas_types::activation::{Outcome, Status};
use faas_types::namespace::Namespace;

use super::pacing::Pacing;
use super::sampler::Sampler;
use super::shard::Shard;
use super::short_slices::ShortSlices;
use super::stages::Stages;
use crate::call::{Call, Lineage};
use crate::callers::{HandlerNumber, RecentTransactions};
use crate::job::{CANCELLED, Job};
use crate::policy::{CallId, Decision, HandlerId};

pub(crate) struct Scheduler {
    pub(crate) shard: Shard,
    pub(super) pacing: Pacing,
    pub(super) stages: Stages,
    pub(super) short_slices: ShortSlices,
    sampler: Sampler,
    /// The running time of the calls that have ended since the load was last measured. Early stages
    /// do not count, or speculation would throttle itself.
    pub(super) finished_running: Duration,
    /// Whether handlers report blocking and waking as they happen. While every call can have a
    /// core, reports would change nothing, so they are turned off to save system calls.
    pub(super) is_watching: bool,
    /// The handler that was last given a call in this turn.
    pub(super) last_posted: Option<HandlerId>,
    is_stopping: bool,
    /// How many calls there have been, and how many handlers.
    serials: (u64, u32),
    recent_transactions: RecentTransactions,
    decisions: Vec<Decision>,
}

impl Scheduler {
    pub(super) fn new(shard: Shard) -> Self {
        Self {
            pacing: Pacing::new(Arc::clone(&shard.node.profiles)),
            sampler: Sampler::new(shard.inbox()),
            shard,
            stages: Stages::default(),
            short_slices: ShortSlices::default(),
            finished_running: Duration::ZERO,
            is_watching: false,
            last_posted: None,
            is_stopping: false,
            serials: (0, 0),
            recent_transactions: RecentTransactions::default(),
            decisions: Vec::new(),
        }
    }

    pub(super) fn submit(&mut self, mut job: Box<Job>) {
        let shard = &mut self.shard;
        self.serials.0 += 1;
        job.key = CallId(self.serials.0);
        if self.is_stopping {
            job.withdraw();
        }
        if job.call.context.turn.is_some() {
            self.stages.note_waiting(job.key, shard);
        }
        if job.call.context.is_cancelled() {
            return job.refuse(Outcome::error(Status::InternalError, CANCELLED), shard.now);
        }
        let is_sharded = shard.node.shards.len() > 1;
        let (id, pool) = shard.pool_for(&job.call);
        job.pool = id;
        if job.call.context.trial.is_none() {
            pool.retention.note_call();
            pool.overlapping_calls +=
                u32::from(is_sharded && pool.deployed.traffic.in_flight() > 1);
        }
        if !self.pacing.offer(shard, &mut job) {
            shard.policy.submit(id, job.ticket());
        }
        shard.waiting.insert(job.key, job);
    }

    /// Starts a handler for the job's action, and answers with the outcome of the import.
    pub(crate) fn warm(&mut self, job: Job) {
        let (id, _) = self.shard.pool_for(&job.call);
        if self.shard.policy.warm(id) {
            self.shard.pools.get_mut(id).warming.push(job);
        } else {
            job.answer(Outcome::new(Status::Success, faas_types::json::EMPTY));
        }
    }

    /// From now on, an invocation that has a start mark and has not started is withdrawn.
    pub(crate) fn stop_starting(&mut self) {
        self.is_stopping = true;
        self.shard.waiting.values().for_each(|job| job.withdraw());
        self.expire_waiting();
    }

    /// Refuses the waiting calls that have been cancelled or have waited too long.
    pub(crate) fn expire_waiting(&mut self) {
        if self.shard.waiting.is_empty() {
            return;
        }
        self.pacing.dismiss_expired(&mut self.shard);
        let now = self.shard.now;
        for pool in Vec::from_iter(self.shard.pools.by_id.keys().copied()) {
            self.shard.refuse_waiting(pool, |job| {
                let message = if job.call.context.is_cancelled() {
                    CANCELLED
                } else if now >= job.call.context.deadline {
                    "The invocation waited longer than max_queue_seconds and was not run."
                } else {
                    return None;
                };
                self.pacing.end(job.key);
                Some(Outcome::error(Status::InternalError, message))
            });
        }
    }

    /// Acts on the stages whose turns have come, and on those that have been squashed.
    ///
    /// A handler whose stage finishes early is parked: whatever the stage left in its memory must
    /// not serve another call unless the stage commits. A squashed stage's handler is killed.
    pub(super) fn review_turns(&mut self) {
        for call in std::mem::take(&mut self.stages.waiting) {
            let Some(job) = self.shard.waiting.get(&call) else { continue };
            if !job.call.context.is_cancelled() {
                self.stages.waiting.push(call);
                continue;
            }
            self.shard.policy.withdraw(job.pool, job.ticket());
            self.pacing.end(call);
            let job = self.shard.waiting.remove(&call).expect("it was just read");
            job.refuse(Outcome::error(Status::InternalError, CANCELLED), self.shard.now);
        }
        for id in std::mem::take(&mut self.stages.early) {
            let Some(entry) = self.shard.handlers.by_id.get_mut(&id) else { continue };
            match entry.handler.turn().map(|turn| turn.phase()) {
                Some(Phase::Ahead | Phase::Committing) => self.stages.early.push(id),
                Some(Phase::Squashed(_)) => self.replace(id),
                Some(Phase::Due(_)) | None => entry
                    .parked
                    .take()
                    .into_iter()
                    .for_each(|it| self.shard.policy.finished(id, it)),
            }
        }
        let has_stages = !(self.stages.waiting.is_empty() && self.stages.early.is_empty());
        self.shard.port().has_stages.store(has_stages, SeqCst);
    }

    pub(crate) fn lineage(&self, caller: HandlerNumber, namespace: &Namespace) -> Lineage {
        let job = self.shard.handlers.numbered(caller).and_then(|handler| handler.in_progress());
        let call =
            job.map(|job| &job.call).filter(|it| it.context.namespace.name == namespace.name);
        let late =
            || Lineage { transaction: self.recent_transactions.of(caller), ..Lineage::UNKNOWN };
        call.map_or_else(late, |Call { id, context, .. }| Lineage {
            caller: context.turn.as_ref().filter(|turn| turn.is_due()).map(|_| *id),
            depth: context.depth.saturating_add(1),
            deadline: Some(context.deadline),
            transaction: context.transaction.as_ref().map(|transaction| transaction.id()),
        })
    }
}
