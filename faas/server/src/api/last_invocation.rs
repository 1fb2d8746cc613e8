//! Remembers where a connection's last invocation led, since the next is usually the same.
//!
//! A request with the same target and key leads to the same action for as long as the catalog does
//! not change. Any other request is routed in full, and so is the first after any change.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use constant_time_eq::constant_time_eq;
use faas_http::body::Body;
use faas_http::head::Head;
use faas_store::catalog::Catalog;
use faas_types::action::MAX_PAYLOAD_BYTES;
use faas_types::deployed::Deployed;
use faas_types::namespace::Namespace;
use http::Method;

/// What a request's target and key say of an invocation.
#[derive(Clone)]
pub(super) struct InvocationRoute {
    pub(super) caller: Arc<Namespace>,
    pub(super) action: Arc<Deployed>,
    /// `None` if the caller does not wait.
    pub(super) max_wait: Option<Duration>,
    pub(super) result_only: bool,
}

#[derive(Default)]
pub(crate) struct LastInvocation {
    /// Those of the last request that was routed in full.
    target: String,
    authorization: Vec<u8>,
    catalog_version: u64,
    /// Set if that request was an invocation.
    route: Option<InvocationRoute>,
}

impl LastInvocation {
    /// The route and the body, if the request repeats the last invocation and has wholly arrived.
    /// Otherwise the request must be routed, which may [`Self::remember`] it.
    pub(super) fn repeated_by(
        &mut self,
        head: &Head,
        body: &mut Body,
        catalog: &Catalog,
    ) -> Option<(&InvocationRoute, Bytes)> {
        let (version, authorization) = (catalog.version(), head.value("authorization"));
        // A proxy may send several users' requests on one connection.
        let is_same = self.route.is_some()
            && self.catalog_version == version
            && head.method == Method::POST
            && self.target == head.target()
            && authorization.is_some_and(|it| constant_time_eq(it, &self.authorization));
        if let Some(payload) = is_same.then(|| body.take_if_here(MAX_PAYLOAD_BYTES)).flatten() {
            return self.route.as_ref().map(|route| (route, payload));
        }
        (self.route, self.catalog_version) = (None, version);
        head.target().clone_into(&mut self.target);
        authorization.unwrap_or_default().clone_into(&mut self.authorization);
        None
    }

    pub(super) fn remember(&mut self, route: &InvocationRoute) {
        // A key expires without any change to the catalog.
        let may_expire = route.caller.keys.iter().any(|key| key.expires_epoch_ms.is_some());
        self.route = (!may_expire).then(|| route.clone());
    }
}
