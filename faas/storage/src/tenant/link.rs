//! A namespace's shared connection. It carries out the combiner's decisions, and detects a lost
//! Redis for all of the namespace's connections.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use faas_config::storage::Settings;
use faas_types::clock;
use tokio::time::{Interval, MissedTickBehavior};

use super::polling::{Awaited, Polling};
use super::timer::Timer;
use super::{Tenant, Waiter};
use crate::counters::Counters;
use crate::redis::Backend;
use crate::redis::upstream::{Fault, Upstream};

const TICK: Duration = Duration::from_millis(500);
/// Keeps a Redis with an idle `timeout` from closing the link.
const IDLE_HEARTBEAT: Duration = Duration::from_secs(10);
/// How long the link outlives the namespace's last client.
const LINGER: Duration = Duration::from_secs(60);
/// Commands that come sooner than this after a failure wait for the next attempt.
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// Opens the link whenever it is needed and down.
pub(crate) async fn maintain(tenant: Rc<Tenant>, backend: Rc<Backend>, counters: Counters) {
    let mut reported = None;
    loop {
        tenant.link_waker.until(|| tenant.needs_link()).await;
        let Err(fault) = serve(&tenant, &backend, &counters, &mut reported).await else {
            tenant.grant.send_replace(None);
            continue;
        };
        tenant.fail(&fault.reply());
        counters.outages.inc();
        counters.up.set(matches!(fault, Fault::Namespace(_)).into());
        let text = fault.to_string();
        if reported.as_ref() != Some(&text) {
            let (namespace, url) = (&tenant.namespace, &backend.url);
            tracing::warn!("storage for {namespace} at {url} is unavailable: {text}");
            reported = Some(text);
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

async fn serve(
    tenant: &Tenant,
    backend: &Backend,
    counters: &Counters,
    reported: &mut Option<String>,
) -> Result<(), Fault> {
    let (upstream, grant) = backend.open_link(&tenant.namespace).await?;
    if reported.take().is_some() {
        tracing::info!("storage for {} is available again", tenant.namespace);
    }
    counters.up.set(1);
    tenant.is_grant_stale.set(false);
    tenant.grant.send_replace(Some(grant));
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let timer = Timer::new()?;
    let now = clock::monotonic();
    let settings = &backend.settings;
    let polling = Polling::new(Duration::from_micros(settings.spin_us.into()));
    let mut link =
        Link { settings, counters, tenant, upstream, timer, ticks, polling, heard: now, used: now };
    poll_fn(|context| link.poll(context)).await
}

struct Link<'a> {
    settings: &'a Settings,
    counters: &'a Counters,
    tenant: &'a Tenant,
    upstream: Upstream,
    timer: Timer,
    ticks: Interval,
    polling: Polling,
    /// When bytes last came from Redis.
    heard: Duration,
    /// When the namespace last had a client.
    used: Duration,
}

impl Link<'_> {
    /// Returns `Ok` when the link has gone unused.
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        self.tenant.link_waker.register(context.waker());
        if self.tenant.is_grant_stale.get() {
            let problem = "the namespace's user has been removed from Redis";
            return Poll::Ready(Err(Fault::Namespace(problem.into())));
        }
        if self.tenant.has_lapsed_writes() {
            let problem = "this node has had to join its cluster again";
            return Poll::Ready(Err(Fault::Namespace(problem.into())));
        }
        let now = clock::monotonic();
        self.receive(now, context)?;
        while self.ticks.poll_tick(context).is_ready() {
            self.check(now)?;
            if now.saturating_sub(self.used) >= LINGER {
                return Poll::Ready(Ok(()));
            }
        }
        let mut combiner = self.tenant.combiner.borrow_mut();
        match combiner.due() {
            Some(due) if due > now => self.timer.wake_at(due, context)?,
            Some(_) => {
                combiner.flush(now, |words| self.upstream.outbox.push_request(words));
                self.tenant.unsent_as.set(None);
            }
            None => {}
        }
        self.upstream.send(context)?;
        self.counters.add(&std::mem::take(&mut combiner.stats));
        let awaited = combiner.waiting_since().map_or(Awaited::Request, |_| Awaited::Reply);
        if self.polling.should_poll(awaited, now) {
            self.poll_again(now, context);
        }
        Poll::Pending
    }

    /// Has the runtime look at every socket without sleeping, and then come back.
    fn poll_again(&mut self, now: Duration, context: &mut Context<'_>) {
        // Redis or the client may have been woken on this core. Replies that have just come go to
        // their clients first.
        if self.heard != now {
            let before = clock::monotonic();
            std::thread::yield_now();
            self.polling.note_yield(before, clock::monotonic());
        }
        let _ = pin!(tokio::task::yield_now()).poll(context);
    }

    fn receive(&mut self, now: Duration, context: &mut Context<'_>) -> Result<(), Fault> {
        let before = self.upstream.replies.inbox.len();
        let mut combiner = self.tenant.combiner.borrow_mut();
        while let Poll::Ready(reply) = self.upstream.poll_reply(context)? {
            self.heard = now;
            if !combiner.receive(reply, now, Waiter::answer) {
                return Err(Fault::Namespace("Redis sent a reply that nothing asked for".into()));
            }
        }
        if self.upstream.partial_bytes(self.settings)? > before {
            self.heard = now;
        }
        Ok(())
    }

    fn check(&mut self, now: Duration) -> Result<(), Fault> {
        let mut combiner = self.tenant.combiner.borrow_mut();
        let (limit, since) = (self.settings.timeout(), combiner.waiting_since());
        if since.is_some_and(|since| now.saturating_sub(since.max(self.heard)) >= limit) {
            return Err(Fault::Silent(limit));
        }
        if self.tenant.client_count() > 0 || since.is_some() {
            self.used = now;
        }
        let quiet = if self.tenant.dedicated.get() > 0 { TICK / 2 } else { IDLE_HEARTBEAT };
        if now.saturating_sub(self.heard) >= quiet {
            combiner.heartbeat(now, |words| self.upstream.outbox.push_request(words));
        }
        Ok(())
    }
}
