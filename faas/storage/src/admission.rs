//! Limits the number of clients, so that they cannot use up the node's file descriptors.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use faas_config::storage::Settings;
use nix::sys::resource::{Resource, getrlimit};
use prometheus::IntGauge;

use super::tenant::{ClientHandle, Tenant};

/// A client takes up to two descriptors, and the rest of the node needs at least half of them all.
const FILES_PER_CLIENT: u64 = 4;
const MAX_UNAUTHENTICATED: usize = 2048;

pub(crate) struct Admission {
    /// By id, and so oldest first.
    unauthenticated: RefCell<BTreeMap<u64, Rc<ClientHandle>>>,
    admitted: Cell<usize>,
    max_admitted: usize,
    /// One namespace gets at most half of `max_admitted`.
    max_per_namespace: usize,
    gauge: IntGauge,
}

impl Admission {
    pub(crate) fn new(settings: &Settings, gauge: IntGauge) -> Self {
        let files = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft);
        let max_admitted = usize::try_from(files / FILES_PER_CLIENT).unwrap_or(usize::MAX);
        Self {
            unauthenticated: RefCell::default(),
            admitted: Cell::new(0),
            max_admitted,
            max_per_namespace: (settings.max_connections.get() as usize).min(max_admitted / 2),
            gauge,
        }
    }

    /// If there are too many such clients, this closes the oldest.
    pub(crate) fn add_unauthenticated(&self, id: u64, client: &Rc<ClientHandle>) {
        let mut clients = self.unauthenticated.borrow_mut();
        if clients.len() >= MAX_UNAUTHENTICATED.min(self.max_admitted / 2) {
            if let Some((_, oldest)) = clients.pop_first() {
                oldest.evict();
            }
        }
        clients.insert(id, Rc::clone(client));
    }

    /// Adds a client that has authenticated to its namespace. False if there is no room.
    pub(crate) fn admit(&self, id: u64, client: &Rc<ClientHandle>, tenant: &Tenant) -> bool {
        let has_room = tenant.client_count() < self.max_per_namespace
            && self.admitted.get() < self.max_admitted;
        if has_room {
            self.unauthenticated.borrow_mut().remove(&id);
            tenant.add_client(id, Rc::clone(client));
            self.admitted.set(self.admitted.get() + 1);
            self.gauge.inc();
        }
        has_room
    }

    pub(crate) fn remove(&self, id: u64, tenant: Option<&Tenant>) {
        self.unauthenticated.borrow_mut().remove(&id);
        if let Some(tenant) = tenant {
            tenant.remove_client(id);
            self.admitted.set(self.admitted.get() - 1);
            self.gauge.dec();
        }
    }
}
