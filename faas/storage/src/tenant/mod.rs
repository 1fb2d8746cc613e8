//! What a namespace's clients share: the combiner, the link's state, and a budget of memory.

pub(crate) mod link;
mod polling;
mod scripts;
mod timer;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use bytes::Bytes;
use faas_types::namespace::FIRST_NAMESPACE;
use rustc_hash::FxHashMap;
use tokio::sync::{oneshot, watch};

use self::scripts::Scripts;
use crate::cache::{Cache, NamespaceCache, Permit, WriteSet};
use crate::combiner::{Answer, Combiner};
use crate::peers::Incarnation;
use crate::redis::isolation::Grant;
use crate::redis::upstream::Fault;
use crate::resp::Request;
use crate::waker::TaskWaker;

/// Waits for the reply to a command on the link. A write holds its permit until then.
pub(crate) struct Waiter {
    pub(crate) answer: oneshot::Sender<Answer>,
    pub(crate) permit: Option<Permit>,
}

impl Waiter {
    pub(crate) fn answer(self, answer: Answer) {
        self.permit.into_iter().for_each(Permit::settle);
        let _ = self.answer.send(answer);
    }
}

/// The part of a client that other tasks can reach.
#[derive(Default)]
pub(crate) struct ClientHandle {
    pub(crate) waker: TaskWaker,
    /// Set when the link is lost: the error reply for every command that the client has under way.
    pub(crate) outage: Cell<Option<Bytes>>,
    pub(crate) is_evicted: Cell<bool>,
    held_bytes: Cell<usize>,
}

impl ClientHandle {
    pub(crate) fn evict(&self) {
        self.is_evicted.set(true);
        self.waker.wake();
    }
}

/// One namespace's state on the storage thread.
#[derive(Default)]
pub(crate) struct Tenant {
    pub(crate) namespace: String,
    pub(crate) combiner: RefCell<Combiner<Waiter>>,
    pub(crate) link_waker: TaskWaker,
    pub(crate) cache: Option<(Rc<Cache>, Rc<NamespaceCache>)>,
    /// The incarnation that got the permit for the oldest write that has not been sent.
    pub(crate) unsent_as: Cell<Option<Incarnation>>,
    /// Set while the link is up.
    pub(crate) grant: watch::Sender<Option<Grant>>,
    /// Dedicated connections, open or opening. They rely on the link to notice a silent Redis.
    pub(crate) dedicated: Cell<usize>,
    /// Ends the link, so that the next one makes the namespace's user again.
    pub(crate) is_grant_stale: Cell<bool>,
    pub(crate) scripts: RefCell<Scripts>,
    clients: RefCell<FxHashMap<u64, Rc<ClientHandle>>>,
    held_bytes: Cell<usize>,
}

impl Tenant {
    pub(crate) fn new(namespace: String, cache: Option<Rc<Cache>>) -> Self {
        let cache = cache.map(|cache| (Rc::clone(&cache), cache.space(&namespace)));
        Self { namespace, cache, ..Self::default() }
    }

    /// Gets the permit for a write. None if there is no cache, or the write cannot affect it.
    pub(crate) async fn permit(
        &self,
        write_set: WriteSet,
        reserves: bool,
    ) -> Result<Option<Permit>, Fault> {
        match self.cache.clone().filter(|_| !matches!(write_set, WriteSet::Nothing)) {
            Some((cache, space)) => cache.permit(space, write_set, reserves).await.map(Some),
            None => Ok(None),
        }
    }

    /// Starts the permit of a command that is about to join the combiner.
    pub(crate) fn waiter(
        &self,
        answer: oneshot::Sender<Answer>,
        mut permit: Option<Permit>,
    ) -> Waiter {
        permit.iter_mut().for_each(Permit::begin);
        self.unsent_as.set(self.unsent_as.get().or(permit.as_ref().map(Permit::incarnation)));
        Waiter { answer, permit }
    }

    /// Sends a command on the link. It may write the keys among its first `keys` arguments.
    pub(crate) fn send(&self, request: Request, keys: usize, waiter: Waiter) {
        self.combiner.borrow_mut().other(request, keys, waiter);
        self.link_waker.wake();
    }

    /// Whether an unsent write has a permit from an incarnation that has since ended.
    pub(crate) fn has_lapsed_writes(&self) -> bool {
        let Some((cache, _)) = &self.cache else { return false };
        self.unsent_as.get().is_some_and(|then| then != cache.incarnation.get())
    }

    /// None while the link is down.
    pub(crate) fn database(&self) -> Option<u32> {
        self.grant.borrow().as_ref().map(|grant| grant.database)
    }

    pub(crate) fn is_first(&self) -> bool {
        self.namespace == FIRST_NAMESPACE
    }

    pub(crate) fn client_count(&self) -> usize {
        self.clients.borrow().len()
    }

    pub(crate) fn needs_link(&self) -> bool {
        self.dedicated.get() > 0 || self.combiner.borrow().has_unsent()
    }

    pub(crate) fn add_client(&self, id: u64, client: Rc<ClientHandle>) {
        self.clients.borrow_mut().insert(id, client);
    }

    pub(crate) fn remove_client(&self, id: u64) {
        if let Some(client) = self.clients.borrow_mut().remove(&id) {
            self.held_bytes.set(self.held_bytes.get() - client.held_bytes.take());
        }
    }

    /// Notes what a client has buffered. Over the budget, the client with the most is closed.
    pub(crate) fn account(&self, client: &ClientHandle, bytes: usize, budget_bytes: usize) {
        self.held_bytes.set(self.held_bytes.get() - client.held_bytes.replace(bytes) + bytes);
        if self.held_bytes.get() <= budget_bytes {
            return;
        }
        let clients = self.clients.borrow();
        let largest = clients.values().max_by_key(|client| client.held_bytes.get());
        if let Some(largest) = largest.filter(|client| !client.is_evicted.get()) {
            tracing::warn!(
                "closing a storage client of {} that has {} MiB buffered; see max_buffered_mib",
                self.namespace,
                largest.held_bytes.get() >> 20
            );
            largest.evict();
        }
    }

    /// Ends every wait, on the link and on dedicated connections.
    pub(crate) fn fail(&self, error: &Bytes) {
        self.grant.send_replace(None);
        self.combiner.borrow_mut().abandon();
        self.unsent_as.set(None);
        for client in self.clients.borrow().values() {
            client.outage.set(Some(error.clone()));
            client.waker.wake();
        }
    }
}
