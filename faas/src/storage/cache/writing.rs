//! Leave to write: the tokens that a command needs, held until Redis has answered it.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Notify, oneshot};
use tokio::time::{sleep, timeout};

use super::contents::Cause;
use super::protocol::Node;
use super::{Cache, Footprint, Item, SCRIPT_PAUSE, Space};
use crate::clock;
use crate::storage::upstream::Fault;

/// Between looks at a lease that has lapsed.
const LEASE_POLL: Duration = Duration::from_millis(20);

pub(super) struct Pin {
    cache: Rc<Cache>,
    item: Item,
    incarnation: Node,
}

impl Pin {
    /// For an item that the agent has just pinned.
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
            self.cache.act(|agent| agent.unpin(&self.item));
        }
    }
}

/// One that is dropped between [`Self::begin`] and [`Self::settle`] stands for a write that could
/// still reach Redis at any time. The node then becomes a new incarnation, and the old is fenced.
pub(in crate::storage) struct Permit {
    cache: Rc<Cache>,
    space: Rc<Space>,
    /// In order. Empty if it could write any.
    keys: Vec<Bytes>,
    pins: Vec<Rc<Pin>>,
    /// The first this many keys are closed to this node's other writers.
    reserved: usize,
    has_begun: bool,
    is_settled: bool,
}

impl Permit {
    pub(in crate::storage) fn incarnation(&self) -> Node {
        self.pins.first().map_or(0, |pin| pin.incarnation)
    }

    pub(in crate::storage) fn covers(&self, footprint: &Footprint) -> bool {
        let has = |key| self.keys.binary_search(key).is_ok();
        self.is_current() && matches!(footprint, Footprint::Keys(keys) if keys.iter().all(has))
    }

    fn is_current(&self) -> bool {
        self.pins.iter().all(|pin| pin.is_current()) && self.cache.is_member()
    }

    /// Call it just before the command is sent.
    pub(in crate::storage) fn begin(&mut self) {
        self.has_begun = true;
        let (mut contents, mut writing) =
            (self.space.contents.borrow_mut(), self.space.writing.borrow_mut());
        for key in &self.keys {
            *writing.entry(key.clone()).or_default() += 1;
            contents.invalidate(key, Cause::OwnWrite);
            // An entry keeps the token for the next write. A lone node gets one for nothing.
            if self.cache.membership.is_some() {
                contents.touch(key);
            }
        }
    }

    /// Redis has answered.
    pub(in crate::storage) fn settle(mut self) {
        self.is_settled = true;
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let (cache, space) = (&self.cache, &self.space);
        if self.has_begun && !self.is_settled && self.pins.iter().all(|pin| pin.is_current()) {
            cache.doubt();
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
            cache.review(space, key);
        }
        cache.trim(space);
    }
}

impl Cache {
    /// None if the incarnation changes meanwhile.
    async fn pin(self: &Rc<Self>, item: Item) -> Option<Rc<Pin>> {
        let (waiter, granted) = oneshot::channel();
        let is_pinned = self.act(|agent| {
            let is_pinned = agent.pin(&item);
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

    /// Keys are taken in order, so no two writers wait for each other.
    async fn gather(self: &Rc<Self>, permit: &mut Permit, reserves: bool) -> Option<()> {
        let (space, whole) = (Rc::clone(&permit.space), permit.space.item(None));
        if permit.keys.is_empty()
            || !reserves
                && self.with_agent(|it| it.is_uncached(&whole))?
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

    /// If it `reserves` the keys, no other writer on any node has them until it is dropped.
    pub(in crate::storage) async fn permit(
        self: Rc<Self>,
        space: Rc<Space>,
        footprint: Footprint,
        reserves: bool,
    ) -> Result<Permit, Fault> {
        let mut keys = if let Footprint::Keys(keys) = footprint { keys } else { Vec::new() };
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
                    && self.gather(&mut permit, reserves).await.is_some()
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
