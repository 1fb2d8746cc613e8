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
use faas_types::name::FullName;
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
    /// `name` is as the namespace invokes it.
    pub(super) fn action_named(&self, namespace: &str, name: &str) -> Option<Arc<Deployed>> {
        self.catalog.resolve(namespace, &FullName::resolve(name, namespace).ok()?).ok()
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
