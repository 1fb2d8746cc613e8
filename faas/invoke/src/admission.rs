//! Counts invocations in flight, and refuses those past a limit before any work is done for them.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use faas_config::Limits;
use faas_dispatch::{Cancellation, Context};
use faas_io::shards;
use faas_storage::buffer::Transaction;
use faas_types::action::MIB;
use faas_types::clock;
use faas_types::namespace::Namespace;
use faas_types::traffic::Traffic;
use parking_lot::Mutex;

use super::counter::ShardedCounter;
use super::parts::Parts;
use super::request::Request;
use crate::exposure::Gap;

const RATE_WINDOW: Duration = Duration::from_secs(60);
const INVOCATIONS_PER_BLOCK: usize = 64;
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

/// Invocations are counted here only while a namespace limit is set.
type Tenants = Mutex<HashMap<String, Tenant>>;

/// One shard's way to the node's counts. It has cache lines of its own.
#[derive(Debug)]
#[repr(align(128))]
struct Lane {
    number: usize,
    /// A copy, so that no other shard takes its lock.
    limits: Mutex<Limits>,
    in_flight: ShardedCounter,
    bytes: ShardedCounter,
    tenants: Arc<Tenants>,
}

pub struct Admission {
    parts: Arc<Parts>,
    /// Cancels every admitted invocation, at the end of a drain.
    pub(super) stopping: Cancellation,
    lanes: Vec<Arc<Lane>>,
    is_closed: AtomicBool,
}

/// An invocation's share of the limits, given back when it is dropped.
#[derive(Debug)]
pub(super) struct Permit {
    lane: Arc<Lane>,
    bytes: usize,
    action: Arc<Traffic>,
    /// Set if the namespace has counted it.
    namespace: Option<Arc<Namespace>>,
}

impl Admission {
    pub(super) fn new(parts: Arc<Parts>, limits: &Limits, shards: usize) -> Self {
        let in_flight = ShardedCounter::new(shards, INVOCATIONS_PER_BLOCK);
        let (bytes, tenants) = (ShardedCounter::new(shards, MIB), Arc::default());
        let lane = |number| {
            let (in_flight, bytes, tenants) =
                (in_flight.clone(), bytes.clone(), Arc::clone(&tenants));
            Arc::new(Lane { number, limits: limits.clone().into(), in_flight, bytes, tenants })
        };
        let lanes = (0..shards).map(lane).collect();
        Self { parts, stopping: Cancellation::default(), lanes, is_closed: false.into() }
    }

    fn lane(&self) -> &Arc<Lane> {
        &self.lanes[shards::current().unwrap_or(0)]
    }

    pub fn limits(&self) -> Limits {
        self.lane().limits.lock().clone()
    }

    pub fn set_limits(&self, limits: Limits) {
        self.lanes.iter().for_each(|lane| lane.limits.lock().clone_from(&limits));
    }

    pub(super) fn max_queue_time(&self) -> Duration {
        Duration::from_secs(self.lane().limits.lock().max_queue_seconds.get().into())
    }

    pub(super) fn count_firing(&self, namespace: &Namespace) -> Result<(), Refusal> {
        let (limit, mut tenants) = (self.limits().fires_per_minute, self.lane().tenants.lock());
        let firings = &mut tenants.entry(namespace.name.clone()).or_default().firings;
        firings
            .count(limit, clock::monotonic())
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
            self.check_limits(request)
        };
        admitted.inspect_err(|refusal| self.parts.metrics.count_refusal(refusal.label()))
    }

    /// The invocation is counted first, so that shards cannot pass a limit together.
    fn check_limits(&self, request: &Request) -> Result<Permit, Refusal> {
        let mut permit = self.readmit(request);
        let (lane, limits) = (self.lane(), self.lane().limits.lock());
        let max_bytes = limits.max_in_flight_mib.get().saturating_mul(MIB);
        if self.is_closed.load(Ordering::SeqCst) {
            return Err(Refusal::Stopping);
        } else if request.lineage.is_some_and(|lineage| lineage.depth > limits.max_call_depth) {
            return Err(Refusal::Depth { allowed: limits.max_call_depth });
        } else if lane.in_flight.exceeds(limits.max_in_flight.get()) {
            return Err(Refusal::Overloaded("max_in_flight"));
        } else if permit.action.in_flight() > limits.max_in_flight_per_action.get() {
            return Err(Refusal::Overloaded("max_in_flight_per_action"));
        } else if lane.bytes.exceeds(max_bytes.saturating_add(permit.bytes) - 1) {
            return Err(Refusal::Overloaded("max_in_flight_mib"));
        }
        if limits.invocations_per_minute.is_some() || limits.concurrent_invocations.is_some() {
            let mut tenants = lane.tenants.lock();
            let tenant = tenants.entry(request.namespace.name.clone()).or_default();
            tenant.admit(&limits, clock::monotonic())?;
            permit.namespace = Some(Arc::clone(&request.namespace));
        }
        Ok(permit)
    }

    /// Admits an invocation without checking limits, because a server has already accepted it.
    pub(super) fn readmit(&self, Request { action, payload, .. }: &Request) -> Permit {
        let (lane, bytes) = (Arc::clone(self.lane()), payload.len() + action.defaults_bytes());
        lane.in_flight.add(lane.number, 1);
        lane.bytes.add(lane.number, bytes);
        action.traffic.enter();
        Permit { lane, bytes, action: Arc::clone(&action.traffic), namespace: None }
    }

    pub fn in_flight(&self) -> usize {
        self.lane().in_flight.total()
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
        self.is_closed.store(true, Ordering::SeqCst);
        self.parts.dispatcher.cancel(&self.stopping);
        self.emptied().await;
    }

    async fn emptied(&self) {
        while self.in_flight() > 0 {
            tokio::time::sleep(DRAIN_POLL).await;
        }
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
        let lane = &self.lane;
        if let Some(namespace) = &self.namespace {
            lane.tenants.lock().entry(namespace.name.clone()).or_default().in_flight -= 1;
        }
        self.action.leave();
        lane.bytes.subtract(lane.number, self.bytes);
        lane.in_flight.subtract(lane.number, 1);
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
