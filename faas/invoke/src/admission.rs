//! Counts invocations in flight, and refuses those past a limit before any work is done for them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use faas_config::Limits;
use faas_dispatch::{Cancellation, Context};
use faas_storage::buffer::Transaction;
use faas_types::action::MIB;
use faas_types::clock;
use faas_types::namespace::Namespace;
use faas_types::source::Instance;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::parts::Parts;
use super::request::Request;
use crate::exposure::Gap;

const RATE_WINDOW: Duration = Duration::from_secs(60);
const DRAIN_POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("Too many requests in the last minute (count: {}, allowed: {allowed}).", allowed + 1)]
    Rate { allowed: u32 },
    #[error("Too many firings in the last minute (count: {}, allowed: {allowed}).", allowed + 1)]
    Firings { allowed: u32 },
    #[error("Too many concurrent requests in flight (count: {}, allowed: {allowed}).", allowed + 1)]
    Concurrency { allowed: usize },
    #[error("System is overloaded, try again later: the node is at its {0}.")]
    Overloaded(&'static str),
    #[error(
        "System is overloaded, try again later: activation records cannot be stored fast enough."
    )]
    RecordsBacklogged,
    #[error("Functions may call each other at most {allowed} deep.")]
    Depth { allowed: u16 },
    #[error("The caller's transaction could not undo this. Do it after the transaction.")]
    Irrevocable,
    #[error("The node is stopping.")]
    Stopping,
    #[error("This node has lost touch with etcd.")]
    NoLease,
    #[error(transparent)]
    Exposed(Gap),
}

impl Refusal {
    fn label(self) -> &'static str {
        match self {
            Self::Rate { .. } => "invocations_per_minute",
            Self::Firings { .. } => "fires_per_minute",
            Self::Concurrency { .. } => "concurrent_invocations",
            Self::Overloaded(limit) => limit,
            Self::RecordsBacklogged => "records_backlog",
            Self::Depth { .. } => "max_call_depth",
            Self::Irrevocable => "transaction",
            Self::Stopping => "stopping",
            Self::NoLease => "no_lease",
            Self::Exposed(_) => "first_namespace_only",
        }
    }
}

#[derive(Debug, Default)]
struct Window {
    start: Duration,
    count: u32,
}

#[derive(Debug, Default)]
struct Tenant {
    in_flight: usize,
    invocations: Window,
    firings: Window,
}

#[derive(Debug, Default)]
struct InFlight {
    limits: Limits,
    in_flight: usize,
    bytes: usize,
    by_action: FxHashMap<Instance, usize>,
    /// Invocations are counted here only while a namespace limit is set.
    by_namespace: HashMap<String, Tenant>,
    is_closed: bool,
}

pub struct Admission {
    parts: Arc<Parts>,
    /// Cancels every admitted invocation, at the end of a drain.
    pub(super) stopping: Cancellation,
    counts: Arc<Mutex<InFlight>>,
}

/// An invocation's share of the limits, given back when it is dropped.
#[derive(Debug)]
pub(super) struct Permit {
    counts: Arc<Mutex<InFlight>>,
    bytes: usize,
    action: Instance,
    namespace: Option<Arc<Namespace>>,
}

impl Admission {
    pub(super) fn new(parts: Arc<Parts>, limits: Limits) -> Self {
        let counts = Arc::new(Mutex::new(InFlight { limits, ..InFlight::default() }));
        Self { parts, stopping: Cancellation::default(), counts }
    }

    pub fn limits(&self) -> Limits {
        self.counts.lock().limits.clone()
    }

    pub fn set_limits(&self, limits: Limits) {
        self.counts.lock().limits = limits;
    }

    pub(super) fn max_queue_time(&self) -> Duration {
        Duration::from_secs(self.counts.lock().limits.max_queue_seconds.get().into())
    }

    pub(super) fn count_firing(&self, namespace: &Namespace) -> Result<(), Refusal> {
        let InFlight { limits, by_namespace, .. } = &mut *self.counts.lock();
        let firings = &mut by_namespace.entry(namespace.name.clone()).or_default().firings;
        firings
            .count(limits.fires_per_minute, clock::monotonic())
            .map_err(|allowed| Refusal::Firings { allowed })
            .inspect_err(|refusal| self.parts.metrics.count_refusal(refusal.label()))
    }

    pub(super) fn admit(&self, request: &Request) -> Result<Permit, Refusal> {
        let admitted = if self.parts.records.is_backlogged() {
            Err(Refusal::RecordsBacklogged)
        } else if self.parts.cluster.as_ref().is_some_and(|it| !it.membership.is_valid()) {
            Err(Refusal::NoLease)
        } else if let Err(gap) = self.parts.exposure.check(&request.action) {
            Err(Refusal::Exposed(gap))
        } else {
            self.check_limits(request, clock::monotonic())
        };
        admitted.inspect_err(|refusal| self.parts.metrics.count_refusal(refusal.label()))
    }

    fn check_limits(&self, request: &Request, now: Duration) -> Result<Permit, Refusal> {
        let counts = &mut *self.counts.lock();
        let limits = &counts.limits;
        let of_action = counts.by_action.get(&request.action.instance()).copied().unwrap_or(0);
        if counts.is_closed {
            return Err(Refusal::Stopping);
        } else if request.lineage.is_some_and(|lineage| lineage.depth > limits.max_call_depth) {
            return Err(Refusal::Depth { allowed: limits.max_call_depth });
        } else if counts.in_flight >= limits.max_in_flight.get() {
            return Err(Refusal::Overloaded("max_in_flight"));
        } else if of_action >= limits.max_in_flight_per_action.get() {
            return Err(Refusal::Overloaded("max_in_flight_per_action"));
        } else if counts.bytes / MIB >= limits.max_in_flight_mib.get() {
            return Err(Refusal::Overloaded("max_in_flight_mib"));
        }
        let is_limited =
            limits.invocations_per_minute.is_some() || limits.concurrent_invocations.is_some();
        if is_limited {
            let tenant = counts.by_namespace.entry(request.namespace.name.clone()).or_default();
            tenant.admit(limits, now)?;
        }
        Ok(self.enter(counts, request, is_limited))
    }

    /// Admits an invocation without checking limits, because a server has already accepted it.
    pub(super) fn readmit(&self, request: &Request) -> Permit {
        self.enter(&mut self.counts.lock(), request, false)
    }

    pub fn in_flight(&self) -> usize {
        self.counts.lock().in_flight
    }

    pub(super) fn context_for(&self, request: &Request) -> Context {
        Context {
            namespace: Arc::clone(&request.namespace),
            parent: None,
            depth: request.lineage.map_or(0, |lineage| lineage.depth),
            deadline: request
                .lineage
                .and_then(|lineage| lineage.deadline)
                .unwrap_or_else(|| clock::monotonic() + self.max_queue_time()),
            due: None,
            cancellation: self.stopping.clone(),
            start_mark: None,
            turn: None,
            transaction: self.transaction_of(request).map(|it| it as _),
            trial: request.trial.clone(),
        }
    }

    /// The transaction of the function that makes this call, if that function is in one.
    pub(super) fn transaction_of(&self, request: &Request) -> Option<Arc<Transaction>> {
        let id = request.lineage?.transaction?;
        Some(self.parts.transactions.find(&request.namespace.name, id))
    }

    /// Starts no more invocations, lets those that have started finish for up to `max_wait`, and
    /// then cancels them.
    pub async fn drain(&self, max_wait: impl Future<Output = ()>) {
        self.parts.dispatcher.stop_starting();
        tokio::select! {
            () = self.emptied() => {}
            () = max_wait => {}
        }
        self.counts.lock().is_closed = true;
        self.parts.dispatcher.cancel(&self.stopping);
        self.emptied().await;
    }

    async fn emptied(&self) {
        while self.in_flight() > 0 {
            tokio::time::sleep(DRAIN_POLL).await;
        }
    }

    fn enter(&self, counts: &mut InFlight, request: &Request, is_limited: bool) -> Permit {
        let bytes = request.payload.len() + request.action.defaults_bytes();
        let action = request.action.instance();
        counts.in_flight += 1;
        counts.bytes += bytes;
        *counts.by_action.entry(action).or_default() += 1;
        let namespace = is_limited.then(|| Arc::clone(&request.namespace));
        Permit { counts: Arc::clone(&self.counts), bytes, action, namespace }
    }
}

impl Window {
    fn count(&mut self, limit: Option<NonZeroU32>, now: Duration) -> Result<(), u32> {
        if self.count == 0 || now >= self.start + RATE_WINDOW {
            *self = Self { start: now, count: 0 };
        }
        if let Some(allowed) = limit.filter(|limit| self.count >= limit.get()) {
            return Err(allowed.get());
        }
        self.count = self.count.saturating_add(1);
        Ok(())
    }
}

impl Tenant {
    fn admit(&mut self, limits: &Limits, now: Duration) -> Result<(), Refusal> {
        if let Some(allowed) =
            limits.concurrent_invocations.filter(|limit| self.in_flight >= limit.get())
        {
            return Err(Refusal::Concurrency { allowed: allowed.get() });
        }
        let counted = self.invocations.count(limits.invocations_per_minute, now);
        counted.map_err(|allowed| Refusal::Rate { allowed })?;
        self.in_flight += 1;
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut counts = self.counts.lock();
        counts.in_flight -= 1;
        counts.bytes -= self.bytes;
        if let Entry::Occupied(mut count) = counts.by_action.entry(self.action) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        let namespace = self.namespace.as_ref();
        if let Some(tenant) = namespace.and_then(|it| counts.by_namespace.get_mut(&it.name)) {
            tenant.in_flight -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_limit_lifts_when_its_minute_ends() {
        let limits = Limits { invocations_per_minute: 2.try_into().ok(), ..Limits::default() };
        let mut tenant = Tenant::default();
        let mut admit = |second| tenant.admit(&limits, Duration::from_secs(second)).is_ok();
        assert_eq!([admit(10), admit(11), admit(69), admit(70)], [true, true, false, true]);
    }
}
