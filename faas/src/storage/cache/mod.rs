//! A coherent, write-through cache of Redis, after Concord.
//!
//! ```text
//! client ─ reading ─ contents ─ filler ─ Redis, which tracks what it has given
//!        ╰ writing ─ protocol ─ post ─ other nodes          membership ─ fence ─ Redis
//! ```
//!
//! A value is kept only while this node has tokens for its key and for its whole namespace, and is
//! not writing it. Everything here lives on the service's thread.
//!
//! A lone node that may not see every write keeps no values. Its writers still take tokens, because
//! that is how a transaction is given priority.

#[cfg(test)]
mod checking;
mod contents;
pub(super) mod fence;
mod filler;
mod footprint;
mod membership;
mod post;
mod protocol;
mod reading;
mod writing;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use manx_policy::placement::hash;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot};

use self::contents::{Cause, Contents, Fill};
pub(super) use self::footprint::Footprint;
use self::post::Post;
use self::protocol::{Agent, Domain, Effect, Node};
pub(super) use self::reading::Found;
pub(super) use self::writing::Permit;
use self::writing::Pin;
use super::counters::Counters;
use super::tenant::Bell;
use crate::clock;
use crate::cluster::membership::{Membership, View};
use crate::config::storage::Settings;
use crate::entity::action::MIB;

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

/// A view that this node is in.
struct Members(Arc<View>);

impl Domain for Members {
    type Item = Item;

    fn epoch(&self) -> i64 {
        self.0.epoch
    }

    fn members(&self) -> impl Iterator<Item = Node> {
        self.0.members.iter().map(|member| member.incarnation)
    }

    fn home(&self, item: &Item) -> Node {
        let position =
            hash(hash(0, item.namespace.as_bytes()), item.key.as_deref().unwrap_or_default());
        self.0.members[self.0.ring.owner(position).unwrap_or(0)].incarnation
    }

    fn is_whole(item: &Item) -> bool {
        item.key.is_none()
    }
}

/// One namespace's part.
pub(super) struct Space {
    namespace: Arc<str>,
    contents: RefCell<Contents>,
    /// How many writes of each key are under way.
    writing: RefCell<HashMap<Bytes, usize>>,
    /// Keys that a transaction has been given priority on.
    reserved: RefCell<HashMap<Bytes, Rc<Notify>>>,
    has_whole_token: Cell<bool>,
    paused_until: Cell<Duration>,
    used: Cell<Duration>,
    /// Set while the filler is connected. Every change in Redis before then has been heard of.
    current_at: Cell<Option<Duration>>,
    unsent: RefCell<VecDeque<Rc<Fill>>>,
    filler_bell: Bell,
}

impl Space {
    fn item(&self, key: Option<&Bytes>) -> Item {
        Item { key: key.cloned(), namespace: Arc::clone(&self.namespace) }
    }
}

pub(super) struct Cache {
    /// None while this node is not a member.
    agent: RefCell<Option<Agent<Members, Item>>>,
    /// This node's, or 0 with no agent.
    incarnation: Cell<Node>,
    /// The last incarnation that this node gave up of its own accord.
    doubted: Cell<Node>,
    is_unfenced: Cell<bool>,
    /// None on a node that stands alone.
    membership: Option<Arc<Membership>>,
    post: Post,
    spaces: RefCell<HashMap<Arc<str>, Rc<Space>>>,
    waiters: RefCell<HashMap<Item, Vec<oneshot::Sender<Rc<Pin>>>>>,
    is_pumping: Cell<bool>,
    /// The incarnation has changed.
    reborn: Notify,
    counters: Counters,
    settings: Settings,
}

impl Cache {
    pub(super) fn new(
        settings: &Settings,
        counters: Counters,
        membership: Option<Arc<Membership>>,
    ) -> Rc<Self> {
        let cache = Rc::new(Self {
            agent: RefCell::default(),
            incarnation: Cell::new(0),
            doubted: Cell::new(0),
            is_unfenced: Cell::new(false),
            membership,
            post: Post::default(),
            spaces: RefCell::default(),
            waiters: RefCell::default(),
            is_pumping: Cell::new(false),
            reborn: Notify::new(),
            counters,
            settings: settings.clone(),
        });
        if cache.membership.is_none() {
            cache.adopt(View::alone().into());
            cache.act(Agent::announce);
        }
        cache
    }

    pub(super) fn space(&self, namespace: &str) -> Rc<Space> {
        let own = self.settings.cache_applications.iter().filter_map(|(name, &mib)| {
            let prefix = name.strip_prefix(namespace)?.strip_prefix('/')?;
            Some((Bytes::copy_from_slice(prefix.as_bytes()), mib.saturating_mul(MIB)))
        });
        let space = Rc::new(Space {
            namespace: namespace.into(),
            contents: Contents::new(own, FIRST_SPARE_BYTES.min(self.settings.cache_bytes())).into(),
            writing: RefCell::default(),
            reserved: RefCell::default(),
            has_whole_token: Cell::new(false),
            paused_until: Cell::default(),
            used: Cell::default(),
            current_at: Cell::new(None),
            unsent: RefCell::default(),
            filler_bell: Bell::default(),
        });
        self.spaces.borrow_mut().insert(namespace.into(), Rc::clone(&space));
        space
    }

    /// `unused` is what each namespace's loaded functions leave of their memory limits.
    pub(super) fn resize(self: &Rc<Self>, unused: &HashMap<String, usize>) {
        let spaces: Vec<_> = self.spaces.borrow().values().cloned().collect();
        let claim = |space: &Rc<Space>| unused.get(&*space.namespace).copied().unwrap_or(0);
        let (claimed, most) =
            (spaces.iter().map(claim).sum::<usize>(), self.settings.cache_bytes());
        for space in &spaces {
            let share = claim(space) as u128 * most.min(claimed) as u128 / claimed.max(1) as u128;
            space.contents.borrow_mut().spare_bytes = share.try_into().unwrap_or(most);
            self.trim(space);
        }
        self.count_bytes();
    }

    fn count_bytes(&self) {
        let bytes: usize =
            self.spaces.borrow().values().map(|it| it.contents.borrow().bytes()).sum();
        self.counters.cache_bytes.set(bytes.try_into().unwrap_or(i64::MAX));
    }

    /// No other node can have found this one gone.
    fn is_member(&self) -> bool {
        self.membership
            .as_ref()
            .is_none_or(|membership| membership.is_valid_as(self.incarnation.get()))
    }

    fn give_up(self: &Rc<Self>, space: &Space, keys: &[Bytes]) {
        if !keys.is_empty() {
            self.act(|agent| keys.iter().for_each(|key| agent.evict(&space.item(Some(key)))));
        }
    }

    fn trim(self: &Rc<Self>, space: &Space) {
        let gone = space.contents.borrow_mut().trim();
        self.give_up(space, &gone);
    }

    fn clear(self: &Rc<Self>, space: &Space) {
        let gone = space.contents.borrow_mut().clear();
        self.give_up(space, &gone);
    }

    fn with_agent<T>(&self, read: impl FnOnce(&Agent<Members, Item>) -> T) -> Option<T> {
        self.agent.borrow().as_ref().map(read)
    }

    /// Has the agent do something, and carries out what follows from that.
    fn act<T>(self: &Rc<Self>, action: impl FnOnce(&mut Agent<Members, Item>) -> T) -> Option<T> {
        let outcome = self.agent.borrow_mut().as_mut().map(action);
        if !self.is_pumping.replace(true) {
            let next = || self.agent.borrow_mut().as_mut()?.effects.pop_front();
            std::iter::from_fn(next).for_each(|effect| self.carry_out(effect));
            self.is_pumping.set(false);
        }
        outcome
    }

    fn carry_out(self: &Rc<Self>, effect: Effect<Item>) {
        let space_of = |item: &Item| self.spaces.borrow().get(&item.namespace).cloned();
        match effect {
            Effect::Send(to, letter) if to == self.incarnation.get() => {
                _ = self.act(|it| it.receive(to, letter))
            }
            Effect::Send(to, letter) => self.post.send(to, &letter),
            Effect::Writable(item) => {
                let waiters = self.waiters.borrow_mut().remove(&item).unwrap_or_default();
                let pin = Pin::new(self, item);
                waiters.into_iter().for_each(|waiter| drop(waiter.send(Rc::clone(&pin))));
            }
            Effect::Readable(item) => match (space_of(&item), &item.key) {
                (Some(space), Some(key)) => self.review(&space, key),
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
