//! What runs beside an agent and speaks to the network for it: its rack's link, and the webhook.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use manx_faas::config::Config;
use manx_faas::rack::{Link, Webhook};
use manx_protocol::client::Client;
use manx_protocol::messages::boost::{Command, Signal};
use serde::Serialize;

use crate::client::Trust;

const POLL: Duration = Duration::from_millis(500);
/// While a signal stands it is sent this often, and sooner if it did not arrive.
const REPEAT: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(5);

#[derive(Serialize)]
struct Notice<'a> {
    version: u32,
    server: &'a str,
    #[serde(flatten)]
    signal: &'a Signal,
    why: String,
}

/// The link must be kept for as long as the agent runs.
pub fn start(config: &Config, agent: &Path) -> Result<Option<Link>> {
    let server = &config.server.node_name;
    if let Some(webhook) = config.scale_out.webhook.clone() {
        let settings = ureq::Agent::config_builder().proxy(None).max_redirects(0);
        let settings = settings.tls_config(Trust::default().config()?).timeout_global(Some(RETRY));
        let caller = Caller { http: settings.build().into(), webhook, server: server.clone() };
        let (thread, agent) = (std::thread::Builder::new(), PathBuf::from(agent));
        thread.name("agent-webhook".into()).spawn(move || caller.follow(&agent))?;
    }
    Ok(config.rack.as_ref().map(|rack| Link::start(rack, server, agent.into())).transpose()?)
}

struct Caller {
    http: ureq::Agent,
    webhook: Webhook,
    server: String,
}

impl Caller {
    fn send(&self, signal: &Signal) -> Result<()> {
        let (server, why) = (&self.server, signal.reason.to_string());
        let body = serde_json::to_string(&Notice { version: 1, server, signal, why })?;
        let reply = self.http.post(&self.webhook.0).content_type("application/json").send(body)?;
        anyhow::ensure!(reply.status().is_success(), "it answered HTTP {}", reply.status());
        Ok(())
    }

    fn follow(&self, agent: &Path) {
        let mut due = HashMap::<String, Instant>::new();
        loop {
            std::thread::sleep(POLL);
            let status = Client::connect(agent).and_then(|mut it| it.boost(Command::Status {}));
            let signals = status.map(|status| status.signals).unwrap_or_default();
            due.retain(|workload, _| signals.iter().any(|signal| signal.workload == *workload));
            for signal in &signals {
                if due.get(&signal.workload).is_some_and(|&then| Instant::now() < then) {
                    continue;
                }
                let sent = self.send(signal).inspect_err(|error| {
                    tracing::warn!("the webhook at {:?} took no signal: {error}", self.webhook);
                });
                let wait = if sent.is_ok() { REPEAT } else { RETRY };
                due.insert(signal.workload.clone(), Instant::now() + wait);
            }
        }
    }
}
