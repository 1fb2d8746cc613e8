//! What a namespace's clients share: the combiner, the link's state, and a budget of memory.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::Waker;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tokio::sync::{oneshot, watch};

use super::cache::{Cache, Footprint, Permit, Space};
use super::combiner::{Answer, Combiner};
use super::isolation::Grant;
use super::resp::Request;
use super::scripts::Scripts;
use super::upstream::Fault;
use crate::entity::namespace::FIRST_NAMESPACE;

/// Whoever waits for a command on the link.
pub(super) struct Waiter {
    pub(super) answer: oneshot::Sender<Answer>,
    pub(super) permit: Option<Permit>,
}

impl Waiter {
    pub(super) fn tell(self, answer: Answer) {
        self.permit.into_iter().for_each(Permit::settle);
        let _ = self.answer.send(answer);
    }
}

/// Wakes one task, which then looks for itself at what has changed.
#[derive(Default)]
pub(super) struct Bell(RefCell<Option<Waker>>);

impl Bell {
    pub(super) fn listen(&self, waker: &Waker) {
        self.0.borrow_mut().get_or_insert_with(|| waker.clone());
    }

    pub(super) fn ring(&self) {
        if let Some(waker) = self.0.take() {
            waker.wake();
        }
    }
}

/// The part of a client that other tasks can reach.
#[derive(Default)]
pub(super) struct Member {
    pub(super) bell: Bell,
    /// The error for everything that the client is waiting for.
    pub(super) outage: Cell<Option<Bytes>>,
    pub(super) is_evicted: Cell<bool>,
    held_bytes: Cell<usize>,
}

impl Member {
    pub(super) fn evict(&self) {
        self.is_evicted.set(true);
        self.bell.ring();
    }
}

pub(super) struct Tenant {
    pub(super) namespace: String,
    pub(super) combiner: RefCell<Combiner<Waiter>>,
    pub(super) link_bell: Bell,
    pub(super) cache: Option<(Rc<Cache>, Rc<Space>)>,
    /// The incarnation that had leave for the oldest write that has not been sent.
    pub(super) unsent_as: Cell<Option<i64>>,
    /// Set while the link is up.
    pub(super) grant: watch::Sender<Option<Grant>>,
    /// Dedicated connections, open or opening. They rely on the link to notice a silent Redis.
    pub(super) dedicated: Cell<usize>,
    /// Ends the link, so that the next one makes the namespace's user again.
    pub(super) is_grant_stale: Cell<bool>,
    pub(super) scripts: RefCell<Scripts>,
    members: RefCell<FxHashMap<u64, Rc<Member>>>,
    held_bytes: Cell<usize>,
}

impl Tenant {
    pub(super) fn new(namespace: String, cache: Option<Rc<Cache>>) -> Self {
        Self {
            cache: cache.map(|cache| (Rc::clone(&cache), cache.space(&namespace))),
            unsent_as: Cell::new(None),
            namespace,
            combiner: RefCell::default(),
            link_bell: Bell::default(),
            grant: watch::Sender::new(None),
            dedicated: Cell::new(0),
            is_grant_stale: Cell::new(false),
            scripts: RefCell::default(),
            members: RefCell::default(),
            held_bytes: Cell::new(0),
        }
    }

    /// None if none is needed.
    pub(super) async fn permit(
        &self,
        footprint: Footprint,
        reserves: bool,
    ) -> Result<Option<Permit>, Fault> {
        match self.cache.clone().filter(|_| !matches!(footprint, Footprint::Nothing)) {
            Some((cache, space)) => cache.permit(space, footprint, reserves).await.map(Some),
            None => Ok(None),
        }
    }

    /// For a command that is about to join the combiner.
    pub(super) fn waiter(
        &self,
        answer: oneshot::Sender<Answer>,
        mut permit: Option<Permit>,
    ) -> Waiter {
        permit.iter_mut().for_each(Permit::begin);
        self.unsent_as.set(self.unsent_as.get().or(permit.as_ref().map(Permit::incarnation)));
        Waiter { answer, permit }
    }

    /// It may write its first `keys` arguments.
    pub(super) fn send(&self, request: Request, keys: usize, waiter: Waiter) {
        self.combiner.borrow_mut().other(request, keys, waiter);
        self.link_bell.ring();
    }

    /// Writes wait to be sent whose tokens this node has since lost.
    pub(super) fn has_lapsed_writes(&self) -> bool {
        self.unsent_as
            .get()
            .zip(self.cache.as_ref())
            .is_some_and(|(then, (cache, _))| then != cache.incarnation())
    }

    /// None while the link is down.
    pub(super) fn database(&self) -> Option<u32> {
        self.grant.borrow().as_ref().map(|grant| grant.database)
    }

    pub(super) fn is_first(&self) -> bool {
        self.namespace == FIRST_NAMESPACE
    }

    pub(super) fn clients(&self) -> usize {
        self.members.borrow().len()
    }

    pub(super) fn needs_link(&self) -> bool {
        self.dedicated.get() > 0 || self.combiner.borrow().has_unsent()
    }

    pub(super) fn join(&self, id: u64, member: Rc<Member>) {
        self.members.borrow_mut().insert(id, member);
    }

    pub(super) fn leave(&self, id: u64) {
        if let Some(member) = self.members.borrow_mut().remove(&id) {
            self.held_bytes.set(self.held_bytes.get() - member.held_bytes.take());
        }
    }

    /// Notes what a client has buffered. Over the budget, the client with the most is closed.
    pub(super) fn account(&self, member: &Member, bytes: usize, budget_bytes: usize) {
        self.held_bytes.set(self.held_bytes.get() - member.held_bytes.replace(bytes) + bytes);
        if self.held_bytes.get() <= budget_bytes {
            return;
        }
        let members = self.members.borrow();
        let largest = members.values().max_by_key(|member| member.held_bytes.get());
        if let Some(largest) = largest.filter(|member| !member.is_evicted.get()) {
            tracing::warn!(
                "closing a storage client of {} that has {} MiB buffered; see max_buffered_mib",
                self.namespace,
                largest.held_bytes.get() >> 20
            );
            largest.evict();
        }
    }

    /// Ends every wait, on the link and on dedicated connections.
    pub(super) fn fail(&self, error: &Bytes) {
        self.grant.send_replace(None);
        self.combiner.borrow_mut().abandon();
        self.unsent_as.set(None);
        for member in self.members.borrow().values() {
            member.outage.set(Some(error.clone()));
            member.bell.ring();
        }
    }
}
