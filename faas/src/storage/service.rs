//! Accepts clients, and holds what all of them share. Everything here lives on one thread.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use tokio::net::TcpListener;
use tokio::task::spawn_local;

use super::backend::Backend;
use super::buffer::Transactions;
use super::cache::Cache;
use super::counters::Counters;
use super::handle::StorageHandle;
use super::tenant::{Member, Tenant};
use super::tokens::Tokens;
use super::{client, link};
use crate::config::storage::Settings;
use crate::speculation::StorageConnections;

/// A client takes up to two, and the rest of the node needs at least half.
const FILES_PER_CLIENT: u64 = 4;
const MAX_STRANGERS: usize = 2048;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Service {
    pub(super) settings: Settings,
    pub(super) backend: Backend,
    pub(super) counters: Counters,
    pub(super) storage: Arc<StorageHandle>,
    pub(super) transactions: Arc<Transactions>,
    pub(super) connections: Arc<StorageConnections>,
    pub(super) cache: Option<Rc<Cache>>,
    tokens: Arc<Tokens>,
    /// One for each namespace that has connected.
    tenants: RefCell<HashMap<String, Rc<Tenant>>>,
    /// Clients that have not authenticated, oldest first.
    strangers: RefCell<BTreeMap<u64, Rc<Member>>>,
    admitted: Cell<usize>,
    max_admitted: usize,
}

impl Service {
    pub(super) fn new(
        settings: Settings,
        backend: Backend,
        counters: Counters,
        tokens: Arc<Tokens>,
        (storage, transactions, connections): (
            Arc<StorageHandle>,
            Arc<Transactions>,
            Arc<StorageConnections>,
        ),
        cache: Option<Rc<Cache>>,
    ) -> Self {
        let files = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft);
        Self {
            settings,
            backend,
            counters,
            storage,
            transactions,
            connections,
            cache,
            tokens,
            tenants: RefCell::default(),
            strangers: RefCell::default(),
            admitted: Cell::new(0),
            max_admitted: usize::try_from(files / FILES_PER_CLIENT).unwrap_or(usize::MAX),
        }
    }

    pub(super) async fn accept(self: &Rc<Self>, listener: TcpListener) {
        for id in 0.. {
            match listener.accept().await {
                Ok((socket, _)) => drop(spawn_local(client::serve(Rc::clone(self), id, socket))),
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
            // Each client gets to authenticate before a flood of later ones can push it out.
            tokio::task::yield_now().await;
        }
    }

    pub(super) fn add_stranger(&self, id: u64, member: &Rc<Member>) {
        let mut strangers = self.strangers.borrow_mut();
        if strangers.len() >= MAX_STRANGERS.min(self.max_admitted / 2) {
            if let Some((_, oldest)) = strangers.pop_first() {
                oldest.evict();
            }
        }
        strangers.insert(id, Rc::clone(member));
    }

    pub(super) fn tenant_for(self: &Rc<Self>, token: &[u8]) -> Option<Rc<Tenant>> {
        self.tokens.namespace(token).map(|namespace| self.tenant_named(namespace))
    }

    pub(super) fn tenant_named(self: &Rc<Self>, namespace: String) -> Rc<Tenant> {
        let mut tenants = self.tenants.borrow_mut();
        Rc::clone(tenants.entry(namespace).or_insert_with_key(|namespace| {
            let tenant = Rc::new(Tenant::new(namespace.clone(), self.cache.clone()));
            if let Some((cache, space)) = tenant.cache.clone() {
                spawn_local(cache.keep_filled(Rc::clone(self), Rc::clone(&tenant), space));
            }
            spawn_local(link::maintain(Rc::clone(self), Rc::clone(&tenant)));
            tenant
        }))
    }

    /// Makes a stranger a namespace's client, if there is room. One namespace gets half at most.
    pub(super) fn admit(&self, id: u64, member: &Rc<Member>, tenant: &Tenant) -> bool {
        let share = (self.settings.max_connections.get() as usize).min(self.max_admitted / 2);
        let has_room = tenant.clients() < share && self.admitted.get() < self.max_admitted;
        if has_room {
            self.strangers.borrow_mut().remove(&id);
            tenant.join(id, Rc::clone(member));
            self.admitted.set(self.admitted.get() + 1);
            self.counters.clients.inc();
        }
        has_room
    }

    pub(super) fn remove(&self, id: u64, tenant: Option<&Tenant>) {
        self.strangers.borrow_mut().remove(&id);
        if let Some(tenant) = tenant {
            tenant.leave(id);
            self.admitted.set(self.admitted.get() - 1);
            self.counters.clients.dec();
        }
    }
}
