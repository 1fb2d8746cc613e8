//! What all clients share. It lives on the storage thread.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use faas_speculation::StorageConnections;
use tokio::task::spawn_local;

use super::admission::Admission;
use super::buffer::Transactions;
use super::cache::{self, Cache};
use super::counters::Counters;
use super::handle::StorageHandle;
use super::redis::Backend;
use super::tenant::{Tenant, link};
use super::tokens::Tokens;

pub(crate) struct Service {
    pub(crate) backend: Rc<Backend>,
    pub(crate) cache: Option<Rc<Cache>>,
    pub(crate) admission: Admission,
    pub(crate) counters: Counters,
    pub(crate) handle: Arc<StorageHandle>,
    pub(crate) transactions: Arc<Transactions>,
    pub(crate) connections: Arc<StorageConnections>,
    pub(crate) tokens: Arc<Tokens>,
    /// One for each namespace that has used storage.
    pub(crate) tenants: RefCell<HashMap<String, Rc<Tenant>>>,
}

impl Service {
    /// The first call for a namespace starts the tasks that run its connections to Redis.
    pub(crate) fn tenant(&self, namespace: String) -> Rc<Tenant> {
        let mut tenants = self.tenants.borrow_mut();
        Rc::clone(tenants.entry(namespace).or_insert_with_key(|namespace| {
            let tenant = Rc::new(Tenant::new(namespace.clone(), self.cache.clone()));
            let backend = Rc::clone(&self.backend);
            if let Some((cache, space)) = tenant.cache.clone() {
                let grants = tenant.grant.subscribe();
                spawn_local(cache::keep_filled(cache, space, Rc::clone(&backend), grants));
            }
            spawn_local(link::maintain(Rc::clone(&tenant), backend, self.counters.clone()));
            tenant
        }))
    }
}
