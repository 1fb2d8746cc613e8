//! A namespace's connection for filling its cache. Redis tracks what it reads, and sends its
//! invalidation messages on the same connection, and so in order with its replies.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use faas_types::clock;
use tokio::sync::watch;
use tokio::time::{Interval, MissedTickBehavior, sleep};

use super::contents::{Cause, Fill};
use super::write_set::Read;
use super::{Cache, NamespaceCache};
use crate::combiner::Answer;
use crate::redis::Backend;
use crate::redis::isolation::Grant;
use crate::redis::upstream::{Fault, Upstream, within};
use crate::resp::{self, NIL, Protocol};

const HEARTBEAT: Duration = Duration::from_millis(250);
/// A cache that has not been read for this long is dropped.
const LINGER: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(100);
const REFUSED_RETRY: Duration = Duration::from_secs(60);
/// What PTTL says of a key that never expires, and of one that does not exist.
const FOR_EVER: i64 = -1;
const ABSENT: i64 = -2;
const FIELDS_SCRIPT: Bytes = Bytes::from_static(include_bytes!("fields.lua"));

type Grants = watch::Receiver<Option<Grant>>;

/// What a reply will be. A fill asks for the key's lifetime, perhaps its fields', and its value.
enum Due {
    Lifetime(Rc<Fill>),
    FieldLifetime,
    Value(Rc<Fill>),
    Heartbeat,
}

struct Filler<'a> {
    cache: &'a Rc<Cache>,
    space: &'a NamespaceCache,
    upstream: Upstream,
    /// A hash's fields can have lifetimes of their own, as from Redis 7.4 and Valkey 9.
    fields_expire: bool,
    /// Each with when it was sent.
    due: VecDeque<(Due, Duration)>,
    /// The expiry of the key whose value comes next. None if Redis did not say.
    expiry: Option<Duration>,
    ticks: Interval,
    heard: Duration,
}

fn answer(fill: &Fill, reply: &Bytes) {
    for waiter in fill.waiters.take() {
        let _ = waiter.send(Answer::Reply(reply.clone()));
    }
}

/// Returns a copy, as a slice would keep the connection's buffer alive.
fn in_resp2(frame: &Bytes) -> Bytes {
    match frame[0] {
        b'_' => NIL,
        b'%' => resp::aggregate(b'*', &resp::elements(frame)),
        _ => Bytes::copy_from_slice(frame),
    }
}

/// Turns the milliseconds left, as PTTL gave them when asked at `sent`, into a time of expiry.
fn expiry(reply: &Bytes, sent: Duration) -> Option<Duration> {
    match resp::integer(reply)? {
        // Redis tracks an absent key too, and reports its creation as it does any change.
        FOR_EVER | ABSENT => Some(Duration::MAX),
        left_ms => sent.checked_add(Duration::from_millis(left_ms.try_into().ok()?)),
    }
}

/// Also returns whether a hash's fields can expire.
async fn connect(backend: &Backend, grants: &mut Grants) -> Result<(Upstream, bool), Fault> {
    // The read that missed is opening the namespace's link, which brings the grant.
    let grant = Grant::when_given(grants).await?;
    let mut upstream = backend.open_dedicated(&grant, Protocol::Resp3, b"").await?;
    // With no arguments it is always an error, but which one tells whether Redis knows the command.
    let probe = upstream.ask(&[b"HPTTL"]).await;
    let fields_expire = !probe.is_err_and(|fault| fault.is_refusal("ERR unknown command"));
    upstream.ask(&[b"CLIENT", b"TRACKING", b"ON"]).await?;
    Ok((upstream, fields_expire))
}

/// Connects whenever the namespace's cache is being read, and fetches what it misses.
pub(crate) async fn keep_filled(
    cache: Rc<Cache>,
    space: Rc<NamespaceCache>,
    backend: Rc<Backend>,
    mut grants: Grants,
) {
    let mut used = Duration::ZERO;
    loop {
        space.filler_waker.until(|| space.used.get() > used).await;
        let began = clock::monotonic();
        let pause = match within(cache.settings.timeout(), connect(&backend, &mut grants)).await {
            Ok((upstream, fields_expire)) => {
                fill(&cache, &space, upstream, fields_expire, began).await;
                RETRY
            }
            Err(fault)
                if fault.is_refusal("ERR")
                    || fault.is_refusal("NO") && !fault.is_refusal("NOAUTH") =>
            {
                tracing::warn!("nothing of {} is cached: {fault}", space.namespace);
                REFUSED_RETRY
            }
            Err(_) => RETRY,
        };
        used = space.used.get();
        sleep(pause).await;
    }
}

async fn fill(
    cache: &Rc<Cache>,
    space: &NamespaceCache,
    upstream: Upstream,
    fields_expire: bool,
    began: Duration,
) {
    let mut ticks = tokio::time::interval(HEARTBEAT);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut filler = Filler {
        cache,
        space,
        upstream,
        fields_expire,
        due: VecDeque::new(),
        expiry: None,
        ticks,
        heard: began,
    };
    space.current_at.set(Some(began));
    let fault = poll_fn(|context| filler.poll(context)).await.err().unwrap_or(Fault::Closed);
    space.current_at.set(None);
    for (due, _) in filler.due {
        if let Due::Value(fill) = due {
            answer(&fill, &fault.reply());
        }
    }
    space.unsent.take().iter().for_each(|fill| answer(fill, &fault.reply()));
    cache.clear(space);
    cache.count_bytes();
}

impl Filler<'_> {
    /// Returns `Ok` when the cache has gone unused.
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        self.space.filler_waker.register(context.waker());
        let (now, before) = (clock::monotonic(), self.upstream.replies.inbox.len());
        while let Poll::Ready(frame) = self.upstream.poll_reply(context)? {
            self.heard = now;
            self.receive(&frame);
        }
        if self.upstream.partial_bytes(&self.cache.settings)? > before {
            self.heard = now;
        }
        while self.ticks.poll_tick(context).is_ready() {
            let limit = self.cache.settings.timeout();
            match self.due.front() {
                Some(&(_, sent)) if now >= sent.max(self.heard) + limit => {
                    return Poll::Ready(Err(Fault::Silent(limit)));
                }
                Some(_) => {}
                None if now >= self.space.used.get() + LINGER => return Poll::Ready(Ok(())),
                None => self.send(&["PING".into()], Due::Heartbeat, now),
            }
        }
        for fill in self.space.unsent.take() {
            self.send(&["PTTL".into(), fill.key.clone()], Due::Lifetime(Rc::clone(&fill)), now);
            if self.fields_expire && fill.read != Read::String {
                let mut request =
                    vec!["EVAL_RO".into(), FIELDS_SCRIPT, "1".into(), fill.key.clone()];
                if let Read::Field(field) = &fill.read {
                    request.push(field.clone());
                }
                self.send(&request, Due::FieldLifetime, now);
            }
            self.send(&fill.read.request(&fill.key), Due::Value(fill), now);
        }
        self.upstream.send(context)?;
        Poll::Pending
    }

    fn send(&mut self, request: &[Bytes], due: Due, now: Duration) {
        self.upstream.outbox.push_request(request);
        self.due.push_back((due, now));
    }

    fn receive(&mut self, frame: &Bytes) {
        if frame.starts_with(b">") {
            return self.invalidate(resp::elements(frame).get(1));
        }
        let Some((due, sent)) = self.due.pop_front() else { return };
        // A Redis that is busy with a script answers without having sent its invalidations.
        if !resp::is_error(frame) {
            self.space.current_at.set(Some(sent));
        }
        match due {
            Due::Heartbeat => {}
            Due::Lifetime(fill) => {
                fill.has_begun.set(true);
                self.expiry = expiry(frame, sent);
            }
            Due::FieldLifetime => {
                self.expiry =
                    self.expiry.zip(expiry(frame, sent)).map(|(key, field)| key.min(field));
            }
            Due::Value(fill) => {
                let reply = in_resp2(frame);
                let expiry = self.expiry.filter(|_| !resp::is_error(&reply));
                let value = expiry.map(|expiry| (reply.clone(), expiry));
                self.space.contents.borrow_mut().complete(&fill, value);
                self.cache.trim(self.space);
                answer(&fill, &reply);
            }
        }
    }

    /// An invalidation message with no list of keys reports a flush.
    fn invalidate(&self, keys: Option<&Bytes>) {
        let Some(keys) = keys.filter(|keys| keys.starts_with(b"*")) else {
            return self.cache.clear(self.space);
        };
        let mut contents = self.space.contents.borrow_mut();
        for key in resp::elements(keys).iter().filter_map(|key| resp::bulk_text(key)) {
            contents.invalidate(key, Cause::Invalidation);
        }
    }
}
