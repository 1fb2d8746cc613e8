//! The services of the node that every part of the invoker uses.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use faas_cluster::Cluster;
use faas_dispatch::effect_filter::FilterContext;
use faas_dispatch::power::Profiles;
use faas_dispatch::{Call, Context, Dispatcher};
use faas_storage::StorageHandle;
use faas_storage::buffer::Transactions;
use faas_store::catalog::Catalog;
use faas_store::records::Records;
use faas_store::start_marks::StartMarks;
use faas_types::activation::IdSource;
use faas_types::deployed::Deployed;
use faas_workflow::compiled::Workflows;
use faas_workflow::machine::Lookup;
use faas_workflow::timeline::Timelines;

use crate::exposure::Exposure;
use crate::metrics::Metrics;

pub struct Parts {
    pub catalog: Arc<Catalog>,
    pub dispatcher: Dispatcher,
    pub records: Records,
    pub marks: Arc<StartMarks>,
    pub ids: IdSource,
    pub metrics: Arc<Metrics>,
    pub profiles: Arc<Profiles>,
    pub filters: Arc<FilterContext>,
    pub storage: Arc<StorageHandle>,
    pub transactions: Arc<Transactions>,
    pub exposure: Arc<Exposure>,
    pub workflows: Workflows,
    pub timelines: Timelines,
    pub cluster: Option<Arc<Cluster>>,
}

impl Parts {
    /// `name` is an action's `source.name`: `/owner/path` if it is another namespace's, and
    /// otherwise a path in this one, even if its package is named like the namespace.
    pub(super) fn action_named(&self, namespace: &str, name: &str) -> Option<Arc<Deployed>> {
        let foreign = name.strip_prefix('/').and_then(|path| path.split_once('/'));
        let (owner, name) = foreign.unwrap_or((namespace, name));
        self.catalog.resolve_in(namespace, owner, name).ok()
    }

    pub(super) fn lookup<'a>(&'a self, namespace: &'a str) -> Lookup<'a> {
        Lookup { catalog: &*self.catalog, workflows: &self.workflows, namespace }
    }

    /// A call that only loads its action. `None` if that needs a function key not yet made.
    pub(super) fn warming_call(&self, action: &Arc<Deployed>) -> Option<Call> {
        let namespace = self.catalog.namespace(&action.source.namespace);
        let namespace = namespace.filter(|it| !action.needs_key || it.function_key().is_some())?;
        let context = Context::new(namespace, Duration::ZERO);
        Some(Call::new(self.ids.next(), Arc::clone(action), Bytes::new(), context))
    }

    /// False once the machine has refused to install an effect filter.
    pub fn can_speculate(&self) -> bool {
        !self.filters.is_impossible.load(Ordering::Relaxed)
    }

    pub(super) fn may_run_ahead(&self, action: &Deployed) -> bool {
        action.may_run_ahead() && self.filters.reaches(action)
    }
}
