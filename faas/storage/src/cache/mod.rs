//! A coherent, write-through cache of Redis, after Concord.
//!
//! ```text
//! client ─ reading ─ contents ─ filler ─ Redis, which reports changes to the keys that it gave
//!        ╰ writing ─ protocol ─ transport ─ other nodes
//! ```
//!
//! A token is a node's right to cache or write one item: a key, or a whole namespace. A value is
//! kept only while this node has tokens for its key and for its namespace, and is not writing it.
//! Everything here lives on the storage thread.
//!
//! A lone node that may not see every write keeps no values. Its writers still take tokens, because
//! that is how a transaction is given priority.

#[cfg(test)]
mod checking;
mod contents;
mod filler;
mod membership;
mod protocol;
mod reading;
mod transport;
mod write_set;
mod writing;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use faas_config::storage::Settings;
use faas_types::action::MIB;
use faas_types::clock;
use manx_policy::placement::hash;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot};

use self::contents::{Cause, Contents, Fill};
pub(crate) use self::filler::keep_filled;
pub(crate) use self::membership::follow_cluster;
use self::protocol::{Controller, Domain, Effect};
pub(crate) use self::reading::Found;
use self::transport::Transport;
pub(crate) use self::write_set::WriteSet;
pub(crate) use self::writing::Permit;
use self::writing::Pin;
use crate::counters::Counters;
use crate::peers::{Incarnation, OwnIncarnation, Peers, View};
use crate::waker::TaskWaker;

/// After a write that could have been to any key, a namespace is not cached for this long, so that
/// one that runs many scripts does not pay for each.
const SCRIPT_PAUSE: Duration = Duration::from_secs(1);
/// A namespace's budget until its functions' memory has been measured.
const FIRST_SPARE_BYTES: usize = MIB;

#[derive(Clone, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
struct Item {
    /// None for the whole namespace.
    key: Option<Bytes>,
    namespace: Arc<str>,
}

/// The coherence domain of a view that this node is in.
struct Members(Arc<View>);

impl Domain for Members {
    type Item = Item;

    fn epoch(&self) -> i64 {
        self.0.epoch
    }

    fn members(&self) -> impl Iterator<Item = Incarnation> {
        self.0.members.iter().map(|member| member.incarnation)
    }

    fn home(&self, item: &Item) -> Incarnation {
        let position =
            hash(hash(0, item.namespace.as_bytes()), item.key.as_deref().unwrap_or_default());
        self.0.members[self.0.ring.owner(position).unwrap_or(0)].incarnation
    }

    fn is_whole(item: &Item) -> bool {
        item.key.is_none()
    }
}

/// One namespace's part of the cache.
#[derive(Default)]
pub(crate) struct NamespaceCache {
    namespace: Arc<str>,
    contents: RefCell<Contents>,
    /// How many writes of each key are under way.
    writing: RefCell<HashMap<Bytes, usize>>,
    /// Keys that a transaction has been given priority on.
    reserved: RefCell<HashMap<Bytes, Rc<Notify>>>,
    has_whole_token: Cell<bool>,
    /// Nothing is fetched until then; see [`SCRIPT_PAUSE`].
    paused_until: Cell<Duration>,
    /// When it was last read.
    used: Cell<Duration>,
    /// Set while the filler is connected. Redis has reported every change before this time.
    current_at: Cell<Option<Duration>>,
    unsent: RefCell<VecDeque<Rc<Fill>>>,
    filler_waker: TaskWaker,
}

impl NamespaceCache {
    fn item(&self, key: Option<&Bytes>) -> Item {
        Item { key: key.cloned(), namespace: Arc::clone(&self.namespace) }
    }
}

#[derive(Default)]
pub(crate) struct Cache {
    /// None while this node is not a member.
    controller: RefCell<Option<Controller<Members, Item>>>,
    pub(crate) incarnation: Rc<OwnIncarnation>,
    /// The last incarnation that this node gave up of its own accord.
    abandoned: Cell<Incarnation>,
    /// None on a node that is in no cluster.
    peers: Option<Arc<dyn Peers>>,
    transport: Transport,
    spaces: RefCell<HashMap<Arc<str>, Rc<NamespaceCache>>>,
    /// Writers that wait for a token.
    waiters: RefCell<HashMap<Item, Vec<oneshot::Sender<Rc<Pin>>>>>,
    is_applying_effects: Cell<bool>,
    counters: Counters,
    settings: Settings,
}

impl Cache {
    pub(crate) fn new(
        settings: &Settings,
        counters: Counters,
        peers: Option<Arc<dyn Peers>>,
    ) -> Rc<Self> {
        let cache =
            Rc::new(Self { peers, counters, settings: settings.clone(), ..Self::default() });
        if cache.peers.is_none() {
            cache.adopt(View::alone().into());
            cache.act(Controller::announce);
        }
        cache
    }

    pub(crate) fn space(&self, namespace: &str) -> Rc<NamespaceCache> {
        let own = self.settings.cache_applications.iter().filter_map(|(name, &mib)| {
            let prefix = name.strip_prefix(namespace)?.strip_prefix('/')?;
            Some((Bytes::copy_from_slice(prefix.as_bytes()), mib.saturating_mul(MIB)))
        });
        let space = Rc::new(NamespaceCache {
            namespace: namespace.into(),
            contents: Contents::new(own, FIRST_SPARE_BYTES.min(self.settings.cache_bytes())).into(),
            ..NamespaceCache::default()
        });
        self.spaces.borrow_mut().insert(namespace.into(), Rc::clone(&space));
        space
    }

    /// Shares `cache_mib` among the namespaces in proportion to `unused`, which is what
    /// each namespace's loaded functions leave of their memory limits.
    pub(crate) fn resize(self: &Rc<Self>, unused: &HashMap<String, usize>) {
        let spaces: Vec<_> = self.spaces.borrow().values().cloned().collect();
        let claim =
            |space: &Rc<NamespaceCache>| unused.get(&*space.namespace).copied().unwrap_or(0);
        let (claimed, most) =
            (spaces.iter().map(claim).sum::<usize>(), self.settings.cache_bytes());
        for space in &spaces {
            let share = claim(space) as u128 * most.min(claimed) as u128 / claimed.max(1) as u128;
            space.contents.borrow_mut().spare_bytes = share.try_into().unwrap_or(most);
            self.trim(space);
        }
        self.count_bytes();
    }

    fn adopt(self: &Rc<Self>, view: Arc<View>) {
        let own = view.own_incarnation().unwrap_or(0);
        if self.incarnation.get() != own {
            self.incarnation.set(own);
            *self.controller.borrow_mut() = Some(Controller::new(Members(view)));
        } else {
            self.act(|controller| controller.adopt(Members(view)));
        }
    }

    /// Drops every token and every value.
    fn forget(self: &Rc<Self>) {
        self.incarnation.set(0);
        drop((self.controller.take(), self.waiters.take()));
        self.transport.close();
        for space in self.spaces.borrow().values() {
            space.has_whole_token.set(false);
            space.contents.borrow_mut().clear();
        }
    }

    /// For when a write may still reach Redis at any time. The node joins the cluster again, so
    /// that the write's connection is fenced. A lone node relies on Redis's invalidation message
    /// instead.
    fn abandon_incarnation(self: &Rc<Self>) {
        if let Some(peers) = &self.peers {
            self.abandoned.set(self.incarnation.get());
            self.forget();
            peers.request_new_incarnation();
        }
    }

    fn count_bytes(&self) {
        let bytes: usize =
            self.spaces.borrow().values().map(|it| it.contents.borrow().bytes()).sum();
        self.counters.cache_bytes.set(bytes.try_into().unwrap_or(i64::MAX));
    }

    /// Whether this node holds its lease, so that no other can have found it gone.
    fn is_member(&self) -> bool {
        self.peers.as_ref().is_none_or(|peers| peers.is_valid_as(self.incarnation.get()))
    }

    fn release_tokens(self: &Rc<Self>, space: &NamespaceCache, keys: &[Bytes]) {
        if !keys.is_empty() {
            self.act(|controller| {
                keys.iter().for_each(|key| controller.evict(&space.item(Some(key))))
            });
        }
    }

    fn trim(self: &Rc<Self>, space: &NamespaceCache) {
        let gone = space.contents.borrow_mut().trim();
        self.release_tokens(space, &gone);
    }

    fn clear(self: &Rc<Self>, space: &NamespaceCache) {
        let gone = space.contents.borrow_mut().clear();
        self.release_tokens(space, &gone);
    }

    fn with_controller<T>(&self, read: impl FnOnce(&Controller<Members, Item>) -> T) -> Option<T> {
        self.controller.borrow().as_ref().map(read)
    }

    /// Runs `action` on the controller, and carries out its effects. A nested call leaves its
    /// effects to the outermost, which keeps them in order.
    fn act<T>(
        self: &Rc<Self>,
        action: impl FnOnce(&mut Controller<Members, Item>) -> T,
    ) -> Option<T> {
        let outcome = self.controller.borrow_mut().as_mut().map(action);
        if !self.is_applying_effects.replace(true) {
            let next = || self.controller.borrow_mut().as_mut()?.effects.pop_front();
            std::iter::from_fn(next).for_each(|effect| self.apply(effect));
            self.is_applying_effects.set(false);
        }
        outcome
    }

    fn apply(self: &Rc<Self>, effect: Effect<Item>) {
        let space_of = |item: &Item| self.spaces.borrow().get(&item.namespace).cloned();
        match effect {
            Effect::Send(to, envelope) if to == self.incarnation.get() => {
                _ = self.act(|it| it.receive(to, envelope))
            }
            Effect::Send(to, envelope) => self.transport.send(to, &envelope),
            Effect::Writable(item) => {
                let waiters = self.waiters.borrow_mut().remove(&item).unwrap_or_default();
                let pin = Pin::new(self, item);
                waiters.into_iter().for_each(|waiter| drop(waiter.send(Rc::clone(&pin))));
            }
            Effect::Readable(item) => match (space_of(&item), &item.key) {
                (Some(space), Some(key)) => self.fill_or_release(&space, key),
                (Some(space), None) => space.has_whole_token.set(true),
                (None, _) => {}
            },
            Effect::Lost(item) => match (space_of(&item), &item.key) {
                (Some(space), Some(key)) => {
                    space.contents.borrow_mut().invalidate(key, Cause::Recall)
                }
                (Some(space), None) => {
                    space.has_whole_token.set(false);
                    space.paused_until.set(clock::monotonic() + SCRIPT_PAUSE);
                    self.clear(&space);
                }
                (None, _) => {}
            },
        }
    }
}
