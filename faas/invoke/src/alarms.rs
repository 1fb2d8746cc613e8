//! Fires periodic triggers. Firings that fall due while the node is down are skipped.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use faas_store::StoreError;
use faas_store::catalog::{Catalog, Stored};
use faas_types::action::Revision;
use faas_types::clock;
use faas_types::namespace::Namespace;
use faas_types::schedule::{Afterwards, Schedule};
use faas_types::trigger::Trigger;

use super::firing::fire;
use super::invoker::{InvokeError, Invoker};

/// The wall clock can be changed during a sleep, so no sleep is longer than this.
const LONGEST_SLEEP_MS: i64 = 5000;
const RETRY: Duration = Duration::from_millis(1);
/// The wait after a firing is refused doubles from the first of these to the second.
const SHORTEST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);

/// Each trigger by its next firing.
type Agenda = BTreeMap<(i64, Revision), Arc<Stored<Trigger>>>;

fn next_after(trigger: &Trigger, epoch_ms: i64) -> Option<i64> {
    trigger.schedule.as_ref()?.next_after(epoch_ms)
}

/// Runs until it is dropped.
pub async fn run(invoker: Arc<Invoker>) {
    let mut changes = invoker.parts.catalog.trigger_changes();
    changes.mark_changed();
    let mut agenda = Agenda::new();
    // Every firing due up to this time has happened. It never goes back, so nothing fires twice.
    let mut done_until = clock::epoch_ms_signed();
    loop {
        let wait_ms =
            agenda.keys().next().map_or(i64::MAX, |(due, _)| due - clock::epoch_ms_signed());
        let wait = Duration::from_millis(wait_ms.clamp(0, LONGEST_SLEEP_MS).unsigned_abs());
        if let Ok(Ok(())) = tokio::time::timeout(wait, changes.changed()).await {
            agenda = reschedule(&invoker.parts.catalog, agenda, done_until);
        }
        let now = clock::epoch_ms_signed();
        done_until = done_until.max(now);
        while let Some(first) = agenda.first_entry().filter(|first| first.key().0 <= now) {
            let ((due, _), trigger) = first.remove_entry();
            let next = next_after(&trigger, done_until).filter(|&next| next > done_until);
            agenda.extend(next.map(|next| ((next, trigger.revision), Arc::clone(&trigger))));
            tokio::spawn(fire_due(Arc::clone(&invoker), trigger, due));
        }
    }
}

/// Brings the agenda up to date after triggers have changed.
fn reschedule(catalog: &Catalog, old: Agenda, done_until: i64) -> Agenda {
    let by_name = |((due, revision), trigger): (_, Arc<Stored<Trigger>>)| {
        (trigger.header.full_name(), (due, revision))
    };
    let known: HashMap<_, _> = old.into_iter().map(by_name).collect();
    let periodic = catalog.select(|trigger: &Trigger| trigger.schedule.is_some());
    let entry = |trigger: Arc<Stored<Trigger>>| {
        let changed = trigger.header.updated_epoch_ms.try_into().unwrap_or(0);
        let due = match known.get(&trigger.header.full_name()) {
            Some(&(due, revision)) if revision == trigger.revision => due,
            // A change must not skip the firing that was about to happen.
            Some(&(due, _)) => next_after(&trigger, done_until.max(changed.min(due - 1)))?,
            None => next_after(&trigger, done_until.max(changed))?,
        };
        Some(((due, trigger.revision), trigger))
    };
    periodic.into_iter().filter_map(entry).collect()
}

async fn fire_due(invoker: Arc<Invoker>, trigger: Arc<Stored<Trigger>>, due: i64) {
    if invoker.parts.cluster.as_ref().is_some_and(|cluster| !cluster.is_oldest()) {
        return;
    }
    let name = trigger.header.full_name();
    let is_due = |trigger: &Arc<Stored<Trigger>>| next_after(trigger, due - 1) == Some(due);
    while let Some(trigger) = invoker.parts.catalog.get(&name.namespace, &name.name).filter(is_due)
    {
        let Some(schedule) = &trigger.schedule else { return };
        match fire_on(&invoker, schedule, &trigger).await {
            // The trigger has just been changed, so read it again and check that it is still due.
            Err(InvokeError::Store(StoreError::Conflict)) => tokio::time::sleep(RETRY).await,
            Err(error) => {
                let trigger = name.to_string();
                return tracing::warn!(trigger, "a periodic trigger missed a firing: {error}");
            }
            Ok(()) => return,
        }
    }
}

async fn fire_on(
    invoker: &Arc<Invoker>,
    schedule: &Schedule,
    trigger: &Arc<Stored<Trigger>>,
) -> Result<(), InvokeError> {
    let (catalog, name) = (&invoker.parts.catalog, trigger.header.full_name());
    let Some(namespace) = catalog.namespace(&name.namespace) else { return Ok(()) };
    // The count is stored before the firing, so that a crash cannot cause an extra one.
    if let Some(remaining) = schedule.remaining {
        let schedule = Some(Schedule { remaining: Some(remaining - 1), ..schedule.clone() });
        let counted = Trigger { schedule, ..Trigger::clone(trigger) };
        catalog.put(&counted, Some(trigger.revision)).await?;
    }
    fire_when_there_is_room(invoker, namespace, schedule, trigger).await?;
    if schedule.remaining != Some(1) || schedule.afterwards == Afterwards::Nothing {
        return Ok(());
    }
    if schedule.afterwards == Afterwards::TriggerAndRules {
        for rule in catalog.rules_of(&name) {
            catalog.delete(&rule.header.full_name(), rule.revision).await?;
        }
    }
    match catalog.get::<Trigger>(&name.namespace, &name.name) {
        Some(spent) => Ok(catalog.delete(&name, spent.revision).await?),
        None => Ok(()),
    }
}

/// Retries a refused firing until the next one is due, since there is no client to retry it.
async fn fire_when_there_is_room(
    invoker: &Arc<Invoker>,
    namespace: Arc<Namespace>,
    schedule: &Schedule,
    trigger: &Arc<Stored<Trigger>>,
) -> Result<(), InvokeError> {
    let name = trigger.header.full_name();
    let payload = Bytes::copy_from_slice(schedule.payload.get().as_bytes());
    let is_last = schedule.remaining == Some(1);
    let next = schedule.next_after(clock::epoch_ms_signed()).filter(|_| !is_last);
    let mut backoff = SHORTEST_BACKOFF;
    loop {
        let fired = fire(invoker, Arc::clone(&namespace), Arc::clone(trigger), payload.clone());
        let refusal = match fired.await {
            Err(refusal @ InvokeError::Refused(_)) => refusal,
            other => return other.map(drop),
        };
        tokio::time::sleep(backoff).await;
        backoff = (2 * backoff).min(LONGEST_BACKOFF);
        let current = invoker.parts.catalog.get::<Trigger>(&name.namespace, &name.name);
        let is_wanted =
            current.is_some_and(|it| it.schedule.as_ref().is_some_and(|it| !it.is_paused));
        if !is_wanted || next.is_some_and(|next| clock::epoch_ms_signed() >= next) {
            return Err(refusal);
        }
    }
}
