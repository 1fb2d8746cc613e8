//! Permits to write: the tokens that a command needs, held until Redis has answered it.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use faas_types::clock;
use tokio::sync::{Notify, oneshot};
use tokio::time::{sleep, timeout};

use super::contents::Cause;
use super::{Cache, Item, NamespaceCache, SCRIPT_PAUSE, WriteSet};
use crate::peers::Incarnation;
use crate::redis::upstream::Fault;

/// How often a writer checks whether this node has its lease again.
const LEASE_POLL: Duration = Duration::from_millis(20);

/// Keeps a token from being recalled while a write is under way.
pub(super) struct Pin {
    cache: Rc<Cache>,
    item: Item,
    incarnation: Incarnation,
}

impl Pin {
    /// For an item that the controller has just pinned.
    pub(super) fn new(cache: &Rc<Cache>, item: Item) -> Rc<Self> {
        Self { cache: Rc::clone(cache), item, incarnation: cache.incarnation.get() }.into()
    }

    fn is_current(&self) -> bool {
        self.incarnation == self.cache.incarnation.get()
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if self.is_current() {
            self.cache.act(|controller| controller.unpin(&self.item));
        }
    }
}

/// The right to send one write.
///
/// If it is dropped between [`Self::begin`] and [`Self::settle`], the write could still reach Redis
/// at any time. The node then becomes a new incarnation, and the old one is fenced.
pub(crate) struct Permit {
    cache: Rc<Cache>,
    space: Rc<NamespaceCache>,
    /// Sorted. Empty if the command could write any key.
    keys: Vec<Bytes>,
    pins: Vec<Rc<Pin>>,
    /// The first this many keys are closed to this node's other writers.
    reserved: usize,
    has_begun: bool,
    is_settled: bool,
}

impl Permit {
    pub(crate) fn incarnation(&self) -> Incarnation {
        self.pins.first().map_or(0, |pin| pin.incarnation)
    }

    pub(crate) fn covers(&self, write_set: &WriteSet) -> bool {
        let has = |key| self.keys.binary_search(key).is_ok();
        self.is_current() && matches!(write_set, WriteSet::Keys(keys) if keys.iter().all(has))
    }

    fn is_current(&self) -> bool {
        self.pins.iter().all(|pin| pin.is_current()) && self.cache.is_member()
    }

    /// Call it just before the command is sent.
    pub(crate) fn begin(&mut self) {
        self.has_begun = true;
        let (mut contents, mut writing) =
            (self.space.contents.borrow_mut(), self.space.writing.borrow_mut());
        for key in &self.keys {
            *writing.entry(key.clone()).or_default() += 1;
            contents.invalidate(key, Cause::OwnWrite);
            // An entry keeps the token for the next write. A lone node gets tokens at no cost.
            if self.cache.peers.is_some() {
                contents.touch(key);
            }
        }
    }

    /// Call it once Redis has answered the command.
    pub(crate) fn settle(mut self) {
        self.is_settled = true;
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let (cache, space) = (&self.cache, &self.space);
        if self.has_begun && !self.is_settled && self.pins.iter().all(|pin| pin.is_current()) {
            cache.abandon_incarnation();
        }
        for key in &self.keys[..self.reserved] {
            space.reserved.borrow_mut().remove(key).inspect(|freed| freed.notify_waiters());
        }
        self.pins.clear();
        for key in &self.keys {
            let mut writing = space.writing.borrow_mut();
            if let Some(count) = writing.get_mut(key).filter(|_| self.has_begun) {
                *count -= 1;
                if *count == 0 {
                    writing.remove(key);
                }
            }
            drop(writing);
            cache.fill_or_release(space, key);
        }
        cache.trim(space);
    }
}

impl Cache {
    /// None if the incarnation changes meanwhile.
    async fn pin(self: &Rc<Self>, item: Item) -> Option<Rc<Pin>> {
        let (waiter, granted) = oneshot::channel();
        let is_pinned = self.act(|controller| {
            let is_pinned = controller.pin(&item);
            if !is_pinned {
                let mut waiters = self.waiters.borrow_mut();
                let waiting = waiters.entry(item.clone()).or_default();
                waiting.retain(|earlier| !earlier.is_closed());
                waiting.push(waiter);
            }
            is_pinned
        })?;
        if is_pinned { Some(Pin::new(self, item)) } else { granted.await.ok() }
    }

    /// Takes the permit's tokens in the order of their keys, so that writers cannot deadlock.
    async fn acquire_tokens(self: &Rc<Self>, permit: &mut Permit, reserves: bool) -> Option<()> {
        let (space, whole) = (Rc::clone(&permit.space), permit.space.item(None));
        if permit.keys.is_empty()
            || !reserves
                && self.with_controller(|it| it.is_uncached(&whole))?
                && space.reserved.borrow().is_empty()
        {
            permit.pins.push(self.pin(whole).await?);
            return Some(());
        }
        for key in &permit.keys {
            let reservation = || space.reserved.borrow().get(key).cloned();
            while let Some(freed) = reservation() {
                freed.notified().await;
            }
            if reserves {
                space.reserved.borrow_mut().insert(key.clone(), Rc::<Notify>::default());
                permit.reserved += 1;
            }
            permit.pins.push(self.pin(space.item(Some(key))).await?);
        }
        Some(())
    }

    /// Waits for the tokens that a write needs. With `reserves`, no other writer on any node gets
    /// the keys until the permit is dropped.
    pub(crate) async fn permit(
        self: Rc<Self>,
        space: Rc<NamespaceCache>,
        write_set: WriteSet,
        reserves: bool,
    ) -> Result<Permit, Fault> {
        let mut keys = if let WriteSet::Keys(keys) = write_set { keys } else { Vec::new() };
        keys.sort_unstable();
        keys.dedup();
        if keys.is_empty() {
            space.paused_until.set(clock::monotonic() + SCRIPT_PAUSE);
        }
        let acquire = async {
            loop {
                let (cache, space, keys) = (Rc::clone(&self), Rc::clone(&space), keys.clone());
                let mut permit = Permit {
                    cache,
                    space,
                    keys,
                    pins: Vec::new(),
                    reserved: 0,
                    has_begun: false,
                    is_settled: false,
                };
                if self.is_member()
                    && self.acquire_tokens(&mut permit, reserves).await.is_some()
                    && permit.is_current()
                {
                    return permit;
                }
                drop(permit);
                sleep(LEASE_POLL).await;
            }
        };
        timeout(self.settings.timeout(), acquire).await.map_err(|_| {
            let cause = if self.is_member() {
                "another node or Redis does not answer"
            } else {
                "this node has no lease"
            };
            Fault::Namespace(format!("the write was not sent, as {cause}"))
        })
    }
}
