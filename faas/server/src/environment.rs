//! The variables that a node gives an action's processes. The handler adds each call's own.

use std::net::SocketAddr;
use std::sync::Arc;

use faas_cluster::action_id;
use faas_dispatch::callers::CallKeys;
use faas_dispatch::{Call, Environment};
use faas_storage::Storage;

pub(crate) fn on_node(api: SocketAddr, keys: Arc<CallKeys>, storage: Arc<Storage>) -> Environment {
    Box::new(move |Call { action: deployed, context, .. }| {
        let (action, namespace) = (&deployed.action, &context.namespace);
        let mut env = action.parameters.init_variables();
        if let Some(url) = storage.variable_for_action(&namespace.name, action_id(&deployed.source))
        {
            env.entry(faas_storage::URL_VARIABLE.into()).or_insert(url);
        }
        env.insert("MANX_CALLS".into(), keys.variable(namespace));
        let mut set = |name: &str, value| env.insert(format!("__OW_{name}"), value);
        set("API_HOST", format!("http://{api}"));
        set("NAMESPACE", namespace.name.clone());
        set("ACTION_NAME", action.full_name().to_string());
        set("ACTION_VERSION", action.version.clone());
        if let Some(key) = namespace.function_key().filter(|_| deployed.needs_key) {
            set("API_KEY", key);
        }
        env
    })
}
