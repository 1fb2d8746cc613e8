//! A pool is the handlers of one revision of an action, as one namespace runs it,
//! and the template they come from.

use std::sync::Arc;
use std::time::Duration;

use faas_sandbox::{LaunchError, Template};
use faas_types::action::Isolation;
use faas_types::activation::{Outcome, Status};
use faas_types::clock;
use faas_types::deployed::Deployed;
use faas_types::source::Instance;
use manx_policy::pacing::Boosts;
use manx_types::CoreId;
use rustc_hash::FxHashMap;

use super::forecasting::PoolHistory;
use super::warming::Retention;
use super::{Engine, Message};
use crate::call::Call;
use crate::handler::Handler;
use crate::job::Job;
use crate::policy::{PoolCounts, PoolId};
use crate::services::Services;
use crate::setup::Setup;

/// A failed import's log goes to every call that waited, unless it is longer than this.
const MAX_REPEATED_LOG_BYTES: usize = 8192;
/// Work that no call is waiting for is put off this long, so that a brief call's reply leaves first.
pub(super) const AFTERWARDS: Duration = Duration::from_millis(1);

/// The dispatcher as an operator sees it.
#[derive(Debug, Default)]
pub struct Snapshot {
    pub cores: usize,
    pub pools: Vec<(Arc<Deployed>, PoolCounts)>,
    pub boosts: Boosts,
}

pub(super) struct Pool {
    pub(super) deployed: Arc<Deployed>,
    pub(super) template: Arc<Template>,
    pub(super) last_called: Duration,
    /// The pool's finished calls, and their total running time.
    pub(super) calls: u64,
    pub(super) running: Duration,
    /// Set once one of the pool's calls has had a deadline.
    pub(super) history: Option<PoolHistory>,
    pub(super) retention: Retention,
    /// The only cores that its handlers may use, if it is capped.
    pub(super) allowed_cores: Vec<CoreId>,
    /// Requests to load the action, which wait for its first handler and run nothing.
    warming: Vec<Job>,
}

#[derive(Default)]
pub(super) struct Pools {
    ids: FxHashMap<Instance, PoolId>,
    pub(super) by_id: FxHashMap<PoolId, Pool>,
    last_id: u64,
}

impl Pools {
    pub(super) fn for_call(&mut self, call: &Call, services: &Services, now: Duration) -> PoolId {
        let id = *self.ids.entry(call.action.instance()).or_insert_with(|| {
            self.last_id += 1;
            PoolId(self.last_id)
        });
        let pool = self.by_id.entry(id).or_insert_with(|| {
            let (launcher, code) = (Arc::clone(&services.launcher), Arc::clone(&services.code));
            let env = (services.environment)(call);
            let template = Template::new(launcher, code, Arc::clone(&call.action), env).into();
            Pool {
                deployed: Arc::clone(&call.action),
                template,
                last_called: now,
                calls: 0,
                running: Duration::ZERO,
                history: None,
                retention: Retention::new(now),
                allowed_cores: Vec::new(),
                warming: Vec::new(),
            }
        });
        pool.last_called = now;
        id
    }

    pub(super) fn of(&self, action: &Deployed) -> Option<PoolId> {
        self.ids.get(&action.instance()).copied()
    }

    pub(super) fn await_warm(&mut self, id: PoolId, job: Job) {
        self.by_id.get_mut(&id).expect("it was just asked for").warming.push(job);
    }

    fn take_warming(&mut self, id: PoolId) -> Vec<Job> {
        self.by_id.get_mut(&id).map(|pool| std::mem::take(&mut pool.warming)).unwrap_or_default()
    }

    pub(super) fn report_warm(&mut self, id: PoolId, handler: &mut Handler) {
        for job in self.take_warming(id) {
            let logs = handler.take_import().map(|import| import.logs).unwrap_or_default();
            job.answer(Outcome { logs, ..Outcome::new(Status::Success, faas_types::json::EMPTY) });
        }
    }
}

impl Engine {
    pub(super) fn spawn(&mut self, id: PoolId) {
        self.last_number = self.last_number.next();
        let pool = &self.pools.by_id[&id];
        let setup = Setup {
            limits: pool.deployed.action.limits,
            spin_us: self.config.dispatch.spin_us,
            number: self.last_number,
            api_address: self.services.api_address,
            is_single_use: pool.deployed.isolation == Isolation::Fresh,
        };
        let filters = self.services.filters.clone().filter(|_| pool.deployed.is_filtered);
        let (template, outbox) = (Arc::clone(&pool.template), self.outbox.clone());
        // Checked here too, because recovered calls, warming and workflow stages bypass admission.
        if let Err(reason) = (self.services.launch_check)(&pool.deployed) {
            let refused = Err(LaunchError::Refused(reason));
            return drop(outbox.send(Message::Spawned(id, Box::new(refused))));
        }
        let can_wait = self.policy.counts(id).idle > 0;
        tokio::spawn(async move {
            if can_wait && setup.is_single_use {
                tokio::time::sleep(AFTERWARDS).await;
            }
            let started = Handler::start(&template, setup, filters).await;
            let _ = outbox.send(Message::Spawned(id, Box::new(started)));
        });
    }

    /// While the pool has other handlers, its calls wait for those. Otherwise they all fail, and
    /// the next call starts afresh.
    pub(super) fn spawn_failed(&mut self, id: PoolId, error: &LaunchError) {
        self.policy.spawn_failed(id);
        let counts = self.policy.counts(id);
        let has_others = counts.handlers() + counts.starting > 0;
        if has_others || !matches!(error, LaunchError::Import { .. }) {
            let name = self.pools.by_id[&id].deployed.action.full_name();
            let reason = error.to_string();
            tracing::warn!("cannot start a handler for {name}: {}", reason.escape_debug());
        }
        if has_others {
            return;
        }
        let mut outcome = Outcome::error(Status::InternalError, &error.to_string());
        if let LaunchError::Import { import, timed_out, .. } = error {
            outcome.status = Status::DeveloperError;
            outcome.logs.clone_from(&import.logs);
            outcome.start_epoch_ms -= clock::millis(import.duration);
            (outcome.duration, outcome.init) = (import.duration, Some(import.duration));
            outcome.timed_out = *timed_out;
        }
        self.pools.take_warming(id).into_iter().for_each(|job| job.answer(outcome.clone()));
        let is_log_short =
            outcome.logs.iter().map(String::len).sum::<usize>() <= MAX_REPEATED_LOG_BYTES;
        self.policy.withdraw(id, |call| {
            let logs =
                if is_log_short { outcome.logs.clone() } else { std::mem::take(&mut outcome.logs) };
            self.pacing.end(call);
            if let Some(job) = self.waiting.remove(&call) {
                job.refuse(Outcome { logs, ..outcome.clone() }, self.now);
            }
            true
        });
        self.unload(id);
    }

    /// Ends a pool's processes, unless it has work. True if it is gone.
    pub(super) fn unload(&mut self, id: PoolId) -> bool {
        let is_gone = self.policy.unload(id);
        if let Some(pool) = is_gone.then(|| self.pools.by_id.remove(&id)).flatten() {
            self.pools.ids.remove(&pool.deployed.instance());
            self.note_unloaded(pool);
        }
        is_gone
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        let pools = self.pools.by_id.iter();
        let pools = pools.map(|(&id, pool)| (Arc::clone(&pool.deployed), self.policy.counts(id)));
        Snapshot { cores: self.cores.len(), pools: pools.collect(), boosts: self.pacing.boosts }
    }
}
