//! Starts a shard's handlers, and tells the calls that waited if that fails.

use std::sync::Arc;
use std::time::Duration;

use faas_sandbox::LaunchError;
use faas_types::action::Isolation;
use faas_types::activation::{Outcome, Status};
use faas_types::clock;

use super::pacing::Pacing;
use super::shard::Shard;
use crate::callers::HandlerNumber;
use crate::handler::Handler;
use crate::policy::PoolId;
use crate::setup::{self, Setup};

/// A failed import's log goes to every call that waited, unless it is longer than this.
const MAX_REPEATED_LOG_BYTES: usize = 8192;
/// Work that no call is waiting for is put off this long, so that a brief call's reply leaves first.
pub(super) const AFTERWARDS: Duration = Duration::from_millis(1);

/// `serial` counts the shard's handlers.
pub(super) fn spawn(shard: &Shard, id: PoolId, serial: u32) {
    let (pool, services) = (&shard.pools.by_id[&id], &shard.node.services);
    let setup = Setup {
        limits: pool.deployed.action.limits,
        spin_us: shard.node.config.dispatch.spin_us,
        number: HandlerNumber::new(serial, shard.number),
        api_address: services.api_address,
        is_single_use: pool.deployed.isolation == Isolation::Fresh,
        is_concurrent: setup::concurrency(&pool.deployed).is_some(),
    };
    let filters = services.filters.clone().filter(|_| pool.deployed.is_filtered);
    let (template, inbox) = (Arc::clone(&pool.loaded.template), Arc::clone(shard.inbox()));
    // Checked here too, because recovered calls, warming and workflow stages bypass admission.
    let check = (services.launch_check)(&pool.deployed);
    let can_wait = setup.is_single_use && shard.policy.counts(id).idle > 0;
    tokio::spawn(async move {
        if can_wait {
            tokio::time::sleep(AFTERWARDS).await;
        }
        let started = match check {
            Ok(()) => Handler::start(&template, setup, filters).await,
            Err(reason) => Err(LaunchError::Refused(reason)),
        };
        inbox.run(move |engine| engine.scheduler.spawned(id, started));
    });
}

/// While the pool has other handlers, its calls wait for those. Otherwise they all fail, and the
/// next call starts afresh.
pub(super) fn fail(shard: &mut Shard, pacing: &mut Pacing, id: PoolId, error: &LaunchError) {
    shard.policy.spawn_failed(id);
    let (counts, pool) = (shard.policy.counts(id), shard.pools.get_mut(id));
    let has_others = counts.handlers() + counts.starting > 0;
    if has_others || !matches!(error, LaunchError::Import { .. }) {
        let (name, reason) = (pool.deployed.action.full_name(), error.to_string());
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
    pool.warming.drain(..).for_each(|job| job.answer(outcome.clone()));
    let is_log_short =
        outcome.logs.iter().map(String::len).sum::<usize>() <= MAX_REPEATED_LOG_BYTES;
    shard.refuse_waiting(id, |job| {
        pacing.end(job.key);
        let logs =
            if is_log_short { outcome.logs.clone() } else { std::mem::take(&mut outcome.logs) };
        Some(Outcome { logs, ..outcome.clone() })
    });
    shard.unload(id);
}
