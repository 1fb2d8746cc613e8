//! Applies a changed configuration to a running server.

use std::sync::Arc;

use faas_config::Config;
use faas_http::tls::Tls;
use faas_invoke::Invoker;

/// Sections and keys that take effect without a restart. The last eight are the embedded agent's.
const RELOADABLE: [&str; 11] = [
    "limits",
    "server.tls_certificate",
    "server.tls_key",
    "agent",
    "lending",
    "guard",
    "cache",
    "power",
    "boost",
    "primary",
    "harvest",
];

/// Reads the configuration again, with the flags applied, and passes it on to an embedded agent.
pub type Reread<'a> = &'a dyn Fn() -> Result<Config, String>;

pub(crate) struct Reloader<'a> {
    pub(crate) started_with: &'a Config,
    pub(crate) reread: Reread<'a>,
    pub(crate) invoker: &'a Invoker,
    pub(crate) tls: Option<Arc<Tls>>,
}

impl Reloader<'_> {
    pub(crate) fn reload(&self) {
        match self.apply() {
            Ok(need_restart) if need_restart.is_empty() => {
                tracing::info!("reloaded the configuration")
            }
            Ok(need_restart) => tracing::warn!(
                "reloaded the configuration, but these change only at a restart: {}",
                need_restart.join(", ")
            ),
            Err(problem) => tracing::error!("keeping the old configuration: {problem}"),
        }
    }

    /// Returns the changed keys that it could not apply.
    fn apply(&self) -> Result<Vec<String>, String> {
        let config = (self.reread)()?;
        let mut need_restart = config.changed_keys(self.started_with);
        need_restart.retain(|key| !RELOADABLE.iter().any(|reloadable| key.starts_with(reloadable)));
        match (&self.tls, Tls::load(&config.server).map_err(|error| error.to_string())?) {
            (Some(tls), Some(newer)) => tls.replace(newer),
            (None, None) => {}
            _ => need_restart.push("whether TLS is on".into()),
        }
        self.invoker.admission.set_limits(config.limits);
        Ok(need_restart)
    }
}
