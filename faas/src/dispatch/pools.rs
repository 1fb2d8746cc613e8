//! A pool is the handlers of one action revision in one mode, and the template they come from.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::engine::{Engine, Message};
use super::handler::{Handler, Setup};
use super::policy::PoolId;
use super::{Call, Services, Snapshot};
use crate::clock;
use crate::entity::action::{Deployed, Isolation, Revision, Sharing};
use crate::entity::activation::{Outcome, Status};
use crate::sandbox::{LaunchError, Template};
use crate::storage;

/// A failed import's log goes to every call that waited, unless it is longer than this.
const MAX_REPEATED_LOG_BYTES: usize = 8192;
/// Work that no call is waiting for is put off this long, so that a brief call's reply leaves first.
pub(super) const AFTERWARDS: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
struct PoolKey {
    revision: Revision,
    mode: Sharing,
}

impl PoolKey {
    fn of(deployed: &Deployed) -> Self {
        Self { revision: deployed.revision, mode: deployed.sharing }
    }
}

pub(super) struct Pool {
    pub(super) deployed: Arc<Deployed>,
    pub(super) template: Arc<Template>,
    pub(super) last_called: Duration,
}

#[derive(Default)]
pub(super) struct Pools {
    ids: FxHashMap<PoolKey, PoolId>,
    pub(super) by_id: FxHashMap<PoolId, Pool>,
    last_id: u64,
}

impl Pools {
    pub(super) fn for_call(&mut self, call: &Call, services: &Services, now: Duration) -> PoolId {
        let id = *self.ids.entry(PoolKey::of(&call.action)).or_insert_with(|| {
            self.last_id += 1;
            PoolId(self.last_id)
        });
        let pool = self.by_id.entry(id).or_insert_with(|| {
            let (launcher, code) = (Arc::clone(&services.launcher), Arc::clone(&services.code));
            let env = environment(call, services);
            let template = Template::new(launcher, code, Arc::clone(&call.action), env).into();
            Pool { deployed: Arc::clone(&call.action), template, last_called: now }
        });
        pool.last_called = now;
        id
    }
}

/// The variables that are the same for every call. The handler adds the rest.
fn environment(call: &Call, services: &Services) -> BTreeMap<String, String> {
    let action = &call.action.action;
    let mut env = action.init_variables();
    if let Some(url) = services.storage.variable_for(&call.context.namespace.name) {
        env.entry(storage::URL_VARIABLE.into()).or_insert(url);
    }
    env.insert("MANX_CALLS".into(), services.call_keys.variable(&call.context.namespace));
    let mut set = |name: &str, value| env.insert(format!("__OW_{name}"), value);
    set("API_HOST", format!("http://{}", services.api_address));
    set("NAMESPACE", call.context.namespace.name.clone());
    set("ACTION_NAME", action.full_name().to_string());
    set("ACTION_VERSION", action.version.clone());
    if action.annotations.is_set("provide-api-key") {
        set("API_KEY", call.context.namespace.key());
    }
    env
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
        let (template, outbox) = (Arc::clone(&pool.template), self.outbox.clone());
        let can_wait = self.policy.census(id).idle > 0;
        tokio::spawn(async move {
            if can_wait && setup.is_single_use {
                tokio::time::sleep(AFTERWARDS).await;
            }
            let started = Handler::start(&template, setup).await;
            let _ = outbox.send(Message::Spawned(id, Box::new(started)));
        });
    }

    /// While the pool has other handlers, its calls wait for those. Otherwise they all fail, and
    /// the next call starts afresh.
    pub(super) fn spawn_failed(&mut self, id: PoolId, error: &LaunchError) {
        self.policy.spawn_failed(id);
        let census = self.policy.census(id);
        let has_others = census.handlers() + census.starting > 0;
        if has_others || !matches!(error, LaunchError::Import { .. }) {
            let name = self.pools.by_id[&id].deployed.action.full_name();
            tracing::warn!(
                "cannot start a handler for {name}: {}",
                error.to_string().escape_debug()
            );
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
        let is_log_short =
            outcome.logs.iter().map(String::len).sum::<usize>() <= MAX_REPEATED_LOG_BYTES;
        self.policy.withdraw(id, |call| {
            let logs =
                if is_log_short { outcome.logs.clone() } else { std::mem::take(&mut outcome.logs) };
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
            self.pools.ids.remove(&PoolKey::of(&pool.deployed));
        }
        is_gone
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        let pools = self.pools.by_id.iter();
        Snapshot {
            cores: self.cores.len(),
            pools: pools
                .map(|(&id, pool)| (Arc::clone(&pool.deployed), self.policy.census(id)))
                .collect(),
        }
    }
}
